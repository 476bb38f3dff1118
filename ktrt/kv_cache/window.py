"""Sliding-window attention, whose pages are freed as the window leaves them."""

from collections.abc import Iterable

from ktrt.kv_cache.group import CachedSequence, CacheGroup, Capacity
from ktrt.ops import CacheKind


class WindowGroup(CacheGroup):
    """A freed page's place in the table holds 0, and is never read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first: dict[CachedSequence, int] = {}  # Each holds its pages from this one on.

    @staticmethod
    def size(kind: CacheKind, capacity: Capacity) -> int:
        """Each sequence has its window and its part of the step, which may straddle two pages."""
        each = capacity.pages_for(kind.window - 1) + 2
        return min(
            capacity.pages, capacity.slots * each + capacity.pages_for(capacity.batch_tokens)
        )

    def needs(self, pages: int) -> range:
        return range(max(0, pages - self.capacity.pages_for(self.kind.window - 1)), pages)

    def trim(self, sequence: CachedSequence) -> None:
        """It keeps the window of its last whole page, from which the next turn will resume."""
        size, blocks = self.capacity.page_tokens, sequence.blocks[self.kind]
        while len(blocks) > self.capacity.pages_for(sequence.computed):  # Of rejected drafts.
            self.pool.release(blocks.pop())
        first = self.needs(sequence.computed // size).start
        for at in range(self._first[sequence], first):
            self.pool.release(blocks[at], evict_first=not self._marked(sequence, at))
            blocks[at] = 0
        self._first[sequence] = first

    def resume(self, sequence: CachedSequence, pages: int) -> None:
        super().resume(sequence, pages)
        self._first[sequence] = self.needs(pages).start

    def free(self, sequence: CachedSequence) -> None:
        pages = min(sequence.computed // self.capacity.page_tokens, len(sequence.hashes))
        self.save(sequence, self.needs(pages))
        del sequence.blocks[self.kind][: self._first.pop(sequence)]
        super().free(sequence)

    def _worth_saving(self, sequence: CachedSequence, pages: range) -> Iterable[int]:
        return (at for at in pages if self._marked(sequence, at))

    def _marked(self, sequence: CachedSequence, page: int) -> bool:
        return any(page in self.needs(mark // self.capacity.page_tokens) for mark in sequence.marks)
