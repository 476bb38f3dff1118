"""The parts of a message that are not text, and what a model that cannot read them is told."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ktformats.errors import InputError

_NOUNS = {"image": "an image", "audio": "audio", "video": "a video"}


@dataclass(frozen=True, repr=False)
class ImagePart:
    """An image in a message, not yet looked at."""

    url: str
    field: str  # Its place in the request.
    low_detail: bool = False
    earlier: bool = False  # Whether a later message was joined to its own.


@dataclass(frozen=True)
class Attachment:
    """What no model here can read, such as a PDF or a sound."""

    type: str  # As the request names it.
    field: str
    earlier: bool = False


ContentPart = str | ImagePart | Attachment


def joined_parts(parts: Iterable[ContentPart]) -> str | list[ContentPart]:
    """Neighbouring texts are joined with newlines. With nothing else, the result is one text."""
    joined: list[Any] = []
    for are_texts, group in groupby(parts, lambda part: isinstance(part, str)):
        run: list[Any] = list(group)
        joined += ["\n".join(run)] if are_texts else run
    return "".join(joined) if all(isinstance(part, str) for part in joined) else joined


def readable(messages: Sequence[Mapping[str, Any]], has_vision: bool) -> list[Mapping[str, Any]]:
    """Puts a placeholder in place of each part that the model cannot read.

    An agent sends its history again and again, so a refusal would end its conversation for good.
    Only a part of the user's latest question is refused, since any answer would be a guess.
    """
    roles = [message["role"] for message in messages]
    question = max((at for at, role in enumerate(roles) if role != "system"), default=0)
    # Agents pass a tool's images on in a user's message, after its result.
    is_asked = roles[question] == "user" and roles[question - 1 : question] != ["tool"]
    shown = list(messages)
    for at, message in enumerate(messages):
        if isinstance(parts := message["content"], list):
            asked = is_asked and at == question
            content = joined_parts(_readable(part, roles[at], has_vision, asked) for part in parts)
            shown[at] = {**message, "content": content}
    return shown


def _readable(part: ContentPart, role: str, has_vision: bool, asked: bool) -> ContentPart:
    if isinstance(part, str):
        return part
    field = part.field
    if isinstance(part, ImagePart) and has_vision:
        if role in ("user", "tool"):
            return part
        raise InputError(f"The image at {field} must be in a user's or a tool's message.", field)
    kind = "image" if isinstance(part, ImagePart) else part.type
    noun = next((noun for word, noun in _NOUNS.items() if word in kind), "a file")
    if part.earlier or not asked:
        return f"[Left out: {noun}, which this model cannot read.]"
    if isinstance(part, ImagePart):
        raise InputError(
            f"This model reads only text, and {field} is an image. "
            "Remove it, or serve a model that takes images, such as GLM-OCR.",
            field,
        )
    raise InputError(f"{field} is neither text nor an inline image. Send its text instead.", field)
