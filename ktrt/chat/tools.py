"""The functions that a request offers to the model."""

import re
from dataclasses import dataclass
from typing import Any

from ktrt.chat import json_values

MAX_NAME_LENGTH = 128
# Wider than OpenAI's rule, as MCP servers' names are, yet safe inside every family's markup.
NAME_CHARACTERS = re.compile(r"[\w.:/-]*")
NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON schema of an object.
    strict: bool = False  # The client wants calls held to the schema even when none is forced.
    # A message declares it, once it is needed. In the list of tools it would change the prompt's
    # start, and so defeat the prefix cache.
    deferred: bool = False

    def declaration(self) -> dict[str, Any]:
        """Gives the tool in OpenAI's chat form, which is also what templates take."""
        described = {"description": self.description} if self.description else {}
        function = {"name": self.name, **described, "parameters": self.parameters}
        return {"type": "function", "function": function}


def is_tool_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME_LENGTH and NAME_CHARACTERS.fullmatch(name) is not None


def call_message(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """An earlier call, as templates take it in a message's `tool_calls`."""
    function = {"name": name, "arguments": _as_object(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(arguments, dict):
        json_values.require_json(arguments, "messages")
        return arguments
    if isinstance(loaded := json_values.load_or(arguments.strip() or "{}", None), dict):
        return loaded
    # Agents send back calls that were cut off. A refusal would end the conversation for good.
    return {"invalid_json": arguments}
