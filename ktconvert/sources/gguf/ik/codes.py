"""Steps that the decoders share: from packed bits to codes, to levels, to weights."""

from collections.abc import Sequence

import numpy as np

NIBBLE_PLACES = (0, 2, 4, 6, 1, 3, 5, 7)


def unpack(packed: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """Turns bytes [blocks, n] into codes [blocks, n × 8 / bits].

    Each `run` bytes hold a run of codes in their lowest bits, the next run above those, and so on.
    """
    size = min(run, 8)
    words = np.ascontiguousarray(packed).reshape(-1).view(f"<u{size}")
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * size)
    whole_run = f"u{run}" if run == size else f"V{run}"
    codes = np.empty((packed.size // run, 8 // bits), whole_run)
    for place in range(8 // bits):
        codes[:, place] = (words >> place * bits & mask).view(whole_run)
    return codes.view(np.uint8).reshape(len(packed), -1)


def join(low: np.ndarray, high: np.ndarray, bits: int) -> np.ndarray:
    """Puts `high` above the `bits` of `low`. It multiplies because numpy shifts bytes slowly."""
    return low | high * np.uint8(1 << bits)


def reorder(codes: np.ndarray, places: Sequence[int]) -> np.ndarray:
    """Moves each four codes of every 32 to the place, from 0 to 7, that is given for them."""
    stored = codes.view(np.uint32).reshape(-1, 8)
    ordered = np.empty_like(stored)
    for index, place in enumerate(places):
        ordered[:, place] = stored[:, index]
    return ordered.view(np.uint8).reshape(codes.shape)


def interleaved_nibbles(packed: np.ndarray) -> np.ndarray:
    """Unpacks the low four bits of the _R4 types' codes."""
    return reorder(unpack(packed, 4, 4), NIBBLE_PLACES)


def widen(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Joins two bytes into a uint16."""
    return low | high.astype(np.uint16) << 8


def centred(codes: np.ndarray, zero: int) -> np.ndarray:
    return codes.astype(np.float32) - np.float32(zero)


def scaled(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Multiplies each of as many equal runs of `values` as there are scales."""
    runs = values.astype(np.float32, copy=False).reshape(scales.size, -1)
    runs *= scales.reshape(-1, 1)
    return runs


class Levels:
    """A table of unevenly spaced levels, and a second one that is `offset` higher."""

    def __init__(self, levels: Sequence[int], offset: int = 0) -> None:
        self.values = np.array(levels, np.float32)
        self._bits = len(levels).bit_length() - 1
        both = np.concatenate([self.values, self.values + offset])
        # Two neighbouring codes are looked up at once, as one uint16, which halves the time.
        pairs = np.zeros((len(both), 256, 2), np.float32)
        pairs[:, : len(both), 0], pairs[:, : len(both), 1] = both, both[:, None]
        self._pairs = pairs.reshape(-1, 2)

    def of(self, codes: np.ndarray, raised: np.ndarray | None = None) -> np.ndarray:
        """`raised` has a 1 for each run of codes that takes the second table."""
        pairs = codes.view("<u2").reshape(-1)
        if raised is not None:
            flags = raised.astype(np.uint16) * np.uint16(0x0101 << self._bits)
            pairs = pairs | flags.repeat(pairs.size // flags.size)
        return self._pairs.take(pairs, axis=0)
