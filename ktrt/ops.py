"""The operations that models are written in, and the descriptions that they take.

A model holds no numbers: it names its weights and states, and each backend finds them. A value
is a backend's own handle on rows of floats, [tokens, width].
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

Value = TypeVar("Value")

# A watch is shown the rows that each part of a model gives, with the part's name for messages.
Watch = Callable[[str, Value], None]
FINAL_NORM = "the final norm"
ALL_FEATURES = "the features of every token"
MTP_INPUT = "the streams that the MTP layer takes"  # If not the final norm's rows.
HEAD = "head"  # The final norm and the head are dispatched under this name.


def unwatched(place: str, rows: object) -> None:
    pass


_BLOCK_ELEMENTS = 1 << 22
AXES = 3  # Of a token's coordinates: time, row and column.
SCORED_POSITIONS = 16  # An indexer is checked by its scores for this many first tokens.

# What a weight is for, which decides its encoding. A table's rows are read from disk on demand.
Role = Literal["dense", "expert", "float", "vector", "table"]
Function = Literal["sigmoid", "silu", "gelu", "tanh", "sqrt_softplus", "signed_sqrt"]


# Takes an array of numbered places, and returns those wanted, in the order wanted.
Pick = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Stored:
    """One way in which checkpoints hold a weight. `{expert}` in the name means a tensor for each.

    `rows` picks from the tensor's rows, which it gets in the tensor's shape less the last axis;
    for a vector it picks from the elements. Then come `columns`, `transposed` and `adjust`.
    A `flattened` tensor is a convolution's kernel, in which all axes but the first are a row.
    """

    name: str
    shape: tuple[int, ...] | None = None  # The tensor's, if it is not the weight's.
    rows: Pick | None = None
    columns: Pick | None = None
    transposed: bool = False
    adjust: Callable[[np.ndarray], np.ndarray] | None = None
    flattened: bool = False


@dataclass(frozen=True)
class Weight:
    name: str  # In the pack.
    shape: tuple[int, ...]  # (length,), (outputs, inputs) or (experts, outputs, inputs)
    role: Role
    # The first that a checkpoint has is used.
    stored: tuple[Stored, ...] = field(default=(), compare=False)
    gguf: tuple[Stored, ...] = field(default=(), compare=False)

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def multiplied(self) -> bool:
        return self.role not in ("vector", "table")

    def row_blocks(self) -> list[slice]:
        """Cuts one matrix into runs of whole panels that are small enough to hold as floats."""
        outputs, inputs = self.shape[-2:]
        step = max(1, _BLOCK_ELEMENTS // inputs // 64) * 64
        return [slice(first, min(first + step, outputs)) for first in range(0, outputs, step)]


@dataclass(frozen=True)
class Activation:
    """Gives function(gate) × (up + `offset`). The gate is first capped at `limit`, and up clamped
    to that size. SiLU is gate × sigmoid(`alpha` × gate)."""

    function: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0


SILU, GELU = Activation(), Activation("gelu")


@dataclass(frozen=True)
class Gated:
    """One MLP, or a stack of experts: down(activation(gate x, up x))."""

    gate: Weight
    up: Weight
    down: Weight
    activation: Activation
    biases: tuple[Weight, ...] = ()  # Of the three matrices, each [experts × outputs].

    @property
    def matrices(self) -> list[Weight]:
        return [self.gate, self.up, self.down]


class CacheKind(NamedTuple):
    """States of one kind form a cache group, and share its numbers for pages or slots."""

    name: str
    window: int = 0  # If not 0, a token sees only so many of the latest, itself among them.


FULL, RECURRENT = CacheKind("full"), CacheKind("recurrent")
TAIL = CacheKind("tail", 1)  # Only the page that is being filled is ever read.


@dataclass(frozen=True)
class KvState:
    """A layer's keys and values, kept in pages for each token."""

    name: str
    heads: int
    head_dim: int
    causal: bool = True  # Otherwise a token sees all of its span, as an image's patches do.
    kind: CacheKind = FULL
    sparse: bool = False  # Whether each token gathers those that it has selected.


