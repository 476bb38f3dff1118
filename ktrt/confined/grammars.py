"""A trial of a grammar. llguidance limits much of its work, but some schemas take it minutes."""

from typing import Any

from llguidance import LLMatcher, LLParserLimits

from ktrt.chat.written import Kind, written_grammars


def try_compiling(grammar: str, limits: dict[str, Any]) -> None:
    LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))


def convert(kind: Kind, source: Any, reasoning: str, limits: dict[str, Any]) -> list[str]:
    grammars = written_grammars(kind, source, reasoning)
    try_compiling(grammars[0], limits)
    return grammars
