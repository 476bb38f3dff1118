"""OpenAI's chat messages, and their reduction to the form that chat templates expect."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from ktformats.errors import InputError
from ktrt.chat.attachments import Attachment, ContentPart, ImagePart, joined_parts
from ktrt.chat.json_values import require_writable
from ktrt.chat.tools import MAX_NAME_LENGTH, call_message, is_tool_name
from ktrt.validation import Empty, RequestModel, Tagged, UnknownType, aliased

Detail = Literal["auto", "low", "high", "original"]


def _require_tool_name(name: str) -> str:
    if not is_tool_name(name):
        raise ValueError(f"It must be 1 to {MAX_NAME_LENGTH} letters, digits or _ - . : /")
    return name


ToolName = Annotated[str, Field(min_length=1), AfterValidator(_require_tool_name)]


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text"]  # Some clients mix the two APIs.
    text: str


class RefusalPart(RequestModel):
    type: Literal["refusal"]
    refusal: str


class ThinkingPart(RequestModel):
    advisory = "signature"

    type: Literal["thinking", "reasoning"]
    thinking: str | None = aliased("thinking", "text")


class ImageUrl(RequestModel):
    url: str
    detail: Detail = "auto"


class ImageUrlPart(RequestModel):
    type: Literal["image_url"]
    image_url: Annotated[str | ImageUrl, Tagged]
    detail: Detail = "auto"

    def image(self, field: str) -> ImagePart:
        if isinstance(given := self.image_url, str):
            return ImagePart(given, f"{field}.image_url", self.detail == "low")
        return ImagePart(given.url, f"{field}.image_url.url", given.detail == "low")


ChatPart = Annotated[TextPart | RefusalPart | ThinkingPart | ImageUrlPart | UnknownType, Tagged]


class CalledFunction(RequestModel):
    advisory = "parsed_arguments"

    name: ToolName
    arguments: Annotated[str | dict[str, Any], Tagged] = ""


class ToolCall(RequestModel):
    advisory = "index"

    type: Literal["function"] = "function"
    function: CalledFunction
    id: str


class ChatMessage(RequestModel):
    advisory = "annotations parsed refusal"

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[ChatPart] | None, Tagged] = None
    name: str | None = None
    reasoning_content: str | None = aliased("reasoning_content", "reasoning")
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    audio: Empty = None
    function_call: Empty = None

    def normal(self, field: str) -> dict[str, Any]:
        for name, is_wrong, fault in (
            ("content", self.content is None and self.role not in ("assistant", "tool"), "missing"),
            ("tool_call_id", self.role == "tool" and self.tool_call_id is None, "missing"),
            ("tool_calls", self.tool_calls and self.role != "assistant", "only for the assistant"),
        ):
            if is_wrong:
                raise InputError(f"{field}.{name} is {fault}.", f"{field}.{name}")
        given = self.content if isinstance(self.content, list) else []
        parts = [_part(part, f"{field}.content[{at}]") for at, part in enumerate(given)]
        thought = "".join(p.thinking or "" for p in given if isinstance(p, ThinkingPart)) or None
        calls = [call_message(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        text = self.content if isinstance(self.content, str) else ""
        normal = {
            "role": "system" if self.role == "developer" else self.role,
            "content": joined_parts(p for p in parts if p is not None) or text,
            "name": self.name,
            "reasoning_content": thought or self.reasoning_content,
            "tool_call_id": self.tool_call_id if self.role == "tool" else None,
            "tool_calls": calls or None,
        }
        return {key: value for key, value in normal.items() if value is not None}


ChatMessages = Annotated[list[ChatMessage], Field(min_length=1)]


def template_messages(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    """Each call's arguments become an object, and each content a text.

    A content with images or attachments becomes a list of its parts instead.
    """
    return [message.normal(f"messages[{at}]") for at, message in enumerate(messages)]


class _Chat(RequestModel):
    messages: ChatMessages


def normalize_messages(messages: object) -> list[dict[str, Any]]:
    """Checks and reduces a Python program's messages, in which a tuple or any mapping will do."""
    chat = _Chat.parse({"messages": messages}, strict=False)
    normal = template_messages(chat.messages)
    require_writable(normal, "messages")
    return normal


def _part(part: ChatPart, field: str) -> ContentPart | None:
    match part:
        case TextPart():
            return part.text
        case RefusalPart():
            return part.refusal
        case ImageUrlPart():
            return part.image(field)
        case ThinkingPart():
            return None
        case UnknownType():
            return Attachment(part.type, field)
