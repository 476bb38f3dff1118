"""A client's own grammar, regex or choices as Lark."""

import re
from typing import Any

from llguidance import regex_to_lark

from ktrt.confined.gbnf import gbnf_to_lark
from ktrt.confined.lark_literal import literal

_GBNF = re.compile(r"(?:\s|#.*+)*+[\w-]++\s*::=")
_LARK = re.compile(r"^[ \t]*[?!]?start[ \t]*:(?!:=)", re.M)


def as_lark(kind: str, source: Any) -> str:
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
