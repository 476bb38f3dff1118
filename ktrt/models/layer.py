"""Sublayers, and the layers that checkpoints and packs group them in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ktrt.models.blocks import Block, Norm
from ktrt.models.blocks.streams import Connection, HyperConnection
from ktrt.models.config import Config
from ktrt.models.names import Names
from ktrt.ops import Ops, Residual, Value, Weight


@dataclass(frozen=True)
class Sublayer:
    """Reads from the residual state, runs a block, and writes back."""

    prefix: str  # Its layer's, in the pack.
    kind: str  # It is unique in its layer, and names its figures in the parity report.
    norm: Norm | None
    block: Block
    scale: float = 1.0
    post_norm: Norm | None = None
    connection: Connection | None = None  # If the state has several streams.
    gains: Weight | None = None  # They multiply the state that it leaves.

    @property
    def name(self) -> str:
        return self.prefix + self.kind

    @property
    def label(self) -> str:
        """Messages call it this."""
        return "MLP" if self.kind == "experts" and not self.block.routed else self.kind

    @property
    def weights(self) -> list[Weight]:
        parts = self.connection, self.norm, self.block, self.post_norm
        own = [weight for part in parts if part for weight in part.weights]
        return [*own, self.gains] if self.gains else own

    def update(self, ops: Ops[Value], x: Residual[Value]) -> Residual[Value]:
        """Gives what it will write, with the selection for later sublayers."""
        return self._run(ops, self._connect(ops, x.hidden)[0], x.selection)

    def write(self, ops: Ops[Value], hidden: Value, update: Value) -> Value:
        return self._connect(ops, hidden)[1](update)

    def __call__(self, ops: Ops[Value], x: Residual[Value]) -> Residual[Value]:
        read, write = self._connect(ops, x.hidden)
        update = self._run(ops, read, x.selection)
        return Residual(write(update.hidden), update.selection)

    def _connect(self, ops: Ops[Value], hidden: Value) -> tuple[Value, Callable[[Value], Value]]:
        def write(update: Value) -> Value:
            out = ops.add(hidden, update, self.scale)
            return ops.gain(out, self.gains) if self.gains else out

        return self.connection.connect(ops, hidden) if self.connection else (hidden, write)

    def _run(self, ops: Ops[Value], x: Value, selection: Value | None) -> Residual[Value]:
        out, selection = self.block.forward(ops, self.norm(ops, x) if self.norm else x, selection)
        return Residual(self.post_norm(ops, out) if self.post_norm else out, selection)


class Layer:
    """Some sublayers, which share a file of the pack and a stage of the probe."""

    def __init__(self, *sublayers: Sublayer) -> None:
        blocks = [sublayer.block for sublayer in sublayers]
        self.sublayers = sublayers
        self.weights = [weight for sublayer in sublayers for weight in sublayer.weights]
        self.states = [state for block in blocks for state in block.states]
        self.routed = next((block.routed for block in blocks if block.routed), None)
        self.reuses_selection = any(block.reuses_selection for block in blocks)

    def __call__(self, ops: Ops[Value], x: Residual[Value]) -> Residual[Value]:
        for sublayer in self.sublayers:
            x = ops.dispatch(sublayer.name, sublayer, x)
        return x


def transformer_layer(
    config: Config,
    names: Names,
    attention: Block,
    mlp: Block,
    scale: float = 1.0,
    post_norms: bool = False,
) -> Layer:
    """Makes the usual layer, of attention and then an MLP."""

    def after(name: str, stored: str, gguf: str) -> Norm | None:
        return Norm(config, names, name, stored, [gguf]) if post_norms else None

    first = Norm(config, names, "attention_norm", ("input_layernorm", "attn_norm"), ["attn_norm"])
    gguf = ["ffn_norm"] if post_norms else ["ffn_norm", "post_attention_norm"]
    second = Norm(config, names, "mlp_norm", ("post_attention_layernorm", "ffn_norm"), gguf)
    after_first = after("attention_out_norm", "post_self_attn_layernorm", "post_attention_norm")
    after_second = after("mlp_out_norm", "post_mlp_layernorm", "post_ffw_norm")
    return Layer(
        Sublayer(names.pack, "attention", first, attention, scale, after_first),
        Sublayer(names.pack, "experts", second, mlp, scale, after_second),
    )


def hyper_connected(config: Config, names: Names, layer: Layer) -> Layer:
    """Puts the usual layer between several streams."""
    places = zip(layer.sublayers, ("attn", "ffn"), strict=True)
    return Layer(*(replace(s, connection=HyperConnection(config, names, p)) for s, p in places))
