"""The cache groups of one model, under a prefix cache that is keyed by chained hashes."""

import hashlib
import itertools
import marshal
import time
from collections.abc import Iterable, Mapping, Sequence

from ktrt.kv_cache.group import CachedSequence, Capacity
from ktrt.kv_cache.kinds import GROUPS
from ktrt.kv_cache.tier import DiskTier, Store
from ktrt.ops import FULL, RECURRENT, CacheKind, Span

_LAST_BOUNDARIES = 3


class CacheManager:
    """`keep` has the blocks of each group that the prefix cache may fill. With none, nothing is
    reused. The full group exists even with no states, since its pages count the running tokens."""

    def __init__(
        self,
        kinds: Iterable[CacheKind],
        capacity: Capacity,
        keep: Mapping[CacheKind, int],
        stores: Sequence[Store] = (),
        tier: DiskTier | None = None,
    ) -> None:
        self.capacity, self._reuses = capacity, keep.get(FULL, 0) > 0
        self.groups = [
            GROUPS[kind.name](kind, capacity, keep.get(kind, 0), stores, tier)
            for kind in dict.fromkeys([FULL, *kinds])
        ]
        self.pages, self.tier = self.groups[0].pool, tier

    def admit(self, sequence: CachedSequence, running: Sequence[CachedSequence] = ()) -> bool:
        """Gives it its longest cached prefix, and pages for the rest, unless it should wait.

        It must not run until `restore` has read any blocks that are on the disk.
        """
        size, known = self.capacity.page_tokens, 0
        whole = (len(sequence.tokens) - 1) // size  # The last token is needed for its logits.
        if self._reuses:
            self._hash(sequence)
        if self._reuses and not sequence.all_logits:
            # The disk is not searched at each step on behalf of one that must wait anyway.
            if self.tier and (_being_read(sequence, running) or not self._fits(sequence, whole)):
                return False
            known = self.groups[0].longest_hit(sequence.hashes, whole)
            # It is quicker to wait for another sequence's page, as the choices of one request do.
            rivals = (each for each in running if each.computed < (known + 1) * size)
            page = slice(known, known + 1)
            if known < whole and any(each.hashes[page] == sequence.hashes[page] for each in rivals):
                return False
        hit = known
        while hit > (shortest := min(g.longest_hit(sequence.hashes, hit) for g in self.groups)):
            hit = shortest
        if not self._fits(sequence, hit):
            return False
        # File systems keep times to a microsecond or better.
        sequence.admitted = time.time_ns() // 1000 * 1000
        for group in self.groups:
            group.resume(sequence, hit)
        sequence.computed = hit * size
        if self._reuses:
            # The system prompt, the last few messages, and where it left an earlier prompt.
            ends = sorted({end // size * size for end in sequence.boundaries} - {0})
            sequence.marks = {*ends[:1], *ends[-_LAST_BOUNDARIES:], known * size, whole * size}
        self._note_use(sequence)
        return self.reserve(sequence)

    def restore(self, sequence: CachedSequence) -> bool:
        """Reads some of its unread blocks. If that fails, it must be freed and admitted again."""
        assert self.tier
        keys, groups = sequence.unread[: self.tier.stride], {g.kind: g for g in self.groups}
        sound = self.tier.load([(k, groups[k.kind].block_at(sequence, k.page)) for k in keys])
        for key in itertools.compress(keys, sound):
            groups[key.kind].restored(sequence, key.page)
        if all(sound):
            del sequence.unread[: len(keys)]
            self._note_use(sequence)
        return all(sound)

    def reserve(self, sequence: CachedSequence, more: int = 0) -> bool:
        """Takes the pages for all of its tokens and `more`, if there are enough."""
        end = len(sequence.tokens) + more
        if self.capacity.pages_for(end) - len(sequence.blocks[FULL]) > self.pages.spare:
            return False
        self.groups[0].prepare(sequence, end, 0)
        return True

    def trim(self, sequence: CachedSequence) -> None:
        for group in self.groups:
            group.trim(sequence)

    def step_end(self, sequence: CachedSequence, end: int, may_wait: bool) -> int:
        return min(group.step_end(sequence, end, may_wait) for group in self.groups)

    def draft_room(self, sequence: CachedSequence, most: int) -> int:
        """Takes the pages for a draft, if they are spare, and returns its greatest length."""
        room = min(group.draft_room(sequence, most) for group in self.groups)
        if room > 0 and not self.reserve(sequence, room):
            room = len(sequence.blocks[FULL]) * self.capacity.page_tokens - len(sequence.tokens)
        return max(0, room)

    def span(self, sequence: CachedSequence, length: int, outputs: int, drafts: int = 0) -> Span:
        """Takes the blocks for its next tokens, and for as many drafts as there is room for."""
        for group in self.groups:
            drafts = group.prepare(sequence, sequence.computed + length, drafts)
        tables = dict(sequence.blocks)
        slot, *draft_slots = tables.pop(RECURRENT, [0])
        return Span(sequence.computed, length + drafts, outputs + drafts, tables, slot, draft_slots)

    def accept(self, sequence: CachedSequence, drafts: int) -> None:
        for group in self.groups:
            group.accept(sequence, drafts)

    def publish(self, sequence: CachedSequence, start: int) -> None:
        """Follows a sound step from position `start`. Its whole pages may now serve others."""
        if self._reuses:
            self._hash(sequence)
            size = self.capacity.page_tokens
            for group in self.groups:
                group.publish(sequence, range(start // size, sequence.computed // size))

    def free(self, sequence: CachedSequence) -> None:
        for group in self.groups:
            group.free(sequence)
        sequence.computed, sequence.unread = 0, []

    def _fits(self, sequence: CachedSequence, hit: int) -> bool:
        found = (self.pages.by_hash.get(prefix, -1) for prefix in sequence.hashes[:hit])
        in_use = sum(self.pages.users[block] > 0 for block in found)
        return self.capacity.pages_for(len(sequence.tokens)) - in_use <= self.pages.spare

    def _note_use(self, sequence: CachedSequence) -> None:
        """The disk keeps what it has resumed from for longer, and gets what it lacks of that."""
        if not sequence.unread:
            for group in self.groups:
                group.save(sequence, group.needs(sequence.computed // self.capacity.page_tokens))

    def _hash(self, sequence: CachedSequence) -> None:
        """A collision would give one prompt another's state, so the hash is cryptographic."""
        size, hashes = self.capacity.page_tokens, sequence.hashes
        for at in range(len(hashes), len(sequence.tokens) // size):
            # An image's tokens are large numbers. Version 2 writes equal lists as equal bytes.
            tokens = marshal.dumps(sequence.tokens[at * size : (at + 1) * size], 2)
            hashes.append(hashlib.sha256(b"".join([*hashes[-1:], b":", tokens])).digest())


def _being_read(sequence: CachedSequence, running: Iterable[CachedSequence]) -> bool:
    """Tells whether another is reading a block that this one may need."""
    keys = (each.unread[0] for each in running if each.unread)
    return any(sequence.hashes[key.page : key.page + 1] == [key.prefix] for key in keys)
