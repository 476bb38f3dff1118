"""Calls inside reasoning, which count only if the reply ends with that reasoning."""

from collections.abc import Sequence
from dataclasses import replace

from ktrt.chat.calls import CallParser
from ktrt.chat.parts import CallArguments, CallStart, Part
from ktrt.chat.scanner import Scanner, Sink, Step
from ktrt.chat.syntax import CallSyntax
from ktrt.chat.tools import Tool

# After this much more thought, the calls' text is shown as reasoning, so that the stream goes on.
_MAX_HELD_THOUGHT = 512


class ReasoningCalls:
    """Passes reasoning on to `show`, and keeps back the last run of calls in it."""

    def __init__(
        self, scanner: Scanner, syntax: CallSyntax, tools: Sequence[Tool], show: Sink, close: str
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._show = show
        self._close = close
        self._found: list[Part] = []
        self._parser = CallParser(scanner, syntax, tools, self._found.append, close)
        self._calls: list[Part] = []
        self._held_markup: list[str] = []
        self._held_thought = ""
        self._has_thought_since = False

    def read(self) -> Step[None]:
        """Reads up to the end of the reasoning."""
        ends = self._close, *self._syntax.openers
        while (yield from self._scanner.until(ends, self._think)) not in ("", self._close):
            self._found.clear()
            rest = yield from self._parser.section()
            if markup := "".join(self._parser.markup):
                self._add(markup)
            # A call that was abandoned may have run on into the answer.
            thought, close, answer = rest.partition(self._close)
            self._think(thought)
            self._scanner.unread(close + answer)

    def settle(self, are_calls: bool, first_index: int) -> list[Part]:
        if are_calls:
            self._held_markup = []
        self._release()
        calls = [part for part in self._calls if isinstance(part, CallStart | CallArguments)]
        self._calls = []
        if not (are_calls and calls):
            return []
        return [replace(part, index=part.index - calls[0].index + first_index) for part in calls]

    def _add(self, markup: str) -> None:
        if self._has_thought_since:
            self._release()
            self._calls = []
        self._calls += self._found
        self._held_markup.append(self._held_thought + markup)
        self._held_thought, self._has_thought_since = "", False

    def _think(self, text: str) -> None:
        self._has_thought_since |= bool(text.strip())
        self._held_thought += text
        if not self._held_markup or len(self._held_thought) > _MAX_HELD_THOUGHT:
            self._release()

    def _release(self) -> None:
        self._show("".join(self._held_markup) + self._held_thought)
        self._held_markup, self._held_thought = [], ""
