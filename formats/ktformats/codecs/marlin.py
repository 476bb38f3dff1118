"""The grouped encodings in Marlin's layout, for GPUs.

The CPU runs 4-bit codes and scales as int4-exact, unchanged. It has no integer kernel with scales
for groups of 8-bit codes, so it runs those as bf16, which adds a quarter of their own error.
"""

from collections.abc import Iterable

import numpy as np

from ktformats import marlin
from ktformats.codecs.base import Parts
from ktformats.codecs.floats import Bf16
from ktformats.codecs.grouped import Grouped, Rounded
from ktformats.codecs.int4_exact import Int4Exact
from ktformats.container import Array
from ktformats.groups import Codes, Grouping
from ktformats.sizes import MARLIN_OUTPUTS, PANEL_OUTPUTS, round_up

MARLIN_GROUPS = (128, 64, 32)
_F16_SMALLEST, _F16_PRECISION = 2.0**-24, 2.0**-10


class Marlin(Grouped):
    layouts, only_for = ("marlin",), ""
    half_scales, smaller_groups = True, MARLIN_GROUPS

    def fits(self) -> bool:
        run, kind = self.grouping.inputs, (self.grouping.scale, self.grouping.offset)
        return kind == ("f16", "centre") and run in (*MARLIN_GROUPS, self.padded_shape[-1])

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (*self.storage.shape[:-2], *marlin.padded_shape(self.storage.shape))

    @property
    def parts(self) -> dict[str, Array]:
        experts, (outputs, inputs) = self.storage.experts, self.padded_shape[-2:]
        return {
            "words": marlin.words_part(experts, self.storage.shape, self.bits),
            "scales": Array("F16", (experts, inputs // self.grouping.inputs, outputs)),
        }

    def runs(self, part: str, first_row: int, nbytes: int) -> Iterable[tuple[int, int]]:
        return marlin.runs(self.parts[part], self.storage.shape, first_row, nbytes)

    def keep(self, given: Codes, grouping: Grouping | None) -> Parts:
        assert grouping
        """The codes are symmetric. Each scale is repeated for our groups within its own."""
        run = self.grouping.inputs
        scales = given.scale(grouping).repeat(grouping.inputs // run, axis=1)
        return self.pack(given.codes, scales[:, : -(-self.storage.shape[-1] // run)])

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> Parts:
        if np.abs(scales).max() > np.finfo(np.float16).max:
            raise OverflowError("its weights are too large for Marlin's float16 scales")
        groups = self.padded_shape[-1] // self.grouping.inputs
        padded = np.zeros((groups, round_up(len(codes), MARLIN_OUTPUTS)), "f2")
        padded[: scales.shape[1], : len(scales)] = scales.T
        words = marlin.pack_words(codes, self.bits)
        return {"words": words, "scales": marlin.reorder_scales(padded)}

    def unpack(self, parts: Parts, expert: int, rows: slice) -> Rounded:
        scales = parts["scales"][expert, :, rows.start : round_up(rows.stop, MARLIN_OUTPUTS)]
        codes = marlin.unpack_words(parts["words"][expert], self.bits, rows)
        return codes, marlin.reorder_scales(scales).T[: len(codes)]

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        if self.keeps_codes:  # Only the scales are rounded, to float16.
            return np.maximum(peaks * _F16_PRECISION, 8 * _F16_SMALLEST)
        return np.maximum(peaks / min(self.middle, 127), _F16_SMALLEST)


class MarlinInt4(Marlin):
    encoding, bits, wider, lowest_code = "int4-grouped", 4, "int8", -8
    peak_codes, clipping_codes = (-8.4, -8.0, -7.6, -7.2, 7.4, 7.0, 6.6), (-8.8, -9.3)

    @property
    def on_cpu(self) -> Int4Exact:
        return Int4Exact.like(self)

    def transcode(self, parts: Parts, expert: int, rows: slice) -> list[Parts]:
        exact, (codes, scales) = self.on_cpu, self.unpack(parts, expert, rows)
        fields = {"scale": scales[:, : exact.parts["groups"].shape[2]]}
        return [exact.keep(Codes(codes[:, : exact.padded_shape[-1]], fields), self.grouping)]


class MarlinInt8(Marlin):
    encoding, bits, wider, lowest_code = "int8-grouped", 8, "bf16", -128

    @property
    def on_cpu(self) -> Bf16:
        return Bf16.like(self, grouping=None)

    def transcode(self, parts: Parts, expert: int, rows: slice) -> list[Parts]:
        values = self.decode(parts, expert, rows)[:, : self.storage.shape[-1]]
        return [self.on_cpu.pack(np.pad(values, ((0, -len(values) % PANEL_OUTPUTS), (0, 0))))]
