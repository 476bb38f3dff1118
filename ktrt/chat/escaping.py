"""Marks the places where a sender's text spells a control token, or could help to spell one.

The mark breaks the spelling for the template, the tokenizer and whatever else reads the prompt's
text. The tokenizer then drops it, so it costs no token and changes none.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from itertools import groupby
from typing import Any

from ktrt.chat.errors import TooLongError

# Digits pass unchanged through tojson, repr, trim and changes of case. No sender knows these.
MARK = str(10**17 + secrets.randbelow(9 * 10**17))
MAX_MARKS = 500_000

_DELETION = re.compile(r"""replace\(\s*(["'])([^"'\\]+)\1\s*,\s*(?:""|'')""")
_EDGE_OF_A_LITERAL = re.compile(r"""["']|\s*\{[{%]|[}%]\}\s*""")


def unescaped(text: str) -> str:
    return text.replace(MARK, "")


class TokenMarker:
    """The `tokens` that text must not spell, alone or with the help of a template's `source`."""

    def __init__(self, tokens: Collection[str], source: str = "") -> None:
        self._whole = re.compile(first_characters({t.lower() for t in tokens}), re.IGNORECASE)
        # A template that deletes a word from the text joins what was around it.
        deleted = (re.escape(text) for _, text in _DELETION.findall(source))
        self._deleted = re.compile(f"({'|'.join(deleted) or '(?!)'})")
        self._longest = max(map(len, tokens), default=0)
        self._first = re.compile("|".join({re.escape(token[0]) for token in tokens}) or "(?!)")
        self._starts = {token[:end] for token in tokens for end in range(1, len(token))}
        # Whatever precedes a text does not end in half a word.
        ends = {
            t[at:] for t in tokens for at in range(1, len(t)) if not t[at - 1 : at + 1].isalnum()
        }
        self._ends = re.compile(_any_of(ends))
        # Qwen3-Coder's template writes a schema's keys as "<" ~ key ~ ">".
        literals = _EDGE_OF_A_LITERAL.sub("\0", source)
        heads = {start for start in self._starts if f"{start}\0" in literals}
        tails = {end for end in ends if f"\0{end}" in literals}
        self._middles = {
            token[len(head) : -len(tail)]
            for token in tokens
            for head in filter(token.startswith, heads)
            for tail in filter(token.endswith, tails)
        }

    def marked(self, text: str) -> str:
        pieces = self._deleted.split(self._whole.sub(rf"\g<0>{MARK}", text, MAX_MARKS + 1))
        pieces[::2] = map(self._with_marked_edges, pieces[::2])
        return "".join(pieces)

    def _with_marked_edges(self, text: str) -> str:
        """The marks go inside any space, which the template may trim."""
        core = text.strip()
        if not core:
            return text
        before = self._ends.match(core)
        tail = self._first.finditer(core, max(0, len(core) - self._longest))
        after = core in self._middles or any(core[at.start() :] in self._starts for at in tail)
        if not before and not after:
            return text
        return text.replace(core, MARK * bool(before) + core + MARK * after, 1)


class Escaper:
    """Escapes one request. An assistant's own turns may not spell `reserved`; others, `control`."""

    def __init__(self, control: TokenMarker, reserved: TokenMarker) -> None:
        self._control = control
        self._reserved = reserved
        self._marks = 0

    def message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        is_own = message.get("role") == "assistant"
        escaped = {}
        for key, value in message.items():
            if key == "role":
                escaped[key] = value
            elif key == "tool_calls" and value:
                escaped[key] = list(map(self._call, value))
            else:
                escaped[key] = self.value(value, is_own and key != "name")
        return escaped

    def value(self, value: Any, is_own: bool = False) -> Any:
        """Escapes every string in a JSON value, keys included."""
        if isinstance(value, Mapping):
            return {self.value(k, is_own): self.value(v, is_own) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, is_own) for item in value]
        if not isinstance(value, str):
            return value
        marked = (self._reserved if is_own else self._control).marked(value)
        self._marks += (len(marked) - len(value)) // len(MARK)
        if self._marks > MAX_MARKS:
            raise TooLongError(f"it spells over {MAX_MARKS:,} control tokens. Shorten it.")
        return marked

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        escaped = self.value(call, is_own=True)
        return escaped | {"id": self.value(call["id"])} if "id" in call else escaped


def first_characters(tokens: Collection[str]) -> str:
    """A pattern for the first character of each token in a text, even where they overlap."""
    groups = groupby(sorted(tokens), lambda token: token[0])
    branches = (f"{re.escape(first)}(?={_any_of({t[1:] for t in run})})" for first, run in groups)
    return "|".join(branches) or "(?!)"


def _any_of(texts: Collection[str]) -> str:
    """A pattern shaped as a trie: a flat one would try a thousand tokens at each `<`."""
    if "" in texts:
        return ""
    if len(texts) < 2:
        return "".join(map(re.escape, texts)) or "(?!)"
    groups = groupby(sorted(texts), lambda text: text[0])
    branches = [re.escape(first) + _any_of({text[1:] for text in run}) for first, run in groups]
    return f"(?:{'|'.join(branches)})"
