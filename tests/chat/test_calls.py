"""Calls with the slips that vLLM's and SGLang's parsers allow for, and calls in reasoning."""

import pytest

from chat.real_templates import DIALECTS, TOOLS, WRITE, decoded, dialect, read
from ktrt.chat import Dialect, Reasoning, Tool

BOTH = {"path": "a", "mode": 7}
CALL = ("write_file", BOTH)
TAGGED = ["qwen3-coder", "deepseek-v3.2", "minimax-m2", "glm-4.5", "glm-4.7"]
NESTED = ["qwen3-coder", "deepseek-v3", "deepseek-v3.1", "deepseek-v3.2", "kimi-k2", "minimax-m2"]
WITH_TRIGGER = [name for name in DIALECTS if name != "llama-3"]
JSON_CALL = '{"name": "write_file", "arguments": {"path": "a", "mode": 7}}'


def written(name, *arguments):
    return dialect(name).syntax.write([{"name": "write_file", "arguments": a} for a in arguments])


def heard(name, reply, prompt="", reason="stop", tools=TOOLS):
    """The reply's reasoning, content and calls, which are the same wherever it is split."""
    thinking = Dialect(name, dialect(name).syntax, reasons=True)
    splits = [[reply], reply, *([reply[:at], reply[at:]] for at in range(1, len(reply), 11))]
    first, *others = (read(thinking.parser(prompt, tools), pieces, reason) for pieces in splits)
    assert all(other == first for other in others)
    return first[0], first[1], decoded(first[2])


@pytest.mark.parametrize("name", NESTED)
def test_a_call_without_its_trigger(name):
    bare = written(name, BOTH).replace(dialect(name).syntax.trigger, "")
    assert heard(name, "Saving.\n" + bare) == ("", "Saving.", [CALL])
    for text in bare.replace("write_file", "other"), f"Use {dialect(name).syntax.inner_trigger}.":
        assert heard(name, text) == ("", text, [])


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("missing", range(4))
def test_any_value_may_lack_its_closing_tag(name, missing):
    syntax = dialect(name).syntax
    closer = syntax.tags.padding + syntax.tags.value_close
    pieces = written(name, BOTH, BOTH).split(closer)
    reply = closer.join(pieces[: missing + 1]) + closer.join(pieces[missing + 1 :])
    assert heard(name, reply) == ("", "", [CALL, CALL])


@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_any_closer_of_a_call_may_be_missing_or_repeated(name):
    for closer in dialect(name).syntax.closers:
        for times in 0, 2:
            before, _, after = written(name, BOTH).rpartition(closer)
            assert heard(name, before + closer * times + after) == ("", "", [CALL])


@pytest.mark.parametrize("name", TAGGED)
def test_a_call_that_ends_with_a_value_is_whole_only_if_the_model_stopped(name):
    closer = dialect(name).syntax.tags.value_close
    reply, short = (written(name, a).rpartition(closer)[0] + closer for a in (BOTH, {"mode": 7}))
    assert heard(name, reply) == ("", "", [CALL])
    assert heard(name, reply, reason="length") == ("", reply, [])
    assert heard(name, short) == ("", short, [])  # It lacks what the schema requires.


@pytest.mark.parametrize("name", DIALECTS)
def test_markup_in_a_value_stays_there(name):
    syntax = dialect(name).syntax
    quoted = written(name, {"path": "b", "unknown": "c"}).replace("write_file", "other")
    if syntax.tags:
        quoted = quoted.replace(syntax.tags.value_close, "")
    quoted = quoted.replace('<|"|>', "")  # Gemma's strings have no way to hold their delimiter.
    arguments = {"path": "a", "text": f"<think></think>\n{quoted}\n{quoted}\n<parameters>"}
    assert heard(name, written(name, arguments)) == ("", "", [("write_file", arguments)])


def test_a_parameter_that_is_only_mentioned_does_not_start():
    arguments = {"text": "Set <parameter=mode> first."}
    assert heard("qwen3-coder", written("qwen3-coder", arguments))[2] == [("write_file", arguments)]


