"""How a family spells reasoning and calls. Parsing, prompting and constraining all work from this.

Each string is exactly what the family's template writes. The parser takes any spacing between
its words.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from ktrt.chat.json_values import dump
from ktrt.chat.lark_rules import Grammar
from ktrt.chat.scanner import Scanner, Sink, Step
from ktrt.chat.schemas import Schema
from ktrt.chat.tools import Tool

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
MINIMAX_PREFIX = "]<]minimax[>["  # One token, which is a part of the tag that follows it.


@cache
def words(markup: str) -> tuple[str, ...]:
    prefix = re.escape(MINIMAX_PREFIX)
    return tuple(re.findall(rf"(?:{prefix})?<[^<>\s]*>?|\[[A-Z_]+\]|[^<\s]+", markup))


class MalformedError(Exception):
    """The text is not a call after all, or ends inside one."""


@dataclass(frozen=True)
class ReasoningTags:
    open: str = THINK_OPEN
    close: str = THINK_CLOSE
    skip: str = f"\n{THINK_CLOSE}\n\n"  # Ends a block that the prompt opened, and leaves it empty.
    closes_unopened: bool = False  # A reply that does not reason starts with `close`.
    recurs: bool = False  # A block, or a stray `close`, may follow text too.


class Notation(Protocol):
    """A way to write arguments that nests, and is not JSON."""

    starts_as_json: bool

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def read(self, scanner: Scanner, parameters: Schema, write: Sink) -> Step[None]:
        """Writes the arguments as JSON, all but the last brace, or raises `MalformedError`."""

    def rule(self, grammar: Grammar, tool: Tool) -> str: ...


@dataclass(frozen=True)
class Tags:
    """Arguments as `key_open KEY key_close padding VALUE padding value_close after`, each."""

    key_open: str
    key_close: str
    value_close: str
    after: str = "\n"
    padding: str = ""
    json_key_close: str = ""  # Replaces `key_close` where the value is not a string.


@dataclass(frozen=True)
class CallSyntax:
    """Calls as `section_open CALL separator CALL ... section_close`.

    A CALL is `call_open NAME name_close ARGUMENTS call_close`. With `arguments_key`, the name and
    the arguments are instead the members of one JSON object.
    """

    section_open: str = ""
    call_open: str = ""
    name_close: str = ""
    call_close: str = ""
    separator: str = ""
    section_close: str = ""
    # With neither of these two, the arguments are a JSON object.
    tags: Tags | None = None
    notation: Notation | None = None
    arguments_key: str = ""
    numbered_prefix: str = ""  # NAME is then this prefix, the name, a colon and a count.
    other_trigger: str = ""  # Models write this in place of `trigger` too.
    bare_start: str = ""  # A reply that starts so may be calls with no trigger.
    ends_reasoning: bool = False  # Whether a grammar lets a call end the reasoning.
    parallel: bool = True

    @property
    def trigger(self) -> str:
        """The word that announces calls, if there is one."""
        return next(iter(words(self.section_open + self.call_open)), "")

    @property
    def triggers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.trigger, self.other_trigger)))

    @property
    def inner_trigger(self) -> str:
        """The tag that opens a call after the trigger. Models do leave the trigger out."""
        second = words(self.section_open + self.call_open)[1:2]
        return next((word for word in second if "<" in word), "")

    @property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.triggers, self.inner_trigger)))

    @property
    def closers(self) -> tuple[str, ...]:
        return words(self.call_close + self.section_close)

    def head(self, name: str) -> tuple[str, str]:
        """What comes before a call's arguments, in two parts: a count may go between them."""
        if self.arguments_key:
            return f'{self.call_open}{{"name": {dump(name)}', f', "{self.arguments_key}": '
        colon = ":" if self.numbered_prefix else ""
        return self.call_open + self.numbered_prefix + name + colon, self.name_close

    @property
    def tail(self) -> str:
        return "}" + self.call_close if self.arguments_key else self.call_close

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = [
            (str(index) if self.numbered_prefix else "").join(self.head(function["name"]))
            + self._arguments(function["arguments"])
            + self.tail
            for index, function in enumerate(functions)
        ]
        return self.section_open + self.separator.join(calls) + self.section_close

    def _arguments(self, arguments: Mapping[str, Any] | str) -> str:
        if isinstance(arguments, str):
            return arguments
        if self.notation:
            return self.notation.write(arguments)
        if (tags := self.tags) is None:
            # Templates cut a message at this marker, and JSON has another spelling for it.
            return dump(arguments).replace(THINK_CLOSE, THINK_CLOSE.replace("/", "\\/"))
        written = []
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            key_close = tags.key_close if is_text else tags.json_key_close or tags.key_close
            padded = tags.padding + (value if is_text else dump(value)) + tags.padding
            written.append(tags.key_open + key + key_close + padded + tags.value_close + tags.after)
        return "".join(written)
