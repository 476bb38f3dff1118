"""Reads tool calls in any family's syntax, with the slips that models are known to make."""

import io
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ktrt.chat import json_values
from ktrt.chat.parts import CallArguments, CallStart, Part
from ktrt.chat.scanner import Scanner, Sink, Step
from ktrt.chat.schemas import parameter_types, resolved, typed_value
from ktrt.chat.syntax import CallSyntax, MalformedError, Tags, words
from ktrt.chat.tools import NAME_CHARACTERS, Tool, is_tool_name

# Shorter arguments are held until they are whole, so that a bad call can still become text.
STREAM_AFTER = 512
KEY_CHARACTERS = re.compile(r'[^<>"\n]*')
_ARGUMENT_KEYS = ("arguments", "parameters")
_JSON_CLOSERS, _JSON_SEPARATORS = ("}", "]"), (",", ";")


class CallParser:
    """`reasoning_close` is for calls in reasoning, which never stream, and where no trigger vouches
    for an unknown name."""

    def __init__(
        self,
        scanner: Scanner,
        syntax: CallSyntax,
        tools: Sequence[Tool],
        emit: Callable[[Part], None],
        reasoning_close: str = "",
    ) -> None:
        self._scanner = scanner
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._emit = emit
        self._reasoning_close = reasoning_close
        self._in_reasoning = bool(reasoning_close)
        self._count = 0
        self._opener = ""
        self.markup: list[str] = []  # The text of the last section's calls.
        self._begin("")

    def section(self) -> Step[str]:
        """Reads the calls that start here. Returns what it consumed that was part of none."""
        scanner, syntax = self._scanner, self._syntax
        scanner.taken()
        self.markup = []
        self._opener = yield from scanner.accept(*syntax.openers)
        opening = words(syntax.section_open + syntax.call_open)
        try:
            yield from self._call(opening[2 if self._opener == syntax.inner_trigger else 1 :])
            while (yield from self._has_another()):
                yield from self._call(words(syntax.call_open))
        except MalformedError:
            self._abandon()
        return scanner.taken()

    def addressed(self, name: str) -> Step[str]:
        """Reads the JSON of a call whose name came before. Returns what was part of no call."""
        self._scanner.taken()
        self._begin(name)
        try:
            if (yield from self._next("{", required=False)):
                yield from self._json_arguments()
            elif (yield from self._scanner.is_over()) and self._scanner.stopped:
                self._write("{")
                self._close()
        except MalformedError:
            self._abandon()
        return self._scanner.taken()

    def _abandon(self) -> None:
        if self._started and not self._whole:
            self._commit()  # It has gone out as arguments.
        self._begin("")

    def _call(self, opening: Sequence[str]) -> Step[None]:
        syntax = self._syntax
        self._begin("")
        # Models of every family fall back on one JSON object, or on a list of them.
        if syntax.arguments_key or (yield from self._next("{", required=False)):
            yield from self._optional("[")
            yield from self._name_and_arguments()
            return
        yield from self._expect(*opening)
        yield from self._scanner.spaces()
        name = yield from self._scanner.span(NAME_CHARACTERS)
        if syntax.numbered_prefix:
            name = re.sub(r":\d+$", "", name.removeprefix(syntax.numbered_prefix))
        self._begin(self._checked(name))
        yield from self._expect(*words(syntax.name_close))
        is_braced = yield from self._next("{", required=False)
        if syntax.notation and (syntax.notation.starts_as_json or not is_braced):
            tool = self._tools.get(name)
            yield from syntax.notation.read(
                self._scanner, tool.parameters if tool else {}, self._write
            )
            self._close()
        elif is_braced:
            yield from self._json_arguments()
        else:
            yield from self._tagged(syntax.tags)

    def _has_another(self) -> Step[bool]:
        """Reads what closes a call. It is whole, so words left out or repeated do no harm."""
        syntax = self._syntax
        others = _JSON_CLOSERS if syntax.arguments_key else ()
        while syntax.closers and (word := (yield from self._optional(*syntax.closers, *others))):
            self._commit()
            if word == syntax.closers[-1]:
                while (yield from self._optional(word)):
                    self._commit()
                return False
        if syntax.arguments_key:
            yield from self._optional(*_JSON_SEPARATORS)
        start = "{" if syntax.arguments_key else syntax.section_open and syntax.inner_trigger
        return bool(start and (yield from self._next(start, required=False)))

    def _name_and_arguments(self) -> Step[None]:
        """Reads a call that is one JSON object, with its members in any order."""
        early: object = {}
        yield from self._expect("{")
        while True:
            key = yield from self._json()
            yield from self._expect(":")
            if key == "name" and not self._name:
                self._begin(self._checked((yield from self._json())))
            elif key in _ARGUMENT_KEYS and not self._whole:
                if self._name and (yield from self._next("{", required=False)):
                    yield from self._json_arguments()
                else:
                    early = yield from self._json()
            elif key in ("id", "type"):
                yield from self._json()
            else:
                raise MalformedError
            mark = yield from self._optional(",", "}")
            if mark == "}" or (not mark and self._whole):
                break
            if not mark:
                raise MalformedError
        if not self._whole:
            early = _load(early) if isinstance(early, str) else early
            if not self._name or not isinstance(early, dict):
                raise MalformedError
            self._write(json_values.dump(early)[:-1])
            self._close()
        elif mark:
            self._commit()

    def _json_arguments(self) -> Step[None]:
        pieces: list[str] = []
        last = ""  # Withheld, as the closing brace is only for arguments that prove valid.

        def write(text: str) -> None:
            nonlocal last
            if text:
                pieces.append(text)
                self._write(last + text[:-1])
                last = text[-1]

        if not (yield from self._scanner.json_value(write)):
            self._write(last)
            raise MalformedError
        _load("".join(pieces))
        self._close()

    def _tagged(self, tags: Tags | None) -> Step[None]:
        """Reads arguments that are in tags. Without `tags`, there can be none."""
        given: set[str] = set()
        self._write("{")
        while tags and (yield from self._next(words(tags.key_open)[0], required=False)):
            key, types = yield from self._key(tags)
            self._write(f"{', ' if given else ''}{json_values.dump(key)}: ")
            given.add(key)
            if types == {"string"}:
                self._write('"')
                yield from self._bare(tags, given, lambda t: self._write(json_values.dump(t)[1:-1]))
                self._write('"')
            else:
                pieces: list[str] = []
                try:
                    yield from self._bare(tags, given, pieces.append)
                except MalformedError:
                    self._write(json_values.dump("".join(pieces))[:-1])
                    raise
                self._write(json_values.dump(typed_value("".join(pieces), types)))
        if not given:
            yield from self._next(*self._syntax.closers)
            if self._name not in self._tools and not self._syntax.inner_trigger:
                raise MalformedError  # In GLM's syntax, "<tool_call> and </tool_call>" would do.
        elif not (yield from self._next(*self._syntax.closers, required=False)):
            required = self._schema().get("required")
            if isinstance(required, list) and not given.issuperset(map(str, required)):
                raise MalformedError
        self._close()

    def _key(self, tags: Tags) -> Step[tuple[str, set[str]]]:
        """Reads up to the value. Its types come from the markup, or else from the schema."""
        yield from self._expect(*words(tags.key_open))
        key = (yield from self._scanner.span(KEY_CHARACTERS)).strip().removesuffix("'")
        if tags.json_key_close:
            *common, for_text = words(tags.key_close)
            yield from self._expect(*common)
            if word := (yield from self._optional(for_text, words(tags.json_key_close)[-1])):
                return key, {"string"} if word == for_text else set()
        yield from self._expect(*((">",) if tags.json_key_close else words(tags.key_close)))
        tool = self._tools.get(self._name)
        return key, parameter_types(tool.parameters if tool else {}, key)

    def _bare(self, tags: Tags, given: Collection[str], sink: Sink) -> Step[None]:
        """A value has no escapes, so a tag in it ends it only where the call goes on from there."""
        scanner = self._scanner
        ends: tuple[str, ...] = tags.padding + tags.value_close, tags.value_close
        has_own_lines = tags.padding and (yield from scanner.accept(tags.padding))
        if not (self._name in self._tools and self._tools[self._name].strict):
            # The closing tag may be missing, and then what would follow it ends the value.
            unclosed = words(tags.key_open)[0], *self._syntax.closers
            leads = (tags.after,) if has_own_lines else (tags.after, "")
            ends += tuple(lead + word for lead in leads for word in unclosed)
        restarts = self._syntax.openers if self._in_reasoning else ()
        while end := (yield from scanner.until(ends + restarts, sink)):
            if end in restarts and (yield from scanner.ahead(self._starts_call())):
                break  # The call was abandoned, and this call's tags must not complete it.
            if end not in restarts and (yield from scanner.ahead(self._ends_value(tags, given))):
                yield from self._optional(tags.value_close)
                return
            sink((yield from scanner.accept(end)))
        raise MalformedError

    def _ends_value(self, tags: Tags, given: Collection[str]) -> Step[bool]:
        syntax, key_open = self._syntax, words(tags.key_open)[0]
        if (yield from self._optional(tags.value_close)):
            if (yield from self._next(key_open, *syntax.closers, *syntax.openers, required=False)):
                return True
        elif (yield from self._next(key_open, required=False)):
            try:
                key, _ = yield from self._key(tags)
            except MalformedError:
                return False
            declared = self._schema().get("properties")
            return key not in given and (not isinstance(declared, dict) or key in declared)
        else:
            for word in syntax.closers:
                yield from self._optional(word)
            if (yield from self._next(*syntax.openers, required=False)):
                return (yield from self._starts_call())
        if self._in_reasoning and (yield from self._optional(self._reasoning_close)):
            yield from self._scanner.spaces()
        return (yield from self._scanner.is_over()) and self._scanner.stopped

    def _starts_call(self) -> Step[bool]:
        """Whether the opener here leads to the name of an offered tool."""
        opening = words(self._syntax.section_open + self._syntax.call_open)
        for piece in _pieces(opening):
            yield from self._optional(piece)
        return (yield from self._scanner.span(NAME_CHARACTERS)) in self._tools

    def _schema(self) -> dict[str, Any]:
        tool = self._tools.get(self._name)
        return resolved(tool.parameters, tool.parameters) if tool else {}

    def _json(self) -> Step[object]:
        pieces: list[str] = []
        yield from self._scanner.spaces()
        yield from self._scanner.json_value(pieces.append)
        return _load("".join(pieces))

    def _next(self, *options: str, required: bool = True) -> Step[str]:
        yield from self._scanner.spaces()
        word = yield from self._scanner.peek(*options)
        if required and not word:
            raise MalformedError
        return word

    def _optional(self, *options: str) -> Step[str]:
        yield from self._scanner.spaces()
        return (yield from self._scanner.accept(*options))

    def _expect(self, *sequence: str) -> Step[None]:
        """A quote in the markup may be single, or left out."""
        for piece in _pieces(sequence):
            if piece == '"':
                yield from self._scanner.accept('"', "'")
            elif not (yield from self._optional(piece)):
                raise MalformedError

    def _checked(self, name: object) -> str:
        syntax = self._syntax
        if not isinstance(name, str) or not is_tool_name(name):
            raise MalformedError
        is_announced = self._opener in syntax.triggers
        if (tool := self._tools.get(name)) is None:
            is_call = is_announced and not self._in_reasoning
        else:
            # A strict tool's call counts only where the grammar has held it to its schema.
            is_held = (is_announced or not self._opener) and (
                syntax.ends_reasoning or not self._in_reasoning
            )
            is_call = is_held or not tool.strict
        if not is_call:
            raise MalformedError
        return name

    def _begin(self, name: str) -> None:
        self._name = name
        self._held = io.StringIO()
        self._started = self._whole = False

    def _write(self, text: str, release: bool = False) -> None:
        if not self._started:
            self._held.write(text)
            if not release and (self._in_reasoning or self._held.tell() <= STREAM_AFTER):
                return
            self._started, text = True, self._held.getvalue()
            self._emit(CallStart(self._count, f"call_{secrets.token_hex(12)}", self._name))
            self._count += 1
        if text:
            self._emit(CallArguments(self._count - 1, text))

    def _close(self) -> None:
        self._write("}", release=True)
        self._whole = True
        self._commit()

    def _commit(self) -> None:
        self.markup.append(self._scanner.taken())


def _pieces(markup: Sequence[str]) -> list[str]:
    return [piece for word in markup for piece in re.findall('"|[^"]+', word)]


def _load(text: str) -> object:
    if (value := json_values.load_or(text, ...)) is ...:
        raise MalformedError
    return value
