"""The items in the input of OpenAI's responses."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.chat.attachments import Attachment, ContentPart, ImagePart
from ktrt.chat.messages import Detail, RefusalPart, ToolName
from ktrt.server.protocols.conversations import History
from ktrt.server.protocols.responses.tools import INPUT, SEARCH, AnyTool, ToolRegistry, full_name
from ktrt.server.protocols.tools import announcement
from ktrt.validation import RequestModel, Tagged, UnknownType


class _Text(RequestModel):
    advisory = "annotations logprobs parsed"

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Image(RequestModel):
    advisory = "file_id"

    type: Literal["input_image"]
    image_url: str = ""
    detail: Detail = "auto"


_Part = Annotated[_Text | _Image | RefusalPart | UnknownType, Tagged]
_Content = Annotated[str | list[_Part], Tagged]


class _Item(RequestModel):
    advisory = "caller id status"


class _Message(_Item):
    advisory = "phase"

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _Reasoning(_Item):
    advisory = "encrypted_content"

    type: Literal["reasoning"]
    content: Annotated[str | list[_Text], Tagged] = ""
    summary: Annotated[str | list[_Text], Tagged] = ""


class _Call(_Item):
    call_id: str
    name: ToolName
    namespace: ToolName | None = None


class _FunctionCall(_Call):
    advisory = "parsed_arguments"

    type: Literal["function_call"]
    arguments: Annotated[str | dict[str, Any], Tagged]


class _CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class _Output(_Item):
    advisory = "name namespace"

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class _Searching(_Item):
    advisory = "execution"

    call_id: str | None = None  # A hosted search has none.


class _SearchCall(_Searching):
    type: Literal["tool_search_call"]
    arguments: Annotated[str | dict[str, Any], Tagged] = ""


class _SearchOutput(_Searching):
    type: Literal["tool_search_output"]
    tools: list[AnyTool] = Field(default_factory=list)


class _AdditionalTools(_Item):
    advisory = "role"

    type: Literal["additional_tools"]
    tools: list[AnyTool]


Item = Annotated[
    _Message
    | _Reasoning
    | _FunctionCall
    | _CustomCall
    | _Output
    | _SearchCall
    | _SearchOutput
    | _AdditionalTools
    | UnknownType,
    Tagged,
]
_STORED = ("item_reference", "compaction", "compaction_trigger")


def add_item(history: History, registry: ToolRegistry, item: Item, field: str) -> None:
    match item:
        case _Message():
            role = "system" if item.role == "developer" else item.role
            history.begin_message(role)
            history.add_content(role, *_parts(item.content, f"{field}.content"))
        case _Reasoning():
            given = item.content or item.summary
            if text := given if isinstance(given, str) else "\n".join(p.text for p in given):
                history.add_reasoning(text)
        case _FunctionCall():
            history.add_call(item.call_id, full_name(item.name, item.namespace), item.arguments)
        case _CustomCall():
            name = full_name(item.name, item.namespace)
            history.add_call(item.call_id, name, {INPUT: item.input})
        case _Output():
            history.add_result(item.call_id, _parts(item.output, f"{field}.output"))
        case _SearchCall(call_id=str(call_id)):
            history.add_call(call_id, SEARCH, item.arguments)
        case _SearchOutput(call_id=str(call_id)):
            history.add_result(call_id, [announcement(registry.add(item.tools, late=True))])
        case _AdditionalTools():
            late = bool(history.messages) and (
                len(history.messages) > 1 or history.messages[0]["role"] != "system"
            )
            if (tools := registry.add(item.tools, late)) and late:
                history.add_content("system", announcement(tools))
        case UnknownType() if item.type in _STORED:
            raise InputError(
                f"{field} refers to what only OpenAI's servers hold. "
                "Send the whole conversation, with store set to false.",
                f"{field}.type",
            )


def _parts(content: str | Sequence[_Part], field: str) -> list[ContentPart]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{field}[{at}]") for at, part in enumerate(content)]


def _part(part: _Part, field: str) -> ContentPart:
    match part:
        case _Text():
            return part.text
        case RefusalPart():
            return part.refusal
        case _Image():
            return ImagePart(part.image_url, f"{field}.image_url", part.detail == "low")
        case UnknownType():
            return Attachment(part.type, field)
