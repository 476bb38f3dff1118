"""The replies that a request allows, as a grammar in llguidance's variant of Lark.

Its lexer is greedy and never goes back. So free text shares one terminal with the marker that ends
it, and no two terminals that could both go on are left to compete.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.schemas import Schema, alternatives, enum_values, resolved
from ktrt.chat.syntax import THINK_CLOSE, THINK_OPEN, CallSyntax, Tags, words
from ktrt.chat.tools import Tool
from ktrt.confined.lark_literal import literal

MAX_GRAMMAR_CHARACTERS = 4 * 2**20

# Forcing would spell out the shared start of two markers, and so rule out their own tokens.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY = "/(?s:.*)/"
_GAP = r"/[ \n]{1,4}/"
# Where any amount of space is allowed, a model can write it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$ref"}
_ACROSS_PROPERTIES = {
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


def reply_grammar(
    reasoning: str,
    syntax: CallSyntax | None,
    schema: Schema | None,
    tools: Sequence[Tool],
    forced: bool,
    single: bool,
) -> str:
    """Without a schema or a forced call, text is free and only the calls in it are held."""
    grammar = _Grammar()
    free = schema is None and not forced
    answers = [] if schema is None or forced else [grammar.json(schema or {"type": "object"})]
    triggers = syntax.triggers if syntax and tools else ()
    trigger = _either([_literal(word) for word in triggers])
    excluded = [_containing(word) for word in triggers]
    after_trigger = ""
    # The parser would take this for reasoning, so it cannot also be the answer's text.
    not_text = [rf"(/\s*/ {_literal(THINK_OPEN)} {_ANY})"] if reasoning == "possible" else []
    if syntax and tools:
        opening, calls = _calls(grammar, syntax, tools, single or not syntax.parallel)
        after_trigger = _join(_literal(opening.removeprefix(syntax.trigger)), calls)
        if free and syntax.bare_start:
            brackets = "".join(rf"\s*\{c}" for c in dict.fromkeys(syntax.bare_start + "{"))
            not_text.append(rf'/{brackets}\s*"(name|arguments|parameters)"\s*:(?s:.*)/')
            answers.append(_join(grammar.terminal(rf'/{brackets}\s*"name":/'), calls))
        if triggers:
            before = _without(excluded + not_text) if free else ""
            answers.append(_join(grammar.terminal(_join(before, trigger)), after_trigger))
        elif forced:
            answers.append(after_trigger)
        elif not free:
            raise InputError(
                "This model's calls look like a JSON answer. Send tools or a response_format.",
                "response_format",
            )
    if free:
        answers.append(grammar.terminal(_without(excluded + not_text)))
    answer = grammar.rule(_join("" if free else f"{_GAP}?", _either(answers)))

    starts = [] if reasoning == "open" else [answer]
    if reasoning != "closed":
        opener = rf"/\s*/ {_literal(THINK_OPEN)}" if free else _literal(THINK_OPEN)
        may_call = bool(syntax and syntax.ends_reasoning and triggers)
        thought = _without([_containing(THINK_CLOSE), *(excluded if may_call else [])])
        thought = _join(opener if reasoning == "possible" else "", thought)
        # GLM starts a line before it thinks.
        gap = f"{_GAP}?" if reasoning == "possible" and not free else ""
        starts.append(_join(gap, grammar.terminal(f"{thought} {_literal(THINK_CLOSE)}"), answer))
        if may_call:
            starts.append(_join(gap, grammar.terminal(f"{thought} {trigger}"), after_trigger))
    return "\n".join([_OPTIONS, f"start: {_either(starts)}", *grammar.lines])


def after_reasoning(reasoning: str, answer: str) -> list[str]:
    """A grammar for a reply that reasons before `answer`, and one for a reply that does not.

    Those that cannot be are left out. In one grammar their terminals would compete.
    """
    grammars = []
    if reasoning != "closed":
        opener = rf'"\n"? {_literal(THINK_OPEN)}' if reasoning == "possible" else ""
        thought = _join(opener, _without([_containing(THINK_CLOSE)]), _literal(THINK_CLOSE))
        # A terminal of one character cannot take the start of the answer away.
        grammars.append(f"{_OPTIONS}\nstart: THOUGHT /[ \\n]/{{0,4}} {answer}\nTHOUGHT: {thought}")
    if reasoning != "open":
        grammars.append(f"{_OPTIONS}\nstart: {answer}")
    return grammars


class _Grammar:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    @property
    def lines(self) -> list[str]:
        return [f"{name}: {body}" for (_, body), name in self._names.items()]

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


def _calls(
    grammar: _Grammar, syntax: CallSyntax, tools: Sequence[Tool], single: bool
) -> tuple[str, str]:
    """The text that opens the first call, and the rule for all that follows it."""
    opening = syntax.call_open + ('{"name":' if syntax.arguments_key else "")
    options = []
    for tool in tools:
        before, after = syntax.head(tool.name)
        before = before.removeprefix(opening)
        head = _literal(before + after)
        if syntax.numbered_prefix:
            head = _join(_literal(before), "/[0-9]{1,6}/", _literal(after))
        if syntax.tags:
            arguments = _tagged_arguments(grammar, syntax.tags, tool)
        else:
            arguments = grammar.json({**tool.parameters, "type": "object"})
        options.append(_join(head, arguments))
    call = grammar.rule(_join(_either(options), _literal(syntax.tail)))
    more = "" if single else f"({_literal(syntax.separator + opening)} {call})*"
    calls = grammar.rule(_join(call, more, _literal(syntax.section_close)))
    return syntax.section_open + opening, calls


def _tagged_arguments(grammar: _Grammar, tags: Tags, tool: Tool) -> str:
    schema = resolved(tool.parameters, tool.parameters)
    _refuse(schema, _COMBINING | _ACROSS_PROPERTIES, tool)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = schema.get("additionalProperties", True)
    if not isinstance(properties, dict) or not _is_list_of_text(required):
        raise InputError(f"The schema of {tool.name} has bad properties or required.", "tools")
    if "properties" not in schema and not required and others is not False:
        key = _join(_literal(tags.key_open), "/[A-Za-z0-9_]{1,64}/")
        return f"({key} {_tagged_value(grammar, tags, others, tool)})*"
    members = []
    for key in dict.fromkeys([*properties, *required]):
        if re.search(r'[<>"\n]', key) or key != key.strip():
            raise InputError(f"This model cannot write {tool.name}'s parameter {key!r}.", "tools")
        value = properties.get(key, others)
        if value is not False or key in required:
            # Part of one literal with the key, which may be the start of another key.
            member = _tagged_value(grammar, tags, value, tool, tags.key_open + key)
            members.append(member if key in required else f"{member}?")
    return _join(*members)


def _tagged_value(grammar: _Grammar, tags: Tags, schema: Any, tool: Tool, key: str = "") -> str:
    options = [] if schema is False else alternatives(schema, tool.parameters)
    texts = [_bare_text(option, tool) for option in options if option["type"] == "string"]
    others = [option for option in options if option["type"] != "string"]
    closing = tags.padding + tags.value_close + tags.after
    forms = []
    if texts:
        excluded, word_values = [_containing(words(tags.value_close)[0])], []
        if not tags.json_key_close:
            excluded += [_LOOKALIKES[o["type"]] for o in others if o["type"] in _LOOKALIKES]
            # These start as text does, so they must be in its terminal.
            word_values = [_literal(json.dumps(v)) for o in others for v in _word_values(o)]
            others = [option for option in others if option["type"] not in _WORD_VALUES]
        text = _either([f"({_either(texts)} & {_without(excluded)})", *word_values])
        value = grammar.terminal(f"{text} {_literal(closing)}")
        forms.append(_join(_literal(key + tags.key_close + tags.padding), value))
    if others:
        types = sorted({option["type"] for option in others})
        value = grammar.json(_standalone({"allOf": [schema, {"type": types}]}, tool.parameters))
        opening = key + (tags.json_key_close or tags.key_close) + tags.padding
        forms.append(_join(_literal(opening), value, _literal(closing)))
    if not forms:
        raise InputError(f"No value fits a parameter of {tool.name}.", "tools")
    return grammar.rule(_either(forms))


def _bare_text(schema: Schema, tool: Tool) -> str:
    from llguidance import regex_to_lark

    _refuse(schema, _COMBINING, tool)
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    pattern, listed = schema.get("pattern", ""), enum_values(schema)
    if not re.fullmatch(r"\d+,\d*", f"{shortest},{longest}") or not isinstance(pattern, str):
        raise InputError(f"The schema of {tool.name} has a bad length or pattern.", "tools")
    conditions = [f"/(?s:.{{{shortest},{longest}}})/"]
    if listed is not None:
        texts = [literal(value) for value in listed if isinstance(value, str)]
        if not texts:
            raise InputError(f"No value fits a parameter of {tool.name}.", "tools")
        conditions.append(_either(texts))
    if pattern:
        # A schema's pattern may match anywhere, and a terminal's matches the whole.
        core = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        before = "" if pattern.startswith("^") else _ANY
        after = "" if re.search(r"(?<!\\)\$$", pattern) else _ANY
        inside = regex_to_lark(f"(?:{core})", "dw")
        conditions.append(f"({_join(before, f'/{inside}/', after)})")
    return f"({' & '.join(conditions)})"


def _word_values(schema: Schema) -> list[bool | None]:
    listed, values = enum_values(schema), _WORD_VALUES.get(schema["type"], [])
    return [value for value in values if listed is None or any(value is v for v in listed)]


def _standalone(part: Schema, root: Schema) -> Schema:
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


def _refuse(schema: Schema, keywords: set[str], tool: Tool) -> None:
    if found := sorted(keywords.intersection(schema)):
        raise InputError(
            f"The schema of {tool.name} uses {', '.join(found)} where this model's format for "
            "calls cannot enforce it. Simplify the schema, or let the model call freely.",
            "tools",
        )


def _is_list_of_text(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _literal(text: str) -> str:
    return literal(text) if text else ""


def _containing(text: str) -> str:
    return f"({_ANY} {_literal(text)} {_ANY})"


def _without(excluded: Sequence[str]) -> str:
    return f"({' & ~'.join([_ANY, *excluded])})"


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def _join(*items: str) -> str:
    return " ".join(filter(None, items))
