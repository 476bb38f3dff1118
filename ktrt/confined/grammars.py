"""A trial of a grammar. llguidance limits much of its work, but some schemas take it minutes.

Nothing here may import numpy, as `ktrt.chat` does: its threads would use up the child's memory.
"""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from ktrt.confined.grammar_sources import as_lark


def try_compiling(grammar: str, limits: dict[str, Any]) -> None:
    LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))


def convert(kind: str, source: Any, frames: list[str], limits: dict[str, Any]) -> list[str]:
    """Each of the `frames`, which are Lark, with a client's source as its `@answer`."""
    answer = {"name": "answer", "lark_grammar": as_lark(kind, source)}
    grammars = [json.dumps({"grammars": [{"lark_grammar": frame}, answer]}) for frame in frames]
    if error := LLMatcher.validate_grammar(grammars[0], limits=LLParserLimits(**limits)):
        raise ValueError(error)
    return grammars
