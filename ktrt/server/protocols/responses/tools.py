"""The tools of OpenAI's responses, each as a function that any model can call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.chat import Tool, json_values
from ktrt.chat.messages import ToolName
from ktrt.chat.tools import MAX_NAME_LENGTH, NO_PARAMETERS
from ktrt.server.protocols.tools import Description, Function, ObjectSchema
from ktrt.validation import RequestModel, Tagged, UnknownType

_Item = Literal["function_call", "custom_tool_call", "tool_search_call"]

SEARCH = "tool_search"
_USUAL_NAMESPACE = "functions"
INPUT = "input"
_TEXT_SCHEMA = {
    "type": "object",
    "properties": {INPUT: {"type": "string", "description": "The tool's whole input, as text"}},
    "required": [INPUT],
}


class _Function(Function):
    type: Literal["function"]


class _InputFormat(RequestModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = "lark"
    definition: Description = ""


class _Custom(RequestModel):
    """Its input is free text. A model knows only calls with arguments, so the text becomes one."""

    advisory = "allowed_callers async"

    type: Literal["custom"]
    name: ToolName
    description: Description = ""
    format: _InputFormat | None = None
    defer_loading: bool = False

    def tool(self) -> Tool:
        description = f'{self.description}\n\nPass that text as the argument "{INPUT}".'
        if self.format and self.format.definition:
            syntax, definition = self.format.syntax, self.format.definition.strip()
            description += f" It must fit this {syntax} grammar:\n{definition}"
        return Tool(self.name, description.lstrip(), _TEXT_SCHEMA)


class _Namespace(RequestModel):
    type: Literal["namespace"]
    name: ToolName
    description: Description = ""
    tools: list[Annotated[_Function | _Custom | UnknownType, Tagged]]


class _Search(RequestModel):
    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: Description = ""
    parameters: ObjectSchema = Field(default_factory=NO_PARAMETERS.copy)

    def ignored(self) -> Iterator[str]:
        return super().ignored() if self.execution == "client" else iter([self.type])


AnyTool = Annotated[_Function | _Custom | _Namespace | _Search | UnknownType, Tagged]


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    item: _Item
    name: str
    namespace: str | None = None


class ToolRegistry:
    """The tools of one request, by the names that the model calls them."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self.tools: list[Tool] = []
        self._callees: dict[str, Callee] = {}
        self._searches = False
        self.add(tools)

    def add(self, given: Sequence[AnyTool], late: bool = False) -> list[Tool]:
        """Returns them as functions. A message declares those that come `late`."""
        self._searches |= any(isinstance(t, _Search) and t.execution == "client" for t in given)
        added = list(self._functions(given))
        for tool, callee in added:
            if not (late and tool.name in self._callees):
                self.tools.append(replace(tool, deferred=True) if late else tool)
                self._callees[tool.name] = callee
        return [tool for tool, _ in added]

    def callee(self, name: str) -> Callee:
        """Models often leave out the namespace, or put the usual one in front."""
        for spelling in name, name.removeprefix(f"{_USUAL_NAMESPACE}."):
            if spelling in self._callees:
                return self._callees[spelling]
        fitting = [callee for callee in self._callees.values() if callee.name == name]
        return fitting[0] if len(fitting) == 1 else Callee("function_call", name)

    def _functions(
        self, given: Sequence[AnyTool], namespace: _Namespace | None = None
    ) -> Iterator[tuple[Tool, Callee]]:
        space, about = (namespace.name, namespace.description) if namespace else (None, "")
        for each in given:
            match each:
                case _Namespace():
                    yield from self._functions(each.tools, each)
                case _Search(execution="client"):
                    tool = Tool(SEARCH, each.description, each.parameters)
                    yield tool, Callee("tool_search_call", SEARCH)
                case _Function() | _Custom():
                    tool = replace(
                        each.tool(),
                        name=full_name(each.name, space),
                        deferred=each.defer_loading and self._searches,
                    )
                    if about and not tool.deferred:  # Once is enough.
                        tool = replace(tool, description=f"{space}: {about}\n\n{tool.description}")
                        about = ""
                    item: _Item = "custom_tool_call" if each.type == "custom" else "function_call"
                    yield tool, Callee(item, each.name, space)


def full_name(name: str, namespace: str | None) -> str:
    full = name if namespace in (None, "", _USUAL_NAMESPACE) else f"{namespace}.{name}"
    if len(full) > MAX_NAME_LENGTH:
        raise InputError(
            f"With its namespace, the name {name} has over {MAX_NAME_LENGTH} characters.", "tools"
        )
    return full


def custom_input(arguments: str) -> str:
    """Arguments of another shape go as they are, and the tool will say what is wrong with them."""
    match given := json_values.load_or(arguments, None):
        case {"input": str(text)}:
            return text
        case dict() if len(given) == 1 and isinstance(text := next(iter(given.values())), str):
            return text
    return arguments
