"""The memory of a model's states on the CPU."""

from collections.abc import Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from ktrt import _native
from ktrt.kv_cache.group import Capacity
from ktrt.kv_cache.kinds import block_bytes, block_count
from ktrt.ops import CacheKind, ConvolutionState, DeltaState, KvState, PoolState, RowState, State

PAGE_TOKENS: int = _native.PAGE_TOKENS
KV_ENCODINGS = {"f16": _native.Encoding.f16, "int8": _native.Encoding.int8}

_Cache = TypeVar("_Cache", bound=_native.Cache)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def group_bytes(states: Iterable[State], kv_dtype: str) -> dict[CacheKind, int]:
    return block_bytes(states, partial(_state_bytes, kv_dtype=kv_dtype))


def _row_shape(
    state: KvState | RowState | PoolState, encoding: _native.Encoding
) -> _native.RowShape:
    if isinstance(state, KvState):
        return _native.RowShape(encoding, state.head_dim, state.head_dim, state.heads, 1)
    if isinstance(state, PoolState):  # Few are kept, and their gates are logits.
        return _native.RowShape(
            _native.Encoding.f16, state.inputs, state.inputs * state.gated, 1, 1
        )
    return _native.RowShape(encoding, state.width - state.rope_dim, state.rope_dim, 1, state.stride)


def _state_bytes(state: State, kv_dtype: str = "f16") -> int:
    """Gives the bytes of one page, or of one slot."""
    if isinstance(state, KvState) and not state.sparse:
        return _native.KvCache.page_bytes(state.heads, state.head_dim, KV_ENCODINGS[kv_dtype])
    if isinstance(state, KvState | RowState | PoolState):
        return _row_shape(state, KV_ENCODINGS[kv_dtype]).page_bytes()
    if isinstance(state, DeltaState):
        return 4 * _native.delta_state_floats(state.heads, state.key_dim, state.value_dim)
    return 4 * (state.kernel_size - 1) * state.channels


class Caches:
    """Makes the caches of one program."""

    def __init__(self, machine: _native.Machine, capacity: Capacity, kv_dtype: str) -> None:
        self._machine = machine
        self._capacity, self._encoding = capacity, KV_ENCODINGS[kv_dtype]
        self.tables: list[CacheKind] = []  # The program takes a page table for each, in this order.
        self.made: dict[CacheKind, list[_native.Cache]] = {}

    def kv(self, state: KvState) -> _native.KvCache:
        sizes = *self._blocks(state), self._table(state), state.heads, state.head_dim
        return self._keep(state, _native.KvCache(*sizes, self._encoding))

    def rows(self, state: KvState | RowState | PoolState) -> _native.RowCache:
        sizes = *self._blocks(state), self._table(state), _row_shape(state, self._encoding)
        return self._keep(state, _native.RowCache(*sizes))

    def slots(self, state: ConvolutionState | DeltaState) -> _native.SlotStates:
        sizes = _state_bytes(state) // 4, state.heads if isinstance(state, DeltaState) else 1
        return self._keep(state, _native.SlotStates(*self._blocks(state), *sizes))

    def views(self, kind: CacheKind, block: int) -> list[np.ndarray]:
        return [view for cache in self.made.get(kind, ()) for view in cache.views(block)]

    def _blocks(self, state: State) -> tuple[_native.Machine, int]:
        return self._machine, block_count(state.kind, self._capacity)

    def _table(self, state: State) -> int:
        if state.kind not in self.tables:
            self.tables.append(state.kind)
        return self.tables.index(state.kind)

    def _keep(self, state: State, cache: _Cache) -> _Cache:
        self.made.setdefault(state.kind, []).append(cache)
        return cache
