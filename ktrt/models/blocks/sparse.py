"""Grouped-query attention over the blocks of tokens that an indexer selects."""

from abc import ABC, abstractmethod
from dataclasses import replace

from ktrt.models.blocks.attention import Attention
from ktrt.models.blocks.parts import Norm
from ktrt.models.blocks.pooling import aligned_stride, tail_kind
from ktrt.models.config import Config
from ktrt.models.names import Names, run_of
from ktrt.ops import Blocks, Ops, PoolState, Rope, RowState, State, Stored, Value, Weight


class BlockIndexer(ABC):
    """Has a query for each of its heads, and one key for each token."""

    in_proj: list[Weight]
    norms: list[Norm]
    keys: RowState
    states: list[State]
    blocks: Blocks
    top_k: int

    @abstractmethod
    def select(self, ops: Ops[Value], q: Value, k: Value, rope: Rope) -> Value: ...


class MeanIndexer(BlockIndexer):
    """Qwen's: a block's key is the mean of its tokens', and all heads make one choice."""

    def __init__(self, config: Config, names: Names) -> None:
        hidden = config.size("hidden_size")
        stride = aligned_stride(config, "indexer_compress_ratio")
        heads, dim = (config.size(f"indexer_{key}", limit=4096) for key in ("n_heads", "head_dim"))
        config.require("indexer_kv_heads", 1)
        self.top_k, spare = divmod(config.size("indexer_budget", limit=1 << 16), stride)
        if spare:
            raise config.error("indexer_compress_ratio must divide indexer_budget")
        self.in_proj = [
            names.weight(
                name,
                (count, hidden),
                "dense",
                Stored("index_qk_proj.weight", ((heads + 1) * dim, hidden), run_of(first, count)),
                gguf=[f"indexer.{name}_proj.weight"],
            )
            for name, first, count in (("q", 0, heads * dim), ("k", heads * dim, dim))
        ]
        self.norms = [
            Norm(config, names, f"{n}_norm", f"{n}_layernorm", [f"indexer.{n}_norm"], dim)
            for n in "qk"
        ]
        self.keys, self.blocks = RowState(names.pack + "keys", dim, stride=stride), Blocks(stride)
        self._tail = PoolState(names.pack + "tail", dim, stride, tail_kind(names), gated=False)
        self.states = [self.keys, self._tail]

    def select(self, ops: Ops[Value], q: Value, k: Value, rope: Rope) -> Value:
        k = self.norms[1](ops, ops.pool(k, None, None, self._tail))
        k = ops.rope(k, replace(rope, lag=self.keys.stride - 1), self.keys.width)
        q = ops.rope(self.norms[0](ops, q), rope, self.keys.width)
        return ops.select_tokens(q, k, None, self.keys, self.top_k)


class MaxIndexer(BlockIndexer):
    """MiniMax's: a block's score is its best token's, and each KV head makes its own choice."""

    def __init__(self, config: Config, names: Names) -> None:
        hidden, dim = config.size("hidden_size"), config.size("index_head_dim", limit=4096)
        size = config.choice("index_block_size", 128, 256, 64, 32, 16, 8, 4)
        heads = config.size("index_n_heads", limit=size)
        if heads != config.size("num_key_value_heads"):
            raise config.error("index_n_heads must equal num_key_value_heads")
        kept = config.size("index_topk_blocks", limit=4096, least=2)
        local = config.size("index_local_blocks", limit=kept - 1)
        self.top_k, self.blocks = kept - local, Blocks(size, 1 + (local - 1) * size, heads)
        self.in_proj, self.norms = [], []
        for n, rows in (("q", heads * dim), ("k", dim)):
            projs, norms = ((f"index_{n}_{of}", f"indexer.{n}_{of}") for of in ("proj", "norm"))
            self.in_proj.append(names.plain(n, (rows, hidden), "dense", projs[1], *projs))
            self.norms.append(Norm(config, names, f"{n}_norm", norms, norms[1:], dim))
        self.keys = RowState(names.pack + "keys", dim)
        self.states = [self.keys]

    def select(self, ops: Ops[Value], q: Value, k: Value, rope: Rope) -> Value:
        pairs = zip(self.norms, (q, k), strict=True)
        q, k = (ops.rope(norm(ops, each), rope, self.keys.width) for norm, each in pairs)
        return ops.select_blocks(q, k, self.keys, self.top_k, self.blocks)


class SparseAttention(Attention):
    def __init__(
        self, config: Config, names: Names, indexer: BlockIndexer, gated: bool = False
    ) -> None:
        super().__init__(config, names, norm="head", gated=gated)
        if 2 * len(self.rope.frequencies) > indexer.keys.width:
            raise config.error("RoPE rotates more dimensions than a head of the indexer has")
        self.indexer, self.selects = indexer, indexer.top_k * indexer.blocks.heads
        self.cache = replace(self.cache, sparse=True)
        self.states = [self.cache, *indexer.states]
        self.weights += [*indexer.in_proj, *(w for norm in indexer.norms for w in norm.weights)]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return self.forward(ops, x, None)[0]

    def forward(
        self, ops: Ops[Value], x: Value, selection: Value | None
    ) -> tuple[Value, Value | None]:
        *projected, index_q, index_k = ops.linear(x, *self.in_proj, *self.indexer.in_proj)
        own = self.indexer.select(ops, index_q, index_k, self.rope)
        q, k, v, *gates = self._heads(ops, projected)
        mixed = ops.sparse_attention(q, k, v, self.cache, self.scale, own, self.indexer.blocks)
        return self._leave(ops, mixed, gates), own
