"""What every cache group is, and what it knows of a sequence and of the memory behind it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple, Protocol

from ktrt.kv_cache.pool import BlockPool
from ktrt.ops import CacheKind

# Slower storage behind the pools, such as a disk. It gets each block that is worth keeping, by its
# kind and the hash of its prefix, and may drop any between steps.
Tier = MutableMapping[tuple[CacheKind, bytes], list[bytes]]


class Capacity(NamedTuple):
    pages: int  # For the tokens of all running sequences.
    slots: int  # The most sequences at once, with their drafts.
    batch_tokens: int
    page_tokens: int

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


class Store(Protocol):
    """A backend's memory. A block is one page or slot of every state of its kind."""

    def copy_block(self, kind: CacheKind, source: int, target: int) -> None: ...

    def export_block(self, kind: CacheKind, block: int) -> Iterator[bytes]: ...

    def import_block(self, kind: CacheKind, block: int, parts: Iterator[bytes]) -> None:
        """Takes as many parts as it exports."""


@dataclass(eq=False)
class CachedSequence:
    tokens: list[int]
    all_logits: bool = False  # Otherwise only the last token's are wanted.
    boundaries: Collection[int] = ()  # Counts of tokens that later prompts are likely to share.
    _: KW_ONLY
    hashes: list[bytes] = field(default_factory=list)  # Of the prefix up to each page's end.

    # While it runs.
    computed: int = 0  # How many of the tokens have their state in its blocks.
    blocks: dict[CacheKind, list[int]] = field(default_factory=dict)
    marks: set[int] = field(default_factory=set)  # Where a later prompt may want to resume.


@dataclass
class CacheGroup(ABC):
    """By default a sequence has one block for each page of its tokens, and keeps them all."""

    kind: CacheKind
    capacity: Capacity
    keep: int  # The blocks that the prefix cache may fill.
    stores: Sequence[Store]
    tier: Tier | None

    def __post_init__(self) -> None:
        self.pool = BlockPool(self.size(self.kind, self.capacity), self.keep)

    @staticmethod
    @abstractmethod
    def size(kind: CacheKind, capacity: Capacity) -> int:
        """Gives enough blocks for any sequences that the capacity admits."""

    @abstractmethod
    def needs(self, pages: int) -> range:
        """Gives the pages whose blocks it takes to resume after so many."""

    def longest_hit(self, hashes: Sequence[bytes], pages: int) -> int:
        def missing(at: int) -> bool:
            in_tier = self.tier is not None and (self.kind, hashes[at]) in self.tier
            return not (in_tier or hashes[at] in self.pool.by_hash)

        while (gap := next(filter(missing, self.needs(pages)), None)) is not None:
            pages = gap
        return pages

    def resume(self, sequence: CachedSequence, pages: int) -> None:
        needed = self.needs(pages)
        sequence.blocks[self.kind] = [0] * needed.start
        sequence.blocks[self.kind] += self._acquire([sequence.hashes[at] for at in needed])

    def step_end(self, sequence: CachedSequence, end: int, may_wait: bool) -> int:
        """May cut a prompt's step short, and to nothing only if it `may_wait`."""
        return end

    def draft_room(self, sequence: CachedSequence, most: int) -> int:
        return most

    def trim(self, sequence: CachedSequence) -> None:  # noqa: B027
        """Gives up, before each step, the blocks that it no longer needs."""

    def prepare(self, sequence: CachedSequence, end: int, drafts: int) -> int:
        """Takes the blocks for a step up to `end`. Returns how many drafts may follow that."""
        blocks = sequence.blocks[self.kind]
        missing = self.capacity.pages_for(end + drafts) - len(blocks)
        blocks += [self.pool.take() for _ in range(missing)]
        return drafts

    def accept(self, sequence: CachedSequence, drafts: int) -> None:  # noqa: B027
        """Keeps the state after so many drafts. Later rows of a page are simply overwritten."""

    def publish(self, sequence: CachedSequence, pages: range) -> None:
        """Follows a sound step, which completed these pages."""
        blocks = sequence.blocks[self.kind]
        for at in pages:
            blocks[at] = self.pool.publish(blocks[at], sequence.hashes[at])
            self._export(blocks[at], sequence.hashes[at])

    def free(self, sequence: CachedSequence) -> None:
        for block in reversed(sequence.blocks.pop(self.kind)):  # So that prefixes outlive the rest.
            self.pool.release(block)

    def _acquire(self, prefixes: Sequence[bytes]) -> list[int]:
        """Those in memory are held first, so that importing the others cannot evict them."""
        known = self.pool.by_hash
        held = {prefix: self.pool.hold(known[prefix]) for prefix in prefixes if prefix in known}
        return [held[prefix] if prefix in held else self._import(prefix) for prefix in prefixes]

    def _export(self, block: int, prefix: bytes) -> None:
        if self.tier is not None and (self.kind, prefix) not in self.tier:
            parts = (part for each in self.stores for part in each.export_block(self.kind, block))
            self.tier[self.kind, prefix] = list(parts)

    def _import(self, prefix: bytes) -> int:
        assert self.tier is not None
        block, parts = self.pool.take(), iter(self.tier[self.kind, prefix])
        for store in self.stores:
            store.import_block(self.kind, block, parts)
        return self.pool.publish(block, prefix)


class FullGroup(CacheGroup):
    """Full attention looks at every earlier token."""

    @staticmethod
    def size(kind: CacheKind, capacity: Capacity) -> int:
        return capacity.pages

    def needs(self, pages: int) -> range:
        return range(pages)
