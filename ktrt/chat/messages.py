"""OpenAI-style messages, checked and reduced to the form that chat templates expect."""

from collections.abc import Mapping

from ktformats.errors import InputError
from ktrt.chat.tokenizer import require_unicode

_TEMPLATE_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
_OPTIONAL_TEXT = ("name", "reasoning_content")
_UNSUPPORTED = ("tool_calls", "function_call", "audio")


def normalize_messages(messages: object) -> list[dict[str, str]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message.", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: object, field: str) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise InputError(f"{field} must be an object with a role and content.", field)
    role = message.get("role")
    if not isinstance(role, str) or role not in _TEMPLATE_ROLES:
        raise InputError(
            f"{field}.role must be one of {', '.join(_TEMPLATE_ROLES)}.", f"{field}.role"
        )
    for key in _UNSUPPORTED:
        if message.get(key):
            raise InputError(f"{field}.{key} is not supported. Remove it.", f"{field}.{key}")
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    optional = {
        key: _text(message[key], f"{field}.{key}")
        for key in _OPTIONAL_TEXT
        if message.get(key) is not None
    }
    return {
        "role": _TEMPLATE_ROLES[role],
        "content": content_text(content, f"{field}.content"),
        **optional,
    }


def content_text(content: object, field: str) -> str:
    if isinstance(content, list | tuple):
        return "\n".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))
    return _text(content, field)


def _part(part: object, field: str) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise InputError(f'{field} must have the type "text": no other kind is supported.', field)
    return _text(part.get("text"), f"{field}.text")


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{field} must be text.", field)
    require_unicode(value, field)
    return value
