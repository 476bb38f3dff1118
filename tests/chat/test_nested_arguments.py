"""Gemma 4's and MiniMax-M3's arguments, which nest and are not JSON."""

import copy
import random
from typing import Annotated, Any, Literal

import pytest
from pydantic import Field

from chat.real_templates import QUESTION, TOOLS, conversation, decoded, dialect, read, template
from chat.test_adapter import render, render_in_transformers
from chat.test_grammar import Small, Strict, model
from ktformats.errors import InputError
from ktrt.chat import Tool

GEMMA, MINIMAX = "google-gemma-4-31B-it", "MiniMax-M3"
NAMES = {"gemma-4": GEMMA, "minimax-m3": MINIMAX}
Q, NS = '<|"|>', "]<]minimax[>["


class Leaf(Strict):
    kind: Literal["leaf"]
    label: Annotated[str, Field(max_length=4)] | None


class Tree(Strict):
    kind: Literal["tree"]
    children: Annotated[list["Tree | Leaf"], Field(max_length=2)]
    pair: tuple[Small, bool] = (0, False)
    counts: dict[str, Small] = Field(default_factory=dict)
    sizes: Annotated[list[Small], Field(min_length=2, max_length=3)] = Field(default_factory=list)


TREE = [Tool("grow", "Grows", Tree.model_json_schema(), strict=True)]


def tree(draw, depth=2):
    def leaf():
        return {"kind": "leaf", "label": draw.choice(["12", "", " a\n", "<b>", "},", None])}

    children = [tree(draw, depth - 1) if depth and draw.random() < 0.5 else leaf() for _ in "ab"]
    others = {"pair": [-1, True], "counts": draw.choice([{}, {"a": 1, "b": 2}]), "sizes": [1, 2]}
    given = {key: value for key, value in others.items() if draw.random() < 0.5}
    return {"kind": "tree", "children": children[: draw.randint(0, 2)], **given}


def heard(name, reply, tools=TOOLS, prompt=""):
    whole, by_character = (
        read(dialect(name).parser(prompt, tools), p, "stop") for p in ([reply], reply)
    )
    assert whole == by_character
    return whole[0], whole[1], decoded(whole[2])


@pytest.mark.parametrize("name", NAMES)
def test_what_the_template_writes_is_read_back_and_allowed(name):
    draw, syntax = random.Random(0), dialect(name).syntax
    for _ in range(12):
        arguments = tree(draw)
        prompt = render_in_transformers(NAMES[name], conversation([("grow", arguments)]), None)
        start, end = prompt.index(syntax.trigger), prompt.rindex(syntax.closers[-1])
        reply = prompt[start:end] + syntax.closers[-1]
        assert heard(name, reply, TREE) == ("", "", [("grow", arguments)])
        # Gemma's template prints Python's word.
        assert model(name).allows(reply.replace(":None", ":null"), tools=TREE, forced=True), reply


@pytest.mark.parametrize("name", NAMES)
def test_a_forced_call_fits_a_schema_that_refers_to_itself(name):
    writer = copy.copy(model(name))
    writer.bias = writer.bias.copy()
    writer.bias[writer.tokenizer.encode("/>")] = 4  # So that tags end, and elements close.
    for seed in range(6):
        reply = writer.generate(seed, tools=TREE, forced=True, single=True)
        [(_, arguments)] = read(dialect(name).parser("", TREE), [reply], "stop")[2]
        Tree.model_validate_json(arguments)


@pytest.mark.parametrize("name", NAMES)
def test_a_value_of_any_type(name):
    class Loose(Strict):
        value: Any

    tools = [Tool("f", "", Loose.model_json_schema())]
    for value in "text", 1.5, True, [1, "a"], {"a": {"b": [False]}}:
        reply = dialect(name).syntax.write([{"name": "f", "arguments": {"value": value}}])
        assert model(name).allows(reply, tools=tools, forced=True)
        assert heard(name, reply, tools)[2] == [("f", {"value": value})]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "minItems": 2, "maxItems": 1},
        {"type": "object", "minProperties": 1},
        {"type": "object", "required": 1},
        {"type": "nothing"},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(name, schema):
    with pytest.raises(InputError) as error:
        model(name).allows("", tools=[Tool("f", "", {"properties": {"a": schema}})], forced=True)
    assert error.value.field == "tools"


def test_endless_nesting_is_text():
    for name, reply in (
        ("gemma-4", "<|tool_call>call:f{a:" + "[" * 2000),
        ("minimax-m3", f'{NS}<tool_call>{NS}<invoke name="f">' + f"{NS}<a>" * 2000),
    ):
        assert read(dialect(name).parser("", TOOLS), [reply]) == ("", reply, [])


def test_gemmas_other_spellings():
    reply = f"""<|tool_call>call:f{{ {Q}a:b{Q}: "x\\n", 'c': None, "d": [1, ], e f:-2e3}}"""
    assert heard("gemma-4", reply)[2] == [("f", {"a:b": "x\n", "c": None, "d": [1], "e f": -2000})]
    for text in "{a:word}", "{a:1 b:2}", "{a}", f"{{a:{Q}open}}":
        reply = f"<|tool_call>call:f{text}<tool_call|>"
        assert heard("gemma-4", reply) == ("", reply, [])


def test_gemma_may_think_again_or_close_twice():
    thought = "<|channel>thought\nHm.\n<channel|>"
    assert heard("gemma-4", f"{thought}Yes.<|channel>thought\n<channel|>") == ("Hm.", "Yes.", [])
    assert heard("gemma-4", f"{thought}Yes.<channel|>") == ("Hm.", "Yes.", [])
    reply = "<|tool_call>call:f{}<tool_call|><|channel>thought\nHm.<|tool_call>call:clock.now{}"
    assert heard("gemma-4", reply) == ("Hm.", "", [("f", {}), ("clock.now", {})])


def test_gemmas_text_stays_before_its_call_and_its_turn_is_closed():
    messages = conversation([("clock.now", {})], "Looking.")
    turn = (
        "Looking.<|tool_call>call:clock.now{}<tool_call|>"
        f"<|tool_response>response:clock.now{{value:{Q}of id0{Q}}}<tool_response|>"
    )
    assert render(GEMMA, messages).endswith(f"model\n<|channel>thought\nHm.\n<channel|>{turn}")
    assert f"{turn}<turn|>\n<|turn>user\n" in render(GEMMA, [*messages, QUESTION])


def test_gemma_is_told_of_parameters_that_are_named_as_keywords():
    def declared(key):
        inner = {"type": "object", "properties": {key: {"type": "string", "description": "It"}}}
        tool = Tool("f", "Does", {"type": "object", "properties": {key: inner}})
        return template(GEMMA).render([QUESTION], [tool])

    for key in "description", "type", "properties":
        assert declared(key) == declared("ordinary").replace("ordinary", key)


def test_minimax_may_decline_to_think_before_json():
    for reply in "</mm:think>{}", "<mm:think>Hm.</mm:think>{}", "{}":
        assert model("minimax-m3").allows(reply, schema={})
        assert heard("minimax-m3", reply)[1] == "{}"
