"""Multi-token prediction (MTP): one more layer, which guesses the token after the next.

Its row i takes the model's features for token i, and the embedding of token i + 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ktrt.models.blocks import Norm
from ktrt.models.config import Config
from ktrt.models.layer import Layer
from ktrt.models.names import Names
from ktrt.ops import FINAL_NORM, Ops, Residual, Stored, Value, Watch, Weight, unwatched

HAS_MTP = "has_mtp"  # The converter sets this key by the tensors, as configs are no guide to it.


@dataclass(frozen=True)
class Spelling:
    """The names in safetensors. `{index}` is the number after that of the last layer."""

    layer: tuple[str, ...]
    own: tuple[str, ...]  # The prefixes of the four below.
    embedding_norm: str
    features_norm: str
    projection: str
    norm: str


_NEXT = ("model.layers.{index}.",)
NEXTN = Spelling(_NEXT, _NEXT, "enorm", "hnorm", "eh_proj", "shared_head.norm")
QWEN = Spelling(
    ("mtp.layers.0.", "model.mtp.layers.0."),
    ("mtp.", "model.mtp."),
    "pre_fc_norm_embedding",
    "pre_fc_norm_hidden",
    "fc",
    "norm",
)


class Mtp:
    """It uses the model's embedding and head. Checkpoints that list its own hold copies."""

    def __init__(
        self,
        config: Config,
        spelling: Spelling,
        make_layer: Callable[[Names, int], Layer],
        embedding: Weight,
        head: Weight,
        norms_less_one: bool,
    ) -> None:
        index, self._width = config.layer_count(), config.size("hidden_size")

        def names(prefixes: tuple[str, ...], gguf: str) -> Names:
            stored = tuple(prefix.format(index=index) for prefix in prefixes)
            return Names("mtp.", stored, f"blk.{index}.{gguf}", norms_less_one)

        own, shape = names(spelling.own, "nextn."), (self._width, 2 * self._width)
        self._embedding, self._head = embedding, head
        self._input_norms = [
            Norm(config, own, "embedding_norm", spelling.embedding_norm, ["enorm"]),
            Norm(config, own, "features_norm", spelling.features_norm, ["hnorm"]),
        ]
        self.projection = own.weight(
            "projection", shape, "dense", f"{spelling.projection}.weight", gguf=["eh_proj.weight"]
        )
        self.layer = make_layer(names(spelling.layer, ""), index)
        self.norm = Norm(config, own, "norm", spelling.norm, ["shared_head_norm"])
        # Where a GGUF lacks that norm, llama.cpp takes the model's own.
        self.norm.weights = [
            replace(each, gguf=(*each.gguf, Stored("output_norm.weight")))
            for each in self.norm.weights
        ]
        self.weights = [w for norm in (*self._input_norms, self.norm) for w in norm.weights]
        self.weights += [self.projection, *self.layer.weights]

    def embed(self, ops: Ops[Value]) -> Value:
        """The batch's tokens are those that follow the features' own."""
        return ops.embed(self._embedding, 1.0)

    def project(self, ops: Ops[Value], embedded: Value, features: Value) -> Value:
        """Gives the layer's input."""
        first, second = self._input_norms
        joined = ops.concat(first(ops, embedded), second(ops, features))
        return ops.linear(joined, self.projection)[0]

    def enter(self, ops: Ops[Value], features: Value) -> Value:
        return self.project(ops, self.embed(ops), features)

    def logits(self, ops: Ops[Value], hidden: Value, watch: Watch[Value] = unwatched) -> Value:
        """Its own features stand in for the model's when it guesses further."""
        watch(FINAL_NORM, features := self.norm(ops, hidden))
        return ops.linear(features, self._head)[0]

    def __call__(self, ops: Ops[Value], watch: Watch[Value] = unwatched) -> Value:
        x = Residual(self.enter(ops, ops.previous_hidden(self._width)))
        *sublayers, last = self.layer.sublayers
        for sublayer in sublayers:
            x = sublayer(ops, x)
        return self.logits(ops, last(ops, Residual(ops.keep_outputs(x.hidden))).hidden, watch)
