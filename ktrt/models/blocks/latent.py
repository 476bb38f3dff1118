"""DeepSeek's multi-head latent attention (MLA), and the indexer that makes it sparse."""

import numpy as np

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.blocks.pooling import aligned_stride, tail_kind
from ktrt.models.config import Config
from ktrt.models.names import Names, chain, each_head, interleaved, run_of
from ktrt.models.rope import read_rope, yarn_softmax_scale
from ktrt.ops import (
    TOKENS,
    Blocks,
    Latent,
    Ops,
    Pick,
    PoolState,
    Role,
    Rope,
    RowState,
    State,
    Stored,
    Value,
    Weight,
)

_INNER_EPS = 1e-6  # Of the norms within, whatever the config says.


def _matrix(
    names: Names,
    name: str,
    shape: tuple[int, int],
    stored: str,
    gguf: str,
    height: int = 0,
    rows: Pick | None = None,
    role: Role = "dense",
) -> Weight:
    """Names a matrix that both formats hold alike, among `height` rows."""
    whole = (height or shape[0], shape[1])
    ways = [Stored(f"{each}.weight", whole, rows) for each in (stored, gguf)]
    return names.weight(name, shape, role, ways[0], gguf=ways[1:])


class Indexer:
    """Selects the earlier tokens that each token attends to."""

    def __init__(self, config: Config, names: Names) -> None:
        hidden, rope_dim = config.size("hidden_size"), config.size("qk_rope_head_dim", least=0)
        heads = config.size("index_n_heads", limit=4096)
        dim = config.size("index_head_dim", limit=4096, least=max(1, rope_dim))
        self.top_k = config.size("index_topk", limit=1 << 16)

        def pairs_apart(rows: np.ndarray) -> np.ndarray:
            first, rest = np.split(rows.reshape(-1, dim), [rope_dim], axis=1)
            return np.hstack([interleaved(rope_dim)(first).reshape(-1, rope_dim), rest])

        rows = pairs_apart if rope_dim and config.flag("indexer_rope_interleave", False) else None
        shape = (heads * dim, config.size("q_lora_rank"))
        self.q = _matrix(names, "q", shape, "wq_b", "indexer.attn_q_b", rows=rows)
        self.k = _matrix(names, "k", (dim, hidden), "wk", "indexer.attn_k", rows=rows)
        self.head_weights = _matrix(
            names, "shares", (heads, hidden), "weights_proj", "indexer.proj", role="float"
        )
        self.gain, self.bias = (
            names.weight(
                name,
                (dim,),
                "vector",
                Stored(f"k_norm.{suffix}", rows=rows),
                gguf=[Stored(f"indexer.k_norm.{suffix}", rows=rows)],
            )
            for name, suffix in (("k_norm", "weight"), ("k_bias", "bias"))
        )
        self.weights = [self.q, self.k, self.head_weights, self.gain, self.bias]
        self.in_proj = [self.k, self.head_weights]
        self.keys = RowState(names.pack + "keys", dim)
        self.states: list[State] = [self.keys]

    def select(self, ops: Ops[Value], q: Value, projected: list[Value], rope: Rope | None) -> Value:
        k = ops.add_bias(ops.rms_norm(ops.centre(projected[0]), self.gain, _INNER_EPS), self.bias)
        if rope:
            q, k = (ops.rope(each, rope, self.keys.width) for each in (q, k))
        k = self._pool(ops, k, *projected[2:])
        return ops.select_tokens(q, k, projected[1], self.keys, self.top_k)

    def _pool(self, ops: Ops[Value], k: Value, *gates: Value) -> Value:
        return k


class PoolingIndexer(Indexer):
    """Selects groups of tokens, each by a key that pools theirs."""

    def __init__(self, config: Config, names: Names) -> None:
        super().__init__(config, names)
        dim, stride = self.keys.width, aligned_stride(config, "index_kpool")
        self.top_k, spare = divmod(self.top_k, stride)
        if spare:
            raise config.error("index_kpool must divide index_topk")
        stored, gguf = "index_kpool_compress_", "indexer_compressor_"
        gate = names.weight(
            "gate", self.k.shape, "dense", f"{stored}gate", gguf=[f"{gguf}gate.weight"]
        )
        own, in_gguf = (Stored(n, (stride, dim)) for n in (f"{stored}ape", f"{gguf}ape.weight"))
        self._position_bias = names.weight(
            "position_bias", (stride * dim,), "vector", own, gguf=[in_gguf]
        )
        self.weights += [gate, self._position_bias]
        self.in_proj.append(gate)
        self.keys = RowState(self.keys.name, dim, stride=stride)
        self._tail = PoolState(names.pack + "tail", dim, stride, tail_kind(names))
        self.states = [self.keys, self._tail]

    def _pool(self, ops: Ops[Value], k: Value, *gates: Value) -> Value:
        return ops.pool(k, gates[0], self._position_bias, self._tail)


