"""Chooses how many tokens to draft for each sequence."""

import itertools
import logging
import math
import operator
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.costs import Costs, Step
from ktrt.ops import Span

Batch = Collection[tuple[Sequence, Span]]
Rooms = Iterable[tuple[Sequence, int]]  # The longest possible draft of each decoding sequence.
Drafts = dict[Sequence, list[int]]

_LEAST_CHANCE = 0.04
LEAST_GAIN = 1.05  # The best of several noisy estimates is too high.
_LONGEST_WAIT = 128  # Steps between trials.

_log = logging.getLogger(__name__)


class Drafter(Protocol):
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """Gives each next drafted token's chance to be accepted, if those before it are."""

    def draft(self, batch: Batch, counts: Mapping[Sequence, int]) -> Drafts:
        """Follows a step. A span's tokens from its sequence's `computed` on were rejected."""


class Odds:
    """A rate of success that starts at a guess, and forgets."""

    _GUESS_WEIGHT, _MEMORY = 3, 0.97

    def __init__(self, guess: float, parent: "Odds | None" = None) -> None:
        self._guess, self._hits, self._tries, self._parent = guess, 0.0, 0.0, parent

    def child(self) -> "Odds":
        """Gives one sequence's own, so that a short reply starts from what earlier ones showed."""
        return Odds(self.chance, self)

    @property
    def chance(self) -> float:
        return (self._hits + self._GUESS_WEIGHT * self._guess) / (self._tries + self._GUESS_WEIGHT)

    def note(self, hit: bool) -> None:
        self._hits = self._MEMORY * self._hits + hit
        self._tries = self._MEMORY * self._tries + 1
        if self._parent:
            self._parent.note(hit)


class Planner:
    """No draft is longer than `most`."""

    def __init__(self, drafter: Drafter, most: int, costs: Costs | None = None) -> None:
        self.most, self.costs = most, costs or Costs()
        self._drafter = drafter
        self._wait, self._waited = 4, 0

    def note_step(self, step: Step) -> None:
        self.costs.note_step(step.sequences * step.decoding, step.rows, step.seconds)

    def drafts(self, batch: Batch, rooms: Rooms) -> Drafts:
        """Follows `note_step`."""
        try:
            return self._plan(batch, rooms)
        except Exception:
            _log.exception("Drafting failed. The requests go on without drafts")
            return {}

    def _plan(self, batch: Batch, rooms: Rooms) -> Drafts:
        chances = {sequence: self._drafter.chances(sequence, room) for sequence, room in rooms}
        counts, started = self._counts(chances, len(chances)), time.perf_counter()
        drafts = self._drafter.draft(batch, counts)
        self.costs.note_rounds(max(counts.values(), default=0), time.perf_counter() - started)
        return drafts

    def _rounds(self, sequence: Sequence, depth: int) -> int:
        """Gives the rounds of drafting that a draft of this depth adds."""
        return depth

    def _counts(
        self,
        chances: Mapping[Sequence, list[float]],
        rows: int,
        most_steps: float = math.inf,
        may_try: bool = True,
    ) -> dict[Sequence, int]:
        """Takes the likeliest tokens, as many as give the most tokens for the next step's cost.

        That is at most `most_steps` times the cost of its `rows` alone.
        """
        candidates = [
            (reached, depth, sequence)
            for sequence, own in chances.items()
            for depth, reached in enumerate(itertools.accumulate(own, operator.mul), 1)
            if reached >= _LEAST_CHANCE or depth == 1
        ]
        if not candidates:
            return {}
        candidates.sort(key=lambda candidate: -candidate[0])
        tokens, rounds, taken, plain = float(rows), 0, 0, self.costs.step(rows)
        best = LEAST_GAIN * tokens / plain
        for count, (reached, depth, sequence) in enumerate(candidates, 1):
            tokens, rounds = tokens + reached, max(rounds, self._rounds(sequence, depth))
            cost = self.costs.step(rows + count) + rounds * self.costs.round
            if cost > most_steps * plain:
                del candidates[count - 1 :]
                break
            if tokens / cost > best:
                best, taken = tokens / cost, count
        # Only a trial of twice the rows can show that an estimate for them is too gloomy.
        self._waited += taken < len(candidates)
        if may_try and self._waited >= self._wait:
            self._wait, self._waited = min(self._wait + 4, _LONGEST_WAIT), 0
            taken += rows + taken
        return {sequence: depth for _, depth, sequence in candidates[:taken]}
