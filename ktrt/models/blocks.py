"""The blocks that families are built from."""

from dataclasses import dataclass
from typing import Protocol

from ktrt.models.config import Config
from ktrt.models.rope import read_rope
from ktrt.ops import Gated, KvState, Ops, Role, Stored, Value, Weight


@dataclass(frozen=True)
class Names:
    """A prefix in the pack, and the one that it has in checkpoints."""

    pack: str
    checkpoint: str

    def within(self, pack: str, checkpoint: str) -> "Names":
        return Names(f"{self.pack}{pack}.", f"{self.checkpoint}{checkpoint}.")

    def weight(
        self, name: str, shape: tuple[int, ...], role: Role, *stored: str | Stored
    ) -> Weight:
        ways = (Stored(way) if isinstance(way, str) else way for way in stored)
        prefixed = tuple(Stored(self.checkpoint + way.name, way.part, way.of) for way in ways)
        return Weight(self.pack + name, shape, role, prefixed)


class Block(Protocol):
    @property
    def weights(self) -> list[Weight]: ...

    def __call__(self, ops: Ops[Value], x: Value) -> Value: ...


class Mixer(Block, Protocol):
    """A block that looks at earlier tokens."""

    @property
    def states(self) -> list[KvState]: ...


class Norm:
    def __init__(self, config: Config, names: Names, name: str, stored: str) -> None:
        self.weights = [names.weight(name, (config.size("hidden_size"),), "vector", stored)]
        self.eps = config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.rms_norm(x, self.weights[0], self.eps)


class Attention:
    """Grouped-query attention with RoPE."""

    def __init__(self, config: Config, names: Names, scale: float | None = None) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        head_dim = config.size("head_dim", hidden // heads, limit=4096)
        if heads % kv_heads:
            raise config.error("num_key_value_heads must divide num_attention_heads")
        config.choice("sliding_window", None)
        shapes = {
            "q": (heads * head_dim, hidden),
            "k": (kv_heads * head_dim, hidden),
            "v": (kv_heads * head_dim, hidden),
            "o": (hidden, heads * head_dim),
        }
        self.matrices = [names.weight(n, s, "dense", f"{n}_proj.weight") for n, s in shapes.items()]
        self.biases = [
            names.weight(f"{n}_bias", s[:1], "vector", f"{n}_proj.bias")
            for n, s in shapes.items()
            if config.flag("attention_bias", False)
        ]
        self.weights = self.matrices + self.biases
        self.states = [KvState(names.pack + "kv", kv_heads, head_dim)]
        self.rope = read_rope(config, head_dim)
        self.scale = scale or head_dim**-0.5

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        q, k, v = self._project(ops, x, slice(0, 3))
        q, k = ops.rope(q, self.rope), ops.rope(k, self.rope)
        mixed = ops.attention(q, k, v, self.states[0], self.scale)  # [tokens, heads × head_dim]
        return self._project(ops, mixed, slice(3, 4))[0]

    def _project(self, ops: Ops[Value], x: Value, which: slice) -> list[Value]:
        outputs = ops.linear(x, *self.matrices[which])
        return list(map(ops.add_bias, outputs, self.biases[which])) if self.biases else outputs


class Mlp:
    def __init__(self, config: Config, names: Names, width: int, role: Role) -> None:
        config.choice("hidden_act", "silu")
        config.choice("mlp_bias", False)
        hidden = config.size("hidden_size")
        self.gated = Gated(
            names.weight("gate", (width, hidden), role, "gate_proj.weight"),
            names.weight("up", (width, hidden), role, "up_proj.weight"),
            names.weight("down", (hidden, width), role, "down_proj.weight"),
        )
        self.weights = list(self.gated)

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.experts(x, self.gated, None)


class Moe:
    """Routed experts. A family adds its own checkpoint names to those that all may use."""

    def __init__(
        self,
        config: Config,
        names: Names,
        width: int,
        router: tuple[str, ...],
        gate_up: tuple[str, ...] = (),
        down: tuple[str, ...] = (),
    ) -> None:
        config.choice("hidden_act", "silu")
        hidden, count = config.size("hidden_size"), config.size("num_local_experts", limit=4096)
        self.top_k = config.size("num_experts_per_tok", limit=count)

        def stack(name: str, shape: tuple[int, int], *stored: str | Stored) -> Weight:
            separate = f"experts.{{expert}}.{name}_proj.weight"
            return names.weight(name, (count, *shape), "expert", *stored, separate)

        fused = (*gate_up, "experts.gate_up_proj")
        self.router = names.weight("router", (count, hidden), "router", *router)
        self.gated = Gated(
            stack("gate", (width, hidden), *(Stored(name, 0, 2) for name in fused)),
            stack("up", (width, hidden), *(Stored(name, 1, 2) for name in fused)),
            stack("down", (hidden, width), *down, "experts.down_proj"),
        )
        self.weights = [self.router, *self.gated]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.experts(x, self.gated, ops.route(x, self.router, self.top_k))
