"""GLM's vision tower: from an image's patches to the embeddings of its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ktrt.models.blocks import Block, Mlp, Norm
from ktrt.models.config import Config
from ktrt.models.image_format import CHANNELS, read_image_format
from ktrt.models.layer import Sublayer
from ktrt.models.names import Names, run_of
from ktrt.ops import KvState, Ops, Residual, Rope, Stored, Value, Weight

_DEFAULTS = {
    "depth": 24,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 1536,
    "rms_norm_eps": 1e-5,
}
_LAYER_NORM_EPS = 1e-5
STORED_PREFIXES = ("model.visual.", "visual.")


@dataclass(frozen=True)
class Stage:
    """A part of the tower, which takes the rows that the one before gave."""

    name: str
    block: Callable[[Ops[Any], Any], Any]
    weights: list[Weight]
    whole: bool = False  # Whether it needs all of an image's rows at once.
    merged: int = 1  # This many rows make one of its own.
    residual: bool = False  # Whether it adds to its input.

    @classmethod
    def of(cls, sublayer: Sublayer) -> "Stage":
        def block(ops: Ops[Value], x: Value) -> Value:
            return sublayer(ops, Residual(x)).hidden

        return cls(sublayer.name, block, sublayer.weights, sublayer.kind == "attention", 1, True)

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        """Merges rows in the order of a convolution's kernel: by channel first."""
        squares = rows.reshape(-1, self.merged, rows.shape[1])
        return squares.swapaxes(1, 2).reshape(len(squares), -1)


class _Affine(Block):
    """If the checkpoint stacks `of` matrices of this shape, it is number `part`."""

    def __init__(
        self,
        names: Names,
        name: str,
        stored: str,
        gguf: str,
        shape: tuple[int, ...],
        part: int = 0,
        of: int = 1,
    ) -> None:
        outputs, inputs = shape[0], int(np.prod(shape[1:]))
        rows = run_of(part * outputs, outputs)
        matrix = Stored(
            f"{stored}.weight", (of * outputs, *shape[1:]), rows, flattened=len(shape) > 2
        )
        bias = Stored(f"{stored}.bias", (of * outputs,), rows)
        in_gguf = replace(matrix, name=f"{gguf}.weight"), replace(bias, name=f"{gguf}.bias")
        self.matrix = names.weight(name, (outputs, inputs), "dense", matrix, gguf=in_gguf[:1])
        self.bias = names.weight(f"{name}_bias", (outputs,), "vector", bias, gguf=in_gguf[1:])
        self.weights = [self.matrix, self.bias]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return _all_of(ops, x, [self])[0]


def _all_of(ops: Ops[Value], x: Value, maps: list[_Affine]) -> list[Value]:
    products = ops.linear(x, *(each.matrix for each in maps))
    return [ops.add_bias(product, each.bias) for product, each in zip(products, maps, strict=True)]


