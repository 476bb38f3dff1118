"""The reply of OpenAI's responses."""

import itertools
import time
import uuid
from typing import Any

from ktrt.chat import json_values
from ktrt.server.errors import ApiError
from ktrt.server.protocols.responses.tools import Callee, ToolRegistry, custom_input
from ktrt.server.reply import Block, BlockReply, ReplyContext, named_event

_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {
    "content": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class ResponsesReply(BlockReply):
    def __init__(self, context: ReplyContext, registry: ToolRegistry, echo: dict[str, Any]) -> None:
        """`echo` has the request's fields that a response repeats."""
        super().__init__(context)
        self._registry = registry
        self._id = uuid.uuid4().hex
        self._sequence = itertools.count()
        sampling = self._generation.request.sampling
        self._header = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            **echo,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self) -> dict[str, Any]:
        response = self._header | {"output": self._output(), "usage": self._usage()}
        response["timings"] = self.timings().reported()
        if self._generation.finish_reason != "length":
            return response | {"status": "completed"}
        details = {"reason": "max_output_tokens"}
        return response | {"status": "incomplete", "incomplete_details": details}

    def opening(self) -> str:
        created = self._event("response.created", response=self._header | {"status": "in_progress"})
        return created + self.heartbeat()

    def heartbeat(self) -> str:
        """Codex takes no notice of comments, and hangs up after five minutes without an event."""
        response = self._header | {"status": "in_progress"}
        return self._event("response.in_progress", response=response)

    def closing(self) -> str:
        response = self.whole()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": error.message}
        response = self._header | {"status": "failed", "error": cause, "output": self._output()}
        return self._event("response.failed", response=response)

    def _open_block(self, at: int) -> str:
        item = self._item(at, "in_progress")
        events = self._event("response.output_item.added", output_index=at, item=item)
        block = self._blocks[at]
        if not block.call:
            events += self._item_event(
                "response.content_part.added", at, part=_content_part(block, "")
            )
        return events

    def _fill_block(self, at: int, text: str) -> str:
        callee = self._callee(at)
        if callee and callee.item != "function_call":  # Its input is known only at the end.
            return ""
        return self._text_event("delta", at, delta=text)

    def _close_block(self, at: int) -> str:
        block, callee = self._blocks[at], self._callee(at)
        if callee and callee.item == "custom_tool_call":
            kind, text = "response.custom_tool_call_input", custom_input(block.text)
            events = self._item_event(f"{kind}.delta", at, delta=text)
            events += self._item_event(f"{kind}.done", at, input=text)
        elif callee and callee.item == "tool_search_call":
            events = ""
        elif callee:
            events = self._text_event("done", at, name=callee.name, arguments=block.text)
        else:
            events = self._text_event("done", at, text=block.text)
            part = _content_part(block, block.text)
            events += self._item_event("response.content_part.done", at, part=part)
        item = self._item(at, self._final_status(at))
        return events + self._event("response.output_item.done", output_index=at, item=item)

    def _callee(self, at: int) -> Callee | None:
        call = self._blocks[at].call
        return self._registry.callee(call.name) if call else None

    def _text_event(self, stage: str, at: int, **members: Any) -> str:
        kind = self._blocks[at].kind
        if kind == "content":
            members["logprobs"] = []
        return self._item_event(f"{_EVENTS[kind]}.{stage}", at, **members)

    def _item_event(self, kind: str, at: int, **members: Any) -> str:
        if not self._blocks[at].call:
            members["content_index"] = 0
        return self._event(kind, item_id=self._item_id(at), output_index=at, **members)

    def _event(self, kind: str, **members: Any) -> str:
        return named_event({"type": kind, "sequence_number": next(self._sequence), **members})

    def _output(self) -> list[dict[str, Any]]:
        return [self._item(at, self._final_status(at)) for at in range(len(self._blocks))]

    def _final_status(self, at: int) -> str:
        cut_off = self._generation.finish_reason in ("length", None)
        return "incomplete" if cut_off and at == len(self._blocks) - 1 else "completed"

    def _item_id(self, at: int) -> str:
        return f"{_ID_PREFIXES[self._blocks[at].kind]}_{self._id}_{at}"

    def _item(self, at: int, status: str) -> dict[str, Any]:
        block, empty = self._blocks[at], status == "in_progress"
        item: dict[str, Any] = {"id": self._item_id(at), "status": status}
        if block.call:
            call = _call(self._registry.callee(block.call.name), "" if empty else block.text)
            return item | {"call_id": block.call.id} | call
        item["content"] = [] if empty else [_content_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _usage(self) -> dict[str, Any]:
        generation, request = self._generation, self._generation.request
        cached = {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": len(request.prompt),
            "input_tokens_details": cached,
            "output_tokens": len(generation.tokens),
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": len(request.prompt) + len(generation.tokens),
        }


def _call(callee: Callee, arguments: str) -> dict[str, Any]:
    if callee.item == "tool_search_call":
        loaded = json_values.load_or(arguments, {})
        return {"type": callee.item, "execution": "client", "arguments": loaded}
    call = {"type": callee.item, "name": callee.name}
    if callee.namespace:
        call["namespace"] = callee.namespace
    if callee.item == "custom_tool_call":
        return call | {"input": custom_input(arguments)}
    return call | {"arguments": arguments}


def _content_part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
