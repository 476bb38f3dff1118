"""A GGUF may hold NAME.scale beside NAME.weight: a factor for the matrix, or for each expert's."""

import math
from dataclasses import replace

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor
from ktformats.codecs.lookup import Nvfp4
from ktformats.errors import InputError
from ktformats.groups import Codes
from ktrt.models.decoder import Decoder


def apply_factors(tensors: dict[str, Tensor], model: Decoder) -> dict[str, Tensor]:
    """A family may take such a tensor as a weight of its own, and then applies it itself."""
    wanted = {way.name for weight in model.weights for way in weight.gguf}
    left = dict(tensors)
    for name in (name for name in tensors if name.endswith(".weight")):
        stem = name.removesuffix("weight")
        left.pop(f"{stem}input_scale", None)  # The runtime rounds inputs in its own way.
        if f"{stem}scale" in left and f"{stem}scale" not in wanted:
            left[name] = _Multiplied(left[name], left.pop(f"{stem}scale"))
    return left


class _Multiplied(Tensor):
    def __init__(self, inner: Tensor, factors: Tensor) -> None:
        shapes = (1,), (math.prod(inner.shape[:-2]),)
        if len(inner.shape) < 2 or factors.shape not in shapes or factors.code_bits:
            raise InputError(
                f"{factors.path}: tensor {factors.name} is {factors.kind} {list(factors.shape)}, "
                f"and should be one float for each matrix of {inner.name}. Convert the model again."
            )
        self._inner, self._factors = inner, factors
        self.name, self.path, self.shape, self.kind = (
            inner.name,
            inner.path,
            inner.shape,
            inner.kind,
        )
        self.nbytes, self.code_bits = inner.nbytes + factors.nbytes, inner.code_bits
        self.lookup = Nvfp4 if inner.lookup is Nvfp4 else None  # No other has room for a factor.

    def extents(self) -> list[Extent]:
        return self._inner.extents()

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._inner.read(start, stop) * self._of_rows(start, stop)[:, None]

    def read_codes(self, start: int, stop: int) -> Codes:
        codes = self._inner.read_codes(start, stop)
        return replace(codes, fields={**codes.fields, "factor": self._of_rows(start, stop)})

    def read_again(self, start: int, stop: int) -> np.ndarray | None:
        return self.lookup.weights(self.read_codes(start, stop)) if self.lookup else None

    def _of_rows(self, start: int, stop: int) -> np.ndarray:
        [factors] = self._factors.read(0, 1)
        return factors[np.arange(start, stop) // self.shape[-2] % len(factors)]