@pytest.mark.parametrize(
    ("name", "reply", "calls"),
    [
        (
            "minimax-m2",
            "<invoke name='write_file'><parameter name='path'>a</parameter>"
            "<parameter name=mode>7</parameter></invoke>",
            [CALL],
        ),
        (
            "deepseek-v3.2",
            '<｜DSML｜invoke name="write_file">\n{"path": "a", "mode": 7}\n</｜DSML｜invoke>',
            [CALL],
        ),
        (
            "deepseek-v3.2",
            '<｜DSML｜invoke name="write_file"><｜DSML｜parameter name="mode">7'
            "</｜DSML｜parameter></｜DSML｜invoke>",
            [("write_file", {"mode": 7})],
        ),
        (
            "kimi-k2",
            "<|tool_call_begin|> clock.now:0 <|tool_call_argument_begin|> <|tool_call_end|>",
            [("clock.now", {})],
        ),
        ("qwen3-coder", f"<tool_call>\n{JSON_CALL}\n</tool_call>", [CALL]),
        ("glm-4.7", f"<tool_call>{JSON_CALL}</tool_call>", [CALL]),
        ("hermes", f"<tool_call>[{JSON_CALL}, {JSON_CALL}]</tool_call>", [CALL] * 2),
        ("hermes", f"<tool_call>{JSON_CALL}\n{JSON_CALL}}}</tool_call>", [CALL] * 2),
        ("hermes", f"<tool_call>{JSON_CALL[:-1]}\n</tool_call>", [CALL]),
        ("granite-3", f"<|tool_call|>{JSON_CALL}", [CALL]),
        ("llama-3", f"{JSON_CALL}; {JSON_CALL}", [CALL] * 2),
    ],
)
def test_other_spellings(name, reply, calls):
    assert heard(name, reply) == ("", "", calls)


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("after", [", then stop", "```sh\nls\n```", '{"a": 1}'])
def test_text_after_a_call_is_kept(name, after):
    assert heard(name, f"{written(name, BOTH)}\n{after}") == ("", after, [CALL])


def test_prose_about_glms_tags_is_no_call():
    text = "Put it between <tool_call> and </tool_call>."
    assert heard("glm-4.7", text) == ("", text, [])


@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_a_call_in_reasoning_counts_only_if_nothing_follows(name):
    draft, call = written(name, {"path": "draft"}), written(name, BOTH)
    thought = f"Hm.\n{draft}\nNo."
    for reply, expected in [
        (f"Hm.\n{call}", ("Hm.", "", [CALL])),
        (f"Hm.\n{call}\n{call}\n</think>\n\n", ("Hm.", "", [CALL] * 2)),
        (f"Hm.\n{call}Yes.</think>", ("Hm.\nYes.", "", [CALL])),
        (f"{thought}\n{call}", (thought, "", [CALL])),
        (f"{thought}</think>\n{call}", (thought, "", [CALL])),
        (f"Hm.\n{draft}</think>Done.", (f"Hm.\n{draft}", "Done.", [])),
    ]:
        assert heard(name, reply, "<think>") == expected
    assert heard(name, f"Hm.\n{call}", "<think>", "length") == (f"Hm.\n{call}", "", [])


@pytest.mark.parametrize("name", WITH_TRIGGER)
def test_an_abandoned_draft_does_not_swallow_the_answer(name):
    thought = "Hm. " + written(name, {"text": "draft"}).partition("draft")[0] + "no"
    assert heard(name, f"{thought}</think>Done.", "<think>") == (thought, "Done.", [])
    reply = f"{thought}</think>{written(name, BOTH)}"
    assert heard(name, reply, "<think>") == (thought, "", [CALL])


@pytest.mark.parametrize("name", TAGGED)
def test_a_long_call_in_open_reasoning_may_quote_the_end_of_reasoning(name):
    arguments = {"path": "a", "text": "</think>" + "x" * 600}
    expected = ("Hm.", "", [("write_file", arguments)])
    assert heard(name, "Hm." + written(name, arguments), "<think>") == expected


def test_reasoning_streams_on_after_a_draft():
    thought = written("glm-4.7", BOTH) + " On" * 200
    assert dialect("glm-4.7").parser("<think>", TOOLS).push(thought) == [Reasoning(thought)]


def test_a_strict_tool_is_called_only_where_its_grammar_applied():
    strict = [Tool("write_file", "", WRITE, strict=True)]
    arguments = {"text": "a\n<parameter=mode>\n7"}
    reply = written("qwen3-coder", arguments)
    assert heard("qwen3-coder", reply, tools=strict)[2] == [("write_file", arguments)]
    assert heard("qwen3-coder", reply.removeprefix("<tool_call>"), tools=strict)[2] == []
    assert heard("hermes", written("hermes", BOTH), "<think>", tools=strict)[2] == []
