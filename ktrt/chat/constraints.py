"""The engine's `Constraint`, from llguidance's matchers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ktformats.errors import CheckError
from ktrt.chat.syntax import THINK_OPEN

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_ERROR_LENGTH = 300


class GrammarConstraint:
    """Holds one reply to a grammar."""

    def __init__(self, matcher: LLMatcher, stop_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._stop_tokens = list(stop_tokens)

    def copy(self) -> GrammarConstraint:
        """Copies it for another reply, which costs next to nothing, unlike compiling."""
        return GrammarConstraint(self._matcher.deep_copy(), self._stop_tokens)

    def mask(self, logits: np.ndarray) -> None:
        np.putmask(logits, ~self._allowed(self._matcher, len(logits)), -np.inf)

    def advance(self, token: int) -> None:
        if token not in self._stop_tokens:
            self._matcher.consume_token(token)
            _check(self._matcher)

    def _allowed(self, matcher: LLMatcher, size: int) -> np.ndarray:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        allowed[self._stop_tokens] = matcher.is_accepting()
        return allowed


class OptionalReasoning(GrammarConstraint):
    """Follows a second matcher, for a reply that reasons, until the start shows which holds."""

    def __init__(
        self,
        matcher: LLMatcher,
        reasoning: LLMatcher | None,
        stop_tokens: Sequence[int],
        token_bytes: Callable[[int], bytes | None],
        start: bytes = b"",
    ) -> None:
        super().__init__(matcher, stop_tokens)
        self._reasoning, self._token_bytes, self._start = reasoning, token_bytes, start

    def copy(self) -> OptionalReasoning:
        reasoning = self._reasoning and self._reasoning.deep_copy()
        return OptionalReasoning(
            self._matcher.deep_copy(), reasoning, self._stop_tokens, self._token_bytes, self._start
        )

    def mask(self, logits: np.ndarray) -> None:
        allowed = self._allowed(self._matcher, len(logits))
        if self._reasoning:
            allowed |= self._allowed(self._reasoning, len(logits))
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token: int) -> None:
        reasoning, self._reasoning = self._reasoning, None
        if reasoning and token not in self._stop_tokens and reasoning.try_consume_tokens([token]):
            self._start += self._token_bytes(token) or b""
            if THINK_OPEN.encode() in self._start or not self._matcher.try_consume_tokens([token]):
                self._matcher = reasoning
            else:
                self._reasoning = reasoning
        else:
            super().advance(token)


def cause(error: str) -> str:
    """Drops an error's place in our grammar and its listing, which mean nothing to a client."""
    if error.startswith("NoExtensionBias"):
        return "it allows no token."
    if error.startswith("panic"):
        return "llguidance failed on it, as it does on a special token's name in Lark."
    error = re.sub(r"^at \d+\(\d+\): |\n *\d+ \|.*|<non-verbose/>", "", error, flags=re.S)
    return " ".join(error.split())[:_MAX_ERROR_LENGTH]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise CheckError(
            f"The reply could not be held to its schema or grammar: {cause(matcher.get_error())}"
        )
