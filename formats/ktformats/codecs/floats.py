"""bf16 and f32. A matrix lies in panels: for each input, 16 outputs side by side."""

from types import ModuleType

import numpy as np

from ktformats.bfloat16 import round_to_bf16, widen_bf16
from ktformats.codecs.base import Codec, ErrorModel, Parts
from ktformats.container import Array
from ktformats.sizes import PANEL_OUTPUTS, panels_of, round_up


class F32(Codec):
    encoding, bits, kernel = "f32", 32, "f32"
    layouts, only_for = ("panel",), ""

    @property
    def padded_shape(self) -> tuple[int, ...]:
        *stack, outputs, inputs = self.storage.shape
        return (*stack, round_up(outputs, PANEL_OUTPUTS), inputs)

    @property
    def parts(self) -> dict[str, Array]:
        outputs, inputs = self.padded_shape[-2:]
        shape = (self.storage.experts, outputs // PANEL_OUTPUTS, inputs, PANEL_OUTPUTS)
        return {"values": Array(self.encoding.upper(), shape)}

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        return self.pack(weights)

    def pack(self, weights: np.ndarray) -> Parts:
        values = round_to_bf16(weights) if self.bits == 16 else weights
        panels = values.reshape(-1, PANEL_OUTPUTS, weights.shape[1]).swapaxes(1, 2)
        return {"values": np.ascontiguousarray(panels)}

    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        panels = parts["values"][expert, panels_of(rows)]
        values = panels.swapaxes(1, 2).copy().reshape(-1, panels.shape[1])
        return widen_bf16(values) if self.bits == 16 else values


class Bf16(F32):
    encoding, bits, kernel = "bf16", 16, "bf16"
    settable, float_type = True, "bfloat16"


class Vector(Codec):
    """A vector is one row of f32, which every backend reads in place."""

    encoding, bits, kernel = "f32", 32, "f32"
    layouts, ranks, only_for = ("plain",), (1,), ""

    @property
    def parts(self) -> dict[str, Array]:
        return {"values": Array("F32", self.storage.shape)}

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        return {"values": weights}

    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        return parts["values"][None].copy()
