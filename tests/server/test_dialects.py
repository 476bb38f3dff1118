"""A round of tools in each API, streamed and whole, through the real templates of four dialects."""

import json
from functools import cache

import numpy as np
import pytest

from chat.real_templates import source
from chat.sample_tokenizers import BYTE_EOS, byte_tokenizer
from ktrt.chat import Tool
from ktrt.engine.request import Token
from ktrt.inference.options import Conversation, Format, Options, ToolUse
from server.scripted_engine import CITY, HELLO, NAME, ScriptedEngine, scripted_model
from server.serving_thread import anthropic_client, openai_client, served

NS = "]<]minimax[>["
NEXT = "<|end|><|start|>assistant"
# Each family's special tokens, with the one that ends a call first; its reasoning; and its call.
FAMILIES = {
    "openai-gpt-oss-120b": (
        "<|call|> <|return|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        f"<|channel|>analysis<|message|>Hm.{NEXT}",
        f"<|channel|>commentary<|message|>Looking.{NEXT} to=functions.weather"
        '<|channel|>commentary json<|message|>{"city": "北京"}<|call|>',
    ),
    "google-gemma-4-31B-it": (
        '<|tool_response> <turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        "<|channel>thought\nHm.\n<channel|>",
        'Looking.<|tool_call>call:weather{city:<|"|>北京<|"|>}<tool_call|><|tool_response>',
    ),
    "our-deepseek-v4": (
        "<｜end▁of▁sentence｜> ｜DSML｜ <think> </think>",
        "Hm.</think>",
        'Looking.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="city" string="true">北京</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    "MiniMax-M3": (
        f"[e~[ {NS} <mm:think> </mm:think> <tool_call> </tool_call>",
        "Hm.</mm:think>",
        f'Looking.{NS}<tool_call>\n{NS}<invoke name="weather">{NS}<city>北京{NS}</city>'
        f"{NS}</invoke>\n{NS}</tool_call>",
    ),
}
HARMONY = next(iter(FAMILIES))
EXPECTED = "Hm.", "Looking.", "weather", {"city": "北京"}


class Engine(ScriptedEngine):
    """It writes its reply in the family's tokens, and checks each against any constraint."""

    max_model_len = 4096

    def __init__(self, name):
        super().__init__()
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_special_tokens(FAMILIES[name][0].split())
        self.runner.vocab_size = self.tokenizer.get_vocab_size()

    def allowed(self, constraint):
        constraint.mask(logits := np.zeros(self.runner.vocab_size, np.float32))
        return np.flatnonzero(logits == 0).tolist()

    def _events(self, request, limit):
        for token in [*self.tokenizer.encode(self.reply).ids, BYTE_EOS]:
            if request.constraint:
                assert token in self.allowed(request.constraint)
                request.constraint.advance(token)
            yield Token(token, "stop" if token in request.stop_tokens else None)
            if token in request.stop_tokens:
                return


@cache
def scripted(name):
    engine = Engine(name)
    return engine, scripted_model(engine, source(name))


def chat(port, streams):
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    ]
    request = {"model": NAME, "tools": tools, "reasoning_effort": "low"}
    with openai_client(port) as client:
        if streams:
            with client.chat.completions.stream(messages=HELLO, **request) as stream:
                [choice] = stream.get_final_completion().choices
        else:
            [choice] = client.chat.completions.create(messages=HELLO, **request).choices
        message, [call] = choice.message, choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
        client.chat.completions.create(messages=[*HELLO, message.to_dict(), result], **request)
    arguments = json.loads(call.function.arguments)
    return message.reasoning_content, message.content, call.function.name, arguments


def responses(port, streams):
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    request = {"model": NAME, "tools": tools, "reasoning": {"effort": "low"}}
    with openai_client(port) as client:
        response = client.responses.create(input=HELLO, stream=streams, **request)
        thought, text, call = output = (list(response)[-1].response if streams else response).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        client.responses.create(input=[*HELLO, *(i.to_dict() for i in output), result], **request)
    return thought.content[0].text, text.content[0].text, call.name, json.loads(call.arguments)