class LatentAttention(Block):
    """Without an `indexer` of its own, a `sparse` layer reuses the latest one's selection. Unless
    it `rotates`, `k_rope` is only a part of the key that all heads share, and may be absent."""

    def __init__(
        self,
        config: Config,
        names: Names,
        indexer: Indexer | None = None,
        sparse: bool = False,
        rotates: bool = True,
        eps: float = _INNER_EPS,
        blocks: Blocks = TOKENS,
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", limit=4096)
        nope_dim, value, rank = (
            config.size(key, limit=4096)
            for key in ("qk_nope_head_dim", "v_head_dim", "kv_lora_rank")
        )
        self.rope_dim = config.size("qk_rope_head_dim", limit=4096, least=int(rotates))
        rope_dim, query_rank = self.rope_dim, config.size("q_lora_rank", 0, least=0)
        config.require("attention_bias", False)
        pairs = interleaved(rope_dim) if rotates and config.flag("rope_interleave", True) else None

        def norm(name: str, length: int) -> Norm:
            stored, gguf = f"{name}_layernorm", [f"attn_{name}_norm"]
            return Norm(config, names, f"{name}_norm", stored, gguf, length, eps)

        q_names = ("q_b_proj", "attn_q_b") if query_rank else ("q_proj", "attn_q")
        self.queries = [
            _matrix(
                names,
                name,
                (heads * dim, query_rank or hidden),
                *q_names,
                heads * (nope_dim + rope_dim),
                rows,
            )
            for name, dim, rows in (
                ("q", nope_dim, each_head(heads, 0, nope_dim)),
                ("q_rope", rope_dim, chain(each_head(heads, nope_dim, rope_dim), pairs)),
            )
            if dim
        ]
        self.keys = [
            _matrix(
                names,
                name,
                (dim, hidden),
                "kv_a_proj_with_mqa",
                "attn_kv_a_mqa",
                rank + rope_dim,
                rows,
            )
            for name, dim, rows in (
                ("kv_a", rank, run_of(0, rank)),
                ("k_rope", rope_dim, chain(run_of(rank, rope_dim), pairs)),
            )
            if dim
        ]
        self.q_a, self.q_norm = None, None
        if query_rank:
            self.q_a = _matrix(names, "q_a", (query_rank, hidden), "q_a_proj", "attn_q_a")
            self.q_norm = norm("q_a", query_rank)
        self.kv_norm = norm("kv_a", rank)
        self.output = _matrix(names, "o", (hidden, heads * value), "o_proj", "attn_output")

        def expander(name: str, shape: tuple[int, int], rows: Pick) -> Weight:
            stored, older = (
                Stored(both, (heads * (nope_dim + value), rank), rows, transposed=name == "k_b")
                for both in ("kv_b_proj.weight", "attn_kv_b.weight")
            )
            gguf: list[str | Stored] = [f"attn_{name}.weight", older]
            return names.weight(name, (heads, *shape), "dense", stored, gguf=gguf)

        self.latent = Latent(
            expander("k_b", (rank, nope_dim), each_head(heads, 0, nope_dim)),
            expander("v_b", (value, rank), each_head(heads, nope_dim, value)),
            RowState(names.pack + "latent", rank + rope_dim, rope_dim=rope_dim),
            (nope_dim + rope_dim) ** -0.5 * (yarn_softmax_scale(config) if rotates else 1),
            blocks,
        )
        self.rope = read_rope(config, rope_dim) if rotates else None
        self.indexer, self.reuses_selection = indexer, sparse and indexer is None
        self.selects = indexer.top_k if indexer else 0
        self.states = [self.latent.cache, *(indexer.states if indexer else [])]
        self.weights = [*([self.q_a] if self.q_a else []), *self.queries, *self.keys]
        self.weights += [self.latent.keys, self.latent.values, self.output]
        self.weights += [
            w for part in (self.q_norm, self.kv_norm, indexer) if part for w in part.weights
        ]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return self.forward(ops, x, None)[0]

    def forward(
        self, ops: Ops[Value], x: Value, selection: Value | None
    ) -> tuple[Value, Value | None]:
        indexer, selection = self.indexer, selection if self.reuses_selection else None
        count = len(self.keys)  # Of the parts of a query too.
        if self.q_a and self.q_norm:
            low, *keys = ops.linear(x, self.q_a, *self.keys, *(indexer.in_proj if indexer else []))
            for_index = [indexer.q] if indexer else []
            queries = ops.linear(self.q_norm(ops, low), *self.queries, *for_index)
            if indexer:
                selection = indexer.select(ops, queries[-1], keys[count:], self.rope)
        else:
            both = ops.linear(x, *self.queries, *self.keys)
            queries, keys = both[:count], both[count:]
        shared = [queries[1], keys[1]] if self.rope_dim else []
        if self.rope:
            shared = [ops.rope(each, self.rope, self.rope_dim) for each in shared]
        q_rope, k_rope = shared or (None, None)
        latent = self.kv_norm(ops, keys[0])
        mixed = ops.latent_attention(queries[0], q_rope, latent, k_rope, self.latent, selection)
        return ops.linear(mixed, self.output)[0], selection
