"""A client's own grammar, regex or choices, as grammars for llguidance."""

import json
import re
from typing import Any, Literal

from ktformats.errors import InputError
from ktrt.chat.lark import after_reasoning, literal
from ktrt.chat.tokenizer import require_unicode

Kind = Literal["gbnf", "regex", "choice"]

MAX_SOURCE_BYTES = 256 * 1024


def require_source(kind: Kind, source: object, field: str) -> None:
    texts = source if kind == "choice" else [source]
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(t, str) for t in texts)):
        expected = "a list of one or more strings" if kind == "choice" else "a string"
        raise InputError(f"{field} must be {expected}.", field)
    require_unicode(whole := "\n".join(texts), field)
    if len(whole.encode()) > MAX_SOURCE_BYTES:
        raise InputError(f"{field} is longer than {MAX_SOURCE_BYTES:,} bytes.", field)


def written_grammars(kind: Kind, source: Any, reasoning: str) -> list[str]:
    """One for each way that the reply may start: first with reasoning, then without."""
    answer = {"name": "answer", "lark_grammar": _lark(kind, source)}
    return [
        json.dumps({"grammars": [{"lark_grammar": start}, answer]})
        for start in after_reasoning(reasoning, "@answer")
    ]


def _lark(kind: Kind, source: Any) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if kind == "choice":
        return "start: CHOICE\nCHOICE: " + " | ".join(literal(text) or '""' for text in source)
    if kind == "regex":
        return f"start: /{_escaped(source)}/"
    return any_to_lark(source)


def _escaped(pattern: str) -> str:
    """Nothing in the result can end a regex of Lark."""

    def escape(match: re.Match[str]) -> str:
        if match[0] == "\\":
            raise ValueError("it ends with a lone backslash.")
        return f"\\x{ord(match[0][-1]):02x}" if match[0][-1] in "/\r\n" else match[0]

    return re.sub(r"\\.?|[/\r\n]", escape, pattern, flags=re.S) or "(?:)"
