"""What a step costs for its number of rows, as measured while serving."""

import math
from typing import NamedTuple

_OCTAVES = 15
_FIRST_SLOPE = 0.5
_STEEPEST = 1.2
_LARGEST_SURPRISE = 0.3  # A step that the system interrupted must not teach much.
_SLOWEST_LEARNING = 0.04


class Step(NamedTuple):
    sequences: int
    decoding: bool  # Whether it did nothing else.
    rows: int
    drafted: int
    accepted: int
    seconds: float


class Costs:
    """Costs are in units of a step with one row.

    Each doubling of the rows has its own slope: an MoE pays for more experts until it touches
    them all, then little, and then for arithmetic. The slopes are learned from the ratio of two
    steps in a row, in which the context's length and the machine's load cancel.
    """

    def __init__(self) -> None:
        self.round = 0.0  # Of drafting one more token for each sequence.
        self._slopes = [_FIRST_SLOPE] * _OCTAVES
        self._lessons = [0.0] * _OCTAVES
        self._previous = (0, 0, 0.0)

    def step(self, rows: int) -> float:
        whole, part = divmod(math.log2(rows), 1)
        return 2 ** (sum(self._slopes[: int(whole)]) + part * self._slopes[int(whole)])

    def note_step(self, sequences: int, rows: int, seconds: float) -> None:
        """`sequences` is 0 for a step that did more than decode."""
        before, rows_before, seconds_before = self._previous
        self._previous = sequences, rows, seconds
        if not sequences or sequences != before or rows == rows_before:
            return
        expected = self.step(rows) / self.step(rows_before)
        surprise = math.log2(seconds / seconds_before / expected) * (
            1 if rows > rows_before else -1
        )
        surprise = min(max(surprise, -_LARGEST_SURPRISE), _LARGEST_SURPRISE)
        low, high = sorted(map(math.log2, (rows, rows_before)))
        shares = {i: min(high, i + 1) - max(low, i) for i in range(int(low), math.ceil(high))}
        spread = max(1, sum(share**2 for share in shares.values()))
        for octave, share in shares.items():
            self._lessons[octave] += share / spread
            rate = max(_SLOWEST_LEARNING, 1 / (1 + self._lessons[octave]))
            slope = self._slopes[octave] + rate * surprise * share / spread
            self._slopes[octave] = min(max(slope, 0), _STEEPEST)

    def note_rounds(self, rounds: int, seconds: float) -> None:
        """Records the drafting that followed the last step."""
        sequences, rows, step_seconds = self._previous
        if sequences and rounds:
            measured = seconds / rounds / step_seconds * self.step(rows)
            self.round += 0.2 * min(measured - self.round, _LARGEST_SURPRISE)
