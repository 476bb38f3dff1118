"""MiniMax-M3's arguments: an element for each key, which nests, with `item` for an array's items.

No tag shows a value's type, and a null is left out, so the schema decides both.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ktformats.errors import InputError
from ktrt.chat import json_values
from ktrt.chat.lark_rules import ANY_KEY, Grammar, join, members, quoted, untyped_text
from ktrt.chat.scanner import Scanner, Sink, Step
from ktrt.chat.schemas import Schema, alternatives, resolved, typed_value
from ktrt.chat.syntax import MINIMAX_PREFIX, MalformedError
from ktrt.chat.tools import Tool
from ktrt.chat.value_rules import ValueRules

Options = list[dict[str, Any]]

_OPEN, _CLOSE = f"{MINIMAX_PREFIX}<", f"{MINIMAX_PREFIX}</"
_CALL_ENDS = f"{_CLOSE}invoke>", f"{_CLOSE}tool_call>"
_ITEM = "item"
_KEY = re.compile(r'[^<>"\n]*')
_TEXT_LIMITS = {"minLength", "enum", "const", "pattern"}


class ElementArguments:
    starts_as_json = False

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def read(self, scanner: Scanner, parameters: Schema, write: Sink) -> Step[None]:
        reader = _Reader(scanner, parameters, write)
        whole = [resolved(parameters, parameters)]
        given = yield from reader.members(whole, (yield from reader.key()), 1)
        if not (yield from scanner.peek(*_CALL_ENDS)):
            has_stopped = given and (yield from scanner.is_over()) and scanner.stopped
            if not (has_stopped and given.issuperset(_required(whole[0]))):
                raise MalformedError

    def rule(self, grammar: Grammar, tool: Tool) -> str:
        rules = _Rules(grammar, tool)
        return rules.finished(rules.elements(resolved(tool.parameters, tool.parameters)))


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        children = [(key, child) for key, child in value.items() if child is not None]
    elif isinstance(value, list):
        children = [(_ITEM, child) for child in value]
    else:
        return value if isinstance(value, str) else "" if value is None else json_values.dump(value)
    return "".join(f"{_OPEN}{key}>{_written(child)}{_CLOSE}{key}>" for key, child in children)


def _properties(schema: Schema) -> Mapping[str, Any]:
    return listed if isinstance(listed := schema.get("properties"), Mapping) else {}


def _required(schema: Schema) -> list[str]:
    return list(map(str, keys)) if isinstance(keys := schema.get("required"), list) else []


def _options(schemas: Collection[Any], root: Schema) -> Options:
    try:
        return [option for schema in schemas for option in alternatives(schema, root)]
    except InputError:  # The reply is under way, so the client is left to judge the value.
        return alternatives({}, root)


def _is_nullable(schema: Any, root: Schema) -> bool:
    """A schema with no type allows null too, but does not ask for it."""
    types = {option["type"] for option in _options([schema], root)}
    return "null" in types and types != {option["type"] for option in alternatives({}, root)}


class _Reader:
    def __init__(self, scanner: Scanner, root: Schema, write: Sink) -> None:
        self._scanner = scanner
        self._root = root
        self._write = write

    def key(self) -> Step[str | None]:
        """Reads the tag that opens an element, if one is next."""
        scanner = self._scanner
        yield from scanner.spaces()
        if (yield from scanner.peek(_CLOSE)) or not (yield from scanner.accept(_OPEN)):
            return None
        return (yield from self._rest_of_tag())

    def members(self, objects: Options, key: str | None, depth: int) -> Step[set[str]]:
        """Reads an object from its first `key` on, and writes all of it but the last brace."""
        given: set[str] = set()
        self._write("{")
        while key is not None:
            self._write(f"{', ' if given else ''}{json_values.dump(key)}: ")
            given.add(key)
            declared = [_properties(each)[key] for each in objects if key in _properties(each)]
            others = [each.get("additionalProperties") for each in objects] or [{}]
            closer = f"{_CLOSE}{key}>" if declared else _CLOSE
            yield from self._value(_options(declared or others, self._root), closer, depth)
            key = yield from self.key()
        for key in self._left_out(objects, given):
            self._write(f"{', ' if given else ''}{json_values.dump(key)}: null")
            given.add(key)
        return given

    def _left_out(self, objects: Options, given: set[str]) -> list[str]:
        """The nulls that would complete the likeliest of `objects`."""
        for schema in sorted(objects, key=lambda each: len(given - _properties(each).keys())):
            lacking = [key for key in dict.fromkeys(_required(schema)) if key not in given]
            if all(_is_nullable(_properties(schema).get(key), self._root) for key in lacking):
                return lacking
        return []

    def _value(self, options: Options, closer: str, depth: int) -> Step[None]:
        scanner, types = self._scanner, {option["type"] for option in options}
        if depth > json_values.MAX_DEPTH:
            raise MalformedError
        if types == {"string"}:
            self._write('"')
            yield from scanner.until((closer,), lambda t: self._write(json_values.dump(t)[1:-1]))
            yield from self._close()
            self._write('"')
        elif (yield from scanner.ahead(self.key())) is None:
            pieces: list[str] = []
            if not (yield from scanner.until((closer,), pieces.append)):
                self._write(json_values.dump("".join(pieces))[:-1])
            yield from self._close()
            self._write(json_values.dump(self._typed("".join(pieces), options)))
        else:
            key = yield from self.key()
            objects = [option for option in options if option["type"] == "object"]
            names_items = any(_ITEM in _properties(each) for each in objects)
            if key == _ITEM and not names_items and ("array" in types or not objects):
                yield from self._items([o for o in options if o["type"] == "array"], depth + 1)
                end = "]"
            else:
                yield from self.members(objects, key, depth + 1)
                end = "}"
            yield from self._close()
            self._write(end)

    def _typed(self, text: str, options: Options) -> object:
        """An element with nothing in it is any value that has no text of its own."""
        types = {option["type"] for option in options}
        texts = [option for option in options if option["type"] == "string"]
        if not (text if texts else text.strip()) and all(_TEXT_LIMITS & t.keys() for t in texts):
            if any(o["type"] == "array" and not o.get("minItems") for o in options):
                return []
            if objects := [option for option in options if option["type"] == "object"]:
                return dict.fromkeys(self._left_out(objects, set()))
            if "null" in types and not texts:
                return None
        return typed_value(text, types)

    def _items(self, arrays: Options, depth: int) -> Step[None]:
        place = 0
        while not place or (yield from self.key()) is not None:
            self._write(", " if place else "[")
            schemas = [_item_schema(each, place) for each in arrays] or [{}]
            yield from self._value(_options(schemas, self._root), f"{_CLOSE}{_ITEM}>", depth)
            place += 1

    def _close(self) -> Step[None]:
        if not (yield from self._scanner.accept(_CLOSE)):
            raise MalformedError
        yield from self._rest_of_tag()

    def _rest_of_tag(self) -> Step[str]:
        key = yield from self._scanner.span(_KEY)
        if not (yield from self._scanner.accept(">")):
            raise MalformedError
        return key


def _item_schema(array: Schema, place: int) -> Any:
    first = array.get("prefixItems")
    return first[place] if isinstance(first, list) and place < len(first) else array.get("items")


class _Rules(ValueRules):
    def forms(self, options: Options, closing: str) -> list[str]:
        text, others = untyped_text(options, MINIMAX_PREFIX, self.tool)
        bodies = self.scalars(others)
        bodies += [self.elements(option) for option in others if option["type"] == "object"]
        tags = quoted(f"{_OPEN}{_ITEM}>"), quoted(f"{_CLOSE}{_ITEM}>")
        bodies += [self.items(option, *tags, "") for option in others if option["type"] == "array"]
        forms = [self.grammar.terminal(f"{text} {closing}")] if text else []
        return forms + [join(body, closing) for body in bodies]

    def elements(self, schema: Schema) -> str:
        if (listed := members(schema, self.tool)) is None:
            # No grammar of this kind can make a closing tag repeat its key, so any closes it.
            opening, closing = (
                self.grammar.terminal(join(quoted(tag), ANY_KEY, '">"')) for tag in (_OPEN, _CLOSE)
            )
            return f"({opening} {self.value(schema.get('additionalProperties', True), closing)})*"
        elements = []
        for key, value, required in listed:
            element = join(quoted(f"{_OPEN}{key}>"), self.value(value, quoted(f"{_CLOSE}{key}>")))
            is_needed = required and not _is_nullable(value, self.tool.parameters)
            elements.append(element if is_needed else f"({element})?")
        return join(*elements)
