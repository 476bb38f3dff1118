"""The group for each kind of cache, and the memory that they take together."""

import bisect
from collections.abc import Callable, Iterable, Mapping

from ktrt.kv_cache.group import CacheGroup, Capacity, FullGroup
from ktrt.kv_cache.recurrent import RecurrentGroup
from ktrt.kv_cache.tail import TailGroup
from ktrt.kv_cache.window import WindowGroup
from ktrt.ops import FULL, RECURRENT, TAIL, CacheKind, State

GROUPS: dict[str, type[CacheGroup]] = {
    "full": FullGroup,
    "window": WindowGroup,
    "tail": TailGroup,
    "recurrent": RecurrentGroup,
}


def block_count(kind: CacheKind, capacity: Capacity) -> int:
    return GROUPS[kind.name].size(kind, capacity)


def slot_count(states: Iterable[State], running: int, draft_tokens: int) -> int:
    """Only a recurrent model gets slots for drafts, since each slot also gets a window."""
    return running + draft_tokens * any(state.kind == RECURRENT for state in states)


def block_bytes(states: Iterable[State], size: Callable[[State], int]) -> dict[CacheKind, int]:
    """Gives those of one block of each group, from a backend's `size` for one state."""
    sizes: dict[CacheKind, int] = {}
    for state in states:
        sizes[state.kind] = sizes.get(state.kind, 0) + size(state)
    return sizes


def total_bytes(sizes: Mapping[CacheKind, int], capacity: Capacity) -> int:
    return sum(size * block_count(kind, capacity) for kind, size in sizes.items())


def fitted(sizes: Mapping[CacheKind, int], most: Capacity, budget: int) -> Capacity:
    """Lowers the slots until they take half of the budget, and then the pages until all fits.

    Beside full attention, each slot's windows count too, or they would leave it no pages.
    """
    own = {kind: size for kind, size in sizes.items() if kind != FULL}
    own = own if FULL in sizes else {kind: own[kind] for kind in own.keys() & {RECURRENT}}
    slots = bisect.bisect(
        range(1, most.slots + 1),
        budget // 2,
        key=lambda n: total_bytes(own, most._replace(slots=n)),
    )
    capacity = most._replace(slots=max(1, slots))
    pages = bisect.bisect(
        range(1, most.pages + 1),
        budget,
        key=lambda n: total_bytes(sizes, capacity._replace(pages=n)),
    )
    return capacity._replace(pages=max(1, pages))


def prefix_cache_blocks(sizes: Mapping[CacheKind, int], budget: int) -> dict[CacheKind, int]:
    """The groups share the budget equally, and full attention gets what the others cannot use."""
    sizes = {kind: size for kind, size in sizes.items() if kind != TAIL}
    blocks = {k: budget // len(sizes) // size for k, size in sizes.items() if k != FULL}
    left = budget - sum(count * sizes[kind] for kind, count in blocks.items())
    return blocks | {FULL: left // sizes[FULL] if FULL in sizes else budget}
