"""DeepSeek-V4's attention, over a window of tokens and rows that pool the earlier ones."""

from dataclasses import replace
from typing import Literal

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.names import MTP_PREFIX, Names, run_of
from ktrt.ops import (
    FULL,
    TAIL,
    CacheKind,
    Ops,
    Pooled,
    PoolState,
    Rope,
    RowState,
    State,
    Stored,
    Value,
)


def aligned_stride(config: Config, key: str) -> int:
    """No group of so many tokens straddles two pages."""
    return config.choice(key, 4, 1, 2, 8, 16, 32, 64)


def tail_kind(names: Names, kind: CacheKind = TAIL) -> CacheKind:
    """The MTP layer keeps everything in the pages of full attention."""
    return FULL if names.pack.startswith(MTP_PREFIX) else kind


class Compressor:
    """Gives a normed and rotated row for each `stride` tokens."""

    def __init__(
        self,
        config: Config,
        names: Names,
        gguf: str,
        dim: int,
        stride: int,
        overlap: bool,
        kind: CacheKind,
    ) -> None:
        self._tail = PoolState(names.pack + "tail", dim, stride, kind, overlap=overlap)
        self.rows = RowState(names.pack + "rows", dim, stride=stride)
        shape = (self._tail.inputs, config.size("hidden_size"))
        self.in_proj = [
            names.plain(n, shape, "dense", f"{gguf}_compressor_{n}", f"w{n}", f"{n}_proj")
            for n in ("kv", "gate")
        ]
        own, in_gguf = ("ape", "position_bias"), f"{gguf}_compressor_ape.weight"
        *ways, in_file = (Stored(each, (stride, shape[0])) for each in (*own, in_gguf))
        self._bias = names.weight(
            "position_bias", (stride * shape[0],), "vector", *ways, gguf=[in_file]
        )
        self._norm = Norm(
            config, names, "norm", ("norm", "kv_norm"), [f"{gguf}_compressor_norm"], dim
        )
        self.weights = [*self.in_proj, self._bias, *self._norm.weights]
        self.states: list[State] = [self.rows, self._tail]

    def __call__(self, ops: Ops[Value], kv: Value, gates: Value, rope: Rope) -> Value:
        rows = self._norm(ops, ops.pool(kv, gates, self._bias, self._tail))
        return ops.rope(rows, replace(rope, lag=self.rows.stride - 1), self.rows.width)


