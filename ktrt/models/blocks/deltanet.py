"""Gated DeltaNet: attention in a state of fixed size."""

import numpy as np

from ktrt.models.blocks.parts import Block
from ktrt.models.config import Config
from ktrt.models.names import Names, chain, each_head, run_of
from ktrt.ops import ConvolutionState, DeltaState, Function, Ops, Pick, Stored, Value, Weight


class DeltaNet(Block):
    """Our value heads are grouped by their key head. If `gguf_tiles`, a GGUF has instead the first
    of every group, then the second of every group, and so on."""

    def __init__(
        self, config: Config, names: Names, gguf_tiles: bool = False, gate: Function | None = None
    ) -> None:
        if not gate:
            config.aside().choice("output_gate_type", "silu", "swish")
        self._gate: Function = gate or "silu"
        hidden = config.size("hidden_size")
        key_heads, heads, key_dim, value_dim = (
            config.size(f"linear_{key}", limit=1024)
            for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        kernel_size = config.size("linear_conv_kernel_dim", limit=64, least=2)
        if heads % key_heads:
            raise config.error("linear_num_key_heads must divide linear_num_value_heads")
        group, keys, values = heads // key_heads, key_heads * key_dim, heads * value_dim
        channels = 2 * keys + values

        def grouped(places: np.ndarray) -> np.ndarray:
            tiled = places.reshape(group, key_heads, -1).swapaxes(0, 1)
            return tiled.reshape(places.shape) if gguf_tiles else places

        def values_grouped(places: np.ndarray) -> np.ndarray:
            return np.concatenate([places[: 2 * keys], grouped(places[2 * keys :])])

        # Qwen3-Next keeps a key head's rows together: q, k, v, z in one matrix, b, a in another.
        def mixed_rows(rows: np.ndarray) -> np.ndarray:
            runs = ((0, key_dim), (key_dim, key_dim), (2 * key_dim, group * value_dim))
            return np.concatenate([each_head(key_heads, *run)(rows).ravel() for run in runs])

        def projection(
            name: str, outputs: int, gguf: str, rows: Pick, joint: str, among: Pick
        ) -> Weight:
            whole = (channels + values if joint == "qkvz" else 2 * heads, hidden)
            older = "ssm_in" if joint == "qkvz" else "ssm_ba"
            merged = "attn_qkv_gate.weight" if joint == "qkvz" else "ssm_beta_alpha.weight"
            first = whole[0] - outputs if name in "za" else 0
            return names.weight(
                name,
                (outputs, hidden),
                "dense" if joint == "qkvz" else "float",
                f"in_proj_{name}.weight",
                Stored(f"in_proj_{joint}.weight", whole, among),
                gguf=[
                    Stored(f"{gguf}.weight", rows=rows),
                    Stored(f"{older}.weight", whole, among),
                    Stored(merged, whole, chain(run_of(first, outputs), rows)),
                ],
            )

        gate_rows = each_head(key_heads, 2 * key_dim + group * value_dim, group * value_dim)
        self.in_proj = [
            projection("qkv", channels, "attn_qkv", values_grouped, "qkvz", mixed_rows),
            projection("z", values, "attn_gate", grouped, "qkvz", gate_rows),
            projection("a", heads, "ssm_alpha", grouped, "ba", each_head(key_heads, group, group)),
            projection("b", heads, "ssm_beta", grouped, "ba", each_head(key_heads, 0, group)),
        ]
        self.conv_weight = names.weight(
            "taps",
            (kernel_size * channels,),
            "vector",
            Stored("conv1d.weight", (channels, 1, kernel_size), lambda each: each.T),
            gguf=[
                Stored(
                    "ssm_conv1d.weight",
                    (channels, kernel_size),
                    lambda each: values_grouped(each).T,
                )
            ],
        )
        self.negative_a = names.weight(
            "decay_rates",
            (heads,),
            "vector",
            Stored("A_log", adjust=lambda logs: -np.exp(logs)),
            gguf=[Stored("ssm_a", rows=grouped)],
        )
        self.dt_bias = names.weight(
            "decay_bias", (heads,), "vector", "dt_bias", gguf=[Stored("ssm_dt.bias", rows=grouped)]
        )
        self.gain = names.weight(
            "norm", (value_dim,), "vector", "norm.weight", gguf=["ssm_norm.weight"]
        )
        in_gguf = Stored("ssm_out.weight", columns=grouped if gguf_tiles and group > 1 else None)
        self.output = names.weight(
            "o", (hidden, values), "dense", "out_proj.weight", gguf=[in_gguf]
        )
        self.eps = config.number("rms_norm_eps", 1e-6)
        self.weights = [
            *self.in_proj,
            self.conv_weight,
            self.negative_a,
            self.dt_bias,
            self.gain,
            self.output,
        ]
        self.conv_state = ConvolutionState(names.pack + "recent", channels, kernel_size)
        self.recurrent_state = DeltaState(
            names.pack + "memory", key_heads, heads, key_dim, value_dim
        )
        self.states = [self.conv_state, self.recurrent_state]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        qkv, gate, dt, beta = ops.linear(x, *self.in_proj)
        qkv = ops.conv_silu(qkv, self.conv_weight, self.conv_state)
        read = ops.delta_rule(qkv, dt, beta, self.negative_a, self.dt_bias, self.recurrent_state)
        gate = ops.apply(gate, self._gate)
        return ops.linear(ops.times(ops.rms_norm(read, self.gain, self.eps), gate), self.output)[0]
