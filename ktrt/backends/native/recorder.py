"""`Ops` on the native kernels. A call computes nothing: it appends to a program in C++."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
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
        sizes = Capacity(pages, slots, capacity, PAGE_TOKENS)
        self.caches = Caches(device.machine, sizes, kv_dtype)
        self._spares: dict[tuple[int, bool], list[_native.Tensor]] = (
            buffers_of._spares if buffers_of else defaultdict(list)
        )
        self._angles: dict[Rope, Rows] = {}
        self._started: tuple[Rows, list[_native.Gated], Routing[Rows]] | None = None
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
        self.program.embed(self._bound(table), scale, out.tensor)
        return out

    def previous_hidden(self, width: int) -> Rows:
        self._previous_hidden = self.blank(width)
        return self._previous_hidden

    def concat(self, x: Rows, y: Rows) -> Rows:
        return self._record("concat", x, y, width=x.width + y.width)

    def rms_norm(self, x: Rows, weight: Weight, eps: float) -> Rows:
        return self._record("rms_norm", x, weight, eps)

    def linear(self, x: Rows, *weights: Weight) -> list[Rows]:
        outs = [self._rows(weight.shape[0], x.outputs_only) for weight in weights]
        label = ", ".join(weight.name.rpartition(".")[2] for weight in weights)
        matrices = list(map(self._bound, weights))
        self.program.linear(f"linear {label}", x.tensor, matrices, [out.tensor for out in outs])
        return outs

    def add_bias(self, x: Rows, bias: Weight) -> Rows:
        return self._record("add_bias", x, bias)

    def add(self, x: Rows, y: Rows, scale: float) -> Rows:
        return self._record("combine", x, 1, y, scale)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._record("combine", x, factor, x, 0)

    def centre(self, x: Rows) -> Rows:
        return self._record("centre", x)

    def sigmoid(self, x: Rows) -> Rows:
        return self._record("sigmoid", x)

    def gelu(self, x: Rows) -> Rows:
        return self._record("gelu", x)

    def times(self, x: Rows, y: Rows) -> Rows:
        return self._record("times", x, y)

    def rope(self, x: Rows, rope: Rope, head_dim: int) -> Rows:
        if rope not in self._angles:
            angles = self._angles[rope] = self._rows(2 * len(rope.frequencies), False)
            if rope.axes:
                self._coordinates = self._coordinates or self.blank(AXES)
            coordinates = self._bound(self._coordinates) if rope.axes else None
            self.program.rope_angles(
                rope.frequencies, rope.scale, rope.axes, coordinates, angles.tensor
            )
        return self._record("rope", x, self._angles[rope], head_dim)

    def attention(self, q: Rows, k: Rows, v: Rows, state: KvState, scale: float) -> Rows:
        cache = self.caches.kv(state)
        return self._record("attention", q, k, v, cache, scale, state.causal, state.kind.window)

    def latent_attention(
        self, q: Rows, q_rope: Rows, latent: Rows, k_rope: Rows, how: Latent, selection: Rows | None
    ) -> Rows:
        operands = q, q_rope, latent, k_rope, selection, how.keys, how.values
        cache, width = self.caches.rows(how.cache), how.values.experts * how.values.shape[1]
        return self._record("latent_attention", *operands, cache, how.scale, width=width)

    def select_tokens(
        self, q: Rows, k: Rows, head_weights: Rows, keys: RowState, top_k: int
    ) -> Rows:
        operands = q, k, head_weights, self.caches.rows(keys), self.index_scores
        return self._record("select_tokens", *operands, width=top_k)

    def conv_silu(self, x: Rows, weight: Weight, state: ConvolutionState) -> Rows:
        return self._record("conv_silu", x, weight, self.caches.slots(state))

    def delta_rule(
        self,
        qkv: Rows,
        dt: Rows,
        beta: Rows,
        negative_a: Weight,
        dt_bias: Weight,
        state: DeltaState,
    ) -> Rows:
        operands = qkv, dt, beta, negative_a, dt_bias, state.key_dim, self.caches.slots(state)
        return self._record("delta_rule", *operands, width=state.heads * state.value_dim)

    def route(self, x: Rows, router: Router) -> Routing[Rows]:
        [values] = self.linear(x, router.weight)
        values = self.sigmoid(values) if router.scoring == "sigmoid" else values
        scores = self.add_bias(values, router.bias) if router.bias else values
        chosen = self.choose(scores, router)
        how = router.scoring == "softmax", router.normalize, router.scale
        weights = self._record("weigh_chosen", values, chosen, *how, width=chosen.width)
        return Routing(scores, chosen, weights)

    def choose(self, scores: Rows, router: Router) -> Rows:
        return self._record("top_k", scores, router.groups, router.kept_groups, width=router.top_k)

    def experts(self, x: Rows, weights: Gated, routing: Routing[Rows] | None) -> Rows:
        stacks, outs = self._stacks(x, weights, routing)
        if self._started and self._started[0] is x:
            stacks, self._started = self._started[1] + stacks, None
        self.program.experts(x.tensor, stacks)
        return self._sum(outs)

    def start_experts(self, x: Rows, weights: Gated, routing: Routing[Rows]) -> Callable[[], Rows]:
        """They wait to be recorded, so that a shared expert can run in the same stages."""
        stacks, outs = self._stacks(x, weights, routing)
        started = self._started = x, stacks, routing

        def join() -> Rows:
            if self._started is started:
                self._started = None
                self.program.experts(x.tensor, stacks)
            return self._sum(outs)

        return join

    def keep_outputs(self, x: Rows) -> Rows:
        out = self._rows(x.width, True)
        self.program.keep_outputs(x.tensor, out.tensor)
        return out

    def _stacks(
        self, x: Rows, weights: Gated, routing: Routing[Rows] | None
    ) -> tuple[list[_native.Gated], list[Rows]]:
        chosen, shares = (
            (routing.chosen.tensor, routing.weights.tensor) if routing else (None, None)
        )
        activation = _native.Activation.__members__[weights.activation]
        stacks, outs = [], list[Rows]()
        slices = (mapped_slices(self._pack, weight.name) for weight in weights.matrices)
        for gate, up, down in zip(*slices, strict=True):
            outs.append(out := self._rows(x.width, x.outputs_only))
            stacks.append(_native.Gated(gate, up, down, activation, chosen, shares, out.tensor))
        return stacks, outs

    def _sum(self, outs: list[Rows]) -> Rows:
        return functools.reduce(lambda total, out: self.add(total, out, 1.0), outs)

    def _record(self, name: str, x: Rows, *operands: object, width: int = 0) -> Rows:
        """Appends an operation of native/ops/ops.h, whose output is by default as wide as x."""
        out = self._rows(width or x.width, x.outputs_only)
        getattr(self.program, name)(*map(self._bound, (x, *operands, out)))
        return out

    def _bound(self, operand: object) -> object:
        if not isinstance(operand, Weight):
            return operand.tensor if isinstance(operand, Rows) else operand
        if len(operand.shape) == 1:
            return self._pack.parts(operand.name)["values"]
        return mapped_matrix(self._pack, operand.name)

    def _rows(self, width: int, outputs_only: bool) -> Rows:
        spares = self._spares[width, outputs_only]
        tensor = spares.pop() if spares else _native.Tensor(self._capacity, width, outputs_only)
        return Rows(tensor, width, outputs_only, spares)
