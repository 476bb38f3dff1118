"""Replies in OpenAI's shapes, whole and as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ktrt.api import Generation
from ktrt.server.errors import ApiError

_DONE = "data: [DONE]\n\n"


def _event(payload: dict[str, Any]) -> str:
    # ASCII only, since some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


def _choices(content: dict[str, Any], finish_reason: str | None = None) -> list[dict[str, Any]]:
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]


def _usage(generation: Generation) -> dict[str, int]:
    prompt_tokens = len(generation.request.prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": prompt_tokens + generation.completion_tokens,
    }


class Reply(ABC):
    """The wire format of one reply. A stream is `opening`, any `piece`s, then `closing`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }
        # Only the text differs between pieces, so the rest is serialized once.
        marker = "<text>"
        sample = self._chunk(_choices(self._delta(marker)))
        self._before_text, _, self._after_text = sample.rpartition(json.dumps(marker))

    def whole(self, text: str, generation: Generation) -> dict[str, Any]:
        return {
            **self._header,
            "object": self.whole_object,
            "choices": _choices(self._content(text), generation.finish_reason),
            "usage": _usage(generation),
        }

    def opening(self) -> str:
        return ""

    def piece(self, text: str) -> str:
        return self._before_text + json.dumps(text) + self._after_text

    def closing(self, generation: Generation) -> str:
        finish = self._chunk(_choices(self._delta(""), generation.finish_reason))
        usage = self._chunk([], _usage(generation)) if self._include_usage else ""
        return finish + usage + _DONE

    def failure(self, error: ApiError) -> str:
        """Ends a stream in place of `closing`."""
        return _event(error.body()) + _DONE

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        chunk = {**self._header, "object": self.chunk_object, "choices": choices}
        if self._include_usage:
            chunk["usage"] = usage
        return _event(chunk)

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, text: str) -> dict[str, Any]: ...


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> str:
        return self._chunk(_choices({"delta": {"role": "assistant", "content": ""}}))

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}
