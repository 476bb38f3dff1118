"""Steps for a parser whose text arrives in pieces.

A step is a generator that yields when it needs more text, so that a parser made of them reads like
one with the whole text at hand. No step decides before the text does, and none looks ahead past a
few tags: parsing is linear, and does not depend on where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_INSIDE_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_BETWEEN_STRINGS = re.compile(r"[\s,:0-9.+\-Eaeflnrstu]*")  # Also spells true, false and null.
_SCALAR = re.compile(r"[\w.+-]*")
_CONTROL_ESCAPES = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._taken: list[str] = []
        self.ended = False
        self.stopped = False  # Whether the writer chose to end it, and was not cut off.

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def taken(self) -> str:
        """Gives all that was consumed since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def unread(self, text: str) -> None:
        """Undoes the consuming of `text`, which came last."""
        if len(text) > self._position:
            self._text, self._position = text + self._text[self._position :], len(text)
        self._position -= len(text)

    def ahead(self, step: Step[_Result]) -> Step[_Result]:
        """The result of `step`, with nothing consumed."""
        count = len(self._taken)
        result = yield from step
        self.unread("".join(self._taken[count:]))
        del self._taken[count:]
        return result

    def is_over(self) -> Step[bool]:
        while self._position == len(self._text) and not self.ended:
            yield
        return self._position == len(self._text)

    def peek(self, *options: str) -> Step[str]:
        """The option that comes next, or "". None may be the start of another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._position):
                    return option
            rest = self._text[self._position : self._position + max(map(len, options), default=0)]
            if self.ended or not any(option.startswith(rest) for option in options):
                return ""
            yield

    def accept(self, *options: str) -> Step[str]:
        return self._take(len((yield from self.peek(*options))))

    def run(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """Passes on the longest run that matches `characters`, a pattern of the form `[...]*`."""
        while True:
            if match := characters.match(self._text, self._position):
                sink(self._take(len(match[0])))
            if self._position < len(self._text) or self.ended:
                return
            yield

    def span(self, characters: re.Pattern[str]) -> Step[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def spaces(self) -> Step[str]:
        return self.span(_SPACES)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Step[str]:
        """Passes on the text before the next marker, and names it, unconsumed: "" at the end."""
        whole, begun = _patterns(markers)
        longest = max(map(len, markers), default=0)
        while True:
            if match := whole.search(self._text, self._position):
                sink(self._take(match.start() - self._position))
                return match[0]
            end = len(self._text)
            start = None if self.ended else begun.search(self._text, end - longest)
            sink(self._take(max(0, (start.start() if start else end) - self._position)))
            if self.ended:
                return ""
            yield

    def json_value(self, sink: Sink) -> Step[bool]:
        """Passes on one JSON value, and says whether it closed. Only its outline is checked."""
        depth = 0
        while True:
            mark = yield from self.accept('"', "{", "[", *(("}", "]") if depth else ()))
            if not mark and not depth:
                sink(scalar := (yield from self.span(_SCALAR)))
                return bool(scalar)
            sink(mark)
            if not mark or (mark == '"' and not (yield from self._rest_of_string(sink))):
                return False
            depth += (mark in "{[") - (mark in "}]")
            if not depth:
                return True
            yield from self.run(_BETWEEN_STRINGS, sink)

    def _rest_of_string(self, sink: Sink) -> Step[bool]:
        while True:
            yield from self.run(_INSIDE_STRING, sink)
            mark = yield from self.accept('"', "\\", *_CONTROL_ESCAPES)
            # Models write line breaks into strings, and can mean only one thing by them.
            sink(_CONTROL_ESCAPES.get(mark, mark))
            if mark in ('"', ""):
                return bool(mark)
            if mark == "\\":
                sink((yield from self.accept('"', "\\")))

    def _take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += count
        self._taken.append(text)
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Gives a pattern for any marker, and one for the start of a marker at the end of the text."""
    starts = [marker[:length] for marker in markers for length in range(1, len(marker))]
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
