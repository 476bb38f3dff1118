"""How a sublayer reads from several residual streams, and writes back to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import Config
from ktrt.models.names import Names, run_of
from ktrt.ops import Ops, Role, Stored, Value, Weight

MAX_STREAMS = 16


class Connection(Block, ABC):
    """As a block it only reads, which is how the streams end."""

    @abstractmethod
    def connect(self, ops: Ops[Value], hidden: Value) -> tuple[Value, Callable[[Value], Value]]:
        """Gives what it reads, and the function from an update to the next streams."""

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return self.connect(ops, x)[0]


class HyperConnection(Connection):
    """Manifold-constrained hyper-connections (mHC). `place` is "attn", "ffn", or "head" for one
    that only reads."""

    def __init__(self, config: Config, names: Names, place: str) -> None:
        self._width, writes = config.size("hidden_size"), place != "head"
        self._streams = streams = config.size("hc_mult", limit=MAX_STREAMS)
        self._rounds = config.size("hc_sinkhorn_iters", limit=1000) * writes
        self._eps, self._norm_eps = config.number("hc_eps"), config.number("rms_norm_eps", 1e-6)
        counts = [streams, streams, streams**2] if writes else [streams]
        module, gguf = (f"{place}_hc.", f"hc_{place}") if writes else ("hc_head.hc_", "output_hc")

        def weight(name: str, shape: tuple[int, ...], role: Role, way: Stored) -> Weight:
            spellings = f"hc_{place}_{name}", module + name, f"{gguf}_{name}.weight"
            *ways, in_gguf = (replace(way, name=each) for each in spellings)
            return names.weight(f"hc_{place}.{name}", shape, role, *ways, gguf=[in_gguf])

        plain, repeated = Stored(""), Stored("", (len(counts),), lambda each: each.repeat(counts))
        self.weights = [
            weight("fn", (sum(counts), streams * self._width), "float", plain),
            weight("scale", (sum(counts),), "vector", repeated),
            weight("base", (sum(counts),), "vector", plain),
        ]

    def connect(self, ops: Ops[Value], hidden: Value) -> tuple[Value, Callable[[Value], Value]]:
        matrix, scale, base = self.weights
        logits = ops.normed_linear(hidden, matrix, self._norm_eps)
        logits = ops.add_bias(ops.gain(logits, scale), base)
        shares = ops.hyper_shares(logits, self._streams, self._rounds, self._eps)
        return (
            ops.mix_streams([hidden], shares[0], self._width),
            lambda update: ops.mix_streams([hidden, update], shares[1], self._width),
        )


class Mean(Block):
    def __init__(self, config: Config) -> None:
        self._width, self.weights = config.size("hidden_size"), []

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.mean_of_streams(x, self._width)


class GatedResidual(Connection):
    """Qwen's: it reads the mean of the normed streams under low-rank gates. `gguf` starts its
    names there. One that never `writes` is not calibrated, and so stays in floats."""

    def __init__(self, config: Config, names: Names, gguf: str, writes: bool = True) -> None:
        self._width, rank = config.size("hidden_size"), config.size("hc_lowrank")
        self._streams = streams = config.size("hc_count", limit=MAX_STREAMS, least=2)
        wide = streams * self._width
        role: Role = "dense" if writes else "float"
        self._norm = Norm(config, names, "norm", "hc_norm", [f"{gguf}_norm"], runs=streams)

        def in_proj(name: str, stored: str, role: Role, first: int, count: int) -> Weight:
            whole, own = (rank + streams, wide), run_of(first, count)
            merged = Stored(f"{gguf}_down_inject.weight", whole, own)
            in_gguf: list[str | Stored] = [f"{gguf}_{name}.weight", merged]
            return names.weight(name, (count, wide), role, f"{stored}.weight", gguf=in_gguf)

        self._in_proj = [in_proj("down", "input_mix_weight_down", role, 0, rank)]
        if writes:
            self._in_proj.append(in_proj("inject", "block_inject_weight", "float", rank, streams))
        self._up = names.plain("up", (wide, rank), role, f"{gguf}_up", "input_mix_weight_up")
        self.weights = [*self._norm.weights, *self._in_proj, self._up]

    def connect(self, ops: Ops[Value], hidden: Value) -> tuple[Value, Callable[[Value], Value]]:
        normed = self._norm(ops, hidden)
        low, *inject = (ops.scale(x, 1 / self._streams) for x in ops.linear(normed, *self._in_proj))
        shares = [ops.scale(ops.apply(each, "sigmoid"), 2.0) for each in inject]
        gates = ops.apply(ops.linear(ops.apply(low, "silu"), self._up)[0], "sigmoid")
        return (
            ops.mean_of_streams(ops.times(gates, normed), self._width),
            lambda update: ops.add(hidden, ops.mix_streams([update], shares[0], self._width), 1.0),
        )