class PooledAttention(Block):
    """With a `stride`, it also sees "all" pooled rows, or those that an indexer has "selected"."""

    rope: Rope

    def __init__(
        self,
        config: Config,
        names: Names,
        rope: Rope,
        stride: int,
        sees: Literal["all", "selected"],
    ) -> None:
        hidden, rank = config.size("hidden_size"), config.size("q_lora_rank")
        heads, dim = (config.size(key, limit=2048) for key in ("num_attention_heads", "head_dim"))
        groups, group_rank = config.size("o_groups", limit=64), config.size("o_lora_rank")
        if heads * dim % groups:
            raise config.error("o_groups must divide num_attention_heads times head_dim")
        window = config.size("sliding_window", limit=MAX_CONTEXT)
        self.rope, self._eps = rope, config.number("rms_norm_eps", 1e-6)
        self._q_a = names.plain("q_a", (rank, hidden), "dense", "attn_q_a", "wq_a", "q_a_proj")
        self._q = names.plain("q", (heads * dim, rank), "dense", "attn_q_b", "wq_b", "q_b_proj")
        self._kv = names.plain("kv", (dim, hidden), "dense", "attn_kv", "wkv", "kv_proj")
        self._q_norm = Norm(
            config, names, "q_a_norm", ("q_norm", "q_a_norm"), ["attn_q_a_norm"], rank
        )
        self._kv_norm = Norm(config, names, "kv_norm", ("kv_norm", "norm"), ["attn_kv_a_norm"], dim)
        whole = (groups * group_rank, heads * dim // groups)
        self._o_a = []
        for group in range(groups):
            *ways, in_gguf = (
                Stored(f"{each}.weight", whole, run_of(group * group_rank, group_rank))
                for each in ("wo_a", "o_a_proj", "attn_output_a")
            )
            shape = (group_rank, whole[1])
            self._o_a.append(names.weight(f"o_a{group}", shape, "dense", *ways, gguf=[in_gguf]))
        self._o = names.plain("o", (hidden, whole[0]), "dense", "attn_output_b", "wo_b", "o_b_proj")
        sinks = names.weight(
            "sinks", (heads,), "vector", "attn_sink", "sinks", gguf=["attn_sinks.weight"]
        )
        self.weights = [self._q_a, self._q, self._kv, *self._o_a, self._o, sinks]
        self.weights += [*self._q_norm.weights, *self._kv_norm.weights]

        kind = tail_kind(names, CacheKind("window", window))
        self.compressors: list[Compressor] = []
        self._index_q, self._head_weights = [], []
        if stride:
            overlap = sees == "selected"
            # The unfinished groups share the window's pages, unless they are longer.
            tail = tail_kind(names, CacheKind("window", max(window, stride * (1 + overlap))))
            own = names.within("compressor", "compressor")
            self.compressors.append(Compressor(config, own, "attn", dim, stride, overlap, tail))
        if stride and sees == "selected":
            count, width = (
                config.size(f"index_{key}", limit=2048) for key in ("n_heads", "head_dim")
            )
            if width < 2 * len(rope.frequencies):
                raise config.error("RoPE rotates more dimensions than index_head_dim")
            index = names.within("indexer", "indexer", "compressor.indexer")
            own = names.within("indexer.compressor", "indexer.compressor", "compressor.indexer")
            self.compressors.append(Compressor(config, own, "indexer", width, stride, True, tail))
            shape, spellings = (count * width, rank), ("weights_proj", "scorer.weights_proj")
            self._index_q = [
                index.plain("q", shape, "dense", "indexer.attn_q_b", "wq_b", "q_b_proj")
            ]
            self._head_weights = [
                index.plain("shares", (count, hidden), "float", "indexer.proj", *spellings)
            ]
            self.selects = config.size("index_topk", limit=1 << 16)
        self.weights += [*self._index_q, *self._head_weights]
        self.weights += [weight for each in self.compressors for weight in each.weights]
        older = self.compressors[0].rows if stride else None
        recent = RowState(names.pack + "recent", dim, kind)
        self.how = Pooled(recent, window, older, sinks, dim**-0.5)
        self.states = [recent, *(state for each in self.compressors for state in each.states)]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return self.forward(ops, x, None)[0]

    def forward(
        self, ops: Ops[Value], x: Value, selection: Value | None
    ) -> tuple[Value, Value | None]:
        dim, for_pooling = (
            self.how.recent.width,
            (w for each in self.compressors for w in each.in_proj),
        )
        low, kv, *rest = ops.linear(x, self._q_a, self._kv, *for_pooling, *self._head_weights)
        pooled = [
            each(ops, rest[2 * i], rest[2 * i + 1], self.rope)
            for i, each in enumerate(self.compressors)
        ]
        kv = ops.rope(self._kv_norm(ops, kv), self.rope, dim)
        q, *index_q = ops.linear(self._q_norm(ops, low), self._q, *self._index_q)
        q, selection = ops.rope(ops.rms_norm(q, None, self._eps, dim), self.rope, dim), None
        for each in index_q:
            keys = self.compressors[1].rows
            each = ops.rope(each, self.rope, keys.width)
            selection = ops.select_tokens(each, pooled[1], rest[-1], keys, self.selects)
        # Values were rotated as keys, so the result is rotated back.
        back = replace(self.rope, frequencies=tuple(-each for each in self.rope.frequencies))
        mixed = ops.pooled_attention(q, kv, pooled[0] if pooled else None, self.how, selection)
        groups = ops.grouped_linear(ops.rope(mixed, back, dim), *self._o_a)
        return ops.linear(ops.concat(*groups), self._o)[0], selection
