"""DeepSeek's multi-head latent attention (MLA), and the indexer that makes it sparse."""

import numpy as np

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import Config
from ktrt.models.names import Names, chain, each_head, interleaved, run_of
from ktrt.models.rope import read_rope, yarn_softmax_scale
from ktrt.ops import Latent, Ops, Pick, Role, Rope, RowState, Stored, Value, Weight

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
        hidden, rope_dim = config.size("hidden_size"), config.size("qk_rope_head_dim")
        heads = config.size("index_n_heads", limit=4096)
        dim = config.size("index_head_dim", limit=4096, least=rope_dim)
        self.top_k = config.size("index_topk", limit=1 << 16)

        def pairs_apart(rows: np.ndarray) -> np.ndarray:
            first, rest = np.split(rows.reshape(-1, dim), [rope_dim], axis=1)
            return np.hstack([interleaved(rope_dim)(first).reshape(-1, rope_dim), rest])

        rows = pairs_apart if config.flag("indexer_rope_interleave", False) else None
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
        self.keys = RowState(names.pack + "keys", dim)

    def select(self, ops: Ops[Value], q: Value, k: Value, head_weights: Value, rope: Rope) -> Value:
        k = ops.add_bias(ops.rms_norm(ops.centre(k), self.gain, _INNER_EPS), self.bias)
        q, k = (ops.rope(each, rope, self.keys.width) for each in (q, k))
        return ops.select_tokens(q, k, head_weights, self.keys, self.top_k)


class LatentAttention(Block):
    """Without an `indexer` of its own, a `sparse` layer reuses the latest one's selection."""

    rope: Rope

    def __init__(
        self, config: Config, names: Names, indexer: Indexer | None = None, sparse: bool = False
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads", limit=4096)
        nope_dim, self.rope_dim, value, rank = (
            config.size(key, limit=4096)
            for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank")
        )
        rope_dim, query_rank = self.rope_dim, config.size("q_lora_rank", 0, least=0)
        config.require("attention_bias", False)
        pairs = interleaved(rope_dim) if config.flag("rope_interleave", True) else None

        def norm(name: str, length: int) -> Norm:
            stored, gguf = f"{name}_layernorm", [f"attn_{name}_norm"]
            return Norm(config, names, f"{name}_norm", stored, gguf, length, _INNER_EPS)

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
            (nope_dim + rope_dim) ** -0.5 * yarn_softmax_scale(config),
        )
        self.rope = read_rope(config, rope_dim)
        self.indexer, self.reuses_selection = indexer, sparse and indexer is None
        self.selects = indexer.top_k if indexer else 0
        self.states = [self.latent.cache, *([indexer.keys] if indexer else [])]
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
        if self.q_a and self.q_norm:
            for_index = [indexer.k, indexer.head_weights] if indexer else []
            low, latent, k_rope, *index = ops.linear(x, self.q_a, *self.keys, *for_index)
            for_index = [indexer.q] if indexer else []
            q, q_rope, *index_q = ops.linear(self.q_norm(ops, low), *self.queries, *for_index)
            if indexer:
                selection = indexer.select(ops, index_q[0], index[0], index[1], self.rope)
        else:
            q, q_rope, latent, k_rope = ops.linear(x, *self.queries, *self.keys)
        q_rope, k_rope = (ops.rope(each, self.rope, self.rope_dim) for each in (q_rope, k_rope))
        latent = self.kv_norm(ops, latent)
        mixed = ops.latent_attention(q, q_rope, latent, k_rope, self.latent, selection)
        return ops.linear(mixed, self.output)[0], selection
