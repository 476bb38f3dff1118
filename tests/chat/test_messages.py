"""What clients send as messages."""

import pytest

from ktformats.errors import InputError
from ktrt.chat.messages import normalize_messages


def calling(**function):
    call = {"id": "1", "type": "function", "function": {"name": "f", **function}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_newer_spellings_are_reduced():
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert normalize_messages(
        [
            {"role": "developer", "content": parts, "name": "me"},
            {"role": "assistant", "reasoning": "Hm.", "tool_calls": []},
            {"role": "tool", "content": parts, "tool_call_id": "1"},
        ]
    ) == [
        {"role": "system", "content": "a\nb", "name": "me"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm."},
        {"role": "tool", "content": "a\nb", "tool_call_id": "1"},
    ]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        ('{"a": "cut', {"invalid_json": '{"a": "cut'}),
        ('{"a": "\\ud800"}', {"invalid_json": '{"a": "\\ud800"}'}),
    ],
)
def test_arguments_become_an_object(given, expected):
    assert normalize_messages([calling(arguments=given)]) == [
        calling(arguments=expected) | {"content": ""}
    ]


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"role": "tool", "content": "a"}, "tool_call_id"),
        ({"role": "assistant", "reasoning": 1}, "reasoning"),
        (calling() | {"role": "user", "content": ""}, "tool_calls"),
        (calling() | {"tool_calls": [1]}, "tool_calls[0]"),
        (calling() | {"tool_calls": [{"function": {"name": "f"}}]}, "tool_calls[0].id"),
        (calling(name='f">'), "tool_calls[0].function.name"),
        (calling(arguments=1), "tool_calls[0].function.arguments"),
    ],
)
def test_a_bad_message_names_its_field(message, field):
    with pytest.raises(InputError) as error:
        normalize_messages([message])
    assert error.value.field == f"messages[0].{field}"
