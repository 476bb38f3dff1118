"""OpenAI's chat completions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.api.options import Conversation, Options
from ktrt.api.pipeline import Pipeline
from ktrt.api.prompts import Prompt
from ktrt.chat import CallStart, Content, Part, Reasoning
from ktrt.engine.request import Token
from ktrt.server.apis.choices import (
    MAX_TOP_LOGPROBS,
    ChoiceParameters,
    ChoiceReply,
    finite,
)
from ktrt.server.apis.conversations import (
    Effort,
    reply_schema,
    template_variables,
    tool_call,
    tool_use,
)
from ktrt.server.apis.spelling import token_bytes, token_name
from ktrt.server.parameters import Section
from ktrt.server.reply import Block, Exchange, Reply, text_event


class ChatInput(Section):
    """The parameters that decide the prompt."""

    messages: Any = None
    tools: Any = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, schema: dict[str, Any] | None = None) -> Conversation:
        ending: Literal["turn", "closed"] = "turn" if self.add_generation_prompt else "closed"
        return Conversation(
            self.messages,
            tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            schema,
            template_variables(None, self.reasoning_effort, self.chat_template_kwargs),
            "open" if self.continue_final_message else ending,
            skip_reasoning=self.reasoning_effort == "none",
        )


class ChatParameters(ChoiceParameters, ChatInput):
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChoiceParameters.neutral,
        "audio": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    response_format: dict[str, Any] | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        schema = reply_schema(self.response_format, "response_format")
        return [pipeline.chat_prompt(self.conversation(schema))]

    def options(self, room: int) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._choice_options(None, logprobs=self.top_logprobs if self.logprobs else None)

    def reply(self, exchange: Exchange) -> Reply:
        return _ChatReply(exchange, self)

    def own_names(self) -> Mapping[str, str]:
        return {**super().own_names(), "prompt": "messages"}


class _ChatReply(ChoiceReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, parameters: ChatParameters) -> None:
        super().__init__(exchange, parameters)
        indexes = range(len(self.generations))
        self._content = [text_event(partial(self._text, i, "content")) for i in indexes]
        self._reasoning = [text_event(partial(self._text, i, "reasoning_content")) for i in indexes]

    def opening(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(self._chunk(index, delta=delta) for index in range(len(self.generations)))

    def step(self, index: int, parts: list[Part]) -> str:
        generation = self.generations[index]
        if self._scored:
            deltas = [_delta(part) for part in parts] or [{}]
            logprobs = self._logprobs(generation.tokens[-1:])
            events = self._chunk(index, delta=deltas[0], logprobs=logprobs)
            events += "".join(self._chunk(index, delta=delta) for delta in deltas[1:])
        else:
            events = "".join([self._part(index, part) for part in parts])
        if generation.finish_reason:
            events += self._chunk(index, delta={}, finish_reason=generation.finish_reason)
        return events

    def _part(self, index: int, part: Part) -> str:
        if isinstance(part, Content):
            return self._content[index](part.text)
        if isinstance(part, Reasoning):
            return self._reasoning[index](part.text)
        return self._chunk(index, delta=_delta(part))

    def _text(self, index: int, name: str, text: str) -> str:
        return self._chunk(index, delta={name: text})

    def _choice(self, index: int, blocks: list[Block]) -> dict[str, Any]:
        content = "".join(block.text for block in blocks if block.kind == "content")
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [tool_call(b.call.id, b.call.name, b.text) for b in blocks if b.call]:
            message |= {"content": content or None, "tool_calls": calls}
        tokens = self.generations[index].tokens
        return {"message": message, "logprobs": self._logprobs(tokens) if self._scored else None}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        content = [
            self._scored_token(token.id, token.logprob.value)
            | {"top_logprobs": [self._scored_token(*likely) for likely in token.logprob.top]}
            for token in tokens
            if token.logprob and token.finish != "stop"
        ]
        return {"content": content, "refusal": None}

    def _scored_token(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token": token_name(self._tokenizer, token_id),
            "bytes": list(token_bytes(self._tokenizer, token_id)),
            "logprob": finite(logprob),
        }


def _delta(part: Part) -> dict[str, Any]:
    if isinstance(part, Content):
        return {"content": part.text}
    if isinstance(part, Reasoning):
        return {"reasoning_content": part.text}
    if isinstance(part, CallStart):
        return {"tool_calls": [{"index": part.index, **tool_call(part.id, part.name, "")}]}
    return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}