class _Attention(Block):
    rope: Rope

    def __init__(self, config: Config, names: Names) -> None:
        width, heads = config.size("hidden_size"), config.size("num_heads")
        if width % (4 * heads):
            raise config.error("a vision head's width must be a whole multiple of 4")
        dim, square = width // heads, (width, width)
        self.in_proj = [
            _Affine(names, name, "qkv", "attn_qkv", square, i, 3) for i, name in enumerate("qkv")
        ]
        self.output = _Affine(names, "o", "proj", "attn_out", square)
        self.norms = [Norm(config, names, n, n, [f"attn_{n}"], dim) for n in ("q_norm", "k_norm")]
        self.weights = [
            w for part in (*self.in_proj, self.output, *self.norms) for w in part.weights
        ]
        self.cache = KvState(names.pack + "kv", heads, dim, causal=False)
        rope = config.rope()
        rope.aside().choice("rope_type", "axial", "default")
        frequencies = rope.number("rope_theta", 10000.0) ** (-np.arange(dim // 4) / (dim // 4))
        axes = (1,) * len(frequencies) + (2,) * len(frequencies)
        self.rope = Rope(tuple(frequencies.astype(np.float32).tolist()) * 2, axes=axes)

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        q, k, v = _all_of(ops, x, self.in_proj)
        dim = self.cache.head_dim
        q, k = (
            ops.rope(norm(ops, y), self.rope, dim)
            for norm, y in zip(self.norms, (q, k), strict=True)
        )
        return self.output(ops, ops.attention(q, k, v, self.cache, dim**-0.5))


class _BiasedMlp(Block):
    def __init__(self, config: Config, names: Names) -> None:
        shape = config.size("intermediate_size"), config.size("hidden_size")
        self.in_proj = [_Affine(names, n, f"{n}_proj", f"ffn_{n}", shape) for n in ("gate", "up")]
        self.down = _Affine(names, "down", "down_proj", "ffn_down", shape[::-1])
        self.weights = [weight for part in (*self.in_proj, self.down) for weight in part.weights]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        gate, up = _all_of(ops, x, self.in_proj)
        return self.down(ops, ops.times(ops.times(gate, ops.apply(gate, "sigmoid")), up))


class _Merger(Block):
    """It has the text model's width."""

    def __init__(self, config: Config, names: Names, kernel: tuple[int, ...]) -> None:
        width, own = config.size("hidden_size"), names.within("merger", "merger")
        self.downsample = _Affine(
            names, "merger.downsample", "downsample", "patch_merger", (width, *kernel)
        )
        self.matrix = own.weight(
            "projection", (width, width), "dense", "proj.weight", gguf=["model.fc.weight"]
        )
        self.norm = Norm(
            config, own, "norm", "post_projection_norm", ["post_norm"], eps=_LAYER_NORM_EPS
        )
        self.bias = own.weight(
            "norm_bias", (width,), "vector", "post_projection_norm.bias", gguf=["post_norm.bias"]
        )
        self.mlp = Mlp(config, own, CHANNELS * width, gguf_prefix="")
        self.weights = [*self.downsample.weights, self.matrix, *self.norm.weights, self.bias]
        self.weights += self.mlp.weights

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        [x] = ops.linear(self.downsample(ops, x), self.matrix)
        return self.mlp(
            ops, ops.apply(ops.add_bias(self.norm(ops, ops.centre(x)), self.bias), "gelu")
        )


class Tower:
    """Patches come square by square, as transformers' `pixel_values` has them."""

    def __init__(self, text: Config) -> None:
        config = text.section("vision_config", _DEFAULTS)
        config.require("attention_bias", True)
        config.aside().choice("hidden_act", "silu", "swish")
        config.choice("out_hidden_size", text.size("hidden_size"))
        self.format = form = read_image_format(text, config)
        names, width = Names("vision.", STORED_PREFIXES, "v."), config.size("hidden_size")
        kernel = (width, CHANNELS, form.frames, form.patch, form.patch)
        patches = _Affine(names, "patches", "patch_embed.proj", "patch_embd", kernel)
        self.stages = [Stage("vision.patches", patches, patches.weights)]
        for index in range(config.size("depth", limit=256)):
            own = replace(
                names.within(f"layers.{index}", f"blocks.{index}"), gguf=f"v.blk.{index}."
            )
            for name, number, block in (
                ("attention", 1, _Attention(config, own.within("attention", "attn"))),
                ("mlp", 2, _BiasedMlp(config, own.within("mlp", "mlp"))),
            ):
                norm = Norm(config, own, f"{name}_norm", f"norm{number}", [f"ln{number}"])
                self.stages.append(Stage.of(Sublayer(own.pack, name, norm, block)))
        last = Norm(config, names, "norm", "post_layernorm", ["post_ln"])
        merger = _Merger(text, replace(names, gguf="mm."), (width, form.merge, form.merge))
        self.stages.append(Stage("vision.norm", last, last.weights))
        self.stages.append(Stage("vision.merger", merger, merger.weights, merged=form.merge**2))
        self.weights = [weight for stage in self.stages for weight in stage.weights]

    def coordinates(self, rows: int, columns: int) -> np.ndarray:
        """Gives those of each patch of an image with so many tokens."""
        merge = self.format.merge
        row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        return np.stack([0 * row, row * merge + down, column * merge + across], axis=1)
