"""One tensor of a GGUF file."""

import math
from pathlib import Path

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor, read_array
from ktconvert.sources.gguf import blocks
from ktformats.groups import Codes


class GgufTensor(Tensor):
    def __init__(
        self, name: str, path: Path, offset: int, shape: tuple[int, ...], block: blocks.BlockType
    ) -> None:
        self.name, self.path, self.offset, self.shape = name, path, offset, shape
        self.kind, self._block = block.name, block
        self._row_bytes = shape[-1] // block.weights * block.nbytes
        self.nbytes = math.prod(shape[:-1]) * self._row_bytes
        self.code_bits = 8 * block.nbytes / block.weights if block.weights > 1 else None
        self.grouping = blocks.GROUPINGS.get(block.name)

    def extents(self) -> list[Extent]:
        rounded = self._block.weights > 32  # The K and I types store a tiny block as zeros.
        return [Extent(self.name, self.path, self.offset, self.nbytes, self.shape, rounded)]

    def read(self, start: int, stop: int) -> np.ndarray:
        return blocks.decode(self._bytes(start, stop), self._block)

    def read_codes(self, start: int, stop: int) -> Codes:
        return blocks.split_codes(self._bytes(start, stop), self._block)

    def read_again(self, start: int, stop: int) -> np.ndarray | None:
        """`read` goes through the gguf package, and this does not."""
        return self.read_codes(start, stop).decode(self.grouping) if self.grouping else None

    def _bytes(self, start: int, stop: int) -> np.ndarray:
        offset = self.offset + start * self._row_bytes
        return read_array(self.path, offset, (stop - start, self._row_bytes), "u1")
