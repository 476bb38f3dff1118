"""A limit on how long a reply may reason."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ktrt.chat import Detokenizer, Reasoning, ReplyParser
from ktrt.engine.request import Constraint


@dataclass
class ReasoningBudget:
    """A constraint that writes the tokens of `closing` if the reply still reasons after `budget`.

    It runs on the engine's thread, so it needs a detokenizer and a parser of its own.
    """

    budget: int  # What is left of it.
    close: str  # What the model would end its reasoning with.
    closing: Sequence[int]
    reopening: Sequence[int]  # These may not follow `closing`.
    detokenizer: Detokenizer
    parser: ReplyParser
    inner: Constraint | None
    _forced: deque[int] = field(default_factory=deque)
    _tail: str = ""
    _watching: bool = True
    _just_closed: bool = False

    def mask(self, logits: np.ndarray) -> None:
        if self._forced:
            logits.fill(-np.inf)
            logits[self._forced[0]] = 0
            return
        if self.inner:
            self.inner.mask(logits)
        if self._just_closed:
            logits[list(self.reopening)] = -np.inf

    def advance(self, token: int) -> None:
        if self.inner:
            self.inner.advance(token)
        self._just_closed = bool(self._forced)
        if self._forced:
            self._forced.popleft()
        elif self._watching:
            self._watch(self.detokenizer.push(token))

    def _watch(self, text: str) -> None:
        self.budget -= 1
        self._tail = self._tail[-len(self.close) :] + text
        parts = self.parser.push(text)
        if self.close in self._tail or not all(isinstance(part, Reasoning) for part in parts):
            self._watching = False
        elif parts and self.budget <= 0:  # With no part, a character or a tag is half written.
            self._watching = False
            self._forced.extend(self.closing)
