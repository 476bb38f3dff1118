"""Replies as models write them: in pieces, loosely, and sometimes cut off."""

import json
import re
import sys
import tracemalloc
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat.real_templates import ARGUMENTS, DIALECTS, TOOLS, decoded, dialect, read, template
from ktrt.chat import CallArguments, Content, Reasoning, Tool, calls, scanner

HERMES = template("Qwen-Qwen3-0.6B").dialect
NOW = '{"name": "clock.now", "arguments": {}}'


def written(name, arguments, count=1):
    return dialect(name).syntax.write([{"name": "write_file", "arguments": arguments}] * count)


@pytest.mark.parametrize("name", DIALECTS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_reply_reads_the_same_however_it_is_cut(name, data):
    whole = written(name, ARGUMENTS, 2)
    fragments = [*re.findall(r"<[^<>]*>|\W", whole), "<think>", "</think>", "x" * 40, "<", "\\"]
    noise = st.lists(st.sampled_from(fragments), max_size=5).map("".join)
    start = data.draw(st.integers(0, len(whole)))
    end = start + data.draw(st.sampled_from([0, 1, 9, len(whole)]))
    text = data.draw(noise) + whole[:start] + data.draw(noise) + whole[end:] + data.draw(noise)
    prompt = data.draw(st.sampled_from(["", "<think>\n", "</think>"]))
    size = data.draw(st.integers(2, 30))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "STREAM_AFTER", data.draw(st.sampled_from([20, 512])))
        at_once, by_character, in_pieces = (
            read(dialect(name).parser(prompt, TOOLS, True), pieces)
            for pieces in ([text], text, [text[i : i + size] for i in range(0, len(text), size)])
        )
    assert at_once == by_character == in_pieces


@pytest.mark.parametrize("name", DIALECTS)
def test_a_call_cut_off_anywhere_is_whole_or_is_text(name):
    arguments = {"path": "a b", "mode": 420}
    whole = written(name, arguments)
    for length in range(len(whole)):
        _, content, found = read(dialect(name).parser("", TOOLS, True), [whole[:length]])
        assert decoded(found) == [("write_file", arguments)] if found else content == whole[:length]


@pytest.mark.parametrize("name", DIALECTS)
def test_a_long_file_streams_and_is_left_open_if_cut_off(name):
    text = 'print("é")\n' * 200
    whole = written(name, {"text": text})
    parts = dialect(name).parser("", TOOLS, True).push(whole[:1500])
    assert sum(len(part.text) for part in parts if isinstance(part, CallArguments)) > 1300

    _, content, [(_, arguments)] = read(dialect(name).parser("", TOOLS, True), [whole[:1500]])
    assert not content
    assert json.dumps({"text": text}, ensure_ascii=False).startswith(arguments)
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    found = read(dialect(name).parser("", TOOLS, True), whole)[2]
    assert decoded(found) == [("write_file", {"text": text})]


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "content"),
    [
        ("", "\n<think>\nA\n\nB\n</think>\n\nC \n", "A\n\nB", "C \n"),
        ("<think>\n", "A</think>B</think>", "A", "B</think>"),
        ("<think>\n", "<think>A</think>B", "A", "B"),
        ("<think>", "A </thi", "A </thi", ""),
        ("", "\n</think>\n\nA", "", "A"),
        ("<think>\n\n</think>\n\n", "<think>A", "", "<think>A"),
        ("", " Write <think>A</think> ", "", " Write <think>A</think> "),
        ("", " <thin", "", " <thin"),
        ("", " \n", "", " \n"),
    ],
)
def test_reasoning(prompt, reply, reasoning, content):
    for pieces in reply, [reply]:
        assert read(HERMES.parser(prompt, TOOLS, True), pieces) == (reasoning, content, [])


