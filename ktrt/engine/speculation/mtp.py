"""Drafts with the model's own MTP layer.

The layer keeps its state in the sequence's own pages, so the prefix cache holds that too. A page's
last row depends on the token after the page. If a later prompt has another token there, that one
row is stale, which can cost a draft and nothing else.

The layer may sit out any step. It then sees a shorter text: the pages that it read whole, and what
it read of the last one.
"""

import itertools
import weakref
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ktrt.backends.native.runner import NativeRunner
from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.planner import Batch, Drafts, Odds
from ktrt.engine.stepper import Runner
from ktrt.ops import FULL, CacheKind, Span

_GUESSES = (0.8, 0.7, 0.6)  # For each depth. The last stands for all deeper ones.


@dataclass
class _Record:
    odds: list[Odds]
    draft: list[int] = field(default_factory=list)  # The latest, until it is judged,
    start: int = 0  # and the position of its first token.
    whole: list[int] = field(default_factory=list)  # The blocks that the layer read whole,
    listed: int = 0  # among so many pages.
    written: tuple[int, int] = (0, 0)  # The latest page that it wrote to, and its rows there.


class _Work(NamedTuple):
    sequence: Sequence
    start: int
    tokens: list[int]
    features: np.ndarray
    table: list[int]
    skipped: int  # The earlier tokens that the layer does not see.


class MtpDrafter:
    """`runner` runs the MTP layer, and has as many pages as the `model`. If the model's features
    of every token are unfinished, `finisher` finishes them. This is also the layer's `Store`."""

    def __init__(
        self, runner: NativeRunner, model: Runner, finisher: NativeRunner | None = None
    ) -> None:
        self._runner, self._model, self._finisher = runner, model, finisher
        self._page_tokens = runner.capacity.page_tokens
        self._records = weakref.WeakKeyDictionary[Sequence, _Record]()
        self._odds = [Odds(guess) for guess in _GUESSES]
        # For each block that the layer read whole, its place in the text that the layer sees.
        self._places: dict[int, int] = {}

    def usual_chances(self, most: int) -> list[float]:
        return [_at(self._odds, depth).chance for depth in range(most)]

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        record = self._record(sequence)
        following = sequence.tokens[record.start : record.start + len(record.draft)]
        for depth, (drafted, token) in enumerate(zip(record.draft, following, strict=False)):
            _at(record.odds, depth).note(drafted == token)
            if drafted != token:
                break
        record.draft = []
        return [_at(record.odds, depth).chance for depth in range(most)]

    def note_pages(self, batch: Batch) -> None:
        """The pages that a step completed lack the layer's rows until `draft` reads them."""
        size = self._page_tokens
        for sequence, span in batch:
            for at in range(span.start // size, sequence.computed // size):
                self._places.pop(sequence.blocks[FULL][at], None)

    def draft(
        self, batch: Batch, counts: Mapping[Sequence, int], only: Container[Sequence] | None = None
    ) -> Drafts:
        work = []
        for sequence, span, rows in self._features(batch, only):
            if (kept := sequence.computed - span.start) > 0:  # Unless it has failed.
                work.append(self._placed(sequence, span.start, rows[:kept]))
        drafts: Drafts = {sequence: [] for sequence in counts}
        while work:
            guesses, work = self._guess(work, counts), []
            for done, token, own in guesses:
                (draft := drafts[done.sequence]).append(token)
                if len(draft) < counts[done.sequence]:
                    start = done.start + len(done.tokens)
                    work.append(done._replace(start=start, tokens=[token], features=own))
        for sequence, draft in drafts.items():
            record = self._records[sequence]
            record.draft, record.start = draft, len(sequence.tokens)
        return drafts

    def copy_block(self, kind: CacheKind, source: int, target: int) -> None:
        self._runner.copy_block(kind, source, target)

    def export_block(self, kind: CacheKind, block: int) -> Iterator[bytes]:
        yield from self._runner.export_block(kind, block)
        if kind == FULL:
            yield self._places.get(block, -1).to_bytes(4, signed=True)

    def import_block(self, kind: CacheKind, block: int, parts: Iterator[Any]) -> None:
        self._runner.import_block(kind, block, parts)
        if kind == FULL:
            self._places[block] = int.from_bytes(next(parts), signed=True)

    def _record(self, sequence: Sequence) -> _Record:
        if sequence not in self._records:
            self._records[sequence] = _Record([each.child() for each in self._odds])
        return self._records[sequence]

    def _features(
        self, batch: Batch, only: Container[Sequence] | None
    ) -> Iterator[tuple[Sequence, Span, np.ndarray]]:
        outputs, every, token, output = self._model.features(for_mtp=True), None, 0, 0
        for sequence, span in batch:
            token, output = token + span.length, output + span.outputs
            if only is not None and sequence not in only:
                continue
            if span.outputs == span.length:
                yield sequence, span, outputs[output - span.length : output]
                continue
            every = self._model.all_features() if every is None else every
            rows = every[token - span.length : token]
            if self._finisher:
                whole = Span(0, len(rows), len(rows), (), previous_hidden=rows)
                rows = self._finisher.run([0] * len(rows), [whole]).copy()
            yield sequence, span, rows

    def _placed(self, sequence: Sequence, start: int, rows: np.ndarray) -> _Work:
        """Puts the rows right after those that the layer has."""
        record, size, blocks = self._record(sequence), self._page_tokens, sequence.blocks[FULL]
        (page, offset), stop = divmod(start, size), start + len(rows)
        if page != record.listed or not offset:
            record.whole, record.listed = [], page
            for block in blocks[:page]:
                if self._places.get(block) == len(record.whole):
                    record.whole.append(block)
        held = min(offset, record.written[1]) if record.written[0] == page else 0
        if held < offset and stop > (page + 1) * size:  # It can read the next page whole.
            rows, page, offset, held = rows[size - offset :], page + 1, 0, 0
            start = page * size
        if held == offset:
            self._places.update(
                zip(blocks[page : stop // size], itertools.count(len(record.whole)))
            )
            record.written = divmod(stop, size)
        else:
            record.written = page, held + len(rows)
        following = sequence.tokens[start + 1 : stop + 1]
        following += [0] * (len(rows) - len(following))  # Nothing follows a scored text.
        skipped = start - len(record.whole) * size - held
        return _Work(sequence, start, following, rows, record.whole + blocks[page:], skipped)

    def _guess(
        self, work: list[_Work], counts: Mapping[Sequence, int]
    ) -> list[tuple[_Work, int, np.ndarray]]:
        """Only those with a count get a guess, and their own features."""
        spans = []
        for sequence, start, tokens, rows, table, skipped in work:
            span = Span(start, len(tokens), int(sequence in counts), table, previous_hidden=rows)
            span = sequence.images.completed(span, ahead=1) if sequence.images else span
            spans.append(span._replace(start=start - skipped))
        logits = self._runner.run([max(t, -1) for each in work for t in each.tokens], spans)
        wanting = [each for each in work if each.sequence in counts]
        guesses = [self._runner.sample(row, 0, 0, 1, 0, 0) for row in logits]
        found = zip(
            wanting, guesses, self._runner.features(for_mtp=True).copy()[:, None], strict=True
        )
        return [each for each in found if each[1] >= 0]  # Otherwise its logits were not finite.


def _at(odds: list[Odds], depth: int) -> Odds:
    return odds[min(depth, len(odds) - 1)]
