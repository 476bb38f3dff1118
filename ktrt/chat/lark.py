"""The replies that a request allows, as a grammar in llguidance's variant of Lark."""

from collections.abc import Sequence
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.lark_rules import (
    ANY,
    ANY_KEY,
    GAP,
    OPTIONS,
    Grammar,
    any_form,
    containing,
    delimited_text,
    either,
    join,
    members,
    quoted,
    standalone,
    untyped_text,
    without,
)
from ktrt.chat.schemas import Schema, alternatives, resolved
from ktrt.chat.syntax import CallSyntax, ReasoningTags, Tags, words
from ktrt.chat.tools import Tool


def reply_grammar(
    reasoning: str,
    tags: ReasoningTags,
    syntax: CallSyntax | None,
    schema: Schema | None,
    tools: Sequence[Tool],
    forced: bool,
    single: bool,
) -> str:
    """Without a schema or a forced call, text is free and only the calls in it are held."""
    grammar = Grammar()
    free = schema is None and not forced
    answers = [] if schema is None or forced else [grammar.json(schema or {"type": "object"})]
    triggers = syntax.triggers if syntax and tools else ()
    trigger = either([quoted(word) for word in triggers])
    excluded = [containing(word) for word in triggers]
    after_trigger = ""
    # The parser would take this for reasoning, so it cannot also be the answer's text.
    not_text = [rf"(/\s*/ {quoted(tags.open)} {ANY})"] if reasoning == "possible" else []
    if syntax and tools:
        opening, calls = _calls(grammar, syntax, tools, single or not syntax.parallel)
        after_trigger = join(quoted(opening.removeprefix(syntax.trigger)), calls)
        if free and syntax.bare_start:
            brackets = "".join(rf"\s*\{c}" for c in dict.fromkeys(syntax.bare_start + "{"))
            not_text.append(rf'/{brackets}\s*"(name|arguments|parameters)"\s*:(?s:.*)/')
            answers.append(join(grammar.terminal(rf'/{brackets}\s*"name":/'), calls))
        if triggers:
            before = without(excluded + not_text) if free else ""
            answers.append(join(grammar.terminal(join(before, trigger)), after_trigger))
        elif forced:
            answers.append(after_trigger)
        elif not free:
            raise InputError(
                "This model's calls look like a JSON answer. Send tools or a response_format.",
                "response_format",
            )
    if free:
        answers.append(grammar.terminal(without(excluded + not_text)))
    answer = grammar.rule(join("" if free else f"{GAP}?", either(answers)))

    starts = [] if reasoning == "open" else [answer]
    if reasoning != "closed":
        opener = rf"/\s*/ {quoted(tags.open)}" if free else quoted(tags.open)
        may_call = bool(syntax and syntax.ends_reasoning and triggers)
        thought = without([containing(tags.close), *(excluded if may_call else [])])
        thought = join(opener if reasoning == "possible" else "", thought)
        # GLM starts a line before it thinks.
        gap = f"{GAP}?" if reasoning == "possible" and not free else ""
        starts.append(join(gap, grammar.terminal(f"{thought} {quoted(tags.close)}"), answer))
        if may_call:
            starts.append(join(gap, grammar.terminal(f"{thought} {trigger}"), after_trigger))
    if reasoning == "possible" and tags.closes_unopened and not free:
        starts.append(join(quoted(tags.close), answer))
    return grammar.text(either(starts))


def after_reasoning(reasoning: str, tags: ReasoningTags, answer: str) -> list[str]:
    """A grammar for a reply that reasons before `answer`, and one for a reply that does not.

    Those that cannot be are left out. In one grammar their terminals would compete.
    """
    grammars = []
    if reasoning != "closed":
        opener = rf'"\n"? {quoted(tags.open)}' if reasoning == "possible" else ""
        thought = join(opener, without([containing(tags.close)]), quoted(tags.close))
        if reasoning == "possible" and tags.closes_unopened:
            thought = either([thought, quoted(tags.close)])
        # A terminal of one character cannot take the start of the answer away.
        grammars.append(f"{OPTIONS}\nstart: THOUGHT /[ \\n]/{{0,4}} {answer}\nTHOUGHT: {thought}")
    if reasoning != "open":
        grammars.append(f"{OPTIONS}\nstart: {answer}")
    return grammars


def _calls(
    grammar: Grammar, syntax: CallSyntax, tools: Sequence[Tool], single: bool
) -> tuple[str, str]:
    """The text that opens the first call, and the rule for all that follows it."""
    opening = syntax.call_open + ('{"name":' if syntax.arguments_key else "")
    options = []
    for tool in tools:
        before, after = syntax.head(tool.name)
        before = before.removeprefix(opening)
        head = quoted(before + after)
        if syntax.numbered_prefix:
            head = join(quoted(before), "/[0-9]{1,6}/", quoted(after))
        if syntax.notation:
            arguments = syntax.notation.rule(grammar, tool)
        elif syntax.tags:
            arguments = _tagged_arguments(grammar, syntax.tags, tool)
        else:
            arguments = grammar.json({**tool.parameters, "type": "object"})
        options.append(join(head, arguments))
    call = grammar.rule(join(either(options), quoted(syntax.tail)))
    more = "" if single else f"({quoted(syntax.separator + opening)} {call})*"
    calls = grammar.rule(join(call, more, quoted(syntax.section_close)))
    return syntax.section_open + opening, calls


def _tagged_arguments(grammar: Grammar, tags: Tags, tool: Tool) -> str:
    schema = resolved(tool.parameters, tool.parameters)
    if (listed := members(schema, tool)) is None:
        value = _tagged_value(grammar, tags, schema.get("additionalProperties", True), tool)
        return f"({quoted(tags.key_open)} {ANY_KEY} {value})*"
    # A tag is one literal with its key, which may be the start of another key.
    return join(
        *(
            _tagged_value(grammar, tags, value, tool, tags.key_open + key) + "?" * (not required)
            for key, value, required in listed
        )
    )


def _tagged_value(grammar: Grammar, tags: Tags, schema: Any, tool: Tool, key: str = "") -> str:
    options = [] if schema is False else alternatives(schema, tool.parameters)
    text_of = delimited_text if tags.json_key_close else untyped_text
    text, others = text_of(options, words(tags.value_close)[0], tool)
    closing = tags.padding + tags.value_close + tags.after
    forms = []
    if text:
        value = grammar.terminal(f"{text} {quoted(closing)}")
        forms.append(join(quoted(key + tags.key_close + tags.padding), value))
    if others:
        types = sorted({option["type"] for option in others})
        value = grammar.json(standalone({"allOf": [schema, {"type": types}]}, tool.parameters))
        opening = key + (tags.json_key_close or tags.key_close) + tags.padding
        forms.append(join(quoted(opening), value, quoted(closing)))
    return grammar.rule(any_form(forms, tool))
