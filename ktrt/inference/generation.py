"""From one request's tokens to the parts of its reply."""

from typing import Literal

from ktformats.errors import CheckError
from ktrt.chat import CallStart, Content, Detokenizer, Part, Reasoning, ReplyParser
from ktrt.chat.stops import StopStrings
from ktrt.chat.syntax import THINK_CLOSE, THINK_OPEN
from ktrt.engine.request import Event, Failure, Request, Token
from ktrt.inference.lines import LineLimits
from ktrt.inference.options import Options, ReasoningFormat

ReplyFinishReason = Literal["stop", "length", "tool_calls"]


class Generation:
    """Without a `parser` the whole reply is content. Stop strings match in content alone."""

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer,
        options: Options,
        parser: ReplyParser | None = None,
        single_call: bool = False,
        reasoning_format: ReasoningFormat = "apart",
    ) -> None:
        self.request = request
        self.tokens: list[Token] = []
        self.reasoning_tokens = 0
        self.finish_reason: ReplyFinishReason | None = None
        self._detokenizer = detokenizer
        self._stops = StopStrings(request.sampling.stop)
        self._parser = parser
        self._single_call = single_call
        self._silent = options.max_tokens == 0  # The engine's one token is dropped.
        self._keep_stop = options.keep_stop
        self._lines = None
        if options.min_indent or options.decode_seconds is not None:
            self._lines = LineLimits(options.min_indent, options.decode_seconds)
        self._reasoning_format = reasoning_format
        self._in_tags = False
        self._called = False

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def read(self, event: Event) -> list[Part]:
        """What this event releases. Read no more once `finish_reason` is set."""
        if isinstance(event, Failure):
            raise CheckError(event.message)
        if self._silent:
            self.finish_reason = "length"
            return []
        released = self._read(event)
        return released if self._reasoning_format == "apart" else self._formatted(released)

    def _read(self, event: Token) -> list[Part]:
        self.tokens.append(event)
        released: list[Part] = []
        for part in self._parts(event):
            if not self._release(part, released):
                self.request.cancel()
                if self._keep_stop and self.stop_string:
                    released.append(Content(self.stop_string))
                self._finish("stop" if self._stops.matched or self._called else "length")
                return released
        if event.finish:
            self._release_held(released)
            self._finish(event.finish)
        return released

    def _formatted(self, parts: list[Part]) -> list[Part]:
        if self._reasoning_format == "hidden":
            return [part for part in parts if not isinstance(part, Reasoning)]
        formatted: list[Part] = []
        for part in parts:
            if isinstance(part, Reasoning) != self._in_tags:
                self._in_tags = not self._in_tags
                formatted.append(Content(THINK_OPEN if self._in_tags else THINK_CLOSE))
            if isinstance(part, Reasoning):
                formatted.append(Content(part.text))
            if not isinstance(part, Reasoning) or self._reasoning_format == "both":
                formatted.append(part)
        return formatted

    def _parts(self, token: Token) -> list[Part]:
        text = "" if token.finish == "stop" else self._detokenizer.push(token.id)
        if token.finish:
            text += self._detokenizer.flush()
        if self._parser is None:
            return [Content(text)]
        parts = self._parser.push(text)
        return [*parts, *self._parser.finish(token.finish)] if token.finish else parts

    def _release(self, part: Part, released: list[Part]) -> bool:
        """Returns whether the reply goes on."""
        if isinstance(part, Content):
            kept = self._lines.push(part.text) if self._lines else part.text
            if text := self._stops.push(kept):
                released.append(Content(text))
            if self._lines and self._lines.reached and not self._stops.matched:
                self._release_held(released)
                return False
            return not self._stops.matched
        self._release_held(released)
        if isinstance(part, Reasoning):
            self.reasoning_tokens = len(self.tokens)
        elif isinstance(part, CallStart):
            if self._called and self._single_call:
                return False
            self._called = True
        released.append(part)
        return True

    def _release_held(self, released: list[Part]) -> None:
        if text := self._stops.flush():
            released.append(Content(text))

    def _finish(self, reason: ReplyFinishReason) -> None:
        self.finish_reason = "tool_calls" if reason == "stop" and self._called else reason
