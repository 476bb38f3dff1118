"""Anthropic's messages."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.api.options import Conversation, Options, ToolUse
from ktrt.api.pipeline import Pipeline
from ktrt.api.prompts import Prompt
from ktrt.chat import ImagePart, Part, json_values
from ktrt.server.apis.conversations import (
    Effort,
    History,
    function_tool,
    reply_schema,
    template_variables,
    tool_use,
)
from ktrt.server.errors import ApiError
from ktrt.server.parameters import (
    GenerationParameters,
    Parameters,
    Section,
    member,
    objects,
    unsupported,
)
from ktrt.server.reply import Block, BlockReply, Exchange, Reply, named_event, text_event

# Claude Code's first system block. It differs in each request, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_SIGNATURE = "unsigned"  # Some clients drop a thinking block whose signature is empty.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thinking(Section):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)


class _ToolChoice(Section):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Section):
    effort: Effort | None = None
    format: dict[str, Any] | None = None


class _ContextEdit(Section):
    # Which old thinking stays is for the model's template to say. Other edits are not made.
    type: str = Field(pattern="^clear_thinking")


class _ContextManagement(Section):
    edits: list[_ContextEdit] = Field(default_factory=list)


class CountParameters(Parameters):
    """The parameters that decide the prompt."""

    advisory = Parameters.advisory | {
        "betas",
        "billing_policy",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "server_timeout_minutes",
        "service_tier",
        "speed",
    }
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }

    messages: Any
    system: Any = ""
    tools: Any = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: dict[str, Any] | None = None
    context_management: _ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        prompt = pipeline.chat_prompt(self._conversation(), any_length=True)
        return {"input_tokens": len(prompt.token_ids)}

    def own_names(self) -> Mapping[str, str]:
        return {
            "prompt": "messages",
            "stop": "stop_sequences",
            "response_format": self._format_field(),
        }

    def _format_field(self) -> str:
        return "output_format" if self.output_format else "output_config.format"

    def _conversation(self) -> Conversation:
        history = History()
        for block, field in _blocks(self.system, "system"):
            if (text := _text(block, field)).startswith(_BILLING_LINE):
                text = text.partition("\n")[2].lstrip("\n")
            if text:
                history.add_content("system", text)
        if not self.messages:
            raise InputError("messages must be a list of at least one message.", "messages")
        for message, field in objects(self.messages, "messages"):
            _add_message(history, message, field)
        last = history.messages[-1]
        thinking = self.thinking is not None and self.thinking.type != "disabled"
        return Conversation(
            history.messages,
            self._tool_use(),
            reply_schema(self.output_format or self.output_config.format, self._format_field()),
            template_variables(thinking, self.output_config.effort, self.chat_template_kwargs),
            "open" if last["role"] == "assistant" and "tool_calls" not in last else "turn",
            skip_reasoning=self.thinking is not None and not thinking,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def _tool_use(self) -> ToolUse:
        tools = [_tool(tool, field) for tool, field in objects(self.tools, "tools")]
        named = {"type": "function", "function": {"name": self.tool_choice.name}}
        choice = {"any": "required", "tool": named}.get(self.tool_choice.type)
        parallel = not self.tool_choice.disable_parallel_tool_use
        return tool_use(tools, choice or self.tool_choice.type, parallel)


class MessagesParameters(CountParameters, GenerationParameters):
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[str] | None = None

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        return [pipeline.chat_prompt(self._conversation())]

    def options(self, room: int) -> Options:
        # In this API a reply may ask for more than fits, and then stops at the end of the context.
        return self._options(
            max_tokens=self.max_tokens and min(self.max_tokens, room), stop=self.stop_sequences
        )

    def reply(self, exchange: Exchange) -> Reply:
        return _MessagesReply(exchange, self.max_tokens)


def _blocks(content: object, field: str) -> list[tuple[dict[str, Any], str]]:
    if isinstance(content, str):
        return [({"type": "text", "text": content}, field)]
    return objects(content, field)


def _text(block: Mapping[str, Any], field: str) -> str:
    if block.get("type") != "text":
        raise InputError(
            f"{field} has the type {block.get('type')!r}, and only text is supported here.", field
        )
    return member(block, "text", str, field)


def _add_message(history: History, message: Mapping[str, Any], place: str) -> None:
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise unsupported(f"{place}.role", "user", "assistant", "system")
    for block, field in _blocks(message.get("content"), f"{place}.content") or _blocks("", place):
        match role, block.get("type"):
            case "assistant", "thinking":
                history.add_reasoning(member(block, "thinking", str, field))
            case "assistant", "redacted_thinking":
                history.add_content(role, "")  # Only the model that wrote it can read it.
            case "assistant", "tool_use":
                arguments = json.dumps(member(block, "input", dict, field), ensure_ascii=False)
                call_id, name = member(block, "id", str, field), member(block, "name", str, field)
                history.add_call(call_id, name, arguments)
            case "user", "tool_result":
                history.add_result(member(block, "tool_use_id", str, field), _result(block, field))
            case _:
                history.add_content(role, _text_or_image(block, field))


def _result(block: Mapping[str, Any], field: str) -> list[str | ImagePart]:
    blocks = _blocks(block.get("content") or "", f"{field}.content")
    first, *rest = (_text_or_image(*inner) for inner in blocks)
    if not block.get("is_error"):
        return [first, *rest]
    return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error: ", first, *rest]


def _text_or_image(block: Mapping[str, Any], field: str) -> str | ImagePart:
    if block.get("type") == "text":
        return _text(block, field)
    if block.get("type") != "image":
        raise InputError(
            f"{field} has the type {block.get('type')!r}. Only text and image are supported here.",
            field,
        )
    source, field = member(block, "source", dict, field), f"{field}.source"
    if source.get("type") != "base64":
        raise InputError(
            f'{field}.type must be "base64". No URL is fetched and no file is stored: '
            "send the image's bytes as data.",
            f"{field}.type",
        )
    return ImagePart(f"data:;base64,{member(source, 'data', str, field)}", f"{field}.data")


def _tool(tool: Mapping[str, Any], field: str) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        raise InputError(
            f"{field} is one of Anthropic's own tools. Only those with an input_schema work here.",
            f"{field}.type",
        )
    name, schema = member(tool, "name", str, field), member(tool, "input_schema", dict, field)
    if examples := tool.get("input_examples"):
        schema = schema | {"examples": examples}
    return function_tool(name, tool.get("description"), schema, tool.get("strict"))


class _MessagesReply(BlockReply):
    heartbeat = named_event({"type": "ping"})

    def __init__(self, exchange: Exchange, max_tokens: int | None) -> None:
        super().__init__(exchange)
        self._max_tokens = max_tokens
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": exchange.model_name,
        }

    def whole(self, blocks: Sequence[list[Block]]) -> dict[str, Any]:
        kept, ending = [_as_text(b) if _is_broken(b) else b for b in blocks[0]], self._ending()
        if ending["stop_reason"] == "tool_use" and not any(block.call for block in kept):
            ending["stop_reason"] = "end_turn"
        content = [_content_block(block, block.text) for block in kept]
        return {**self._header, "content": content, **ending, "usage": self._usage()}

    def step(self, index: int, parts: list[Part]) -> str:
        events = super().step(index, parts)
        if len(self._generation.tokens) > 1:
            return events
        # Not before the first token, which is when the cached tokens are known.
        unfinished: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._header, **unfinished, "usage": self._usage()}
        return named_event({"type": "message_start", "message": message}) + events

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(delta) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return named_event(error.anthropic_body())

    def _open_block(self, place: int) -> str:
        block = self._blocks[place]
        kind, name = _DELTAS[block.kind]
        self._delta = text_event(lambda text: _delta_event(place, {"type": kind, name: text}))
        empty = _content_block(block, "")
        return named_event({"type": "content_block_start", "index": place, "content_block": empty})

    def _fill_block(self, place: int, text: str) -> str:
        return self._delta(text)

    def _close_block(self, place: int) -> str:
        stop = named_event({"type": "content_block_stop", "index": place})
        if self._blocks[place].kind != "reasoning":
            return stop
        return _delta_event(place, {"type": "signature_delta", "signature": _SIGNATURE}) + stop

    def _ending(self) -> dict[str, str | None]:
        generation = self._generation
        if generation.finish_reason == "length":
            limit = self._max_tokens or generation.request.sampling.max_new_tokens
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


def _delta_event(place: int, delta: dict[str, str]) -> str:
    return named_event({"type": "content_block_delta", "index": place, "delta": delta})


def _content_block(block: Block, text: str) -> dict[str, Any]:
    if call := block.call:
        return {
            "type": "tool_use",
            "id": call.id,
            "name": call.name,
            "input": json.loads(text or "{}"),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _is_broken(block: Block) -> bool:
    try:
        return bool(block.call) and not isinstance(json_values.load(block.text), dict)
    except ValueError:
        return True


def _as_text(block: Block) -> Block:
    """This API has no place for arguments that are not JSON, and empty ones could be run."""
    return Block("content", texts=[f"{block.call and block.call.name} ", *block.texts])
