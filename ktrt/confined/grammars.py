"""Writes grammars as Lark, and tries them: some take llguidance minutes, in spite of its limits.

Nothing here may import numpy, as `ktrt.chat` does: its threads would use up the child's memory.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from ktrt.confined.gbnf import gbnf_to_lark
from ktrt.confined.lark_literal import literal

_GBNF = re.compile(r"(?:\s|#.*+)*+[\w-]++\s*::=")
_LARK = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.M)


def try_compiling(grammar: str, limits: dict[str, Any]) -> None:
    LLMatcher.validate_grammar(grammar, limits=LLParserLimits(**limits))


def convert(kind: str, source: Any, frames: list[str], limits: dict[str, Any]) -> list[str]:
    """Gives each of the `frames`, which are Lark, with a client's source as its `@answer`."""
    answer = {"name": "answer", "lark_grammar": _as_lark(kind, source)}
    grammars = [json.dumps({"grammars": [{"lark_grammar": frame}, answer]}) for frame in frames]
    if error := LLMatcher.validate_grammar(grammars[0], limits=LLParserLimits(**limits)):
        raise ValueError(error)
    return grammars


def _as_lark(kind: str, source: Any) -> str:
    if kind == "choice":
        return "start: CHOICE\nCHOICE: " + " | ".join(literal(text) for text in source)
    if kind == "regex":
        return f"start: /{regex_to_lark(_escaped(source), 'dw')}/"
    return source if _LARK.search(source) and not _GBNF.match(source) else gbnf_to_lark(source)


def _escaped(pattern: str) -> str:
    """Nothing in the result can end a regex of Lark."""

    def escape(match: re.Match[str]) -> str:
        if match[0] == "\\":
            raise ValueError("it ends with a lone backslash.")
        return f"\\x{ord(match[0][-1]):02x}" if match[0][-1] in "/\r\n" else match[0]

    return re.sub(r"\\.?|[/\r\n]", escape, pattern, flags=re.S) or "(?:)"
