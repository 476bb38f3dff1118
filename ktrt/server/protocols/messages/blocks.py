"""Anthropic's tools, messages and their blocks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ktrt.chat import Tool
from ktrt.chat.attachments import Attachment, ContentPart, ImagePart
from ktrt.chat.messages import ToolName
from ktrt.chat.tools import NO_PARAMETERS
from ktrt.server.protocols.conversations import History
from ktrt.server.protocols.tools import Description, ObjectSchema, announcement
from ktrt.validation import RequestModel, Tagged, UnknownType


class CustomTool(RequestModel):
    advisory = "allowed_callers eager_input_streaming"

    type: Literal["custom"] = "custom"
    name: ToolName
    description: Description = ""
    input_schema: ObjectSchema
    input_examples: list[dict[str, Any]] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        schema = self.input_schema or NO_PARAMETERS
        schema = schema | {"examples": self.input_examples} if self.input_examples else schema
        return Tool(self.name, self.description, schema, self.strict, self.defer_loading)


AnyTool = Annotated[CustomTool | UnknownType, Tagged]


class Text(RequestModel):
    advisory = "citations"

    type: Literal["text"]
    text: str


class _Base64(RequestModel):
    advisory = "media_type"

    type: Literal["base64"]
    data: str


class _Image(RequestModel):
    type: Literal["image"]
    source: Annotated[_Base64 | UnknownType, Tagged]


class _PlainText(RequestModel):
    advisory = "media_type"

    type: Literal["text"]
    data: str


class _Blocks(RequestModel):
    type: Literal["content"]
    content: Annotated[str | list[Annotated[Text | _Image, Tagged]], Tagged]


class _Document(RequestModel):
    type: Literal["document"]
    source: Annotated[_PlainText | _Blocks | UnknownType, Tagged]
    title: str = ""
    context: str = ""


class _SearchResult(RequestModel):
    type: Literal["search_result"]
    title: str
    source: str
    content: list[Text]


class _ToolReference(RequestModel):
    type: Literal["tool_reference"]
    tool_name: str = ""
    name: str = ""


class _ToolDefinition(RequestModel):
    type: Literal["tool_definition"]
    definition: AnyTool


class _ToolChange(RequestModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_ToolReference | _ToolDefinition | UnknownType, Tagged]


_Content = Text | _Image | _Document | _SearchResult | _ToolReference | UnknownType


class _ToolResult(RequestModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | list[Annotated[_Content, Tagged]], Tagged] = ""
    is_error: bool = False


class _ToolUse(RequestModel):
    advisory = "caller"

    type: Literal["tool_use"]
    id: str
    name: ToolName
    input: dict[str, Any]


class _Thinking(RequestModel):
    advisory = "data signature"  # Only the model that wrote a redacted one can read it.

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Compaction(RequestModel):
    advisory = "encrypted_content signature"

    type: Literal["compaction"]
    content: str = ""


_Block = Annotated[
    _Content | _ToolResult | _ToolUse | _Thinking | _ToolChange | _Compaction, Tagged
]


class Message(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | list[_Block], Tagged]


class BlockReader:
    """Adds messages to a history. `tools` grows by those that they define."""

    def __init__(self, history: History, tools: list[Tool]) -> None:
        self._history = history
        self.tools = {tool.name: tool for tool in tools}

    def add(self, message: Message, place: str) -> None:
        history, role = self._history, message.role
        history.begin_message(role)
        content = message.content or ""
        if isinstance(content, str):
            history.add_content(role, content)
            return
        for at, block in enumerate(content):
            field = f"{place}.content[{at}]"
            match block:
                case _Thinking() if block.thinking:
                    history.add_reasoning(block.thinking)
                case _ToolUse():
                    history.add_call(block.id, block.name, block.input)
                case _ToolResult():
                    history.add_result(block.tool_use_id, self._result(block, field))
                case _ToolChange():
                    history.add_content(role, self._change(block))
                case _Compaction():
                    history.add_content(role, block.content)
                case _Thinking():
                    history.add_content(role, "")
                case UnknownType() if role != "user":  # Such as the trace of a hosted tool.
                    history.add_content(role, "")
                case _:
                    history.add_content(role, *self._parts(block, field))

    def _result(self, block: _ToolResult, field: str) -> list[ContentPart]:
        first, *rest = [*self._all_parts(block.content, f"{field}.content")] or [""]
        if not block.is_error:
            return [first, *rest]
        return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error: ", first, *rest]

    def _all_parts(self, content: str | list[Any], field: str) -> Iterator[ContentPart]:
        if isinstance(content, str):
            yield content
            return
        for at, block in enumerate(content):
            yield from self._parts(block, f"{field}[{at}]")

    def _parts(self, block: _Content, field: str) -> Iterator[ContentPart]:
        match block:
            case Text():
                yield block.text
            case _Image(source=_Base64(data=data)):
                yield ImagePart(f"data:;base64,{data}", f"{field}.source.data")
            case _Image():  # A model that sees refuses it, as it does any that is not inline.
                yield ImagePart("", f"{field}.source")
            case _Document(source=_PlainText(data=data)):
                yield from filter(None, [block.title, block.context, data])
            case _Document(source=_Blocks(content=content)):
                yield from filter(None, [block.title, block.context])
                yield from self._all_parts(content, f"{field}.source.content")
            case _SearchResult():
                yield from [block.title, block.source, *(each.text for each in block.content)]
            case _ToolReference():
                yield self._declared(block.tool_name or block.name)
            case _:
                yield Attachment(block.type, field)

    def _change(self, block: _ToolChange) -> str:
        match block.tool:
            case _ToolReference(name=name) if block.type == "tool_removal":
                return f"You can no longer call {name}."
            case _ToolReference(name=name):
                return self._declared(name)
            case _ToolDefinition(definition=CustomTool() as defined):
                tool = self.tools.setdefault(defined.name, replace(defined.tool(), deferred=True))
                return announcement([tool])
        return ""

    def _declared(self, name: str) -> str:
        if name not in self.tools:  # An MCP server may have gone since.
            return f"The tool {name} is not available."
        return announcement([self.tools[name]])
