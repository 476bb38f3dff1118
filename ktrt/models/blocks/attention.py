"""Grouped-query attention with RoPE."""

from typing import Literal, NamedTuple

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import Config
from ktrt.models.names import Names, chain, each_head, interleaved, run_of
from ktrt.models.rope import read_rope
from ktrt.ops import FULL, CacheKind, KvState, Ops, Pick, Rope, Stored, Value, Weight


class KvHeads(NamedTuple):
    """Those of one layer, where a model's layers differ."""

    heads: int
    dim: int
    rope: Rope
    own_values: bool = True  # Otherwise the values are the keys before their norm.


class Attention(Block):
    """`norm` is of queries and keys, over each head or over all. If `gated`, each head's rows of
    the query matrix are followed by those of a sigmoid gate on its output. `interleaves` and
    `gguf_interleaves` say which formats keep each RoPE pair side by side. `unit_values` have a
    norm with no gains."""

    rope: Rope

    def __init__(
        self,
        config: Config,
        names: Names,
        scale: float | None = None,
        norm: Literal["head", "all", None] = None,
        gated: bool = False,
        biased: str = "qkvo",
        interleaves: bool = False,
        gguf_interleaves: bool = False,
        mrope: bool = False,
        window: int = 0,
        sinks: bool = False,
        unit_values: bool = False,
        own: KvHeads | None = None,
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = own.heads if own else config.size("num_key_value_heads", heads)
        self.head_dim = dim = (
            own.dim if own else config.size("head_dim", hidden // heads, limit=4096)
        )
        if heads % kv_heads:
            raise config.error("num_key_value_heads must divide num_attention_heads")
        biased = biased if config.flag("attention_bias", False) else ""
        heights = {"q": (1 + gated) * heads * dim, "k": kv_heads * dim, "v": kv_heads * dim}
        if own and not own.own_values:
            del heights["v"]
        self._own_values = "v" in heights
        self._values_eps = config.number("rms_norm_eps", 1e-6) if unit_values else None

        def in_proj(name: str, of: str, suffix: str, pick: Pick | None) -> Weight:
            row = (hidden,) if suffix == "weight" else ()
            whole, start = (heights[of], *row), sum(list(heights.values())[: "qkv".index(of)])
            in_safetensors, in_gguf = (
                interleaved(dim) if paired and of != "v" else pick
                for paired in (interleaves, gguf_interleaves)
            )
            in_fused = chain(run_of(start, heights[of]), in_gguf)
            return names.weight(
                name if row else f"{name}_bias",
                (heads * dim if of == "q" else heights[of], *row),
                "dense" if row else "vector",
                Stored(f"{of}_proj.{suffix}", whole, in_safetensors),
                gguf=[
                    Stored(f"attn_{of}.{suffix}", whole, in_gguf),
                    Stored(f"attn_qkv.{suffix}", (sum(heights.values()), *row), in_fused),
                ],
            )

        parts: list[tuple[str, str, Pick | None]] = [(name, name, None) for name in heights]
        if gated:
            parts[0] = "q", "q", each_head(heads, 0, dim)
            parts.append(("gate", "q", each_head(heads, dim, dim)))
        self.in_proj = [in_proj(name, of, "weight", pick) for name, of, pick in parts]
        self.biases = [in_proj(name, of, "bias", pick) for name, of, pick in parts if of in biased]
        shape = (hidden, heads * dim)
        self.output = names.weight(
            "o", shape, "dense", "o_proj.weight", gguf=["attn_output.weight"]
        )
        self.output_biases = [
            names.weight("o_bias", (hidden,), "vector", "o_proj.bias", gguf=["attn_output.bias"])
        ] * ("o" in biased)
        self.norms = [
            Norm(config, names, f"{n}_norm", f"{n}_norm", [f"attn_{n}_norm"], length)
            for n, count in (("q", heads), ("k", kv_heads))
            if (length := {"head": dim, "all": count * dim, None: 0}[norm])
        ]
        self.weights = [*self.in_proj, self.output, *self.biases, *self.output_biases]
        self.weights += [weight for each in self.norms for weight in each.weights]
        self.sinks = None
        if sinks:
            in_gguf = ["attn_sinks.weight"]
            self.sinks = names.weight("sinks", (heads,), "vector", "sinks", gguf=in_gguf)
            self.weights.append(self.sinks)
        kind = CacheKind("window", window) if window else FULL
        self.cache = KvState(names.pack + "kv", kv_heads, dim, kind=kind)
        self.states = [self.cache]
        self.rope = own.rope if own else read_rope(config, dim, mrope)
        self.scale = scale or dim**-0.5

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        q, k, v, *gates = self._heads(ops, ops.linear(x, *self.in_proj))
        return self._leave(ops, ops.attention(q, k, v, self.cache, self.scale, self.sinks), gates)

    def _heads(self, ops: Ops[Value], projected: list[Value]) -> list[Value]:
        """Gives queries, keys, values and any gates."""
        q, k, *rest = map(ops.add_bias, projected, self.biases) if self.biases else projected
        v, *gates = rest if self._own_values else (k, *rest)
        if self._values_eps:
            v = ops.rms_norm(v, None, self._values_eps, self.head_dim)
        if self.norms:
            q, k = self.norms[0](ops, q), self.norms[1](ops, k)
        return [*(ops.rope(each, self.rope, self.head_dim) for each in (q, k)), v, *gates]

    def _leave(self, ops: Ops[Value], mixed: Value, gates: list[Value]) -> Value:
        for gate in gates:
            mixed = ops.times(mixed, ops.apply(gate, "sigmoid"))
        [out] = ops.linear(mixed, self.output)
        return ops.add_bias(out, self.output_biases[0]) if self.output_biases else out
