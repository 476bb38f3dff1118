"""A message of each role at each place, through real templates and others with known habits."""

import random
import re
from functools import cache
from itertools import product

import pytest

from chat.real_templates import SPECIAL, TEMPLATES, TOOLS, source
from chat.sample_tokenizers import hub_config
from ktrt.chat import ChatTemplate
from ktrt.chat.messages import normalize_messages
from real_models import SMOLLM

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
HABITS = {
    # As Unsloth's for Qwen3.6.
    "two system messages at most": "{% set ns = namespace(leading=true) %}{% for m in messages %}"
    "{% set ns.leading = ns.leading and m.role == 'system' and loop.index < 3 %}"
    "{% if ns.leading or m.role != 'system' %}" + TURN + "{% endif %}{% endfor %}" + OPENING,
    "system messages first": "{% for m in messages if m.role == 'system' %}" + TURN + "{% endfor %}"
    "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}" + OPENING,
    "a default unless there is a system message": "{% if 'system' not in messages | map("
    "attribute='role') %}Be kind.{% endif %}{% for m in messages %}"
    + (TURN + "{% endfor %}" + OPENING),
    # As Mixtral's first.
    "strict alternation": "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Alternate') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}</s>"
    "{% endif %}{% endfor %}",
}
# What the prompt ends in, without reasoning, after a question and after a tool's result.
OPENINGS = {
    "hermes": ("<|im_start|>assistant", "<|start_of_role|>assistant<|end_of_role|>"),
    "qwen3-coder": ("<|im_start|>assistant",),
    "deepseek-v3": ("<｜Assistant｜>", "<｜tool▁outputs▁end｜>"),
    "deepseek-v3.1": ("<｜Assistant｜>", "<｜tool▁output▁end｜>"),
    "deepseek-v3.2": ("<｜Assistant｜>", "</function_results>"),
    "deepseek-v4": ("<｜Assistant｜>",),
    "minimax-m3": ("]~b]ai",),
    "gemma-4": ("<|turn>model", "<tool_response|>"),
    "harmony": ("<|start|>assistant",),
    "kimi-k2": ("<|im_assistant|>assistant<|im_middle|>",),
    "minimax-m2": ("]~b]ai",),
    "glm-4.5": ("<|assistant|>",),
    "glm-4.7": ("<|assistant|>",),
    "granite-3": ("<|start_of_role|>assistant<|end_of_role|>",),
    "granite-3.3": ("<|start_of_role|>assistant<|end_of_role|>",),
    "mistral": ("[/INST]", "[/TOOL_RESULTS]"),
    "llama-3": ("<|start_header_id|>assistant<|end_header_id|>",),
    "plain": ("<|im_start|>assistant", "[/INST]"),
}
PLAIN_KINDS = ["system", "user", "assistant"]
KINDS = [*PLAIN_KINDS, "tool", "call", "text and calls"]


@cache
def template(name):
    if name == SMOLLM:
        return ChatTemplate(hub_config(SMOLLM)["chat_template"], SPECIAL)
    return ChatTemplate(HABITS.get(name) or source(name), SPECIAL)


def conversation(kinds):
    """The messages, and the texts that each must show."""
    messages, texts, waiting = [], [], []
    for place, kind in enumerate(kinds):
        own = [f"Text{place}{letter}" for letter in "abc"]
        if kind in ("call", "text and calls"):
            content, *waiting = own if kind != "call" else [None, own[1]]
            calls = [
                {"id": text[::-1], "function": {"name": "write_file", "arguments": {"path": text}}}
                for text in waiting
            ]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            texts += filter(None, [content, *waiting])
        else:
            answered = waiting.pop(0)[::-1] if waiting and kind == "tool" else "none"
            messages.append({"role": kind, "content": own[0], "tool_call_id": answered})
            texts.append(own[0])
    return normalize_messages(messages), texts


def without_reasoning(prompt):
    return re.sub(r"</?(mm:)?think>|<\|channel>thought|<channel\|>|\n", "", prompt)


