"""One tensor of a GGUF file."""

import math
from pathlib import Path

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor, read_array
from ktconvert.sources.gguf import blocks, lookups
from ktformats.groups import Codes

# The scale bytes of a block, and the first value that is no scale. ggml reads those as numbers.
_FIRST_NAN = {"MXFP4": (1, 0xFF), "NVFP4": (4, 0x7F)}


class GgufTensor(Tensor):
    def __init__(
        self, name: str, path: Path, offset: int, shape: tuple[int, ...], block: blocks.BlockType
    ) -> None:
        self.name, self.path, self.offset, self.shape = name, path, offset, shape
        self.kind, self._block = block.name, block
        self._row_bytes = block.prefix_bytes + shape[-1] // block.weights * block.nbytes
        self.nbytes = math.prod(shape[:-1]) * self._row_bytes
        self.code_bits = 8 * self._row_bytes / shape[-1] if block.has_codes else None
        self.grouping = blocks.GROUPINGS.get(block.name)
        self.lookup = lookups.LOOKUPS.get(block.name)

    def extents(self) -> list[Extent]:
        # The K and I types store a tiny block as zeros.
        rounded = self._block.weights > 32 or self.kind in ("IQ1_S_R4", "IQ1_M_R4")
        return [Extent(self.name, self.path, self.offset, self.nbytes, self.shape, rounded)]

    def read(self, start: int, stop: int) -> np.ndarray:
        data, wanted = self._groups(start, stop)
        values = blocks.decode(data, self._block)
        if self.kind in _FIRST_NAN:
            count, first = _FIRST_NAN[self.kind]
            scales = data.reshape(-1, self._block.nbytes)[:, :count].ravel()
            values.reshape(len(scales), -1)[scales >= first] = np.nan
        return values[wanted]

    def read_codes(self, start: int, stop: int) -> Codes:
        data, wanted = self._groups(start, stop)
        if self.lookup:
            codes = lookups.split_codes(data, self.lookup, self._block.layout)
        else:
            codes = blocks.split_codes(data, self._block)
        return codes if len(data) == stop - start else codes.take(np.arange(len(data))[wanted])

    def read_again(self, start: int, stop: int) -> np.ndarray | None:
        """`read` decodes the file's blocks, and this the codes that a pack would keep."""
        if self.lookup:
            return self.lookup.weights(self.read_codes(start, stop))
        return self.read_codes(start, stop).decode(self.grouping) if self.grouping else None

    def _groups(self, start: int, stop: int) -> tuple[np.ndarray, slice]:
        """Reads whole groups of interleaved rows, and says which of their rows were asked for."""
        first, end = start - start % self._block.rows, stop + -stop % self._block.rows
        offset = self.offset + first * self._row_bytes
        data = read_array(self.path, offset, (end - first, self._row_bytes), "u1")
        return data, slice(start - first, stop - first)