@dataclass(frozen=True)
class RowState:
    """One row for each token, which all heads share, kept in pages."""

    name: str
    width: int
    kind: CacheKind = FULL
    rope_dim: int = 0  # So many at its end are MLA's k_rope, whose size differs from the latent's.
    stride: int = 1  # Only the last of each so many tokens has a row.


@dataclass(frozen=True)
class PoolState:
    """The inputs of the groups of `stride` tokens that are yet to be pooled into one row each.

    With `overlap`, an input has two halves. A row pools the second halves of its own group, and
    the first halves of the group before.
    """

    name: str
    width: int  # Of a pooled row.
    stride: int
    kind: CacheKind
    gated: bool = True
    overlap: bool = False

    @property
    def inputs(self) -> int:
        return self.width * (1 + self.overlap)


@dataclass(frozen=True)
class ConvolutionState:
    """A sequence's last `kernel_size` - 1 inputs, kept in its slot."""

    name: str
    channels: int
    kernel_size: int
    kind: CacheKind = RECURRENT


@dataclass(frozen=True)
class DeltaState:
    """A [key_dim, value_dim] matrix for each of a sequence's heads, kept in its slot."""

    name: str
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    kind: CacheKind = RECURRENT
    lower_bound: float = 0.0  # Of a decay's logarithm. If not 0, a sigmoid keeps it above that.


State = KvState | RowState | PoolState | ConvolutionState | DeltaState


@dataclass(frozen=True)
class Blocks:
    """What a selection's numbers stand for. A token chooses among the whole blocks of `size` tokens
    that end at least `lag` before its own end, and also sees all that follows the last of those.

    Each of `heads` KV heads may have its own choice. A row is then [blocks, heads].
    """

    size: int = 1
    lag: int = 0
    heads: int = 1


TOKENS = Blocks()


@dataclass(frozen=True)
class Ngrams:
    """Each head multiplies the latest tokens' ids by `multipliers`, latest first, and takes their
    XOR modulo its size, as a row in its own run of the table. The first heads take two tokens, the
    next as many take three, and so on. An `end_token` stands in for all that comes before it."""

    table: Weight
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    end_token: int
    state: ConvolutionState  # One channel, of token ids.


@dataclass(frozen=True)
class Latent:
    """How heads get their keys and values from the latent, which is all that is cached of them."""

    keys: Weight  # [heads, rank, nope_dim]: a key is the latent times this.
    values: Weight  # [heads, value_dim, rank]
    cache: RowState
    scale: float
    blocks: Blocks = TOKENS


@dataclass(frozen=True)
class Pooled:
    """Attention whose heads all share rows that are both key and value. One softmax covers a window
    of tokens, any pooled rows, and a sink."""

    recent: RowState
    window: int
    older: RowState | None
    sinks: Weight
    scale: float


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i of each head with i + len(frequencies), by position × frequencies[i], and
    multiplies both by `scale`. Later dimensions pass unchanged.

    With `axes`, the position is the token's coordinate on axes[i]. If `trailing`, the pairs are
    instead the neighbours at the head's end.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()
    trailing: bool = False
    lag: int = 0  # It is taken from the position.


@dataclass(frozen=True)
class Router:
    """Chooses the `top_k` experts with the highest scores, and weighs them by `scoring`.

    A score is the logit, or unless `scoring` is "softmax" that function of it, plus any `bias`.
    Only experts of the `kept_groups` groups whose two best scores have the highest sums can be
    chosen. With a `table`, [vocabulary × top_k], the token's id alone chooses.
    """

    weight: Weight
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"]
    normalize: bool = True  # Whether the chosen weights are brought to a sum of 1.
    scale: float = 1.0  # They are then multiplied by this.
    bias: Weight | None = None
    groups: int = 1
    kept_groups: int = 1
    logit_bias: Weight | None = None
    expert_scales: Weight | None = None  # Each multiplies its expert's weight, last of all.
    table: Weight | None = None

    @property
    def weights(self) -> list[Weight]:
        optional = self.bias, self.logit_bias, self.expert_scales, self.table
        return [self.weight, *filter(None, optional)]


