"""A tool's schema as rules, for notations that llguidance's own compiler of JSON cannot serve."""

from abc import ABC, abstractmethod
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.json_values import dump
from ktrt.chat.lark_rules import COMBINING, Grammar, any_form, join, quoted, refuse, standalone
from ktrt.chat.schemas import Schema, alternatives
from ktrt.chat.tools import Tool

_ACROSS_ITEMS = {"const", "enum", "contains", "additionalItems", "unevaluatedItems"}


class ValueRules(ABC):
    """Schemas may refer to themselves, so a value's rule is named first and written later."""

    def __init__(self, grammar: Grammar, tool: Tool) -> None:
        self.grammar = grammar
        self.tool = tool
        self._names: dict[tuple[str, str], str] = {}
        self._pending: list[tuple[str, Any, str]] = []

    @abstractmethod
    def forms(self, options: list[dict[str, Any]], closing: str) -> list[str]:
        """The ways to write a value that fits one of `options`, each followed by `closing`."""

    def value(self, schema: Any, closing: str = "") -> str:
        if (key := (dump(schema), closing)) not in self._names:
            self._names[key] = self.grammar.declare()
            self._pending.append((self._names[key], schema, closing))
        return self._names[key]

    def finished(self, rule: str) -> str:
        """Writes the rules that `rule` needs."""
        while self._pending:
            name, schema, closing = self._pending.pop()
            options = [] if schema is False else alternatives(schema, self.tool.parameters)
            self.grammar.define(name, any_form(self.forms(options, closing), self.tool))
        return rule

    def scalars(self, options: list[Schema]) -> list[str]:
        """One form for all the numbers, booleans and nulls, which are written as in JSON."""
        own = [option for option in options if option["type"] not in ("object", "array")]
        return [self.grammar.json(standalone({"anyOf": own}, self.tool.parameters))] if own else []

    def items(self, schema: Schema, opening: str, closing: str, separator: str) -> str:
        """An array's items, each between `opening` and `closing`."""
        unique = {"uniqueItems"} if schema.get("uniqueItems") else set()
        refuse(schema, COMBINING | _ACROSS_ITEMS | unique, self.tool)
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        counts = least, least if most is None else most
        is_valid = isinstance(first, list) and isinstance(rest, dict | bool)
        if not (is_valid and all(type(n) is int for n in counts) and 0 <= least <= counts[1]):
            raise InputError(f"The schema of {self.tool.name} has bad items or counts.", "tools")
        if rest is False and least <= len(first):
            most = len(first) if most is None else min(most, len(first))

        def item(schema: Any, place: int) -> str:
            return join(quoted(separator * bool(place)), opening, self.value(schema, closing))

        # The first item has no separator, so it is never among the repeated ones.
        first, rule = (first or [rest])[:most], ""
        if most is None or most > len(first):
            limit = "" if most is None else most - len(first)
            rule = f"({item(rest, 1)}){{{max(0, least - len(first))},{limit}}}"
        for place in reversed(range(len(first))):
            rule = self.grammar.rule(join(item(first[place], place), rule)) + "?" * (place >= least)
        return rule
