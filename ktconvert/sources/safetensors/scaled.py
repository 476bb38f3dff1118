"""Tensors of one byte for each weight, FP8 or int8, times a scale for each block."""

import functools
import math

import numpy as np

from ktconvert.sources.safetensors.arrays import EXPONENT_TYPES, FLOAT_TYPES, ArrayTensor, Parts
from ktconvert.sources.safetensors.quantization import MXFP8, WHOLE, Scaling
from ktformats.errors import InputError
from ktformats.minifloats import E4M3, E5M2

BYTE_TYPES = ("F8_E4M3", "F8_E5M2", "I8")

_FP8_VALUES = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
_PASS_WEIGHTS = 1 << 19  # Scaled while they are still in cache.


class ScaledTensor(ArrayTensor):
    """A matrix or a stack of them. Blocks start anew in each, and those at an edge are cropped."""

    def __init__(self, parts: Parts, scaling: Scaling) -> None:
        super().__init__(parts)
        self._scales, self._zeros = parts["scales"], parts.get("zeros")
        self.kind, self.code_bits = ("INT8", 8) if scaling.integer else ("FP8", None)
        if (self.kind, scaling) == ("FP8", MXFP8) and self._scales.dtype in EXPONENT_TYPES:
            self.kind = "MXFP8"
        self._block = min(scaling.outputs, self.shape[-2]), min(scaling.inputs, self.shape[-1])
        self._grid = _grid(self.shape, scaling)
        if math.prod(self._scales.shape) == 1:
            self._block, self._grid = (WHOLE, self.shape[-1]), (0, 1)  # No matrix has its own.

    @staticmethod
    def fits(parts: Parts, scaling: Scaling) -> bool:
        values, scales = parts["values"], parts["scales"]
        if (
            parts.keys() - {"values", "scales", "zeros"}
            or len(values.shape) < 2
            or values.dtype not in BYTE_TYPES
            or (values.dtype == "I8") != scaling.integer
            or scales.dtype not in FLOAT_TYPES + EXPONENT_TYPES
        ):
            return False
        if scaling.outputs == WHOLE and math.prod(scales.shape) == 1:
            return True
        full = (*values.shape[:-2], *_grid(values.shape, scaling))
        if len(full) == 2 and scales.shape == (full[0], 1, full[1], 1):  # As ModelOpt has blocks.
            return True
        return scales.shape + (1,) * (len(full) - len(scales.shape)) == full

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._zeros and not self._zeros.is_zero():
            raise InputError(
                f"{self._zeros.path}: {self._zeros.name} is not zero, though the config calls "
                "these weights symmetric. Use the config that came with them."
            )
        outputs, inputs = self.shape[-2:]
        (band_rows, run), (bands, runs) = self._block, self._grid
        matrix, row = np.divmod(np.arange(start, stop), outputs)
        band = matrix * bands + row // band_rows
        raw = self._scales.flat(int(band[0]) * runs, int(band[-1] + 1) * runs)
        scales = self._scales.to_floats(raw).reshape(-1, runs)[band - band[0]]

        codes = self._main.rows(start, stop)
        values = np.empty(codes.shape, np.float32)
        step = max(1, _PASS_WEIGHTS // inputs)
        for top in range(0, len(values), step):
            rows = slice(top, top + step)
            _widen(codes[rows].ravel(), self._main.dtype, values[rows].ravel())
            multiply_runs(values[rows], scales[rows], run)
        return values

    def read_again(self, start: int, stop: int) -> np.ndarray:
        import torch

        codes, scales = self._main.rows_by_library(start, stop), self._scales.by_library()
        if self._scales.dtype in EXPONENT_TYPES:
            scales = torch.exp2(scales.view(torch.uint8).double() - 127)
        outputs, inputs = self.shape[-2:]
        if scales.numel() == 1:
            scales = scales.reshape(1, 1).expand(len(codes), 1)
        else:
            row = torch.arange(start, stop)
            scales = scales.reshape(-1, *self._grid)[
                row // outputs, row % outputs // self._block[0]
            ]
        # torch casts float8 slowly, so it casts each possible byte once.
        meanings = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
        values = torch.from_numpy(np.empty(codes.shape, np.float32))  # numpy asks for huge pages.
        step = max(1, _PASS_WEIGHTS // inputs)
        passes = (each.split(step) for each in (codes.view(torch.uint8), scales.float(), values))
        for octets, factors, out in zip(*passes, strict=True):
            torch.index_select(meanings, 0, octets.flatten().int(), out=out.view(-1))
            out *= factors[..., None].expand(-1, -1, self._block[1]).flatten(1)[:, :inputs]
        return values.numpy()


def multiply_runs(values: np.ndarray, factors: np.ndarray, run: int) -> None:
    """Multiplies each `run` columns, in place, by one of `factors`. The last run may be short."""
    whole = values.shape[1] // run
    runs = values[:, : whole * run].reshape(len(values), whole, run)
    runs *= factors[:, :whole, None]
    values[:, whole * run :] *= factors[:, -1:]


def _grid(shape: tuple[int, ...], scaling: Scaling) -> tuple[int, int]:
    return -(-shape[-2] // scaling.outputs), -(-shape[-1] // scaling.inputs)


def _widen(codes: np.ndarray, dtype: str, out: np.ndarray) -> None:
    if dtype == "I8":
        out[:] = codes
        return
    even = len(codes) & ~1
    # Any mode but "raise" spares numpy a copy of the output.
    _fp8_pairs(dtype).take(codes[:even].view("<u2"), out=out[:even].view("u8"), mode="wrap")
    out[even:] = _FP8_VALUES[dtype][codes[even:]]


@functools.cache
def _fp8_pairs(dtype: str) -> np.ndarray:
    """Each two bytes give both their floats in one 64-bit entry, which halves the look-ups."""
    return _FP8_VALUES[dtype][np.arange(1 << 16, dtype="<u2").view(np.uint8)].view("u8")