def messages(port, streams):
    request = {"model": NAME, "tools": [{"name": "weather", "input_schema": CITY}]}
    request |= {"max_tokens": 500, "thinking": {"type": "enabled", "budget_tokens": 400}}
    with anthropic_client(port) as client:
        if streams:
            with client.messages.stream(messages=HELLO, **request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(messages=HELLO, **request)
        thought, text, call = reply.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
        turns = (
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        )
        client.messages.create(messages=[*HELLO, *turns], **request)
    return thought.thinking, text.text, call.name, call.input


@pytest.mark.parametrize("name", FAMILIES)
def test_a_round_of_tools_extends_the_prompt_by_what_the_model_wrote(name):
    (engine, model), (_, thought, call) = scripted(name), FAMILIES[name]
    engine.reply = thought + call + "Past the end." * call.endswith(("<|call|>", "response>"))
    with served(model) as port:
        for api in chat, responses, messages:
            for streams in False, True:
                assert api(port, streams) == EXPECTED
                first, second = (
                    engine.tokenizer.decode(r.prompt, False) for r in engine.requests[-2:]
                )
                assert second.startswith(first + thought + call)
                assert "Sunny" in second


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("held", ["regex", "json_schema"])
def test_the_budget_ends_reasoning_and_the_answer_is_held(name, held):
    engine, model = scripted(name)
    pipeline, thought = model._pipeline, FAMILIES[name][1]
    opening = thought.partition("Hm.")[0]
    conversation = Conversation(HELLO, variables={"thinking": True}, reasoning_budget=40)
    options = Options(format=Format(held, "7" if held == "regex" else {"const": 7}))
    [generation] = pipeline.prepare([pipeline.chat_prompt(conversation)], options, print)
    script, constraint, parts = (
        engine.tokenizer.encode(opening + "x" * 99).ids,
        generation.request.constraint,
        [],
    )
    while not generation.finish_reason:
        allowed = engine.allowed(constraint)
        wanted = [*script[:1], *engine.tokenizer.encode("a7<|message|>").ids, *allowed]
        script = script[1:] if wanted[0] in allowed else []
        token = next(token for token in wanted if token in allowed)
        constraint.advance(token)
        parts += generation.read(
            Token(token, "stop" if token in generation.request.stop_tokens else None)
        )
    assert (
        "".join(part.text for part in parts)
        == "x" * (40 - len(engine.tokenizer.encode(opening).ids)) + "7"
    )


def test_harmony_with_reasoning_off_or_out_of_budget_does_not_start_again():
    engine, model = scripted(HARMONY)
    pipeline, use = model._pipeline, ToolUse([Tool("weather", "", CITY)])
    prompt = pipeline.chat_prompt(Conversation(HELLO, use, skip_reasoning=True))
    assert prompt.text.endswith(f"<|start|>assistant<|channel|>analysis<|message|>{NEXT}")
    prompt = pipeline.chat_prompt(Conversation(HELLO, use, reasoning_budget=1))
    constraint = pipeline.prepare([prompt], Options(), print)[0].request.constraint
    for token in engine.tokenizer.encode(f"<|channel|>analysis<|message|>x{NEXT}<|channel|>").ids:
        assert token in engine.allowed(constraint)
        constraint.advance(token)
    assert [engine.tokenizer.token_to_id(c) in engine.allowed(constraint) for c in "acf"] == [
        False,
        True,
        True,
    ]


def test_harmony_never_stops_at_the_end_of_a_message():
    engine, model = scripted(HARMONY)
    call, answer, end = map(engine.tokenizer.token_to_id, ("<|call|>", "<|return|>", "<|end|>"))
    pipeline = model._pipeline
    assert pipeline.template.dialect.stop_tokens(pipeline.tokenizer, frozenset({end})) == {
        call,
        answer,
    }


def test_a_python_program_gets_harmonys_reasoning_between_tags():
    engine, model = scripted(HARMONY)
    engine.reply = FAMILIES[HARMONY][1] + "<|channel|>final<|message|>Hi.<|return|>"
    assert "".join(model.generate(HELLO)) == "<think>Hm.</think>Hi."
