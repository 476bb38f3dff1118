"""Splits a reply, as it streams, into reasoning, text and tool calls."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from ktrt.chat.calls import CallParser
from ktrt.chat.parts import CallArguments, CallStart, Content, Part, Reasoning
from ktrt.chat.reasoning_calls import ReasoningCalls
from ktrt.chat.scanner import Scanner, Step
from ktrt.chat.syntax import CallSyntax, ReasoningTags
from ktrt.chat.tools import Tool


class ReplyParser:
    """The parts, joined, do not depend on how the text was cut, and no text makes it raise.

    Space next to reasoning or a call belongs to the markup. All other text is passed on as it is,
    and that includes what looked like a call and was not one.
    """

    def __init__(
        self, reasoning: str, tags: ReasoningTags, syntax: CallSyntax | None, tools: Sequence[Tool]
    ) -> None:
        self._scanner = Scanner()
        self._tags = tags
        self._syntax = syntax or CallSyntax()
        self._calls = CallParser(self._scanner, self._syntax, tools, self._emit)
        self._reasoning_calls = ReasoningCalls(
            self._scanner, self._syntax, tools, self._text, tags.close
        )
        self._is_cut_off = False
        self._call_count = 0
        self._parts: list[Part] = []
        self._kind: type[Content | Reasoning] = Content
        self._spaces: list[str] = []  # Held until what follows shows whose they are.
        self._shown: set[type[Part]] = set()
        self._after_markup = False
        self._has_text = False
        self._steps = self._reply(reasoning)

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return _joined(parts)

    def finish(self, reason: Literal["stop", "length"] | None = None) -> list[Part]:
        """End the reply, releasing what was held back."""
        self._scanner.ended = True
        self._scanner.stopped, self._is_cut_off = reason == "stop", reason == "length"
        return self.push("")

    def _reply(self, reasoning: str) -> Step[None]:
        scanner, syntax, tags = self._scanner, self._syntax, self._tags
        if reasoning != "closed":
            self._spaces.append((yield from scanner.spaces()))
            if (yield from scanner.accept(tags.open)) or reasoning == "open":
                yield from self._reasoning()
            elif (yield from scanner.accept(tags.close)):
                self._switch(Content)
        if syntax.bare_start:
            self._spaces.append((yield from scanner.spaces()))
            if (yield from scanner.peek(syntax.bare_start)):
                self._text((yield from self._calls.section()))
        late = (tags.open, tags.close) if tags.recurs else ()
        while found := (yield from scanner.until(syntax.openers + late, self._text)):
            if found not in late:
                self._text((yield from self._calls.section()))
            elif (yield from scanner.accept(found)) == tags.open:
                yield from self._reasoning()
        if not self._after_markup:
            self._show("")

    def _reasoning(self) -> Step[None]:
        self._switch(Reasoning)
        yield from self._reasoning_calls.read()
        yield from self._scanner.accept(self._tags.close)
        yield from self._scanner.spaces()
        is_last = (yield from self._scanner.is_over()) and not self._is_cut_off
        for part in self._reasoning_calls.settle(is_last, self._call_count):
            self._emit(part)
        self._switch(Content)

    def _switch(self, kind: type[Content | Reasoning]) -> None:
        self._kind = kind
        self._spaces = ["\n\n"] if kind in self._shown else []  # It parts two texts of one kind.
        self._after_markup, self._has_text = True, False

    def _emit(self, part: Part) -> None:
        self._spaces = []
        self._after_markup = True
        self._call_count += isinstance(part, CallStart)
        self._parts.append(part)

    def _text(self, text: str) -> None:
        if self._after_markup and not self._has_text:
            text = text.lstrip()
        markup_may_follow = self._kind is Reasoning or self._syntax.triggers
        shown = text.rstrip() if markup_may_follow else text
        if shown.strip() or (shown and not self._after_markup):
            self._show(shown)
            self._after_markup, self._has_text = False, True
            text = text[len(shown) :]
        if text:
            self._spaces.append(text)

    def _show(self, text: str) -> None:
        if text := "".join(self._spaces) + text:
            self._parts.append(self._kind(text))
            self._shown.add(self._kind)
        self._spaces = []


def _joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for _, run in groupby(parts, type):
        group = list(run)
        texts = [part for part in group if isinstance(part, Content | Reasoning | CallArguments)]
        if isinstance(group[0], CallStart):
            joined += group
        else:
            joined.append(replace(texts[0], text="".join(part.text for part in texts)))
    return joined