def check(name, kinds, tools, variables):
    chat = template(name)
    messages, texts = conversation(kinds)
    prompt = chat.render(messages, tools, variables)
    assert sorted(texts, key=prompt.index) == texts
    assert all(prompt.count(text) == 1 for text in texts)
    assert without_reasoning(prompt).endswith(OPENINGS[chat.dialect.name])
    # Mistral lists the tools before the last question, wherever that is.
    if len(kinds) > 1 and not (tools and chat.dialect.name == "mistral"):
        earlier, (*_, last) = conversation(kinds[:-1])
        shared = chat.render(earlier, tools, variables).partition(last)[0] + last
        assert without_reasoning(prompt).startswith(without_reasoning(shared))


@pytest.mark.parametrize("name", [*TEMPLATES, *HABITS, SMOLLM])
def test_nothing_vanishes_or_moves_and_the_answer_is_opened(name):
    calls_tools = template(name).dialect.syntax is not None
    kinds, draw = KINDS if calls_tools else PLAIN_KINDS, random.Random(name)
    orders = [order for count in (1, 2) for order in product(kinds, repeat=count)]
    orders += [draw.choices(kinds, k=draw.randint(3, 9)) for _ in range(40)]
    for order in orders:
        tools = TOOLS if calls_tools and draw.random() < 0.5 else ()
        try:
            check(name, order, tools, {"thinking": draw.random() < 0.5})
        except Exception as error:
            error.add_note(f"{order}, with {len(tools)} tools")
            raise


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("Qwen-Qwen3-0.6B", "<|im_start|>system\nText2a<|im_end|>"),
        ("GLM-4.7-Flash", "<|system|>Text2a<|user|>"),
        ("Qwen3.5-4B", "<|im_start|>user\nSystem message:\nText2a<|im_end|>"),
        ("MiniMax-M2", "]~b]user\nSystem message:\nText2a[e~["),
        ("deepseek-ai-DeepSeek-V3.1", "<｜User｜>System message:\nText2a<｜User｜>"),
    ],
)
def test_a_late_system_message_keeps_its_role_where_the_template_allows(name, turn):
    assert turn in template(name).render(conversation(["user", "assistant", "system", "user"])[0])


def test_every_answer_has_its_opening():
    messages, _ = conversation(["system", "assistant", "assistant", "user"])
    prompt = template("deepseek-ai-DeepSeek-V3.1").render(messages)
    assert all(f"<｜Assistant｜><think></think>Text{place}a" in prompt for place in (1, 2))


@pytest.mark.parametrize("kinds", [["user", "tool"], ["text and calls", "user", "tool", "tool"]])
def test_a_result_that_follows_no_call_keeps_its_role_where_the_template_allows(kinds):
    messages, (*_, last) = conversation(kinds)
    assert f"<tool_response>\n{last}" in template("Qwen3.5-4B").render(messages)
    for name in "MiniMax-M2", "deepseek-ai-DeepSeek-V3.2":
        assert f"Tool result:\n{last}" in template(name).render(messages)


def test_a_lone_result_answers_its_own_call():
    (*asked, _, second), _ = conversation(["user", "text and calls", "tool", "tool"])
    prompt = template("our-deepseek-v32").render([*asked, second])
    assert "<result></result>\n<result>Text3a</result>\n</function_results>" in prompt


@pytest.mark.parametrize("name", TEMPLATES)
def test_empty_messages_lose_no_other(name):
    for kind in [*PLAIN_KINDS, "tool"]:
        messages, _ = conversation([kind, "user", kind, "assistant", kind])
        prompt = template(name).render(
            [m | {"content": ""} if i % 2 == 0 else m for i, m in enumerate(messages)]
        )
        assert prompt.index("Text1a") < prompt.index("Text3a")
        assert without_reasoning(prompt).endswith(OPENINGS[TEMPLATES[name][0]])
