"""Gemma 4's dialect, which mends what its template does to ordinary conversations with tools."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ktrt.chat.dialect import Declaration, Dialect, Fill
from ktrt.chat.turns import Message

# It carries a place through the template, and is taken out afterwards. No sender knows it.
_TAG = str(10**17 + secrets.randbelow(9 * 10**17))
_TAGGED = re.compile(rf"(<\|tool_call>call:)?{_TAG}(\d*);")
# The template takes a parameter with one of these names for a keyword, and leaves it out.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
# It leaves the model's turn open where another's follows a call or a result.
_LEFT_OPEN = re.compile(r"(?:(<tool_response\|>)|<\|tool_response>)(?=<\|turn>)")


class Gemma(Dialect):
    def prompt(
        self,
        fill: Fill,
        messages: Sequence[Message],
        tools: Sequence[Declaration],
        opens_turn: bool,
    ) -> str:
        """The template would put a message's text after its calls' results, and end the turn there.

        So that text goes in afterwards, before the first call, where the model wrote it.
        """
        texts: dict[str, str] = {}
        given = list(messages)
        for place, message in enumerate(messages):
            if (calls := message.get("tool_calls")) and isinstance(message.get("content"), str):
                texts[str(place)] = message["content"].strip()
                function = calls[0]["function"]
                first = {
                    **calls[0],
                    "function": {**function, "name": f"{_TAG}{place};{function['name']}"},
                }
                given[place] = {**message, "content": "", "tool_calls": [first, *calls[1:]]}
        prompt = fill(given, [_with_tagged_keys(tool) for tool in tools], opens_turn)
        prompt = _TAGGED.sub(lambda at: texts.get(at[2], "") + at[1] if at[1] else "", prompt)
        return _LEFT_OPEN.sub(r"\1<turn|>\n", prompt)


def _with_tagged_keys(value: Any, are_names: bool = False) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        f"{key}{_TAG};" if are_names and key in _KEYWORDS else key: _with_tagged_keys(
            child, key == "properties" and not are_names
        )
        for key, child in value.items()
    }