@pytest.mark.parametrize(
    "inside",
    [
        " is the tag.",
        '{"name": "a b", "arguments": {}}</tool_call>',
        '{"name": 1}</tool_call>',
        '{"arguments": {}}</tool_call>',
        '{"name": "f", "arguments": [1]}</tool_call>',
        '{"name": "f", "arguments": {"a": 1,}}</tool_call>',
        '{"name": "f", "arguments": {"a": NaN}}</tool_call>',
        '{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        '{"name": "f", "arguments": {\'a\': 1}}</tool_call>',
        '{"arguments": ' + "[" * 5000 + "]" * 5000 + "}",
    ],
    ids=lambda text: text[:50],
)
def test_a_malformed_call_is_text_and_the_next_is_read(inside):
    text = f"See \n<tool_call>{inside}"
    reply = f"{text}\n<tool_call>{NOW}</tool_call>\n"
    assert read(HERMES.parser("", TOOLS, True), [reply]) == ("", text, [["clock.now", "{}"]])


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments":{"mode":1},"name":"write_file"}', {"mode": 1}),
        ("hermes", '<tool_call>{"name":"write_file","arguments":"{\\"mode\\":1}"}', {"mode": 1}),
        ("hermes", '<tool_call>{"name":"write_file","arguments":{"a":"\n"}}', {"a": "\n"}),
        ("hermes", '<tool_call> { "name" : "write_file" } </tool_call>', {}),
        ("granite-3", '<tool_call>[{"name": "write_file", "arguments": {}}]', {}),
        ("granite-3", ' [\n{"name": "write_file", "arguments": {}}\n]', {}),
        (
            "qwen3-coder",
            "<tool_call><function=write_file><parameter=path>a</parameter></function>",
            {"path": "a"},
        ),
        (
            "glm-4.7",
            "<tool_call>write_file\n<arg_key>mode</arg_key> <arg_value>rw</arg_value></tool_call>",
            {"mode": "rw"},
        ),
    ],
)
def test_loose_spellings_are_read(name, reply, arguments):
    _, content, found = read(dialect(name).parser("", TOOLS, True), reply)
    assert (content, decoded(found)) == ("", [("write_file", arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "true", "true"),
        ({"type": "boolean"}, "False", False),
        ({"type": "number"}, "1e999", "1e999"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "text", "text"),
    ],
)
def test_bare_values_take_the_type_in_the_schema(schema, text, value):
    tool = Tool("f", "", {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}})
    reply = f'<minimax:tool_call><invoke name="f"><parameter name="a">{text}</parameter></invoke>'
    found = read(dialect("minimax-m2").parser("", [tool], True), [reply])[2]
    assert found == [["f", json.dumps({"a": value})]]


@pytest.mark.parametrize(
    ("name", "reply"),
    [("granite-3", '[{"name": "Ada"}]'), ("granite-3", "[a](b)"), ("llama-3", '{"name": "Ada"}')],
)
def test_a_json_answer_is_not_a_call(name, reply):
    assert read(dialect(name).parser("", TOOLS, True), reply) == ("", reply, [])


def test_calls_stay_text_when_they_are_not_asked_for():
    reply = f"<tool_call>{NOW}</tool_call>\n"
    assert read(HERMES.parser("", TOOLS, False), reply) == ("", reply, [])


def test_text_is_held_only_while_it_may_be_a_marker():
    reader = HERMES.parser("<think>", TOOLS, True)
    assert reader.push("a </th") == [Reasoning("a")]
    assert reader.push("e></think>b<tool") == [Reasoning(" </the>"), Content("b")]
    assert reader.push("_call> is") == [Content("<tool_call> is")]


def work_of(reader, pieces):
    """Counts the calls made, the bytes allocated and the characters searched."""
    work, patterns = Counter(), scanner._patterns

    def search(pattern, text, start):
        match = pattern.search(text, start)
        work["searched"] += (match.end() if match else len(text)) - max(start, 0)
        return match

    def counting(markers):
        return [SimpleNamespace(search=partial(search, each)) for each in patterns(markers)]

    def on_call(*_):
        work["calls"] += 1
        work["allocated"] += tracemalloc.get_traced_memory()[1]
        tracemalloc.clear_traces()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "_patterns", counting)
        tracemalloc.start()
        sys.setprofile(on_call)
        try:
            read(reader, pieces)
        finally:
            sys.setprofile(None)
            tracemalloc.stop()
    return work


@pytest.mark.parametrize("unit", ["<tool_call>", " ", "</parameter> ", "<"])
@pytest.mark.parametrize("size", [4, 10**6])
def test_work_is_linear(unit, size):
    def work(length):
        text = unit * (length // len(unit))
        text += "<tool_call><function=write_file><parameter=text>" + text
        pieces = [text[i : i + size] for i in range(0, len(text), size)]
        return work_of(dialect("qwen3-coder").parser("", TOOLS, True), pieces)

    work(100)  # Compiles the patterns.
    short, long = work(1000), work(8000)
    for measure in ("calls", "allocated", "searched"):
        assert long[measure] < 16 * short[measure], measure  # Linear gives 8, and quadratic 64.