@dataclass(frozen=True)
class Routing(Generic[Value]):
    scores: Value  # [tokens, experts]
    chosen: Value  # [tokens, top_k]
    weights: Value  # [tokens, top_k]


@dataclass(frozen=True)
class Residual(Generic[Value]):
    """All that one sublayer passes to the next."""

    hidden: Value  # [tokens, streams × hidden size]
    selection: Value | None = None  # [tokens, positions], from the latest indexer.


Forward = Callable[["Ops[Value]", Residual[Value]], Residual[Value]]


class Span(NamedTuple):
    """Consecutive tokens of one sequence. A batch is several, laid end to end."""

    start: int  # The position of the first.
    length: int
    outputs: int  # How many of the last want logits.
    pages: Mapping[CacheKind, Sequence[int]] | Sequence[int]  # A table for each group, or for all.
    slot: int = 0  # Holds the states that the sequence keeps whole.
    # If all tokens but the first are drafts, the slots that get the state after each of them.
    draft_slots: Sequence[int] = ()
    coordinates: np.ndarray | None = None  # [length, AXES], if they are not all the position.
    embedded: np.ndarray | None = None  # A row for each negative token.
    previous_hidden: np.ndarray | None = None  # [length, width], for the MTP layer.

    def table(self, kind: CacheKind) -> Sequence[int]:
        return self.pages[kind] if isinstance(self.pages, Mapping) else self.pages

    def all_coordinates(self) -> np.ndarray:
        if self.coordinates is not None:
            return self.coordinates
        return np.arange(self.start, self.start + self.length)[:, None].repeat(AXES, 1)


