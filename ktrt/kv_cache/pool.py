"""Numbered blocks of one size: free, in use, or idle and known by the hash of their prefix."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Callable


class BlockPool:
    """Past `keep` blocks, it touches new ones only when none is idle."""

    def __init__(self, size: int, keep: int) -> None:
        self.size, self._keep = size, min(keep, size)
        self.by_hash: dict[bytes, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # In the order of eviction.
        self.users = Counter[int]()
        self.on_evict: Callable[[bytes], None] | None = None
        self._hashes: dict[int, bytes] = {}
        self._free: list[int] = []  # A heap.
        self._touched = 0  # Blocks from this one on have never been used, and cost nothing.

    @property
    def spare(self) -> int:
        return self.size - self._touched + len(self._free) + len(self.idle)

    def take(self) -> int:
        if not self._free and self.idle and self._touched >= self._keep:
            self.evict(next(iter(self.idle)))
        if self._free:
            return self.hold(heapq.heappop(self._free))
        assert self._touched < self.size
        self._touched += 1
        return self.hold(self._touched - 1)

    def hold(self, block: int) -> int:
        self.users[block] += 1
        self.idle.pop(block, None)
        return block

    def release(self, block: int, evict_first: bool = False) -> None:
        self.users[block] -= 1
        if block not in self._hashes:
            heapq.heappush(self._free, block)
        elif not self.users[block]:
            self.idle[block] = None
            self.idle.move_to_end(block, last=not evict_first)

    def publish(self, block: int, prefix: bytes) -> int:
        """Offers a held block to others. If they have its twin already, that is held instead."""
        if (twin := self.by_hash.setdefault(prefix, block)) == block:
            self._hashes[block] = prefix
            return block
        self.release(block)
        return self.hold(twin)

    def evict(self, block: int) -> None:
        if self.on_evict:
            self.on_evict(self._hashes[block])
        del self.idle[block], self.by_hash[self._hashes.pop(block)]
        heapq.heappush(self._free, block)
