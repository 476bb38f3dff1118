"""Multi-token prediction (MTP): one more layer, which guesses the token after the next.

Its row i takes the model's features for token i, and the embedding of token i + 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ktrt.models.blocks import Block, Norm
from ktrt.models.config import Config
from ktrt.models.layer import Layer
from ktrt.models.names import MTP_PREFIX, Names
from ktrt.ops import FINAL_NORM, MTP_INPUT, Ops, Residual, Stored, Value, Watch, Weight, unwatched

HAS_MTP = "has_mtp"  # The converter sets this key by the tensors, as configs are no guide to it.


@dataclass(frozen=True)
class Spelling:
    """The names in safetensors. `{index}` is the number after that of the last layer.

    With two `projections`, the layer takes the model's streams, and ends with `collapse`. The
    second then multiplies each stream, and the first the embedding that is added to all.
    """

    layer: tuple[str, ...]
    own: tuple[str, ...]  # The prefixes of those below.
    embedding_norm: str
    features_norm: str
    projections: tuple[str, ...]
    collapse: Callable[[Config, Names], Block]
    norm_spans_streams: bool = False


def final_norm(stored: str) -> Callable[[Config, Names], Block]:
    def make(config: Config, names: Names) -> Block:
        norm = Norm(config, names, "norm", stored, ["shared_head_norm"])
        # Where a GGUF lacks that norm, llama.cpp takes the model's own.
        norm.weights = [
            replace(w, gguf=(*w.gguf, Stored("output_norm.weight"))) for w in norm.weights
        ]
        return norm

    return make


_NEXT = ("model.layers.{index}.",)
NEXTN = Spelling(_NEXT, _NEXT, "enorm", "hnorm", ("eh_proj",), final_norm("shared_head.norm"))
QWEN = Spelling(
    ("mtp.layers.0.", "model.mtp.layers.0."),
    ("mtp.", "model.mtp."),
    "pre_fc_norm_embedding",
    "pre_fc_norm_hidden",
    ("fc",),
    final_norm("norm"),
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
        streams: int,
    ) -> None:
        index, width = config.layer_count(), config.size("hidden_size")
        self._width, self.streams = width, streams if len(spelling.projections) > 1 else 1

        def names(prefixes: tuple[str, ...], gguf: str) -> Names:
            stored = tuple(prefix.format(index=index) for prefix in prefixes)
            return Names(MTP_PREFIX, stored, f"blk.{index}.{gguf}", norms_less_one)

        own, shape = names(spelling.own, "nextn."), (width, 2 * width)
        self._embedding, self._head = embedding, head
        length = width * (self.streams if spelling.norm_spans_streams else 1)
        self._input_norms = [
            Norm(config, own, "embedding_norm", spelling.embedding_norm, ["enorm"]),
            Norm(config, own, "features_norm", spelling.features_norm, ["hnorm"], length),
        ]

        def half(part: int, name: str, stored: str) -> Weight:
            joint = Stored("eh_proj.weight", shape, columns=lambda all: all.reshape(2, -1)[part])
            return own.weight(name, (width, width), "dense", f"{stored}.weight", gguf=[joint])

        first, *second = spelling.projections
        if second:
            self.projections = [
                half(0, "projection", first),
                half(1, "stream_projection", second[0]),
            ]
        else:
            self.projections = [own.plain("projection", shape, "dense", "eh_proj", first)]
        self.layer = make_layer(names(spelling.layer, ""), index)
        self.norm = spelling.collapse(config, own)
        self.weights = [w for norm in (*self._input_norms, self.norm) for w in norm.weights]
        self.weights += [*self.projections, *self.layer.weights]

    def embed(self, ops: Ops[Value]) -> Value:
        """The batch's tokens are those that follow the features' own. Each stream gets a copy."""
        rows = ops.embed(self._embedding, 1.0)
        return ops.concat(*[rows] * self.streams) if self.streams > 1 else rows

    def project(self, ops: Ops[Value], embedded: Value, features: Value) -> Value:
        """Gives the layer's input."""
        first, second = self._input_norms
        if len(self.projections) == 1:
            joined = ops.concat(first(ops, embedded), second(ops, features))
            return ops.linear(joined, self.projections[0])[0]
        [shared] = ops.linear(
            first(ops, ops.columns(embedded, 0, self._width)), self.projections[0]
        )
        streams = ops.grouped_linear(second(ops, features), *self.projections[1:] * self.streams)
        return ops.concat(*[ops.add(each, shared, 1.0) for each in streams])

    def enter(self, ops: Ops[Value], features: Value) -> Value:
        return self.project(ops, self.embed(ops), features)

    def logits(self, ops: Ops[Value], hidden: Value, watch: Watch[Value] = unwatched) -> Value:
        """Its own features stand in for the model's when it guesses further."""
        if self.streams > 1:
            watch(MTP_INPUT, hidden)
        watch(FINAL_NORM, features := self.norm(ops, hidden))
        return ops.linear(features, self._head)[0]

    def __call__(self, ops: Ops[Value], watch: Watch[Value] = unwatched) -> Value:
        x = Residual(self.enter(ops, ops.previous_hidden(self.streams * self._width)))
        *sublayers, last = self.layer.sublayers
        for sublayer in sublayers:
            x = sublayer(ops, x)
        return self.logits(ops, last(ops, Residual(ops.keep_outputs(x.hidden))).hidden, watch)
