"""How the integer formats lay out codes, zero points and scales, and pack them in 32-bit words."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from ktconvert.sources.safetensors.arrays import FileArray
from ktconvert.sources.safetensors.quantization import AWQ, COMPRESSED, GPTQ

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Layout:
    """How an array holds [outputs, width], where the width counts inputs or groups."""

    transposed: bool
    packed: Literal["outputs", "width", None] = None  # The axis whose neighbours share a word.
    slots: tuple[int, ...] = tuple(range(8))  # Each neighbour's place, from the lowest bits.

    def shape(self, outputs: int, width: int, bits: int) -> tuple[int, int]:
        if self.packed == "outputs":
            outputs = -(-outputs * bits // 32)
        if self.packed == "width":
            width = -(-width * bits // 32)
        return (width, outputs) if self.transposed else (outputs, width)

    def read(self, array: FileArray, start: int, stop: int, bits: int) -> np.ndarray:
        """Returns [stop - start, width or more], as uint8 if it was packed."""
        lines = array.columns if self.transposed else array.rows
        if self.packed is None:
            return lines(start, stop)
        if self.packed == "width":
            octets = lines(start, stop).view(np.uint8)
            return octets if bits == 8 else nibbles(octets)
        count = 32 // bits
        words = lines(start // count, -(-stop // count))
        codes = np.empty((len(words), count, words.shape[1]), np.uint8)
        for neighbour, slot in enumerate(self.slots[:count]):
            codes[:, neighbour] = words >> slot * bits
        codes &= (1 << bits) - 1
        return codes.reshape(-1, words.shape[1])[start % count :][: stop - start]

    def read_again(self, array: FileArray, start: int, stop: int, bits: int) -> "torch.Tensor":
        """Reads the same numbers by way of the safetensors library and torch."""
        import torch

        count = 32 // bits
        share = count if self.packed == "outputs" else 1
        span = slice(start // share, -(-stop // share))
        lines = array.by_library(slice(None), span).T if self.transposed else array.by_library(span)
        if self.packed is None:
            return lines
        shifts = torch.tensor(self.slots[:count], dtype=torch.int32) * bits
        if self.packed == "width":
            return (lines.contiguous()[..., None] >> shifts).flatten(1) & 2**bits - 1
        codes = (lines.contiguous()[:, None] >> shifts[:, None]).flatten(0, 1) & 2**bits - 1
        return codes[start % count :][: stop - start]


@dataclass(frozen=True)
class Layouts:
    codes: Layout
    zeros: Layout
    scales: Layout


_AWQ_WORDS = Layout(True, "outputs", (0, 4, 1, 5, 2, 6, 3, 7))

LAYOUTS = {
    COMPRESSED: Layouts(Layout(False, "width"), Layout(False, "outputs"), Layout(False)),
    GPTQ: Layouts(Layout(True, "width"), Layout(True, "outputs"), Layout(True)),
    AWQ: Layouts(_AWQ_WORDS, _AWQ_WORDS, Layout(True)),
}


def nibbles(octets: np.ndarray) -> np.ndarray:
    """Returns the low nibble of each byte, then the high one."""
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
