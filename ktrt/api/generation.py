"""From one request's tokens to the parts of its reply."""

from collections.abc import Sequence
from typing import Literal

from ktformats.errors import CheckError
from ktrt.chat import CallStart, Content, Detokenizer, Part, Reasoning, ReplyReader
from ktrt.chat.stops import StopStrings
from ktrt.engine.request import Event, Failure, Request, Token

Ending = Literal["stop", "length", "tool_calls"]


class Generation:
    """Without a `reader` the whole reply is content. Stop strings match in content alone."""

    def __init__(
        self,
        request: Request,
        detokenizer: Detokenizer,
        stop: str | Sequence[str] | None,
        reader: ReplyReader | None = None,
        single_call: bool = False,
        silent: bool = False,
    ) -> None:
        self.request = request
        self.tokens: list[Token] = []
        self.reasoning_tokens = 0
        self.finish_reason: Ending | None = None
        self._detokenizer = detokenizer
        self._stops = StopStrings(stop)
        self._stop_strings = [stop] if isinstance(stop, str) else stop or ()
        self._withheld = ""
        self._reader = reader
        self._single_call = single_call
        self._silent = silent  # The engine always generates a token, which this drops.
        self._called = False

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        matches = (stop for stop in self._stop_strings if stop and self._withheld.startswith(stop))
        return min(matches, key=len, default=None)

    def read(self, event: Event) -> list[Part]:
        """What this event releases. Read no more once `finish_reason` is set."""
        if isinstance(event, Failure):
            raise CheckError(event.message)
        if self._silent:
            self.finish_reason = "length"
            return []
        self.tokens.append(event)
        released: list[Part] = []
        for part in self._parts(event):
            if not self._release(part, released):
                self.request.cancel()
                self._finish("stop")
                return released
        if event.finish:
            self._release_held(released)
            self._finish(event.finish)
        return released

    def _parts(self, token: Token) -> list[Part]:
        text = "" if token.finish == "stop" else self._detokenizer.push(token.id)
        if token.finish:
            text += self._detokenizer.flush()
        if self._reader is None:
            return [Content(text)]
        parts = self._reader.push(text)
        return [*parts, *self._reader.finish(token.finish)] if token.finish else parts

    def _release(self, part: Part, released: list[Part]) -> bool:
        """Returns whether the reply goes on."""
        if isinstance(part, Content):
            text = self._stops.push(part.text)
            self._withheld = (self._withheld + part.text)[len(text) :]
            if text:
                released.append(Content(text))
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
        self._withheld = ""
        if text := self._stops.flush():
            released.append(Content(text))

    def _finish(self, reason: Ending) -> None:
        self.finish_reason = "tool_calls" if reason == "stop" and self._called else reason
