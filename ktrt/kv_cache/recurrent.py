"""States of fixed size, which cannot be cut back to an earlier token.

A sequence's blocks are its slot, and during a step one more for each draft. It can resume only from
a snapshot: a copy, in a spare slot, of the state at a page's end.
"""

from ktrt.kv_cache.group import CachedSequence, CacheGroup, Capacity
from ktrt.kv_cache.pool import BlockPool
from ktrt.ops import CacheKind


class RecurrentGroup(CacheGroup):
    def __post_init__(self) -> None:
        # Running sequences evict no snapshot while a slot is untouched. `publish` applies `keep`.
        self.pool = BlockPool(self.capacity.slots, self.capacity.slots)
        self._unmarked: dict[CachedSequence, bytes] = {}  # Each is kept only until the next.

    @staticmethod
    def size(kind: CacheKind, capacity: Capacity) -> int:
        return capacity.slots

    def needs(self, pages: int) -> range:
        return range(pages)[-1:]

    def resume(self, sequence: CachedSequence, pages: int) -> None:
        snapshots = self._acquire(sequence.hashes[:pages][-1:])
        for snapshot in snapshots:
            self.pool.release(snapshot)  # It is now the last to be evicted.
        sequence.blocks[self.kind] = [slot := self.pool.take()]
        for snapshot in snapshots:
            self._copy(snapshot, slot)

    def step_end(self, sequence: CachedSequence, end: int, may_wait: bool) -> int:
        """A prompt is cut at the ends of pages. There it can have snapshots, and its rounding does
        not depend on what else is in the batch."""
        if may_wait and end < len(sequence.tokens):
            end = max(sequence.computed, end - end % self.capacity.page_tokens)
        return min([end, *(mark for mark in sequence.marks if mark > sequence.computed)])

    def draft_room(self, sequence: CachedSequence, most: int) -> int:
        """A step must end with the page, for its snapshot."""
        return min(most, -len(sequence.tokens) % self.capacity.page_tokens)

    def prepare(self, sequence: CachedSequence, end: int, drafts: int) -> int:
        drafts = min(drafts, self.pool.spare)
        sequence.blocks[self.kind] += [self.pool.take() for _ in range(drafts)]
        return drafts

    def accept(self, sequence: CachedSequence, drafts: int) -> None:
        slots = sequence.blocks[self.kind]
        sequence.blocks[self.kind] = [slots.pop(drafts)]
        for slot in slots:
            self.pool.release(slot)

    def publish(self, sequence: CachedSequence, pages: range) -> None:
        if sequence.computed % self.capacity.page_tokens:
            return
        pool, prefix = self.pool, sequence.hashes[pages.stop - 1]
        if (older := self._unmarked.pop(sequence, b"")) in pool.by_hash:
            pool.evict(pool.by_hash[older])
        if prefix in pool.by_hash:
            return
        while pool.idle and len(pool.idle) >= self.keep:
            pool.evict(next(iter(pool.idle)))
        if self.keep and pool.spare:
            self._copy(sequence.blocks[self.kind][0], snapshot := pool.take())
            pool.release(pool.publish(snapshot, prefix))
            if sequence.computed in sequence.marks:
                self._export(snapshot, prefix)
            else:
                self._unmarked[sequence] = prefix

    def free(self, sequence: CachedSequence) -> None:
        super().free(sequence)
        if (last := self._unmarked.pop(sequence, b"")) in self.pool.by_hash:
            self._export(self.pool.by_hash[last], last)

    def _copy(self, source: int, target: int) -> None:
        for store in self.stores if source != target else ():
            store.copy_block(self.kind, source, target)
