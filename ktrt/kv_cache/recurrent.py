"""States of fixed size, which cannot be cut back to an earlier token.

A sequence's blocks are its slot, and during a step one more for each draft. It can resume only from
a snapshot: a copy, in a spare slot, of the state at a page's end.
"""

from ktrt.kv_cache.folder import Key
from ktrt.kv_cache.group import CachedSequence, CacheGroup, Capacity
from ktrt.kv_cache.pool import BlockPool
from ktrt.ops import CacheKind


class RecurrentGroup(CacheGroup):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._unmarked: dict[CachedSequence, int] = {}  # Each page's is kept only until the next.
        self._longest_draft = 0
        self._drafts: dict[CachedSequence, int] = {}  # The slots that they hold in this step.

    @staticmethod
    def size(kind: CacheKind, capacity: Capacity) -> int:
        return capacity.slots

    def needs(self, pages: int) -> range:
        return range(pages)[-1:]

    def resume(self, sequence: CachedSequence, pages: int) -> None:
        snapshot = self.pool.by_hash.get(sequence.hashes[pages - 1]) if pages else None
        if snapshot is not None:
            self.pool.release(self.pool.hold(snapshot))  # It is now the last to be evicted.
        sequence.blocks[self.kind] = [slot := self.pool.take()]
        if snapshot is not None:
            self._copy(snapshot, slot)
        elif pages:
            sequence.unread.append(Key(self.kind, pages - 1, sequence.hashes[pages - 1]))

    def block_at(self, sequence: CachedSequence, page: int) -> int:
        return sequence.blocks[self.kind][0]

    def restored(self, sequence: CachedSequence, page: int) -> None:
        """The slot is about to change, so it is no snapshot."""
        assert self.tier
        self.tier.touch(Key(self.kind, page, sequence.hashes[page]), sequence.admitted)

    def step_end(self, sequence: CachedSequence, end: int, may_wait: bool) -> int:
        """A prompt is cut at the ends of pages. There it can have snapshots, and its rounding does
        not depend on what else is in the batch."""
        if may_wait and end < len(sequence.tokens):
            end = max(sequence.computed, end - end % self.capacity.page_tokens)
        return min([end, *(mark for mark in sequence.marks if mark > sequence.computed)])

    def draft_room(self, sequence: CachedSequence, most: int) -> int:
        """A step must end with the page, for its snapshot."""
        self._longest_draft = max(self._longest_draft, most)
        return min(most, -len(sequence.tokens) % self.capacity.page_tokens)

    def prepare(self, sequence: CachedSequence, end: int, drafts: int) -> int:
        """A snapshot may save minutes, so drafts evict no more of them than one draft needs."""
        if drafts:
            own = self._longest_draft - sum(self._drafts.values())
            drafts = min(drafts, self.pool.spare, max(own, self.pool.spare - len(self.pool.idle)))
            self._drafts[sequence] = drafts
        sequence.blocks[self.kind] += [self.pool.take() for _ in range(drafts)]
        return drafts

    def accept(self, sequence: CachedSequence, drafts: int) -> None:
        self._drafts.pop(sequence, 0)
        slots = sequence.blocks[self.kind]
        sequence.blocks[self.kind] = [slots.pop(drafts)]
        for slot in slots:
            self.pool.release(slot)

    def publish(self, sequence: CachedSequence, pages: range) -> None:
        if sequence.computed % self.capacity.page_tokens:
            return
        pool, page, slot = self.pool, pages.stop - 1, sequence.blocks[self.kind][0]
        prefix, older = sequence.hashes[page], self._unmarked.pop(sequence, None)
        if older is not None and sequence.hashes[older] in pool.by_hash:
            pool.evict(pool.by_hash[sequence.hashes[older]])
        marked = sequence.computed in sequence.marks
        if prefix not in pool.by_hash:
            while pool.idle and len(pool.idle) >= self.keep:
                pool.evict(next(iter(pool.idle)))
            if self.keep and pool.spare:
                self._copy(slot, snapshot := pool.take())
                pool.release(pool.publish(snapshot, prefix))
                if not marked:
                    self._unmarked[sequence] = page
        if marked and prefix in pool.by_hash:
            self.save(sequence, [page], replaces=True)
        elif marked and self.tier:  # Memory has no room for a snapshot, but the disk may.
            self.tier.save(Key(self.kind, page, prefix), slot, sequence.admitted, replaces=True)
            self.tier.release(self.kind, prefix)

    def free(self, sequence: CachedSequence) -> None:
        super().free(sequence)
        self._drafts.pop(sequence, 0)
        if sequence in self._unmarked:
            self.save(sequence, [self._unmarked.pop(sequence)], replaces=True)

    def _make_pool(self) -> BlockPool:
        """No snapshot is evicted while a slot is untouched. `publish` applies `keep`."""
        return BlockPool(self.capacity.slots, self.capacity.slots)

    def _copy(self, source: int, target: int) -> None:
        for store in self.stores if source != target else ():
            store.copy_block(self.kind, source, target)
