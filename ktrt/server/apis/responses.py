"""OpenAI's responses, with no state: each request carries its whole conversation."""

import itertools
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.api.options import Conversation, Options, ToolUse
from ktrt.api.pipeline import Pipeline
from ktrt.api.prompts import Prompt
from ktrt.chat import ImagePart
from ktrt.server.apis.choices import OPENAI_ADVISORY
from ktrt.server.apis.conversations import (
    Effort,
    History,
    function_tool,
    reply_schema,
    template_variables,
    tool_use,
)
from ktrt.server.errors import ApiError
from ktrt.server.parameters import GenerationParameters, Section, member, objects, unsupported
from ktrt.server.reply import Block, BlockReply, Exchange, Reply, named_event

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {
    "content": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class _Reasoning(Section):
    effort: Effort | None = None


class _Text(Section):
    format: dict[str, Any] = Field(default_factory=lambda: {"type": "text"})
    verbosity: Literal["medium"] = "medium"


class ResponsesParameters(GenerationParameters):
    advisory = OPENAI_ADVISORY | {
        "access_programs",
        "client_metadata",
        "image",
        "max_tool_calls",  # It counts only OpenAI's own tools.
        "storage_routing",
        "stream_options",
    }
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Any = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        history = History()
        if self.instructions:
            history.add_content("system", self.instructions)
        if isinstance(self.input, str):
            history.add_content("user", self.input)
        else:
            for item, field in objects(self.input, "input"):
                _add_item(history, item, field)
        conversation = Conversation(
            history.messages,
            self._tool_use(),
            reply_schema(self.text.format, "text.format"),
            template_variables(None, self.reasoning.effort, self.chat_template_kwargs),
            skip_reasoning=self.reasoning.effort == "none",
        )
        return [pipeline.chat_prompt(conversation)]

    def options(self, room: int) -> Options:
        if "message.output_text.logprobs" in self.include:
            raise InputError("For logprobs, use /v1/chat/completions.", "include")
        return self._options(max_tokens=self.max_output_tokens)

    def reply(self, exchange: Exchange) -> Reply:
        return _ResponsesReply(exchange, self)

    def own_names(self) -> Mapping[str, str]:
        return {
            "prompt": "input",
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "response_format": "text.format",
        }

    def _tool_use(self) -> ToolUse:
        tools = [_tool(tool, field) for tool, field in objects(self.tools, "tools")]
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "function":
            name = member(choice, "name", str, "tool_choice")
            choice = {"type": "function", "function": {"name": name}}
        return tool_use(tools, choice, self.parallel_tool_calls)


def _add_item(history: History, item: Mapping[str, Any], field: str) -> None:
    match item.get("type") or "message":
        case "message":
            role = item.get("role")
            if role not in ("user", "assistant", "system", "developer"):
                raise unsupported(f"{field}.role", "user", "assistant", "system", "developer")
            parts = _content(item.get("content"), f"{field}.content")
            history.add_content("system" if role == "developer" else role, *parts)
        case "reasoning":
            name = "content" if item.get("content") else "summary"
            if text := _text(item.get(name) or "", f"{field}.{name}"):
                history.add_reasoning(text)
        case "function_call":
            names = ("call_id", "name", "arguments")
            history.add_call(*(member(item, name, str, field) for name in names))
        case "function_call_output":
            parts = _content(item.get("output"), f"{field}.output")
            history.add_result(member(item, "call_id", str, field), parts)
        case _:
            kinds = ("message", "reasoning", "function_call", "function_call_output")
            raise unsupported(f"{field}.type", *kinds)


def _text(content: object, field: str) -> str:
    if isinstance(content, str):
        return content
    parts = objects(content, field)
    return "\n".join(_part_text(*part, "reasoning_text", "summary_text") for part in parts)


def _content(content: object, field: str) -> list[str | ImagePart]:
    if isinstance(content, str):
        return [content]
    return [
        ImagePart.read(part, "image_url", place)
        if part.get("type") == "input_image"
        else _part_text(part, place, "input_text", "input_image", "output_text")
        for part, place in objects(content, field)
    ]


def _part_text(part: Mapping[str, Any], field: str, *expected: str) -> str:
    if part.get("type") not in _TEXT_PARTS:
        raise unsupported(f"{field}.type", *expected)
    return member(part, "text", str, field)


def _tool(tool: Mapping[str, Any], field: str) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise unsupported(f"{field}.type", "function")
    name = member(tool, "name", str, field)
    return function_tool(name, tool.get("description"), tool.get("parameters"), tool.get("strict"))


class _ResponsesReply(BlockReply):
    def __init__(self, exchange: Exchange, asked: ResponsesParameters) -> None:
        super().__init__(exchange)
        self._id = uuid.uuid4().hex
        self._sequence = itertools.count()
        sampling = self._generation.request.sampling
        self._header = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": exchange.model_name,
            "instructions": asked.instructions,
            "max_output_tokens": asked.max_output_tokens,
            "metadata": asked.metadata,
            "parallel_tool_calls": asked.parallel_tool_calls,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": asked.text.format},
            "tool_choice": asked.tool_choice,
            "tools": asked.tools,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self, blocks: Sequence[list[Block]]) -> dict[str, Any]:
        [self._blocks] = blocks
        response = self._header | {"output": self._output(), "usage": self._usage()}
        if self._generation.finish_reason != "length":
            return response | {"status": "completed"}
        details = {"reason": "max_output_tokens"}
        return response | {"status": "incomplete", "incomplete_details": details}

    def opening(self) -> str:
        response = self._header | {"status": "in_progress"}
        kinds = ("response.created", "response.in_progress")
        return "".join(self._event(kind, response=response) for kind in kinds)

    def closing(self) -> str:
        response = self.whole([self._blocks])
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        response = self._header | {"status": "failed", "error": cause, "output": self._output()}
        return self._event("response.failed", response=response)

    def _open_block(self, place: int) -> str:
        item = self._item(place, "in_progress")
        events = self._event("response.output_item.added", output_index=place, item=item)
        block = self._blocks[place]
        if not block.call:
            events += self._item_event(
                "response.content_part.added", place, part=_content_part(block, "")
            )
        return events

    def _fill_block(self, place: int, text: str) -> str:
        return self._text_event("delta", place, delta=text)

    def _close_block(self, place: int) -> str:
        block = self._blocks[place]
        if block.call:
            events = self._text_event("done", place, name=block.call.name, arguments=block.text)
        else:
            events = self._text_event("done", place, text=block.text)
            part = _content_part(block, block.text)
            events += self._item_event("response.content_part.done", place, part=part)
        item = self._item(place, self._final_status(place))
        return events + self._event("response.output_item.done", output_index=place, item=item)

    def _text_event(self, stage: str, place: int, **members: Any) -> str:
        kind = self._blocks[place].kind
        if kind == "content":
            members["logprobs"] = []
        return self._item_event(f"{_EVENTS[kind]}.{stage}", place, **members)

    def _item_event(self, kind: str, place: int, **members: Any) -> str:
        if not self._blocks[place].call:
            members["content_index"] = 0
        return self._event(kind, item_id=self._item_id(place), output_index=place, **members)

    def _event(self, kind: str, **members: Any) -> str:
        return named_event({"type": kind, "sequence_number": next(self._sequence), **members})

    def _output(self) -> list[dict[str, Any]]:
        return [self._item(place, self._final_status(place)) for place in range(len(self._blocks))]

    def _final_status(self, place: int) -> str:
        cut_off = self._generation.finish_reason in ("length", None)
        return "incomplete" if cut_off and place == len(self._blocks) - 1 else "completed"

    def _item_id(self, place: int) -> str:
        return f"{_ID_PREFIXES[self._blocks[place].kind]}_{self._id}_{place}"

    def _item(self, place: int, status: str) -> dict[str, Any]:
        block, empty = self._blocks[place], status == "in_progress"
        item: dict[str, Any] = {"id": self._item_id(place), "status": status}
        if block.call:
            call = {"type": "function_call", "call_id": block.call.id, "name": block.call.name}
            return item | call | {"arguments": "" if empty else block.text}
        item["content"] = [] if empty else [_content_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _usage(self) -> dict[str, Any]:
        generation, request = self._generation, self._generation.request
        return {
            "input_tokens": len(request.prompt),
            "input_tokens_details": {
                "cached_tokens": request.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(generation.tokens),
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": len(request.prompt) + len(generation.tokens),
        }


def _content_part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
