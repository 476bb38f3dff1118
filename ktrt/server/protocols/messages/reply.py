"""The reply of Anthropic's messages."""

import itertools
import json
import uuid
from typing import Any

from ktrt.chat import Part, json_values
from ktrt.server.errors import ApiError
from ktrt.server.reply import Block, BlockReply, ReplyContext, named_event, text_event

_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_PINGS_IN_A_ROW = 16
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, context: ReplyContext) -> None:
        super().__init__(context)
        self._max_tokens = context.options.max_tokens
        self._started = False
        self._heartbeats = itertools.count(1)
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": context.model_name,
        }

    def whole(self) -> dict[str, Any]:
        kept, ending = [_as_text(b) if _is_broken(b) else b for b in self._blocks], self._ending()
        if ending["stop_reason"] == "tool_use" and not any(block.call for block in kept):
            ending["stop_reason"] = "end_turn"
        content = [_content_block(block, block.text) for block in kept]
        return {**self._header, "content": content, **ending, **self._figures()}

    def heartbeat(self) -> str:
        """Claude Code takes no notice of pings, and hangs up after ten minutes of nothing else."""
        events = self._start() + named_event({"type": "ping"})
        if next(self._heartbeats) % _PINGS_IN_A_ROW:
            return events
        if self._blocks:
            return events + self._delta("")
        unfinished = {"stop_reason": None, "stop_sequence": None}
        delta = {"type": "message_delta", "delta": unfinished, "usage": self._usage()}
        return events + named_event(delta)

    def step(self, index: int, parts: list[Part]) -> str:
        return self._start() + super().step(index, parts)

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._ending(), **self._figures()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return named_event(error.anthropic_body())

    def _start(self) -> str:
        """Starts the message as late as can be, since that event reports the cached tokens."""
        if self._started:
            return ""
        self._started = True
        unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._header, **unfinished, "usage": self._usage()}
        return named_event({"type": "message_start", "message": message})

    def _figures(self) -> dict[str, Any]:
        return {"usage": self._usage(), "timings": self.timings().reported()}

    def _open_block(self, at: int) -> str:
        block = self._blocks[at]
        kind, name = _DELTAS[block.kind]
        self._delta = text_event(lambda text: _delta_event(at, {"type": kind, name: text}))
        empty = _content_block(block, "")
        return named_event({"type": "content_block_start", "index": at, "content_block": empty})

    def _fill_block(self, at: int, text: str) -> str:
        return self._delta(text)

    def _close_block(self, at: int) -> str:
        stop = named_event({"type": "content_block_stop", "index": at})
        if self._blocks[at].kind != "reasoning":
            return stop
        return _delta_event(at, {"type": "signature_delta", "signature": _SIGNATURE}) + stop

    def _ending(self) -> dict[str, str | None]:
        generation = self._generation
        if generation.finish_reason == "length":
            usual = generation.request.sampling.max_new_tokens
            limit = usual if self._max_tokens is None else self._max_tokens
            as_asked = len(generation.tokens) == limit
            reason = "max_tokens" if as_asked else "model_context_window_exceeded"
        elif generation.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if generation.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": generation.stop_string}

    def _usage(self) -> dict[str, int]:
        request = self._generation.request
        return {
            "input_tokens": len(request.prompt) - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._generation.tokens),
        }


def _delta_event(at: int, delta: dict[str, str]) -> str:
    return named_event({"type": "content_block_delta", "index": at, "delta": delta})


def _content_block(block: Block, text: str) -> dict[str, Any]:
    if call := block.call:
        arguments = json.loads(text or "{}")
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _is_broken(block: Block) -> bool:
    return bool(block.call) and not isinstance(json_values.load_or(block.text, None), dict)


def _as_text(block: Block) -> Block:
    """This API has no place for arguments that are not JSON, and empty ones could be run."""
    return Block("content", texts=[f"{block.call and block.call.name} ", *block.texts])
