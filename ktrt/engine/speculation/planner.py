"""Chooses how many tokens to draft for each sequence."""

import itertools
import logging
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import numpy as np

from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.costs import Costs
from ktrt.ops import Span

Batch = Iterable[tuple[Sequence, Span]]

_LEAST_CHANCE = 0.04
_LEAST_GAIN = 1.05  # The best of several noisy estimates is too high.
_LONGEST_WAIT = 128  # Steps between trials.

_log = logging.getLogger(__name__)


class Drafter(Protocol):
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """Gives each next drafted token's chance to be accepted, if those before it are."""

    def draft(
        self, batch: Batch, counts: Mapping[Sequence, int], features: Callable[[], np.ndarray]
    ) -> dict[Sequence, list[int]]:
        """It sees every step, with a row of features for each token of its spans. Those from
        a sequence's `computed` on were rejected."""


class Odds:
    """A rate of success that starts at a guess, and forgets."""

    _GUESS_WEIGHT, _MEMORY = 3, 0.97

    def __init__(self, guess: float) -> None:
        self._guess, self._hits, self._tries = guess, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._hits + self._GUESS_WEIGHT * self._guess) / (self._tries + self._GUESS_WEIGHT)

    def note(self, hit: bool) -> None:
        self._hits = self._MEMORY * self._hits + hit
        self._tries = self._MEMORY * self._tries + 1


class Planner:
    """No draft is longer than `most`."""

    def __init__(self, drafter: Drafter, most: int, costs: Costs | None = None) -> None:
        self.most, self.costs = most, costs or Costs()
        self._drafter = drafter
        self._wait, self._waited = 4, 0

    def drafts(
        self,
        batch: Batch,
        rooms: Iterable[tuple[Sequence, int]],
        features: Callable[[], np.ndarray],
    ) -> dict[Sequence, list[int]]:
        """Follows a step. `rooms` has the longest possible draft of each decoding sequence."""
        try:
            counts = self._counts({s: self._drafter.chances(s, room) for s, room in rooms})
            started = time.perf_counter()
            drafts = self._drafter.draft(batch, counts, features)
        except Exception:
            _log.exception("Drafting failed. The requests go on without drafts")
            return {}
        self.costs.note_rounds(max(counts.values(), default=0), time.perf_counter() - started)
        return drafts

    def _counts(self, chances: Mapping[Sequence, list[float]]) -> dict[Sequence, int]:
        """Takes the likeliest tokens, as many as give the most tokens for the next step's cost."""
        candidates = [
            (reached, depth, sequence)
            for sequence, own in chances.items()
            for depth, reached in enumerate(itertools.accumulate(own, operator.mul), 1)
            if reached >= _LEAST_CHANCE or depth == 1
        ]
        if not candidates:
            return {}
        candidates.sort(key=lambda candidate: -candidate[0])
        rows, tokens, rounds, taken = len(chances), float(len(chances)), 0, 0
        best = _LEAST_GAIN * tokens / self.costs.step(rows)
        for count, (reached, depth, _) in enumerate(candidates, 1):
            tokens, rounds = tokens + reached, max(rounds, depth)
            rate = tokens / (self.costs.step(rows + count) + rounds * self.costs.round)
            if rate > best:
                best, taken = rate, count
        # Only a trial of twice the rows can show that an estimate for them is too gloomy.
        self._waited += taken < len(candidates)
        if self._waited >= self._wait:
            self._wait, self._waited = min(self._wait + 4, _LONGEST_WAIT), 0
            taken += rows + taken
        return {sequence: depth for _, depth, sequence in candidates[:taken]}
