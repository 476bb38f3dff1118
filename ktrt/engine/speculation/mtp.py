"""Drafts with the model's own MTP layer.

The layer keeps its state in the sequence's own pages, so the prefix cache holds that too. A page's
last row depends on the token after the page. If a later prompt has another token there, that one
row is stale, which can cost a draft and nothing else.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ktrt.backends.native.runner import NativeRunner
from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.planner import Batch, Odds
from ktrt.ops import Span

_GUESSES = (0.8, 0.7, 0.6)  # For each depth. The last stands for all deeper ones.


@dataclass
class _Record:
    odds: list[Odds] = field(default_factory=lambda: [Odds(guess) for guess in _GUESSES])
    draft: list[int] = field(default_factory=list)  # The latest, until it is judged,
    start: int = 0  # and the position of its first token.

    def at(self, depth: int) -> Odds:
        return self.odds[min(depth, len(self.odds) - 1)]


class MtpDrafter:
    """`runner` runs the MTP layer, and has as many pages as the model's."""

    def __init__(self, runner: NativeRunner) -> None:
        self._runner = runner
        self._records = weakref.WeakKeyDictionary[Sequence, _Record]()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        record = self._records.setdefault(sequence, _Record())
        outcomes = zip(record.draft, sequence.tokens[record.start :], strict=False)
        for depth, (drafted, token) in enumerate(outcomes):
            record.at(depth).note(drafted == token)
            if drafted != token:
                break
        record.draft = []
        return [record.at(depth).chance for depth in range(most)]

    def draft(
        self, batch: Batch, counts: Mapping[Sequence, int], features: Callable[[], np.ndarray]
    ) -> dict[Sequence, list[int]]:
        rows, first, work = features(), 0, []
        for sequence, span in batch:
            if (kept := sequence.computed - span.start) > 0:  # Unless it has failed.
                following = sequence.tokens[span.start + 1 : span.start + 1 + kept]
                following += [0] * (kept - len(following))  # Nothing follows a scored text.
                work.append((sequence, span.start, following, rows[first : first + kept]))
            first += span.length
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        while work:
            guesses, work = self._guess(work, counts), []
            for sequence, token, own_features in guesses:
                (draft := drafts[sequence]).append(token)
                if len(draft) < counts[sequence]:
                    start = sequence.computed + len(draft) - 1
                    work.append((sequence, start, [token], own_features))
        for sequence, draft in drafts.items():
            record = self._records[sequence]
            record.draft, record.start = draft, len(sequence.tokens)
        return drafts

    def _guess(
        self,
        work: list[tuple[Sequence, int, list[int], np.ndarray]],
        counts: Mapping[Sequence, int],
    ) -> list[tuple[Sequence, int, np.ndarray]]:
        """`work` has positions, tokens and features. Only those with a count get a guess."""
        spans = []
        for sequence, start, tokens, rows in work:
            span = Span(
                start, len(tokens), int(sequence in counts), sequence.blocks, previous_hidden=rows
            )
            spans.append(sequence.images.completed(span, ahead=1) if sequence.images else span)
        logits = self._runner.run([max(t, -1) for _, _, tokens, _ in work for t in tokens], spans)
        wanting = [sequence for sequence, *_ in work if sequence in counts]
        guesses = [self._runner.sample(row, 0, 0, 1, 0, 0) for row in logits]
        found = zip(wanting, guesses, self._runner.features().copy()[:, None], strict=True)
        return [each for each in found if each[1] >= 0]  # Otherwise its logits were not finite.
