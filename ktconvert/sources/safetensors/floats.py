"""BF16, F16 and F32 tensors."""

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor
from ktconvert.sources.safetensors.arrays import FileArray


class FloatTensor(Tensor):
    def __init__(self, array: FileArray) -> None:
        self.name, self.path, self.shape = array.name, array.path, array.shape
        self.nbytes, self.kind, self._array = array.nbytes, array.dtype, array

    def extents(self) -> list[Extent]:
        return [self._array.extent]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._array.to_floats(self._array.rows(start, stop))

    def read_again(self, start: int, stop: int) -> np.ndarray:
        return self._array.rows_by_library(start, stop).float().numpy()
