"""Tensors of MXFP4 or NVFP4 codes. Every vendor puts an even column in a byte's low nibble."""

import math
from dataclasses import replace

import numpy as np

from ktconvert.sources.checkpoint import Extent
from ktconvert.sources.safetensors.arrays import EXPONENT_TYPES, FLOAT_TYPES, ArrayTensor, Parts
from ktconvert.sources.safetensors.quantization import Fp4
from ktconvert.sources.safetensors.words import nibbles
from ktformats.codecs.lookup import Lookup
from ktformats.groups import Codes

PAIR_TYPES = ("U8", "I8")

_WHOLE_SCALES = {"factor", "divisor"}  # ModelOpt's multiplies, and compressed-tensors' divides.


class Fp4Tensor(ArrayTensor):
    """A matrix or a stack of them. NVFP4 has one more scale for each matrix, or one for all."""

    lookup: type[Lookup]

    def __init__(self, parts: Parts, scheme: Fp4, shape: tuple[int, ...]) -> None:
        super().__init__(parts)
        self.shape, self.kind, self.lookup = shape, scheme.kind, scheme.codec
        self.code_bits = scheme.codec.stored_bits()
        self._whole = parts.get("factor") or parts.get("divisor")

    @staticmethod
    def fits(parts: Parts, scheme: Fp4, shape: tuple[int, ...]) -> bool:
        *rows, inputs = shape
        run, nvidia = scheme.codec.run, scheme.kind == "NVFP4"
        codes, scales = parts.get("values") or parts["codes"], parts["scales"]
        wholes = [parts[role] for role in parts.keys() & _WHOLE_SCALES]
        return (
            len(shape) > 1
            and inputs % run == 0
            and len(parts) == 2 + nvidia
            and len(wholes) == nvidia
            and codes.dtype in PAIR_TYPES
            and codes.shape in ((*rows, inputs // 2), (*rows, inputs // run, run // 2))
            and scales.dtype in (("F8_E4M3",) if nvidia else EXPONENT_TYPES)
            and scales.shape == (*rows, inputs // run)
            and all(each.dtype in FLOAT_TYPES for each in wholes)
            and all(math.prod(each.shape) in (1, math.prod(rows[:-1])) for each in wholes)
        )

    def extents(self) -> list[Extent]:
        """Small weights round to zero bytes, and so do NVFP4's small scales."""
        codes, scales = super().extents()
        rows = replace(codes, shape=(*self.shape[:-1], self.shape[-1] // 2), rounded=True)
        return [rows, replace(scales, rounded=bool(self._whole))]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.lookup.weights(self.read_codes(start, stop))

    def read_codes(self, start: int, stop: int) -> Codes:
        width = self.shape[-1] // 2
        pairs = self._main.flat(start * width, stop * width).view(np.uint8)
        codes, scales = nibbles(pairs.reshape(-1, width)), self._parts["scales"].rows(start, stop)
        if not self._whole:
            return Codes(codes, {"scale": scales})
        if (negative := scales >> 7).any():  # The sign moves to the codes, with the same weights.
            codes ^= (negative << 3).repeat(self.lookup.run, axis=1)
        factors = self._whole.to_floats(self._whole.flat())
        if "divisor" in self._parts:
            with np.errstate(all="ignore"):
                factors = np.where(np.isfinite(factors), 1 / factors, np.nan)
        matrix = np.arange(start, stop) // self.shape[-2] % len(factors)
        return Codes(codes, {"scale": scales & 0x7F, "factor": factors[matrix]})

    def read_again(self, start: int, stop: int) -> np.ndarray:
        import torch

        def rows_of(role: str, dtype: torch.dtype) -> torch.Tensor:
            whole = self._parts.get(role, self._main).by_library().view(dtype)
            return whole.reshape(math.prod(self.shape[:-1]), -1)[start:stop]

        code = torch.stack([torch.arange(256) % 16, torch.arange(256) // 16], dim=1)
        sign, exponent, half = code // 8, code // 2 % 4, code % 2 / 2
        sizes = torch.where(exponent > 0, (1 + half) * 2.0 ** (exponent - 1), half)
        pairs = torch.where(sign > 0, -sizes, sizes).view(torch.int64).flatten()
        values = pairs.index_select(0, rows_of("codes", torch.uint8).flatten().int())
        values = values.view(torch.float32).view(stop - start, -1, self.lookup.run)
        if not self._whole:
            values *= torch.exp2(rows_of("scales", torch.uint8).double() - 127).float()[..., None]
            return values.flatten(1).numpy()
        values *= rows_of("scales", torch.float8_e4m3fn).float()[..., None]
        factors = self._whole.by_library().float().flatten().expand(math.prod(self.shape[:-2]))
        factors = factors.reciprocal() if "divisor" in self._parts else factors
        values *= factors[torch.arange(start, stop) // self.shape[-2], None, None]
        return values.flatten(1).numpy()
