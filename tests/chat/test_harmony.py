"""gpt-oss's format. The replies follow the examples in OpenAI's guide to Harmony."""

import json
import random
import re

import pytest

from chat import test_grammar
from chat.real_templates import QUESTION, TOOLS, conversation, decoded, dialect, read, template
from chat.test_adapter import render, render_in_transformers
from ktrt.chat import CallArguments, Tool

NAME = "openai-gpt-oss-120b"
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
PREAMBLE = f"<|channel|>commentary<|message|>Saving.{NEXT}"
ARGUMENTS = '{"path":"a"}'
CALL = [("write_file", {"path": "a"})]
HEADERS = [
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{}<|constrain|>json<|message|>",
    " to=functions.{}<|channel|>commentary json<|message|>",
    " to=functions.{}<|channel|>commentary<|message|>",
    "<|channel|>analysis to=functions.{} code<|message|>",
]
HEADER = HEADERS[0].format("write_file")


def heard(reply, prompt="<|start|>assistant", reason="stop", tools=TOOLS):
    whole, by_character = (
        read(dialect("harmony").parser(prompt, tools, bool(tools)), pieces, reason)
        for pieces in ([reply], reply)
    )
    assert whole == by_character
    return whole[0], whole[1], decoded(whole[2])


@pytest.mark.parametrize("header", HEADERS)
def test_a_call_in_each_of_its_headers(header):
    reply = THOUGHT + PREAMBLE + header.format("write_file") + ARGUMENTS
    assert heard(reply) == ("Hm.", "Saving.", CALL)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}{FINAL}2 to=2 < 3\n", ("Hm.", "2 to=2 < 3\n", [])),
        (f"{THOUGHT * 2}{PREAMBLE}{FINAL}Done.", ("Hm.\n\nHm.", "Saving.\n\nDone.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"<|channel|>commentary to=assistant{THOUGHT}{FINAL}A", ("Hm.", "A", [])),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}A", ("Hm.", "A", [])),
        (f"{THOUGHT}<|channel|>final It is 4.", ("Hm.", "It is 4.", [])),
        ("No header.", ("", "No header.", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        (f"<|channel|>commentary to=write_file<|message|>{ARGUMENTS}", ("", "", CALL)),
        (f"{HEADER}{ARGUMENTS}{NEXT}{HEADER}{ARGUMENTS}", ("", "", CALL * 2)),
        (HEADERS[0].format("clock.now"), ("", "", [("clock.now", {})])),
        (HEADERS[0].format("other") + "{}", ("", "", [("other", {})])),
        (HEADER + '{"path": a}', ("", '{"path": a}', [])),
    ],
)
def test_other_replies(reply, expected):
    assert heard(reply) == expected


def test_a_reply_that_is_cut_off_shows_no_header_and_makes_no_call():
    tokens = re.findall(r"<\|\w+\|>| ?\w+|.", THOUGHT + HEADER + ARGUMENTS)
    for count in range(len(tokens)):
        reasoning, content, calls = heard("".join(tokens[:count]), reason="length")
        assert "Hm.".startswith(reasoning)
        assert ARGUMENTS.startswith(content)
        assert not calls


def test_without_tools_there_is_no_call():
    assert heard(HEADER + ARGUMENTS, tools=()) == (ARGUMENTS, "", [])


def test_a_begun_answer_goes_on():
    assert heard(" is 4.", f"<|start|>assistant{FINAL}It") == ("", " is 4.", [])


def test_long_arguments_stream():
    parts = dialect("harmony").parser("", TOOLS).push(HEADER + '{"text": "' + "a" * 1000)
    assert sum(len(part.text) for part in parts if isinstance(part, CallArguments)) > 1000


def test_any_reply_reads_the_same_however_it_is_cut():
    draw = random.Random(0)
    pieces = re.findall(r"<\|\w+\|>|[^<]+", THOUGHT + PREAMBLE + "".join(HEADERS) + FINAL)
    pieces += [HEADER, ARGUMENTS, "<|call|>", "<|", '{"', "\n", "to=", "x"]
    for _ in range(300):
        heard(
            "".join(draw.choices(pieces, k=draw.randint(1, 12))),
            reason=draw.choice(["stop", "length"]),
        )


def test_prompts_match_the_template_wherever_it_has_a_form():
    answer = {"role": "assistant", "content": "Done.", "reasoning_content": "So."}
    turn = conversation(CALL)
    for messages in turn + turn[1:], [*turn, answer, QUESTION], [*turn, answer, *turn]:
        assert render(NAME, messages) == render_in_transformers(NAME, messages)


def test_what_the_template_refuses_or_drops_is_kept():
    prompt = render(NAME, conversation([*CALL, ("clock.now", {})], "Saving."))
    assert prompt.endswith(
        f"Save it.{NEXT}{THOUGHT}{PREAMBLE}"
        ' to=functions.write_file<|channel|>commentary json<|message|>{"path": "a"}<|call|>'
        "<|start|>assistant to=functions.clock.now<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.write_file to=assistant<|channel|>commentary<|message|>"of id0"<|end|>'
        f'<|start|>functions.clock.now to=assistant<|channel|>commentary<|message|>"of id1"{NEXT}'
    )


def test_tools_that_the_template_fails_on():
    tool = Tool("roll", "", {"properties": {"sides": {"enum": [6, 20], "default": 6}}})
    assert "sides?: any, // default: 6" in template(NAME).render([QUESTION], [tool])


def test_grammars():
    model, tools = test_grammar.model("harmony"), test_grammar.TOOLS
    drawn, forced = json.dumps(test_grammar.DRAWN), {"tools": tools, "forced": True}
    for header in HEADERS:
        assert model.allows(THOUGHT + header.format("draw") + drawn, **forced)
    header = HEADERS[0].format("draw")
    for text in THOUGHT, f"{FINAL}No.", header + "{}", HEADER + drawn:
        assert not model.allows(text, **forced)
    assert model.allows(THOUGHT + PREAMBLE + header + drawn, tools=tools)
    assert model.allows(f"{THOUGHT}{FINAL}No.", tools=tools)
    assert not model.allows(PREAMBLE + header + "{}", tools=tools)
    for seed in range(4):
        reply = model.generate(seed, **forced)
        content, calls = test_grammar.checked_calls(dialect("harmony"), "", reply)
        assert (content, len(calls)) == ("", 1)
        reply = model.generate(seed, schema=test_grammar.Point.model_json_schema())
        test_grammar.Point.model_validate_json(heard(reply)[1])
