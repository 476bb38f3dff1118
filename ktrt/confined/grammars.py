"""A trial of a grammar. llguidance limits much of its work, but some schemas take it minutes."""

from typing import Any

from llguidance import LLMatcher, LLParserLimits


def try_compiling(grammar: str, limits: dict[str, Any]) -> None:
    LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))
