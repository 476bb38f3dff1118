"""Gemma 4's arguments: JSON with bare keys, and with strings unescaped between two of one token."""

import re
from collections.abc import Mapping
from typing import Any

from ktrt.chat import json_values
from ktrt.chat.lark_rules import ANY_KEY, Grammar, delimited_text, either, join, members, quoted
from ktrt.chat.scanner import Scanner, Sink, Step
from ktrt.chat.schemas import Schema, resolved, typed_value
from ktrt.chat.syntax import MalformedError
from ktrt.chat.tools import Tool
from ktrt.chat.value_rules import ValueRules

QUOTE = '<|"|>'

_KEY = re.compile(r'[^:{}<"\n]*')
_PLAIN_KEY = re.compile(r"""[^:{}<"'\s][^:{}<"\n]*""")


class BracedArguments:
    starts_as_json = True

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def read(self, scanner: Scanner, parameters: Schema, write: Sink) -> Step[None]:
        if not (yield from scanner.accept("{")):
            raise MalformedError
        yield from _children(scanner, write, "{", 1)

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        rules = _Rules(grammar, tool)
        return rules.finished(rules.object(resolved(tool.parameters, tool.parameters)))


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(_key(key) + _written(value[key]) for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json_values.dump(value)


def _key(key: str) -> str:
    return f"{key}:" if _PLAIN_KEY.fullmatch(key) else f"{QUOTE}{key}{QUOTE}:"


def _children(scanner: Scanner, write: Sink, opener: str, depth: int) -> Step[None]:
    """Reads to the end of an object or an array, and writes all of it but that end."""
    if depth > json_values.MAX_DEPTH:
        raise MalformedError
    closer, separator = "}" if opener == "{" else "]", ""
    write(opener)
    while not (yield from _mark(scanner, closer)):
        write(separator)
        if opener == "{":
            write(json_values.dump((yield from _read_key(scanner))) + ": ")
        yield from _value(scanner, write, depth)
        if not ((yield from _mark(scanner, ",")) or (yield from scanner.peek(closer))):
            raise MalformedError
        separator = ", "


def _read_key(scanner: Scanner) -> Step[str]:
    """Models quote keys too, in any of three ways."""
    if quote := (yield from scanner.accept(QUOTE, '"', "'")):
        pieces: list[str] = []
        yield from scanner.until((quote, "\n"), pieces.append)
        key, is_whole = "".join(pieces), (yield from scanner.accept(quote))
    else:
        key = is_whole = (yield from scanner.span(_KEY)).strip()
    if not (is_whole and (yield from _mark(scanner, ":"))):
        raise MalformedError
    return key


def _value(scanner: Scanner, write: Sink, depth: int) -> Step[None]:
    mark = yield from _mark(scanner, QUOTE, "{", "[")
    if mark == QUOTE:
        write('"')
        yield from scanner.until((QUOTE,), lambda text: write(json_values.dump(text)[1:-1]))
        if not (yield from scanner.accept(QUOTE)):
            raise MalformedError
        write('"')
    elif mark:
        yield from _children(scanner, write, mark, depth + 1)
        write("}" if mark == "{" else "]")
    else:
        pieces: list[str] = []
        is_whole = yield from scanner.json_value(pieces.append)
        text = "".join(pieces)
        if not is_whole or (value := typed_value(text, set())) == text:
            raise MalformedError
        write(json_values.dump(value))


def _mark(scanner: Scanner, *options: str) -> Step[str]:
    yield from scanner.spaces()
    return (yield from scanner.accept(*options))


class _Rules(ValueRules):
    def forms(self, options: list[dict[str, Any]], closing: str) -> list[str]:
        text, others = delimited_text(options, QUOTE, self.tool)
        forms = [self.grammar.terminal(join(quoted(QUOTE), text, quoted(QUOTE)))] if text else []
        forms += [self.object(option) for option in others if option["type"] == "object"]
        arrays = (option for option in others if option["type"] == "array")
        forms += [join('"["', self.items(option, "", "", ","), '"]"') for option in arrays]
        return forms + self.scalars(others)

    def object(self, schema: Schema) -> str:
        """Keys are sorted, as the template sorts them in declarations and in calls."""
        if (listed := members(schema, self.tool)) is None:
            key = self.grammar.terminal(f'{ANY_KEY} ":"')
            member = join(key, self.value(schema.get("additionalProperties", True)))
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From each member on: the rule where none came before, and the rule after one.
        first = later = '"}"'
        for key, value, required in sorted(listed, key=lambda each: each[0].lower())[::-1]:
            given = self.grammar.rule(join(quoted(_key(key)), self.value(value), later))
            first = given if required else self.grammar.rule(either([given, first]))
            later = self.grammar.rule(either([f'"," {given}', *([] if required else [later])]))
        return f'"{{" {first}'
