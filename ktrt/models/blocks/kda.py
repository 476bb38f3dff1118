"""Kimi Delta Attention (KDA): DeltaNet with a decay for each channel of a key."""

import numpy as np

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import Config
from ktrt.models.names import Names, run_of
from ktrt.ops import ConvolutionState, DeltaState, Ops, Stored, Value, Weight


class Kda(Block):
    """Checkpoints hold A_log as a vector, or if `padded_rates`, among three axes of length 1."""

    def __init__(
        self, config: Config, names: Names, lower_bound: float = 0, padded_rates: bool = False
    ) -> None:
        hidden = config.size("hidden_size")
        heads, dim = (config.size(f"linear_{key}", limit=1024) for key in ("num_heads", "head_dim"))
        size, width = config.size("linear_conv_kernel_dim", limit=64, least=2), heads * dim

        def low_rank(name: str, shape: tuple[int, int]) -> Weight:
            stored = f"{name}_proj", f"forget_gate.{name}_proj"
            return names.plain(name, shape, "dense", f"ssm_{name}", *stored)

        def projection(index: int, name: str) -> Weight:
            fused = Stored("attn_qkv.weight", (3 * width, hidden), run_of(index * width, width))
            in_gguf: list[str | Stored] = [f"attn_{name}.weight", fused]
            return names.weight(name, (width, hidden), "dense", f"{name}_proj.weight", gguf=in_gguf)

        def taps(index: int, name: str) -> Weight:
            own = slice(index * width, (index + 1) * width)
            return names.weight(
                f"{name}_taps",
                (size * width,),
                "vector",
                Stored(f"{name}_conv1d.weight", (width, 1, size), np.transpose),
                Stored("conv1d.weight", (3 * width, 1, size), lambda each: each[own].T),
                gguf=[Stored(f"ssm_conv1d_{name}.weight", (1, width, 1, size), np.transpose)],
            )

        self.in_proj = [projection(*each) for each in enumerate("qkv")]
        self.in_proj += [low_rank(name, (dim, hidden)) for name in ("f_a", "g_a")]
        self.in_proj.append(names.plain("b", (heads, hidden), "float", "ssm_beta", "b_proj"))
        self.expanders = [low_rank(name, (width, dim)) for name in ("f_b", "g_b")]
        self.taps = [taps(*each) for each in enumerate("qkv")]
        shape = (1, 1, heads, 1) if padded_rates else (heads,)
        logs = (
            Stored(n, shape, adjust=lambda a: -np.exp(a)) for n in ("A_log", "forget_gate.A_log")
        )
        self.negative_a = names.weight(
            "decay_rates", (heads,), "vector", *logs, gguf=[Stored("ssm_a", shape)]
        )
        self.dt_bias = names.weight(
            "decay_bias", (width,), "vector", "dt_bias", "forget_gate.dt_bias", gguf=["ssm_dt.bias"]
        )
        self.norm = Norm(config, names, "norm", "o_norm", ["ssm_norm"], dim)
        self.output = names.plain("o", (hidden, width), "dense", "attn_output", "o_proj")
        self.weights = [*self.in_proj, *self.expanders, *self.taps, self.negative_a, self.dt_bias]
        self.weights += [*self.norm.weights, self.output]
        self.recent = [ConvolutionState(f"{names.pack}recent_{n}", width, size) for n in "qkv"]
        self.memory = DeltaState(
            names.pack + "memory", heads, heads, dim, dim, lower_bound=lower_bound
        )
        self.states = [*self.recent, self.memory]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        *qkv, forget, gate, beta = ops.linear(x, *self.in_proj)
        dt, gate = ops.grouped_linear(ops.concat(forget, gate), *self.expanders)
        mixed = ops.conv_silu_joined(qkv, self.taps, self.recent)
        read = ops.delta_rule(mixed, dt, beta, self.negative_a, self.dt_bias, self.memory)
        return ops.linear(ops.times(self.norm(ops, read), ops.apply(gate, "sigmoid")), self.output)[
            0
        ]
