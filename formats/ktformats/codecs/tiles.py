"""The tile layout: 16 outputs by 64 inputs, four inputs adjacent."""

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from ktformats import marlin
from ktformats.codecs.base import Codec, Parts
from ktformats.container import Array
from ktformats.sizes import MAX_INPUTS, PANEL_OUTPUTS, TILE_INPUTS, panels_of, round_up


class Tiles(Codec):
    """Integer codes, which meet inputs that are rounded to int8."""

    layouts: tuple[str, ...] = ("tile",)
    rotations: tuple[str, ...] = ("none", "hadamard64", "hadamard128")
    input_group = step_inputs = MAX_INPUTS  # A whole row.

    @property
    def padded_shape(self) -> tuple[int, ...]:
        *stack, outputs, inputs = self.storage.shape
        return (*stack, round_up(outputs, PANEL_OUTPUTS), round_up(inputs, TILE_INPUTS))

    @property
    def parts(self) -> dict[str, Array]:
        outputs, inputs = self.padded_shape[-2:]
        tiles = (self.storage.experts, outputs // PANEL_OUTPUTS, inputs // TILE_INPUTS)
        codes = Array("U8", (*tiles, 2 * self.bits, PANEL_OUTPUTS, 4))
        return {"codes": codes, **self.scale_parts(*tiles)}

    def scale_parts(self, experts: int, panels: int, tiles: int) -> dict[str, Array]:
        return {"scales": Array("F32", (experts, panels, PANEL_OUTPUTS))}


class MarlinTiles(Tiles):
    """Plain codes of 4 or 8 bits. The layout tile+marlin holds them again, as Marlin's words."""

    layouts = ("tile", "tile+marlin")
    only_for = ""

    @property
    def parts(self) -> dict[str, Array]:
        words = marlin.words_part(self.storage.experts, self.storage.shape, self.bits)
        return super().parts | ({"words": words} if self.storage.layout == "tile+marlin" else {})

    def runs(self, part: str, first_row: int, nbytes: int) -> Iterable[tuple[int, int]]:
        if part == "words":
            return marlin.runs(self.parts[part], self.storage.shape, first_row, nbytes)
        return [(0, nbytes)] if part == "order" else super().runs(part, first_row, nbytes)

    def pack_codes(self, codes: np.ndarray) -> Parts:
        """Takes uint8 [outputs, inputs], padded."""
        lines = to_tiles(codes)
        parts = {"codes": lines if self.bits == 8 else lines[:, :, 0::2] | lines[:, :, 1::2] << 4}
        if "words" in self.parts:
            parts["words"] = marlin.pack_words(codes, self.bits)
        return parts

    @abstractmethod
    def scale_codes(self, codes: np.ndarray, panels: Parts) -> np.ndarray:
        """Returns the weights that some panels' codes stand for."""

    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        panels = {name: part[expert, panels_of(rows)] for name, part in parts.items()}
        lines = panels["codes"]
        codes = from_tiles(lines if self.bits == 8 else np.stack([lines & 15, lines >> 4], axis=3))
        values = self.scale_codes(codes, panels)[: rows.stop - rows.start]
        if "words" in parts:  # A row whose two layouts differ has no one value.
            again = marlin.unpack_words(parts["words"][expert], self.bits, rows)
            values[(again[:, : codes.shape[1]] != codes[: len(again)]).any(axis=1)] = np.inf
        return values


def to_tiles(matrix: np.ndarray) -> np.ndarray:
    """Takes uint8 [outputs, inputs], padded. Four inputs move as one word."""
    outputs, inputs = matrix.shape
    words = np.ascontiguousarray(matrix).view(np.uint32).reshape(-1, PANEL_OUTPUTS, inputs // 4)
    tiles = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.uint8)
    return tiles.reshape(outputs // PANEL_OUTPUTS, inputs // TILE_INPUTS, 16, PANEL_OUTPUTS, 4)


def from_tiles(tiles: np.ndarray) -> np.ndarray:
    words = tiles.reshape(len(tiles), -1, PANEL_OUTPUTS * 4).view(np.uint32)
    matrix = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.uint8)
    return matrix.reshape(len(tiles) * PANEL_OUTPUTS, -1)
