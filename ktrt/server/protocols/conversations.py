"""Gathers another API's blocks or items into messages, in the form that templates expect."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ktrt.chat.attachments import ContentPart
from ktrt.chat.tools import call_message


class History:
    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self._settled = 0  # Of the last message's parts, those that are marked as earlier.

    def add_content(self, role: str, *parts: ContentPart) -> None:
        content = self._last(role)["content"]
        if content or parts != ("",):
            content += parts

    def begin_message(self, role: str) -> None:
        """What it is joined to is an earlier turn."""
        if self.messages and self.messages[-1]["role"] == role:
            content = self.messages[-1]["content"]
            content[self._settled :] = (
                part if isinstance(part, str) else replace(part, earlier=True)
                for part in content[self._settled :]
            )
            self._settled = len(content)

    def add_reasoning(self, text: str) -> None:
        message = self._last("assistant")
        message["reasoning_content"] = message.get("reasoning_content", "") + text

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        calls = self._last("assistant").setdefault("tool_calls", [])
        calls.append(call_message(call_id, name, arguments))

    def add_result(self, call_id: str, parts: Iterable[ContentPart]) -> None:
        """Codex may send one call's result in several pieces."""
        if not self.messages or self.messages[-1].get("tool_call_id") != call_id:
            self._append({"role": "tool", "content": [], "tool_call_id": call_id})
        self.messages[-1]["content"] += parts

    def _last(self, role: str) -> dict[str, Any]:
        """Neighbours of one role are one message, as many templates demand."""
        if not self.messages or self.messages[-1]["role"] != role:
            self._append({"role": role, "content": []})
        return self.messages[-1]

    def _append(self, message: dict[str, Any]) -> None:
        self.messages.append(message)
        self._settled = 0
