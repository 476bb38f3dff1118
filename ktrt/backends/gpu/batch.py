"""What the kernels know of a step: integers that reach the device in one copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ktrt.backends.native.caches import PAGE_TOKENS, pages_for
from ktrt.ops import AXES, FULL, CacheKind, Span

TILE_TOKENS = 16


@dataclass(frozen=True)
class Batch:
    lengths: tuple[int, ...]  # Of the sequences. They fix shapes, so the host knows them too.
    drafts: tuple[int, ...]  # How many of each one's last rows have slots of their own.
    # For each cache group: where each row goes in a cache, and the pages [sequences, reach].
    tables: Mapping[CacheKind, tuple[Tensor, Tensor]]
    positions: Tensor  # [rows]
    coordinates: Tensor  # [rows, AXES]
    slots: Tensor  # [rows]: the slot that gets the recurrent state after each, or -1.
    sequences: Tensor  # [rows]
    outputs: Tensor  # The rows that want logits; never none.
    spans: Tensor  # [sequences, 5]: first row, length, first position, slot, drafts.
    tiles: Tensor  # [tiles, 2]: first row and length of each run of one sequence's rows.
    tokens: Tensor  # [rows]
    kind: CacheKind = field(default=FULL, kw_only=True)  # The group of `places` and `pages`.

    @property
    def places(self) -> Tensor:
        return self.tables[self.kind][0]

    @property
    def pages(self) -> Tensor:
        return self.tables[self.kind][1]

    @property
    def reach(self) -> int:
        """No sequence has more pages."""
        return self.pages.shape[1]


def page_rows(stride: int) -> int:
    return -(-PAGE_TOKENS // stride)


def place_of(pages: Tensor, positions: Tensor, stride: int = 1) -> Tensor:
    """Gives the row of a cache for each position, which is in that page."""
    return pages * page_rows(stride) + positions % PAGE_TOKENS // stride


class BatchTable:
    """A batch on the host. Its lengths, drafts, outputs and reach fix its layout."""

    def __init__(
        self,
        spans: Sequence[Span],
        reach: int = 0,
        kinds: Sequence[CacheKind] = (FULL,),
        tokens: Sequence[int] = (),
    ) -> None:
        """Rows past the `tokens` are padding."""
        self._kinds = kinds
        self._lengths = tuple(span.length for span in spans)
        self._drafts = tuple(len(span.draft_slots) for span in spans)
        slots = [
            slot
            for span, drafts in zip(spans, self._drafts, strict=True)
            for slot in (*[-1] * (span.length - drafts - 1), span.slot, *span.draft_slots)
        ]
        coordinates = np.vstack([span.all_coordinates() for span in spans])
        used = [pages_for(span.start + span.length) for span in spans]
        positions, outputs, described, tiles, first = [], list[int](), [], [], 0
        for span in spans:
            stop = first + span.length
            positions.append(np.arange(span.start, span.start + span.length))
            outputs += range(stop - span.outputs, stop)
            described.append((first, span.length, span.start, span.slot, len(span.draft_slots)))
            tiles += [(at, min(TILE_TOKENS, stop - at)) for at in range(first, stop, TILE_TOKENS)]
            first = stop
        at, sequences = np.concatenate(positions), np.arange(len(spans)).repeat(self._lengths)
        ids = np.pad(np.maximum(tokens, 0), (0, first - len(tokens)))
        fields = [at, coordinates, slots, sequences, outputs or [0], described, tiles, ids]
        for kind in kinds:
            pages = np.zeros((len(spans), reach or max(used)), np.int64)
            for span, row, count in zip(spans, pages, used, strict=True):
                row[:count] = span.table(kind)[:count]
            fields += pages[sequences, at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS, pages
        self._fields = [np.asarray(each, np.int64) for each in fields]
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        self._starts = np.cumsum([0, *(f.size + f.size % 2 for f in self._fields)]).tolist()
        self.size: int = self._starts.pop()

    @staticmethod
    def most(rows: int, sequences: int, reach: int, kinds: int) -> int:
        """Gives a bound on `size`."""
        return (7 + AXES + kinds) * rows + (5 + kinds * reach) * sequences + 9 + 2 * kinds

    def write(self, integers: np.ndarray) -> None:
        for start, each in zip(self._starts, self._fields, strict=True):
            integers[start : start + each.size] = each.ravel()

    def view(self, integers: Tensor) -> Batch:
        """Reads what `write` wrote."""
        pairs = zip(self._starts, self._fields, strict=True)
        fields = [integers[at : at + each.size].view(each.shape) for at, each in pairs]
        tables = {
            kind: (fields[8 + 2 * i], fields[9 + 2 * i]) for i, kind in enumerate(self._kinds)
        }
        return Batch(self._lengths, self._drafts, tables, *fields[:8])
