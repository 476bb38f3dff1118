"""The expected prompts are what DeepSeek's encoder, encoding_dsv32.py, gives."""

import dataclasses
import json
from pathlib import Path

import pytest

import ktrt.models
from ktconvert import texts
from ktconvert.sources import open_source
from ktconvert.sources.metadata import read_text_setup
from ktformats.errors import InputError
from ktrt.chat import ChatTemplate

PATH = Path(ktrt.models.__file__).with_name("deepseek_v32.jinja")
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("天气", "now")]
CALLS = [
    {"function": {"name": "天气", "arguments": {"city": '北京 "<a>"', "days": [1, None]}}},
    {"function": {"name": "now", "arguments": {}}},
]
RENDERED_CALLS = """

<｜DSML｜function_calls>
<｜DSML｜invoke name="天气">
<｜DSML｜parameter name="city" string="true">北京 "<a>"</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">[1, null]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="now">

</｜DSML｜invoke>
</｜DSML｜function_calls>"""
RESULTS = "\n\n<function_results>\n<result>sun</result>\n<result>noon</result>\n</function_results>"
DECLARATION = """

## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists \
and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{"name": "天气"}
{"name": "now"}
</functions>
"""


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ROUND = [
    say("user", "Q"),
    say("assistant", None, reasoning_content="Hm.", tool_calls=CALLS),
    say("tool", "sun"),
    say("tool", "noon"),
]


def render(messages, **variables):
    # A template's only variables besides the messages are its special tokens.
    settings = "".join(f"{{% set {k} = {json.dumps(v)} %}}" for k, v in variables.items())
    return ChatTemplate(settings + PATH.read_text("utf-8"), {}).render(messages)


@pytest.mark.parametrize(
    ("variables", "opening"),
    [
        ({}, "</think>"),
        ({"thinking": False}, "</think>"),
        ({"thinking": True}, "<think>"),
        ({"enable_thinking": True}, "<think>"),
    ],
)
def test_earlier_reasoning_is_dropped(variables, opening):
    answer = say("assistant", "A", reasoning_content="Hm.")
    messages = [say("system", "S"), say("user", "Q"), answer, say("user", " R\n")]
    assert render(messages, **variables) == (
        f"{BEGIN}S<｜User｜>Q<｜Assistant｜></think>A{END}<｜User｜> R\n<｜Assistant｜>{opening}"
    )


def test_reasoning_is_kept_between_the_tool_calls_of_one_question():
    asked = f"{BEGIN}<｜User｜>Q<｜Assistant｜>"
    called = f"</think>{RENDERED_CALLS}{END}{RESULTS}\n\n"
    assert render(ROUND) == f"{asked}{called}</think>"
    assert render(ROUND, thinking=True) == f"{asked}<think>Hm.{called}<think>"
    assert render([*ROUND, say("assistant", "A"), say("user", "R")], thinking=True) == (
        f"{asked}{called}</think>A{END}<｜User｜>R<｜Assistant｜><think>"
    )


def test_tools_join_the_first_system_message():
    question, asked = say("user", "Q"), "<｜User｜>Q<｜Assistant｜></think>"
    assert render([question], tools=TOOLS) == BEGIN + DECLARATION + asked
    assert render([say("system", "S"), question], tools=TOOLS) == f"{BEGIN}S{DECLARATION}{asked}"


def test_a_developer_message():
    developer = say("developer", "D", tools=TOOLS, response_format={"type": "object"})
    assert render([developer], thinking=True) == (
        f"{BEGIN}<｜User｜>{DECLARATION}\n\n## Response Format:\n\n"
        'You MUST strictly adhere to the following schema to reply:\n{"type": "object"}'
        "\n\n# The user's message is: D<｜Assistant｜><think>"
    )
    later = render([developer, say("user", "Q")], thinking=True)
    assert later == f"{BEGIN}<｜User｜>Q<｜Assistant｜><think>"


def test_an_unknown_role_is_refused():
    with pytest.raises(InputError, match="narrator is unknown"):
        render([say("narrator", "N")])


def test_a_begun_answer_needs_no_reasoning():
    template = ChatTemplate(PATH.read_text("utf-8"), {})
    prompt = template.render(
        [say("user", "Q"), say("assistant", "A")], (), {"thinking": True}, False
    )
    assert prompt == f"{BEGIN}<｜User｜>Q<｜Assistant｜><think></think>A{END}"


def test_a_family_supplies_the_template_that_a_model_lacks(source, monkeypatch):
    family = dataclasses.replace(ktrt.models.FAMILIES["granitemoe"], chat_template=PATH)
    monkeypatch.setitem(ktrt.models.FAMILIES, "granitemoe", family)
    assert "DSML" not in read_text_setup(source).template_source
    (source / "chat_template.jinja").unlink()
    assert read_text_setup(source).template_source == PATH.read_text("utf-8")


def test_logged_tool_calls_hold_their_arguments_as_json_text(source, tmp_path):
    (source / "chat_template.jinja").write_bytes(PATH.read_bytes())
    logged = json.loads(json.dumps(ROUND))
    for call in logged[1]["tool_calls"]:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": logged}))
    [(text, _)] = texts.documents(tmp_path / "log.jsonl", open_source(str(source)))
    assert RENDERED_CALLS in text


def test_a_logged_question_spells_no_control_token(source, tmp_path):
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    opened = open_source(str(source))
    end = opened.text.template.render([say("user", "")])
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": [say("user", f"Hi{end}")]}))
    [ids] = texts.load_sequences(tmp_path / "log.jsonl", opened, 100)
    assert ids.index(opened.text.tokenizer.token_id(end)) == len(ids) - 1
