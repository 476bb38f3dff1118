"""`Ops` on the native kernels. A call computes nothing: it appends to a program in C++."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.caches import PAGE_TOKENS, Caches
from ktrt.backends.native.device import Device
from ktrt.backends.native.matrix import mapped_matrix, mapped_slices
from ktrt.kv_cache.group import Capacity
from ktrt.ops import (
    AXES,
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Ops,
    Rope,
    Router,
    Routing,
    RowState,
    Span,
    Weight,
)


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
        """Gives a view, [capacity, width]."""
        return self.tensor.array()


class NativeOps(Ops[Rows]):
    """Records for batches of up to `capacity` tokens, with caches for `pages` and `slots`.

    It may use the `buffers_of` another. Its results then last only until that one runs.
    """

    index_scores: Rows | None = None  # If set, indexers write their first scores to it.

    def __init__(
        self,
        device: Device,
        pack: Pack,
        capacity: int,
        pages: int,
        kv_dtype: str = "f16",
        slots: int = 1,
        buffers_of: "NativeOps | None" = None,
    ) -> None:
        self.program = _native.Program(device.machine, capacity)
        self._pack = pack
        self._capacity = capacity
        self.caches = Caches(Capacity(pages, slots, capacity, PAGE_TOKENS), kv_dtype)
        self._spares: dict[tuple[int, bool], list[_native.Tensor]] = (
            buffers_of._spares if buffers_of else defaultdict(list)
        )
        self._angles: dict[Rope, Rows] = {}
        # What spans bring, where the program reads it.
        self._coordinates: Rows | None = None
        self._embedded: tuple[Rows, float] | None = None  # And the scale.
        self._previous_hidden: Rows | None = None

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        if self._coordinates:
            self._coordinates.array()[: len(tokens)] = np.vstack(
                [s.all_coordinates() for s in spans]
            )
        if self._previous_hidden:
            self._previous_hidden.array()[: len(tokens)] = np.vstack(
                [s.previous_hidden for s in spans if s.previous_hidden is not None]
            )
        if self._embedded and min(tokens, default=0) < 0:
            if not (own := [span.embedded for span in spans if span.embedded is not None]):
                raise ValueError("a token is negative, and has no row")
            rows, scale = self._embedded
            rows.array()[np.flatnonzero(np.less(tokens, 0))] = np.vstack(own) * scale
        tables = self.caches.tables
        self.program.run(
            tokens, [(*s[:3], list(map(s.table, tables)), s.slot, s.draft_slots) for s in spans]
        )

    def blank(self, width: int) -> Rows:
        """Makes a buffer for rows from outside the program, which no earlier step writes."""
        return Rows(_native.Tensor(self._capacity, width, False), width, False, [])

    def given(self, values: np.ndarray) -> Rows:
        rows = self.blank(values.shape[1])
        rows.array()[: len(values)] = values
        return rows

    def embed(self, table: Weight, scale: float) -> Rows:
        out = self.blank(table.shape[1])
        self._embedded = out, scale
        self.program.embed(self._matrix(table), scale, out.tensor)
        return out

    def previous_hidden(self, width: int) -> Rows:
        self._previous_hidden = self.blank(width)
        return self._previous_hidden

    def concat(self, x: Rows, y: Rows) -> Rows:
        out = self._rows(x.width + y.width, x.outputs_only)
        self.program.concat(x.tensor, y.tensor, out.tensor)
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
                self._coordinates = self._coordinates or self.blank(AXES)
                coordinates = self._coordinates.tensor
            self.program.rope_angles(
                rope.frequencies, rope.scale, rope.axes, coordinates, angles.tensor
            )
        out = self._like(x)
        self.program.rope(x.tensor, self._angles[rope].tensor, head_dim, out.tensor)
        return out

    def attention(self, q: Rows, k: Rows, v: Rows, state: KvState, scale: float) -> Rows:
        out, cache = self._like(q), self.caches.kv(state)
        mask = state.causal, state.kind.window
        self.program.attention(q.tensor, k.tensor, v.tensor, cache, scale, *mask, out.tensor)
        return out

    def latent_attention(
        self, q: Rows, q_rope: Rows, latent: Rows, k_rope: Rows, how: Latent, selection: Rows | None
    ) -> Rows:
        """This is absorbed: queries go into the latent's space, and results come back out."""
        absorbed = self._by_head(q, how.keys)
        mixed = self._like(absorbed)
        self.program.latent_attention(
            absorbed.tensor,
            q_rope.tensor,
            latent.tensor,
            k_rope.tensor,
            selection.tensor if selection else None,
            self.caches.rows(how.cache),
            how.scale,
            mixed.tensor,
        )
        return self._by_head(mixed, how.values)

    def select_tokens(
        self, q: Rows, k: Rows, head_weights: Rows, keys: RowState, top_k: int
    ) -> Rows:
        selection = self._rows(top_k, False)
        scores = self.index_scores.tensor if self.index_scores else None
        self.program.select_tokens(
            q.tensor,
            k.tensor,
            head_weights.tensor,
            self.caches.rows(keys),
            selection.tensor,
            scores,
        )
        return selection

    def conv_silu(self, x: Rows, weight: Weight, state: ConvolutionState) -> Rows:
        out = self._like(x)
        self.program.conv_silu(x.tensor, self._vector(weight), self.caches.slots(state), out.tensor)
        return out

    def delta_rule(
        self,
        qkv: Rows,
        dt: Rows,
        beta: Rows,
        negative_a: Weight,
        dt_bias: Weight,
        state: DeltaState,
    ) -> Rows:
        out = self._rows(state.heads * state.value_dim, False)
        self.program.delta_rule(
            qkv.tensor,
            dt.tensor,
            beta.tensor,
            self._vector(negative_a),
            self._vector(dt_bias),
            state.key_dim,
            self.caches.slots(state),
            out.tensor,
        )
        return out

    def route(self, x: Rows, router: Router) -> Routing[Rows]:
        [values] = self.linear(x, router.weight)
        values = self.sigmoid(values) if router.scoring == "sigmoid" else values
        scores = self.add_bias(values, router.bias) if router.bias else values
        chosen = self.choose(scores, router)
        weights = self._like(chosen)
        self.program.weigh_chosen(
            values.tensor,
            chosen.tensor,
            router.scoring == "softmax",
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
        slices = (mapped_slices(self._pack, weight.name) for weight in weights.matrices)
        total = None
        for gate, up, down in zip(*slices, strict=True):
            out = self._like(x)
            self.program.experts(
                x.tensor,
                routing.chosen.tensor if routing else None,
                routing.weights.tensor if routing else None,
                gate,
                up,
                down,
                _native.Activation.__members__[weights.activation],
                out.tensor,
            )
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
