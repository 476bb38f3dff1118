"""The pieces of a grammar in llguidance's variant of Lark.

Its lexer is greedy and never goes back. So free text shares one terminal with the marker that ends
it, and no two terminals that could both go on are left to compete.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.schemas import Schema, enum_values
from ktrt.chat.tools import Tool
from ktrt.confined.lark_literal import literal

MAX_GRAMMAR_CHARACTERS = 4 * 2**20

# Forcing would spell out the shared start of two markers, and so rule out their own tokens.
OPTIONS = '%llguidance {"no_forcing": true}'
ANY = "/(?s:.*)/"
GAP = r"/[ \n]{1,4}/"
ANY_KEY = "/[A-Za-z0-9_]{1,64}/"
# Where any amount of space is allowed, a model can write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$ref"}
ACROSS_PROPERTIES = {
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
# Bare text that the parser could take for a value of another type.
_LOOKALIKES = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "integer": r"/\s*[-0-9](?s:.*)/",
    "number": r"/\s*[-0-9](?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_WORD_VALUES: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}


class Grammar:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._declared: dict[str, str] = {}
        self._size = 0

    def text(self, start: str) -> str:
        lines = [f"{name}: {body}" for (_, body), name in self._names.items()]
        lines += [f"{name}: {body}" for name, body in self._declared.items()]
        return "\n".join([OPTIONS, f"start: {start}", *lines])

    def declare(self) -> str:
        """Names a rule before `define` gives its body, which may then refer to it."""
        self._declared[name := f"declared_{len(self._declared)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self._declared[name] = self.rule(body)

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def _define(self, kind: str, body: str) -> str:
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise InputError("The tools' schemas are too large to enforce. Offer fewer.", "tools")
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")


def members(schema: Schema, tool: Tool) -> list[tuple[str, Any, bool]] | None:
    """An object's keys, each with its schema and whether it is required. None where any will do."""
    refuse(schema, COMBINING | ACROSS_PROPERTIES, tool)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = schema.get("additionalProperties", True)
    if not isinstance(properties, dict) or not _is_list_of_text(required):
        raise InputError(f"The schema of {tool.name} has bad properties or required.", "tools")
    if "properties" not in schema and not required and others is not False:
        return None
    found = []
    for key in dict.fromkeys([*properties, *required]):
        if re.search(r'[<>"\n]', key) or key != key.strip():
            raise InputError(f"This model cannot write {tool.name}'s parameter {key!r}.", "tools")
        if (value := properties.get(key, others)) is not False or key in required:
            found.append((key, value, key in required))
    return found


def untyped_text(options: Sequence[Schema], end: str, tool: Tool) -> tuple[str, list[Schema]]:
    """For a value whose markup does not show its type: the text that is read as one of `options`
    and has no `end` in it, and the options that are left."""
    texts = [bare_text(option, tool) for option in options if option["type"] == "string"]
    others = [option for option in options if option["type"] != "string"]
    if not texts:
        return "", others
    excluded = [_LOOKALIKES[o["type"]] for o in others if o["type"] in _LOOKALIKES]
    # These start as text does, so they must be in its terminal.
    word_values = [quoted(json.dumps(v)) for o in others for v in _word_values(o)]
    text = either([f"({either(texts)} & {without([containing(end), *excluded])})", *word_values])
    return text, [option for option in others if option["type"] not in _WORD_VALUES]


def delimited_text(options: Sequence[Schema], end: str, tool: Tool) -> tuple[str, list[Schema]]:
    """The same, for a value whose markup shows that it is a string."""
    texts = [bare_text(option, tool) for option in options if option["type"] == "string"]
    others = [option for option in options if option["type"] != "string"]
    return f"({either(texts)} & {without([containing(end)])})" if texts else "", others


def any_form(forms: Sequence[str], tool: Tool) -> str:
    if not forms:
        raise InputError(f"No value fits a parameter of {tool.name}.", "tools")
    return either(forms)


def bare_text(schema: Schema, tool: Tool) -> str:
    from llguidance import regex_to_lark

    refuse(schema, COMBINING, tool)
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    pattern, listed = schema.get("pattern", ""), enum_values(schema)
    if not re.fullmatch(r"\d+,\d*", f"{shortest},{longest}") or not isinstance(pattern, str):
        raise InputError(f"The schema of {tool.name} has a bad length or pattern.", "tools")
    conditions = [f"/(?s:.{{{shortest},{longest}}})/"]
    if listed is not None:
        texts = [literal(value) for value in listed if isinstance(value, str)]
        if not texts:
            raise InputError(f"No value fits a parameter of {tool.name}.", "tools")
        conditions.append(either(texts))
    if pattern:
        # A schema's pattern may match anywhere, and a terminal's matches the whole.
        core = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        before = "" if pattern.startswith("^") else ANY
        after = "" if re.search(r"(?<!\\)\$$", pattern) else ANY
        inside = regex_to_lark(f"(?:{core})", "dw")
        conditions.append(f"({join(before, f'/{inside}/', after)})")
    return f"({' & '.join(conditions)})"


def _word_values(schema: Schema) -> list[bool | None]:
    listed, values = enum_values(schema), _WORD_VALUES.get(schema["type"], [])
    return [value for value in values if listed is None or any(value is v for v in listed)]


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with its references still good."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, dict):
            return value
        copy = {key: moved(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            copy["$ref"] = "#/$defs/root" + reference[1:]
        return copy

    own = moved(part)
    return part if own == part else {**own, "$defs": {"root": moved(root)}}


def refuse(schema: Schema, keywords: set[str], tool: Tool) -> None:
    if found := sorted(keywords.intersection(schema)):
        raise InputError(
            f"The schema of {tool.name} uses {', '.join(found)} where this model's format for "
            "calls cannot enforce it. Simplify the schema, or let the model call freely.",
            "tools",
        )


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def quoted(text: str) -> str:
    return literal(text) if text else ""


def containing(*texts: str) -> str:
    return f"({ANY} {either(list(map(quoted, texts)))} {ANY})"


def without(excluded: Sequence[str]) -> str:
    return f"({' & ~'.join([ANY, *excluded])})"


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def join(*items: str) -> str:
    return " ".join(filter(None, items))
