"""`Ops` on the native kernels. A call computes nothing: it appends to a program in C++."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.device import Device
from ktrt.backends.native.matrix import mapped_matrix, mapped_slices
from ktrt.ops import (
    AXES,
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Rope,
    Router,
    Routing,
    RowState,
    Span,
    State,
    Weight,
)

PAGE_TOKENS: int = _native.PAGE_TOKENS
KV_ENCODINGS = {"f16": _native.Encoding.f16, "int8": _native.Encoding.byte}
_NATIVE_FIELDS = Span._fields.index("draft_slots") + 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_bytes(states: Sequence[State], kv_dtype: str) -> int:
    encoding = KV_ENCODINGS[kv_dtype]
    heads = (state for state in states if isinstance(state, KvState))
    rows = (state for state in states if isinstance(state, RowState))
    return sum(_native.KvCache.page_bytes(s.heads, s.head_dim, encoding) for s in heads) + sum(
        _native.RowCache.page_bytes(state.width, encoding) for state in rows
    )


def slot_bytes(states: Sequence[State]) -> int:
    return 4 * sum(map(_slot_floats, states))


def _slot_floats(state: State) -> int:
    if isinstance(state, DeltaState):
        return _native.delta_state_floats(state.heads, state.key_dim, state.value_dim)
    return (state.taps - 1) * state.channels if isinstance(state, ConvolutionState) else 0


@dataclass(eq=False)
class Rows:
    """A buffer. The program runs in the order of recording, so once Python has dropped the last
    reference, no later step reads it, and it can be used again."""

    tensor: _native.Tensor
    width: int
    outputs_only: bool
    spares: list[_native.Tensor]

    def __del__(self) -> None:
        self.spares.append(self.tensor)

    def array(self) -> np.ndarray:
        """A view, [capacity, width]."""
        return self.tensor.array()


class NativeOps:
    """Records for batches of up to `capacity` tokens, with `pages` or `slots` for each state."""

    selected: Rows | None = None  # By the latest indexer: [tokens, positions].
    index_scores: Rows | None = None  # If set, indexers write their first scores to it.

    def __init__(
        self,
        device: Device,
        pack: Pack,
        capacity: int,
        pages: int,
        kv_dtype: str = "f16",
        slots: int = 1,
    ) -> None:
        self.program = _native.Program(device.machine, capacity)
        self._pack = pack
        self._capacity = capacity
        self._pages, self._slots = pages, slots
        self._kv_encoding = KV_ENCODINGS[kv_dtype]
        self._spares: dict[tuple[int, bool], list[_native.Tensor]] = defaultdict(list)
        self.slot_states: list[_native.SlotStates] = []
        self._angles: dict[Rope, Rows] = {}
        # What spans bring, where the program reads it.
        self._coordinates: Rows | None = None
        self._embedded: tuple[Rows, float] | None = None  # And the scale.
        self._fed: Rows | None = None

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        if self._coordinates:
            self._coordinates.array()[: len(tokens)] = np.vstack(
                [s.all_coordinates() for s in spans]
            )
        if self._fed:
            self._fed.array()[: len(tokens)] = np.vstack(
                [s.fed for s in spans if s.fed is not None]
            )
        if self._embedded and min(tokens, default=0) < 0:
            if not (own := [span.embedded for span in spans if span.embedded is not None]):
                raise ValueError("a token is negative, and has no row")
            rows, scale = self._embedded
            rows.array()[np.flatnonzero(np.less(tokens, 0))] = np.vstack(own) * scale
        self.program.run(tokens, [span[:_NATIVE_FIELDS] for span in spans])

    def given(self, values: np.ndarray) -> Rows:
        """Rows that come from outside the program, in a buffer that no earlier step writes."""
        width = values.shape[1]
        rows = Rows(_native.Tensor(self._capacity, width, False), width, False, [])
        rows.array()[: len(values)] = values
        return rows

    def embed(self, table: Weight, scale: float) -> Rows:
        out = self.given(np.zeros((0, table.shape[1])))
        self._embedded = out, scale
        self.program.embed(self._matrix(table), scale, out.tensor)
        return out

    def fed(self, width: int) -> Rows:
        self._fed = self.given(np.zeros((0, width)))
        return self._fed

    def join(self, x: Rows, y: Rows) -> Rows:
        out = self._rows(x.width + y.width, x.outputs_only)
        self.program.join(x.tensor, y.tensor, out.tensor)
        return out

    def rms_norm(self, x: Rows, weight: Weight, eps: float) -> Rows:
        out = self._like(x)
        self.program.rms_norm(x.tensor, self._vector(weight), eps, out.tensor)
        return out

    def linear(self, x: Rows, *weights: Weight) -> list[Rows]:
        outs = [self._rows(weight.shape[0], x.outputs_only) for weight in weights]
        label = ", ".join(weight.name.rpartition(".")[2] for weight in weights)
        matrices = [self._matrix(weight) for weight in weights]
        self.program.linear(f"linear {label}", x.tensor, matrices, [out.tensor for out in outs])
        return outs

    def add_bias(self, x: Rows, bias: Weight) -> Rows:
        out = self._like(x)
        self.program.add_bias(x.tensor, self._vector(bias), out.tensor)
        return out

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        out = self._like(x)
        self.program.combine(x.tensor, 1, y.tensor, scale, out.tensor)
        return out

    def scale(self, x: Rows, factor: float) -> Rows:
        out = self._like(x)
        self.program.combine(x.tensor, factor, x.tensor, 0, out.tensor)
        return out

    def centre(self, x: Rows) -> Rows:
        out = self._like(x)
        self.program.centre(x.tensor, out.tensor)
        return out

    def sigmoid(self, x: Rows) -> Rows:
        out = self._like(x)
        self.program.sigmoid(x.tensor, out.tensor)
        return out

    def gelu(self, x: Rows) -> Rows:
        out = self._like(x)
        self.program.gelu(x.tensor, out.tensor)
        return out

    def times(self, x: Rows, y: Rows) -> Rows:
        out = self._like(x)
        self.program.times(x.tensor, y.tensor, out.tensor)
        return out

    def rope(self, x: Rows, rope: Rope, head_dim: int) -> Rows:
        if rope not in self._angles:
            angles = self._angles[rope] = self._rows(2 * len(rope.frequencies), False)
            coordinates = None
            if rope.axes:
                self._coordinates = self._coordinates or self.given(np.zeros((0, AXES)))
                coordinates = self._coordinates.tensor
            self.program.rope_angles(
                rope.frequencies, rope.scale, rope.axes, coordinates, angles.tensor
            )
        out = self._like(x)
        self.program.rope(x.tensor, self._angles[rope].tensor, head_dim, out.tensor)
        return out

    def attention(self, q: Rows, k: Rows, v: Rows, state: KvState, scale: float) -> Rows:
        cache = _native.KvCache(self._pages, state.heads, state.head_dim, self._kv_encoding)
        out = self._like(q)
        self.program.attention(q.tensor, k.tensor, v.tensor, cache, scale, state.causal, out.tensor)
        return out

    def latent_attention(
        self, q: Rows, q_rope: Rows, latent: Rows, k_rope: Rows, how: Latent
    ) -> Rows:
        """Absorbed: the queries go into the latent's space, and the results come back out of it."""
        absorbed = self._by_head(q, how.keys)
        mixed, selected = self._like(absorbed), self.selected if how.sparse else None
        self.program.latent_attention(
            absorbed.tensor,
            q_rope.tensor,
            latent.tensor,
            k_rope.tensor,
            selected.tensor if selected else None,
            self._row_cache(how.cache),
            how.scale,
            mixed.tensor,
        )
        return self._by_head(mixed, how.values)

    def select_tokens(self, q: Rows, k: Rows, shares: Rows, keys: RowState, top_k: int) -> None:
        self.selected = self._rows(top_k, False)
        scores = self.index_scores.tensor if self.index_scores else None
        self.program.select_tokens(
            q.tensor, k.tensor, shares.tensor, self._row_cache(keys), self.selected.tensor, scores
        )

    def convolve(self, x: Rows, taps: Weight, state: ConvolutionState) -> Rows:
        out = self._like(x)
        self.program.convolve(x.tensor, self._vector(taps), self._slot_states(state), out.tensor)
        return out

    def delta_rule(
        self,
        mixed: Rows,
        decays: Rows,
        strengths: Rows,
        rates: Weight,
        bias: Weight,
        state: DeltaState,
    ) -> Rows:
        out = self._rows(state.heads * state.value_dim, False)
        self.program.delta_rule(
            mixed.tensor,
            decays.tensor,
            strengths.tensor,
            self._vector(rates),
            self._vector(bias),
            state.key_dim,
            self._slot_states(state),
            out.tensor,
        )
        return out

    def route(self, x: Rows, router: Router) -> Routing[Rows]:
        [values] = self.linear(x, router.weight)
        values = self.sigmoid(values) if router.bias else values
        scores = self.add_bias(values, router.bias) if router.bias else values
        chosen = self.choose(scores, router)
        weights = self._like(chosen)
        self.program.weigh_chosen(
            values.tensor,
            chosen.tensor,
            not router.bias,
            router.normalize,
            router.scale,
            weights.tensor,
        )
        return Routing(scores, chosen, weights)

    def choose(self, scores: Rows, router: Router) -> Rows:
        chosen = self._rows(router.top_k, scores.outputs_only)
        self.program.top_k(scores.tensor, router.groups, router.kept_groups, chosen.tensor)
        return chosen

    def experts(self, x: Rows, weights: Gated, routing: Routing[Rows] | None) -> Rows:
        chosen, shares = (
            (routing.chosen.tensor, routing.weights.tensor) if routing else (None, None)
        )
        total = None
        for gate, up, down in zip(
            *(mapped_slices(self._pack, w.name) for w in weights), strict=True
        ):
            out = self._like(x)
            self.program.experts(x.tensor, chosen, shares, gate, up, down, out.tensor)
            total = self.add(total, out, 1.0) if total else out
        assert total
        return total

    def keep_outputs(self, x: Rows) -> Rows:
        out = self._rows(x.width, True)
        self.program.keep_outputs(x.tensor, out.tensor)
        return out

    def _by_head(self, x: Rows, weight: Weight) -> Rows:
        out = self._rows(weight.experts * weight.shape[1], x.outputs_only)
        self.program.linear_by_head(x.tensor, self._matrix(weight), out.tensor)
        return out

    def _row_cache(self, state: RowState) -> _native.RowCache:
        return _native.RowCache(self._pages, state.width, self._kv_encoding)

    def _slot_states(self, state: State) -> _native.SlotStates:
        self.slot_states.append(_native.SlotStates(self._slots, _slot_floats(state)))
        return self.slot_states[-1]

    def _matrix(self, weight: Weight) -> _native.Matrix:
        return mapped_matrix(self._pack, weight.name)

    def _vector(self, weight: Weight) -> np.ndarray:
        return self._pack.parts(weight.name)["values"]

    def _rows(self, width: int, outputs_only: bool) -> Rows:
        spares = self._spares[width, outputs_only]
        tensor = spares.pop() if spares else _native.Tensor(self._capacity, width, outputs_only)
        return Rows(tensor, width, outputs_only, spares)

    def _like(self, x: Rows) -> Rows:
        return self._rows(x.width, x.outputs_only)
