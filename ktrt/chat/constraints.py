"""The engine's `Constraint`, from llguidance's matchers."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ktformats.errors import CheckError

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_ERROR_LENGTH = 300


@dataclass
class GrammarConstraint:
    """Holds one reply to a grammar.

    A second matcher, for a reply that reasons, is followed too until the start shows which holds.
    """

    matcher: LLMatcher
    stop_tokens: list[int]
    token_bytes: Callable[[int], bytes | None]
    reasoning: LLMatcher | None = None
    signs: tuple[bytes, ...] = ()  # A start that holds one of these is that of the second.
    start: bytes = b""

    def copy(self) -> GrammarConstraint:
        """Copies it for another reply, which costs next to nothing, unlike compiling."""
        reasoning = self.reasoning and self.reasoning.deep_copy()
        return replace(self, matcher=self.matcher.deep_copy(), reasoning=reasoning)

    def mask(self, logits: np.ndarray) -> None:
        allowed = self._allowed(self.matcher, len(logits))
        if self.reasoning:
            allowed |= self._allowed(self.reasoning, len(logits))
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token: int) -> None:
        reasoning, self.reasoning = self.reasoning, None
        if token in self.stop_tokens:
            return
        if reasoning and reasoning.try_consume_tokens([token]):
            self.start += self.token_bytes(token) or b""
            reasons = any(sign in self.start for sign in self.signs)
            if reasons or not self.matcher.try_consume_tokens([token]):
                self.matcher = reasoning
            else:
                self.reasoning = reasoning
        else:
            self.matcher.consume_token(token)
            _check(self.matcher)

    def _allowed(self, matcher: LLMatcher, size: int) -> np.ndarray:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        _check(matcher)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        allowed[self.stop_tokens] = matcher.is_accepting()
        return allowed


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
