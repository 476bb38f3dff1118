"""A limit on how long a reply may reason."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ktrt.chat import Detokenizer, Reasoning, ReplyParser
from ktrt.chat.syntax import THINK_CLOSE
from ktrt.engine.request import Constraint


class ReasoningBudget:
    """A constraint that writes the tokens of `closing` if the reply still reasons after `budget`.

    It runs on the engine's thread, so it needs a detokenizer and a parser of its own.
    """

    def __init__(
        self,
        budget: int,
        closing: Sequence[int],
        detokenizer: Detokenizer,
        parser: ReplyParser,
        inner: Constraint | None,
    ) -> None:
        self._left = budget
        self._closing = closing
        self._detokenizer = detokenizer
        self._parser = parser
        self._inner = inner
        self._forced: deque[int] = deque()
        self._tail = ""
        self._watching = True

    def mask(self, logits: np.ndarray) -> None:
        if self._forced:
            logits.fill(-np.inf)
            logits[self._forced[0]] = 0
        elif self._inner:
            self._inner.mask(logits)

    def advance(self, token: int) -> None:
        if self._inner:
            self._inner.advance(token)
        if self._forced:
            self._forced.popleft()
        elif self._watching:
            self._watch(self._detokenizer.push(token))

    def _watch(self, text: str) -> None:
        self._left -= 1
        self._tail = self._tail[-len(THINK_CLOSE) :] + text
        parts = self._parser.push(text)
        if THINK_CLOSE in self._tail or not all(isinstance(part, Reasoning) for part in parts):
            self._watching = False
        elif parts and self._left <= 0:  # With no part, a character or a tag is half written.
            self._watching = False
            self._forced.extend(self._closing)
