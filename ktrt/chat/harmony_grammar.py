"""The replies in Harmony that a request allows, as a grammar."""

from collections.abc import Sequence

from ktrt.chat.harmony_replies import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    FINAL,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    PREAMBLE,
    RETURN,
)
from ktrt.chat.lark_rules import Grammar, containing, either, join, quoted, without
from ktrt.chat.schemas import Schema
from ktrt.chat.tools import Tool


def harmony_grammar(
    may_reason: bool, schema: Schema | None, tools: Sequence[Tool], forced: bool
) -> str:
    """A call ends the reply, so there is at most one."""
    grammar = Grammar()
    is_free = schema is None and not forced
    endings = [_call(grammar, tool) for tool in tools]
    if is_free:
        endings.append(grammar.terminal(f"{quoted(FINAL)} {_text()}"))
    elif schema is not None and not forced:
        endings.append(join(_final(grammar), grammar.json(schema or {"type": "object"})))
    earlier = [ANALYSIS] * may_reason + [PREAMBLE] * is_free
    return grammar.text(join(_messages(grammar, earlier), either(endings)))


def harmony_frame(may_reason: bool, answer: str) -> str:
    grammar = Grammar()
    return grammar.text(join(_messages(grammar, [ANALYSIS] * may_reason), _final(grammar), answer))


def _messages(grammar: Grammar, headers: Sequence[str]) -> str:
    if not headers:
        return ""
    message = join(either(list(map(quoted, headers))), _text(), quoted(END + ASSISTANT))
    return f"{grammar.terminal(message)}*"


def _final(grammar: Grammar) -> str:
    return grammar.terminal(join(quoted(f"{CHANNEL}final"), _content_type(), quoted(MESSAGE)))


def _call(grammar: Grammar, tool: Tool) -> str:
    recipient = quoted(f" to={FUNCTIONS}{tool.name}")
    channel = either([quoted(CHANNEL + name) for name in ("commentary", "analysis")])
    address = either([join(recipient, channel), join(channel, recipient)])
    header = grammar.terminal(join(address, _content_type(), quoted(MESSAGE)))
    return join(header, grammar.json({**tool.parameters, "type": "object"}))


def _content_type() -> str:
    forms = " json", " code", f"{CONSTRAIN}json", f" {CONSTRAIN}json", f" {CONSTRAIN} json"
    return either(list(map(quoted, forms))) + "?"


def _text() -> str:
    """One exclusion for all the markers: one for each would exhaust llguidance's lexer."""
    return without([containing(*MARKERS, CALL, RETURN)])
