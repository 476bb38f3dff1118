"""OpenAI's chat completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from ktformats.errors import InputError
from ktrt.chat import CallStart, Content, Part, Reasoning
from ktrt.chat.messages import ChatMessages
from ktrt.engine.request import Token
from ktrt.inference.options import Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.protocols.chat_input import ChatInput
from ktrt.server.protocols.choices import ChoiceParameters, ChoiceReply, TopLogprobs
from ktrt.server.protocols.token_text import scored_token
from ktrt.server.reply import Reply, ReplyContext, text_event
from ktrt.validation import Absent, Off, Only


class ChatParameters(ChoiceParameters, ChatInput):
    prompt_field = "messages"

    messages: ChatMessages
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    audio: Absent = None
    echo: Off = None
    modalities: Annotated[Any, Only(["text"])] = None

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        return [pipeline.chat_prompt(self.conversation(pipeline), self.add_special_tokens)]

    def options(self, pipeline: Pipeline) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        top = self.top_logprobs or self.n_probs
        return self._options(pipeline, n=self.n, logprobs=top if top or self.logprobs else None)

    def reply(self, context: ReplyContext) -> Reply:
        return _ChatReply(context, self)


class _ChatReply(ChoiceReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, context: ReplyContext, parameters: ChatParameters) -> None:
        super().__init__(context, parameters)
        indexes = range(len(self.generations))
        self._content = [text_event(partial(self._text, i, "content")) for i in indexes]
        self._reasoning = [text_event(partial(self._text, i, "reasoning_content")) for i in indexes]

    def opening(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(self._chunk(index, delta=delta) for index in range(len(self.generations)))

    def heartbeat(self) -> str:
        """Some agents' timers are reset by chunks alone."""
        return self._empty_chunk(delta={})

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
        if isinstance(part, Content) and not self._always_timed:
            return self._content[index](part.text)
        if isinstance(part, Reasoning) and not self._always_timed:
            return self._reasoning[index](part.text)
        return self._chunk(index, delta=_delta(part))

    def _text(self, index: int, name: str, text: str) -> str:
        return self._chunk(index, delta={name: text})

    def _choice(self, index: int) -> dict[str, Any]:
        blocks = self._blocks_by_choice[index]
        content = "".join(block.text for block in blocks if block.kind == "content")
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := "".join(block.text for block in blocks if block.kind == "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [_call(block.call, block.text) for block in blocks if block.call]:
            message |= {"content": content or None, "tool_calls": calls}
        tokens = self.generations[index].tokens
        return {"message": message, "logprobs": self._logprobs(tokens) if self._scored else None}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        content = [
            scored_token(self._tokenizer, token.id, token.logprob)
            for token in tokens
            if token.logprob and token.finish != "stop"
        ]
        return {"content": content, "refusal": None}


def _call(start: CallStart, arguments: str) -> dict[str, Any]:
    function = {"name": start.name, "arguments": arguments}
    return {"id": start.id, "type": "function", "function": function}


def _delta(part: Part) -> dict[str, Any]:
    if isinstance(part, Content):
        return {"content": part.text}
    if isinstance(part, Reasoning):
        return {"reasoning_content": part.text}
    if isinstance(part, CallStart):
        return {"tool_calls": [{"index": part.index, **_call(part, "")}]}
    return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}