class Ops(Protocol[Value]):
    def dispatch(self, name: str, forward: Forward[Value], x: Residual[Value]) -> Residual[Value]:
        """Runs a sublayer, or the head, on the device that it is placed on."""
        return forward(self, x)

    def embed(self, table: Weight, scale: float) -> Value:
        """Looks up the batch's tokens. A negative one is part of an image, and brings its row."""

    def previous_hidden(self, width: int) -> Value:
        """Gives the rows that came with the batch's spans."""

    def embed_ngrams(self, ngrams: Ngrams) -> Value:
        """Gives the rows of all heads, end to end."""

    def concat(self, *parts: Value) -> Value: ...

    def columns(self, x: Value, first: int, count: int) -> Value: ...

    def rms_norm(self, x: Value, weight: Weight | None, eps: float, run: int = 0) -> Value:
        """Normalizes each `run`, by default of the weight's length. The weight repeats."""

    def centre(self, x: Value) -> Value:
        """Subtracts each row's mean."""

    def apply(self, x: Value, function: Function) -> Value:
        """A signed root is at least 0.001 in size, unless it is 0."""

    def gain(self, x: Value, gains: Weight) -> Value: ...

    def mix_streams(self, parts: Sequence[Value], shares: Value, width: int) -> Value:
        """The parts, end to end, are streams of `width`. A row of `shares` is [outputs, streams],
        and each output is their weighted sum."""

    def mean_of_streams(self, x: Value, width: int) -> Value: ...

    def dot_streams(self, x: Value, y: Value, streams: int) -> Value:
        """Gives one column for each stream."""

    def hyper_shares(self, logits: Value, streams: int, rounds: int, eps: float) -> list[Value]:
        """Gives mHC's shares for `mix_streams`: those that read the streams and, unless `rounds` of
        Sinkhorn's is 0, those that write from the streams and an update."""

    def times(self, x: Value, y: Value) -> Value:
        """y is as wide as x, or one column."""

    def normed_linear(self, x: Value, weight: Weight, eps: float) -> Value:
        """Multiplies x after an RMS norm of the whole row, with no gains."""
        return self.linear(self.rms_norm(x, None, eps, weight.shape[1]), weight)[0]

    def linear(self, x: Value, *weights: Weight) -> list[Value]:
        """Multiplies x by each matrix, transposed."""

    def grouped_linear(self, x: Value, *weights: Weight) -> list[Value]:
        """Each matrix takes its own run of x."""
        runs = (self.columns(x, i * w.shape[1], w.shape[1]) for i, w in enumerate(weights))
        return [self.linear(run, weight)[0] for run, weight in zip(runs, weights, strict=True)]

    def add_bias(self, x: Value, bias: Weight) -> Value: ...

    def add(self, x: Value, y: Value, scale: float) -> Value:
        """Gives x + scale × y."""

    def scale(self, x: Value, factor: float) -> Value: ...

    def rope(self, x: Value, rope: Rope, head_dim: int) -> Value: ...

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        state: KvState,
        scale: float,
        sinks: Weight | None = None,
    ) -> Value:
        """Each token attends to its own sequence. A head's sink is a logit that has no value."""

    def sparse_attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        state: KvState,
        scale: float,
        selection: Value,
        blocks: Blocks,
    ) -> Value: ...

    def pooled_attention(
        self, q: Value, kv: Value, pooled: Value | None, how: Pooled, selection: Value | None
    ) -> Value:
        """With a `selection`, a token attends only to those of the pooled rows."""

    def latent_attention(
        self,
        q: Value,
        q_rope: Value | None,
        latent: Value,
        k_rope: Value | None,
        how: Latent,
        selection: Value | None,
    ) -> Value:
        """In MLA all heads share `k_rope`. With a `selection`, a token attends only to that."""

    def pool(self, x: Value, gates: Value | None, bias: Weight | None, state: PoolState) -> Value:
        """A token that ends a group gets each channel's mean over it, weighted by the softmax of
        any gates plus `bias`, [stride × inputs]. Other tokens get zeros."""

    def select_tokens(
        self, q: Value, k: Value, head_weights: Value | None, keys: RowState, top_k: int
    ) -> Value:
        """Gives each token's `top_k` rows of `keys`, up to its own, with the highest sum over its
        heads of weight × relu(query · key). Those past its own count mean nothing."""

    def select_blocks(
        self, q: Value, k: Value, keys: RowState, top_k: int, blocks: Blocks
    ) -> Value:
        """Gives each head's `top_k` blocks, by the highest query · key within each."""

    def conv_silu(self, x: Value, weight: Weight, state: ConvolutionState) -> Value:
        """`weight` is [kernel_size × channels], oldest first. The convolution is causal."""

    def conv_silu_joined(
        self, parts: Sequence[Value], weights: Sequence[Weight], states: Sequence[ConvolutionState]
    ) -> Value:
        return self.concat(*map(self.conv_silu, parts, weights, states))

    def delta_rule(
        self,
        qkv: Value,
        dt: Value,
        beta: Value,
        negative_a: Weight,
        dt_bias: Weight,
        state: DeltaState,
    ) -> Value:
        """Gives what each head reads from its state. native/ops/recurrent.cpp has the algebra.

        `dt` has a column for each head, or for each channel of each head's key.
        """

    def route(self, x: Value, router: Router) -> Routing[Value]: ...

    def experts(self, x: Value, weights: Gated, routing: Routing[Value] | None) -> Value:
        """Gives the weighted sum of the chosen experts. With no routing, it is a plain MLP."""

    def start_experts(
        self, x: Value, weights: Gated, routing: Routing[Value]
    ) -> Callable[[], Value]:
        """Returns the join, which gives their sum. Until then another device may be at work."""
        out = self.experts(x, weights, routing)
        return lambda: out

    def keep_outputs(self, x: Value) -> Value:
        """Keeps only the rows that want logits."""
