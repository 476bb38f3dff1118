"""Trellis codes of 2 to 6 bits: int8 levels, chosen along a path, and a scale for each row."""

from types import ModuleType

import numpy as np

from ktformats.codecs.base import ErrorModel, Parts
from ktformats.codecs.tiles import Tiles, from_tiles, to_tiles
from ktformats.sizes import PANEL_OUTPUTS, TILE_INPUTS, panels_of

BLOCK_LINES, RUN = 8, 64

Field = tuple[int, int, int]  # A plane, a first bit in each of its bytes, and a count of bits.


def _mirrored(upper: list[int], less: int) -> np.ndarray:
    return np.array([-level - less for level in reversed(upper)] + upper, np.int8)


class Trellis(Tiles):
    """A level's index is 4 × its plain bits + its subset, which follows from the path bits."""

    levels: np.ndarray
    noise: float  # The squared error that it leaves in Gaussian weights of variance 1.

    settable = uses_gptq = steps_follow_rms = True
    strip_rows, step_inputs = 128, TILE_INPUTS
    only_for = ""

    @classmethod
    def plain_fields(cls, line: int) -> list[Field]:
        """Where a line of a block has its plain bits, from the lowest up."""
        pair = line & 6 ^ 2
        if cls.bits == 2:
            return [(1, pair + line % 2, 1)]
        low = (1 + line % 2, pair, 2) if cls.bits <= 4 else (1 + line % 4, line & 4, 4)
        return [low] if cls.bits % 2 else [low, (cls.bits - 1, line, 1)]

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        feedback, importance = (errors.feedback, errors.importance) if errors else (None, None)
        return self.pack(*native.round_trellis(weights, feedback, importance, self.levels.tolist()))

    def pack(self, indices: np.ndarray, scales: np.ndarray) -> Parts:
        """Takes uint8 [outputs, inputs], padded, in which each run is a closed path."""
        tiles = to_tiles(self._mirror(indices, stored=False))
        lines = _by_line(tiles, BLOCK_LINES)
        planes = np.zeros((self.bits, *lines.shape[1:]), np.uint64)
        for line, own in enumerate(lines):
            first = 2
            planes[0] |= _field(own, 0, 1) << line
            for plane, shift, count in self.plain_fields(line):
                planes[plane] |= _field(own, first, count) << shift
                first += count
        blocks = planes.view(np.uint8)
        blocks[0] = np.roll(blocks[0], -2, axis=1)
        codes = blocks.swapaxes(0, 1).reshape(*tiles.shape[:2], -1, PANEL_OUTPUTS, 4)
        return {"codes": codes, "scales": scales.reshape(-1, PANEL_OUTPUTS)}

    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        codes, scales = (parts[name][expert, panels_of(rows)] for name in ("codes", "scales"))
        planes = _by_line(codes, self.bits)
        path = [np.roll(planes[0].view(np.uint8), age, axis=1).view(np.uint64) for age in range(4)]
        low, high = path[2], path[0] ^ path[1] ^ path[3]
        indices = np.empty((planes.shape[1], BLOCK_LINES, RUN // 8), np.uint64)
        for line in range(BLOCK_LINES):
            own, first = _field(low, line, 1) | _field(high, line, 1) << 1, 2
            for plane, shift, count in self.plain_fields(line):
                own |= _field(planes[plane], shift, count) << first
                first += count
            indices[:, line] = own
        ordered = from_tiles(indices.view(np.uint8).reshape(len(codes), -1))
        values = self.stored_levels().take(ordered) * scales.reshape(-1, 1)
        return values[: rows.stop - rows.start]

    @classmethod
    def stored_levels(cls) -> np.ndarray:
        """The level for each subset + 4 × the plain bits as they are stored."""
        return cls.levels[cls._mirror(np.arange(len(cls.levels), dtype=np.uint8), stored=True)]

    @classmethod
    def _mirror(cls, indices: np.ndarray, stored: bool) -> np.ndarray:
        """With 6 bits, the plain bits are stored as a sign and a magnitude."""
        if cls.bits < 6:
            return indices
        negative = indices >> 6 ^ int(not stored)
        return indices ^ 64 ^ negative * np.uint8(0b111100)

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        """The step of plain rounding with the same error; `peaks` are root mean squares.

        A row has one scale, which must also reach a run that is far larger than the others.
        """
        deviations = np.maximum(np.sqrt(np.square(peaks).mean(axis=1)), 0.7 * peaks.max(axis=1))
        return np.repeat(deviations[:, None] * (12 * self.noise) ** 0.5, peaks.shape[1], axis=1)


def _by_line(tiles: np.ndarray, count: int) -> np.ndarray:
    """Gives [lines or planes of a block, blocks, 8 words]. A word moves eight bytes at once."""
    return np.ascontiguousarray(tiles.reshape(-1, count, RUN).view(np.uint64).swapaxes(0, 1))


def _field(words: np.ndarray, first: int, count: int) -> np.ndarray:
    return words >> first & np.uint64(((1 << count) - 1) * 0x0101010101010101)


class Trellis2(Trellis):
    encoding = kernel = "trellis2"
    bits, noise, wider = 2, 0.0861, "trellis3"
    levels = _mirrored([2, 5, 9, 16], 0)


class Trellis3(Trellis):
    encoding = kernel = "trellis3"
    bits, noise, wider = 3, 0.0239, "trellis4"
    levels = _mirrored([1, 2, 4, 5, 7, 9, 12, 16], 0)


class Trellis4(Trellis):
    encoding = kernel = "trellis4"
    bits, noise, wider = 4, 0.00629, "trellis6"
    levels = _mirrored([*range(8), 9, 10, 12, 14, 16, 19, 23, 29], 1)


class Trellis5(Trellis):
    encoding = kernel = "trellis5"
    bits, noise, wider = 5, 0.00160, "int8"
    levels = _mirrored([*range(20), 21, 22, 24, 26, 28, 30, 33, 36, 40, 44, 50, 59], 1)


class Trellis6(Trellis):
    encoding = kernel = "trellis6"
    bits, noise, wider = 6, 0.000423, "int8"
    levels = _mirrored(
        [*range(49), 50, 52, 54, 57, 60, 63, 66, 69, 73, 77, 82, 87, 94, 103, 117], 1
    )


TRELLISES: list[type[Trellis]] = [Trellis2, Trellis3, Trellis4, Trellis5, Trellis6]
