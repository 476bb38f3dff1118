"""The time that speculation may lose, whatever its estimates say."""

from ktrt.engine.speculation.costs import Costs, Step

ALLOWANCE = 0.01  # Of the time that plain steps would take.
# These are in plain steps.
MOST_SAVED = 8  # So that one workload's gains do not pay for the next one's losses.
_AT_FIRST = 3
_LARGEST_LOSS = 16  # A step that loses more was interrupted.
_LONGEST_UNMEASURED = 64


class Budget:
    """`seconds` grows by the allowance and by what accepted drafts save. It shrinks by what drafts
    add to a step, and by the time that it takes to make them."""

    def __init__(self, costs: Costs) -> None:
        self.seconds = 0.0
        self.step_seconds = 0.0  # Of the latest step, had it been plain.
        self._costs = costs
        self._plain = (0, 0.0)  # The sequences and the seconds of the latest plain decode step.
        self._unmeasured = 0

    def plain_seconds(self, sequences: int) -> float | None:
        """Gives a plain decode step's, or None if it is time to measure one."""
        measured = self._plain[0]
        if self._unmeasured >= _LONGEST_UNMEASURED or not measured / 2 < sequences < 2 * measured:
            return None
        return self._scaled(sequences)

    def note_step(self, step: Step) -> None:
        if not step.decoding:
            token = step.seconds / step.rows
            plain = step.seconds - step.drafted * token
        elif step.drafted:
            # Either estimate may be too high, which would hide a loss.
            share = self._costs.step(step.sequences) / self._costs.step(step.rows)
            plain = min(step.seconds * share, self._scaled(step.sequences))
            token = plain / step.sequences
            self._unmeasured += 1
        else:
            plain = token = step.seconds
            self.seconds += 0 if self._plain[0] else _AT_FIRST * plain
            self._plain, self._unmeasured = (step.sequences, plain), 0
        self.step_seconds = plain
        loss = min(step.seconds - plain - step.accepted * token, _LARGEST_LOSS * plain)
        self.seconds = min(self.seconds + ALLOWANCE * plain - loss, MOST_SAVED * plain)

    def spend(self, seconds: float, step: Step) -> None:
        self.seconds -= min(seconds, _LARGEST_LOSS * step.seconds)

    def _scaled(self, sequences: int) -> float:
        measured, seconds = self._plain
        return seconds * self._costs.step(sequences) / self._costs.step(measured)
