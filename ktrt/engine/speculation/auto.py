"""`--speculative auto`: takes the better drafter for each sequence and step, within a budget."""

import itertools
import operator
import time
from collections.abc import Callable, Iterable

from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.budget import MOST_SAVED, Budget
from ktrt.engine.speculation.costs import Step
from ktrt.engine.speculation.mtp import MtpDrafter
from ktrt.engine.speculation.ngram import NgramDrafter
from ktrt.engine.speculation.planner import LEAST_GAIN, Batch, Drafts, Planner, Rooms

_STAKE = 0.5  # Planning leaves this much of a step in the budget, or no draft could be afforded.
_RESTED = 1.5  # Once it is down to that, planning rests until the budget has so many steps.
_TRIAL_STEPS = 8  # An MTP layer that does not pay still guesses so many tokens now and then,
_TRIAL_SHARE = 0.002  # for this share of the time.
_SHORTEST_REPLY = 8  # No shorter one repays the MTP layer's reading of the prompt.


class AutoPlanner(Planner):
    """The MTP layer drafts up to `mtp_most` tokens. `mtp_share` is a first guess at its cost, as a
    share of the model's."""

    def __init__(
        self,
        most: int,
        mtp: MtpDrafter | None = None,
        mtp_most: int = 0,
        mtp_share: float = 0.0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(NgramDrafter(), most)
        self._mtp, self._mtp_most, self._clock = mtp, min(most, mtp_most), clock
        self._shares = {True: mtp_share, False: mtp_share}  # In a round of decode, and in prefill.
        self._budget, self._step = Budget(self.costs), Step(1, False, 1, 0, 0, 0.0)
        self._until_trial, self._resting = 0.0, False
        self._by_mtp: set[Sequence] = set()

    def note_step(self, step: Step) -> None:
        self._step = step
        super().note_step(step)
        self._budget.note_step(step)

    def _plan(self, batch: Batch, rooms: Rooms) -> Drafts:
        # No rest could save the time up to here, so it is not charged.
        if self._mtp:
            self._mtp.note_pages(batch)
        if self._step.decoding:
            least = _RESTED if self._resting else _STAKE
            self._resting = self._budget.seconds < least * self._budget.step_seconds
            if self._resting:
                return {}
        started = self._clock()
        try:
            return self._plan_within_budget(batch, rooms, started)
        finally:
            self._by_mtp = set()
            self._budget.spend(self._clock() - started, self._step)

    def _plan_within_budget(self, batch: Batch, rooms: Rooms, started: float) -> Drafts:
        def left() -> float:
            return self._budget.seconds - (self._clock() - started)

        if left() <= 0:
            return {}
        rows = max(1, sum(sequence.remaining == 1 for sequence, _ in batch))
        pays = self._mtp_pays(rows)
        read = self._affordable_prompts(batch, left()) if pays else set()
        counts: dict[Sequence, int] = {}
        guessing: list[Sequence] = []
        if (plain := self._budget.plain_seconds(rows)) and left() > _STAKE * plain:
            mtp_seconds = self._shares[True] * plain
            runs = (pays or self._in_trial()) and left() > _STAKE * plain + mtp_seconds
            chances = {}
            for sequence, room in rooms:
                chances[sequence] = self._chances(sequence, room, rows, runs)
                if left() - runs * mtp_seconds < _STAKE * plain:
                    break
            guessing = list(chances) if runs else []
            self.costs.round = self._shares[True] * self.costs.step(rows)
            spare = (left() - runs * mtp_seconds) / plain
            counts = self._counts(chances, rows, 1 + spare, may_try=spare > MOST_SAVED / 2)
        copied = {each: count for each, count in counts.items() if each not in self._by_mtp}
        drafts = self._drafter.draft(batch, copied)
        if read or guessing:
            # A guess that is not verified still shows how often the layer is right.
            own = {each: counts.get(each, 1) if each in self._by_mtp else 1 for each in guessing}
            guesses = self._run_mtp(batch, own, read, plain)
            drafts |= {each: guesses[each] for each in counts if each in self._by_mtp}
        return drafts

    def _chances(self, sequence: Sequence, room: int, rows: int, with_mtp: bool) -> list[float]:
        copied = self._drafter.chances(sequence, room)
        if not (self._mtp and with_mtp):
            return copied
        guessed = self._mtp.chances(sequence, min(room, self._mtp_most))
        price = rows * (self.costs.step(rows + 1) / self.costs.step(rows) - 1)
        if _gain(guessed, price) > _gain(copied, price):
            self._by_mtp.add(sequence)
            return guessed
        return copied

    def _rounds(self, sequence: Sequence, depth: int) -> int:
        """The MTP layer's first round runs anyway."""
        return depth - 1 if sequence in self._by_mtp else 0

    def _mtp_pays(self, rows: int) -> bool:
        """Tells whether it would beat plain decode, by its record over all sequences."""
        if not self._mtp:
            return False
        tokens, step = 1.0, self.costs.step
        for depth, reached in enumerate(_reached(self._mtp.usual_chances(self._mtp_most)), 1):
            tokens += reached
            cost = step(rows * (1 + depth)) / step(rows) + depth * self._shares[True]
            if tokens > LEAST_GAIN * cost:
                return True
        return False

    def _in_trial(self) -> bool:
        self._until_trial -= 1
        if self._until_trial < -_TRIAL_STEPS:
            self._until_trial = _TRIAL_STEPS * self._shares[True] / _TRIAL_SHARE
        return self._mtp is not None and self._until_trial < 0

    def _affordable_prompts(self, batch: Batch, seconds: float) -> set[Sequence]:
        """A prompt's end matters most, so it is read from where half the budget suffices."""
        read: set[Sequence] = set()
        if not self._step.decoding:
            each_token = self._shares[False] * self._step.seconds / self._step.rows
            for sequence, span in batch:
                cost = each_token * (len(sequence.tokens) - span.start)
                if cost < seconds / 2 and sequence.end - len(sequence.tokens) >= _SHORTEST_REPLY:
                    read.add(sequence)
                    seconds -= cost
        return read

    def _run_mtp(
        self, batch: Batch, counts: dict[Sequence, int], read: set[Sequence], plain: float | None
    ) -> Drafts:
        assert self._mtp
        step, started, read = self._step, self._clock(), {*read, *counts}
        guesses = self._mtp.draft(batch, counts, read)
        if step.decoding:
            whole = (plain or 0) * max(counts.values())
        else:
            # A few rows beside a long prompt say nothing of what prefill costs.
            part = sum(span.length for sequence, span in batch if sequence in read) / step.rows
            whole = step.seconds * part if part > 0.5 else 0
        if whole:
            # A run that the system interrupted must not teach much.
            share = self._shares[step.decoding]
            measured = min((self._clock() - started) / whole, 2 * share + 0.05)
            self._shares[step.decoding] += 0.3 * (measured - share)
        return guesses


def _reached(chances: Iterable[float]) -> Iterable[float]:
    return itertools.accumulate(chances, operator.mul)


def _gain(chances: Iterable[float], price: float) -> float:
    """Gives the tokens that a draft should yield beyond the `price` of its rows."""
    return max(itertools.accumulate(each - price for each in _reached(chances)), default=-price)
