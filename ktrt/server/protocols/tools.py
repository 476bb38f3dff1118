"""What the three chat APIs' tools share."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ktformats.errors import InputError
from ktrt.chat import Tool, json_values
from ktrt.chat.messages import ToolName
from ktrt.chat.tools import NO_PARAMETERS
from ktrt.validation import RequestModel

MAX_TOOLS = 2048
MAX_TOOL_BYTES = 256 * 1024


def _require_object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    json_values.require_json(schema, "It", MAX_TOOL_BYTES)
    kind, properties = schema.get("type", "object"), schema.get("properties", {})
    if kind != "object" or not isinstance(properties, dict):
        raise ValueError("It must be the schema of an object")
    return schema


ObjectSchema = Annotated[dict[str, Any], AfterValidator(_require_object_schema)]
Description = Annotated[str, Field(max_length=MAX_TOOL_BYTES)]


class Function(RequestModel):
    advisory = "allowed_callers async output_schema"

    name: ToolName
    description: Description = ""
    parameters: ObjectSchema = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or NO_PARAMETERS, self.strict)


def distinct(tools: Iterable[Tool]) -> list[Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) != tool:
            raise InputError(f"Two tools are named {tool.name}. Rename one.", "tools")
    if len(named) > MAX_TOOLS:
        raise InputError(f"tools may hold at most {MAX_TOOLS:,} tools.", "tools")
    return list(named.values())


def announcement(tools: Sequence[Tool]) -> str:
    """Declares deferred tools, in the message that brings them in."""
    declared = (json_values.dump(tool.declaration()["function"]) for tool in tools)
    return "\n".join(["You can now also call:", *declared]) if tools else "No tool was found."
