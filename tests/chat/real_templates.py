"""Each dialect's real chat template, and a conversation to put through it."""

import json
from functools import cache
from pathlib import Path

import ktrt.models
import llama_cpp
from chat.sample_tokenizers import hub_config
from ktrt.chat import CallArguments, CallStart, ChatTemplate, Content, Reasoning, Tool
from real_models import GRANITE

SPECIAL = {"bos_token": "<bos>", "eos_token": "<eos>"}
# A template's name: its dialect, and what ends the assistant's turn.
TEMPLATES = {
    "Qwen-Qwen3-0.6B": ("hermes", "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", "<|im_end|>"),
    "ibm-granite-granite-4.0": ("hermes", "<|end_of_text|>"),
    "Qwen3-Coder": ("qwen3-coder", "<|im_end|>"),
    "Qwen3.5-4B": ("qwen3-coder", "<|im_end|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-v3", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", "<｜end▁of▁sentence｜>"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", "<｜end▁of▁sentence｜>"),
    "our-deepseek-v32": ("deepseek-v3.2", "<｜end▁of▁sentence｜>"),
    "our-deepseek-v4": ("deepseek-v4", "<｜end▁of▁sentence｜>"),
    "moonshotai-Kimi-K2": ("kimi-k2", "<|im_end|>"),
    "Kimi-K2-Thinking": ("kimi-k2", "<|im_end|>"),
    "MiniMax-M2": ("minimax-m2", "[e~["),
    "MiniMax-M3": ("minimax-m3", "[e~["),
    "google-gemma-4-31B-it": ("gemma-4", "<|tool_response>"),
    "openai-gpt-oss-120b": ("harmony", "<|call|>"),
    "GLM-4.6": ("glm-4.5", "<|observation|>"),
    "GLM-4.7-Flash": ("glm-4.7", "<|observation|>"),
    "granite-3.1": ("granite-3", "<|end_of_text|>"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite-3.3", "<|end_of_text|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "<eos>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama-3", "<|eot_id|>"),
}
# The last template of each dialect.
LAST = {dialect: name for name, (dialect, _) in TEMPLATES.items()}
# Those whose calls are markup in the reply's text. DeepSeek-V4 has V3.2's, but for one tag's name.
DIALECTS = [dialect for dialect in LAST if dialect not in ("harmony", "deepseek-v4")]

WRITE = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Where"},
        "text": {"type": "string", "description": "What"},
        "mode": {"type": "integer", "description": "Bits"},
        "force": {"type": "boolean", "description": "Whether"},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Which"},
        "owner": {"anyOf": [{"$ref": "#/$defs/Owner"}, {"type": "null"}]},
    },
    "required": ["path"],
    "$defs": {"Owner": {"type": "object"}},
}
DECLARED = [
    {"type": "function", "function": {"name": name, "description": "Does it", "parameters": schema}}
    for name, schema in (("write_file", WRITE), ("clock.now", {"type": "object", "properties": {}}))
]
TOOLS = [Tool(**declared["function"]) for declared in DECLARED]
ARGUMENTS = {
    "path": "123",
    "text": '\n  if a < b:\n\tprint("你好 \\ 🙂 </parameter> </arg_value>, </tool_call> ```")\n\n',
    "mode": 420,
    "force": True,
    "tags": ["a", "}]"],
    "owner": {"id": [1.5, {"of": False}]},
}
QUESTION = {"role": "user", "content": "Save it."}


@cache
def source(name):
    if name == "granite-3.1":
        return hub_config(GRANITE)["chat_template"]
    if name.startswith("our-"):
        file = name.removeprefix("our-").replace("-", "_") + ".jinja"
        return Path(ktrt.models.__file__).with_name(file).read_text("utf-8")
    return (llama_cpp.FOLDER / "models/templates" / f"{name}.jinja").read_text("utf-8")


@cache
def template(name):
    return ChatTemplate(source(name), SPECIAL)


def dialect(name):
    return template(LAST[name]).dialect


def calls_for(name):
    calls = [("write_file", ARGUMENTS), ("clock.now", {})]
    return calls[:1] if "Llama-3" in name or "gpt-oss" in name else calls


def conversation(calls, content=None):
    """In OpenAI's form."""
    made = [
        {"id": f"id{i}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for i, (n, a) in enumerate(calls)
    ]
    return [
        QUESTION,
        {"role": "assistant", "content": content, "reasoning_content": "Hm.", "tool_calls": made},
        *({"role": "tool", "tool_call_id": c["id"], "content": f"of {c['id']}"} for c in made),
    ]


def read(reader, pieces, reason=None):
    """The reasoning, the content, and each call's name and arguments, as a client joins them."""
    texts, calls = {Reasoning: "", Content: ""}, []
    for part in [part for piece in pieces for part in reader.push(piece)] + reader.finish(reason):
        if isinstance(part, CallStart):
            assert part.index == len(calls)
            calls.append([part.name, ""])
        elif isinstance(part, CallArguments):
            calls[part.index][1] += part.text
        else:
            assert part.text
            texts[type(part)] += part.text
    return texts[Reasoning], texts[Content], calls


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
