"""The ggml types: the size of a block, and its weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from ktconvert.sources.gguf import ik
from ktconvert.sources.gguf.ik.layout import Layout
from ktformats.bfloat16 import widen_bf16
from ktformats.groups import Codes, Grouping

GROUPINGS = {
    "Q4_0": Grouping(32, "f16", "centre"),
    "Q4_1": Grouping(32, "f16", "minimum"),
    "Q4_K": Grouping(256, "f16", "two-level"),
}
GROUPINGS |= {"Q4_0_R8": GROUPINGS["Q4_0"], "Q4_K_R4": GROUPINGS["Q4_K"]}
# The gguf package gives Q8_1 the 40 bytes that it had when its two scales were float32.
_BLOCK_BYTES = {"Q8_1": 36}
# Small enough to stay in cache, and large enough that little time is spent holding the GIL.
_RUN_WEIGHTS = 1 << 18


@dataclass(frozen=True)
class BlockType:
    name: str
    weights: int
    nbytes: int
    layout: Layout | None = None  # Only ik_llama.cpp's own types have one.

    @property
    def rows(self) -> int:
        """How many rows are interleaved, and so can only be decoded together."""
        return self.layout.rows if self.layout else 1

    @property
    def prefix_bytes(self) -> int:
        """What each row has besides its blocks."""
        return self.layout.prefix_bytes if self.layout else 0

    @property
    def has_codes(self) -> bool:
        return self.weights > 1 and self.name != "BF16_R16"


TYPES = {
    type_id: BlockType(layout.name, layout.weights, layout.block_bytes, layout)
    for type_id, layout in ik.LAYOUTS.items()
} | {
    int(each): BlockType(each.name, weights, _BLOCK_BYTES.get(each.name, nbytes))
    for each, (weights, nbytes) in GGML_QUANT_SIZES.items()
}


def _scale(blocks: np.ndarray, dtype: str, start: int = 0) -> np.ndarray:
    return blocks[:, start : start + np.dtype(dtype).itemsize].view(dtype)


def _signs(blocks: np.ndarray) -> np.ndarray:
    return np.unpackbits(blocks, axis=1, bitorder="little").astype(np.float32) * 2 - 1


# The gguf package lists these types and does not decode them. Each takes bytes [blocks, block].
_DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Q8_1": lambda blocks: _scale(blocks, "<f2").astype(np.float32) * blocks[:, 4:].view("i1"),
    "Q8_K": lambda blocks: _scale(blocks, "<f4") * blocks[:, 4:260].view("i1"),
    "Q1_0": lambda blocks: _scale(blocks, "<f2") * _signs(blocks[:, 2:]),
}
_PLAIN = {f"F{8 * n}": f"<f{n}" for n in (2, 4, 8)} | {f"I{8 * n}": f"<i{n}" for n in (1, 2, 4, 8)}


def decode(data: np.ndarray, kind: BlockType) -> np.ndarray:
    """Turns bytes [rows, row] into float32 [rows, inputs], maybe in their memory."""
    if kind.layout:
        return _decode_rows(data, kind.layout)
    if kind.name == "BF16":
        return widen_bf16(data.view("<u2"))
    if kind.name in _PLAIN:
        return data.view(_PLAIN[kind.name]).astype(np.float32, copy=False)
    blocks = data.reshape(-1, kind.nbytes)
    values = np.empty((len(blocks), kind.weights), np.float32)
    step = _RUN_WEIGHTS // kind.weights
    for first in range(0, len(blocks), step):
        values[first : first + step] = _decode_run(blocks[first : first + step], kind)
    return values.reshape(len(data), -1)


def _decode_rows(data: np.ndarray, layout: Layout) -> np.ndarray:
    inputs = (data.shape[1] - layout.prefix_bytes) // layout.block_bytes * layout.weights
    values = np.empty((len(data), inputs), np.float32)
    step = max(1, _RUN_WEIGHTS // (inputs * layout.rows)) * layout.rows
    for first in range(0, len(data), step):
        fields = layout.split(data[first : first + step])
        values[first : first + step] = layout.decode(fields).reshape(-1, inputs)
    return values


def _decode_run(blocks: np.ndarray, kind: BlockType) -> np.ndarray:
    if kind.name in _DECODERS:
        return _DECODERS[kind.name](blocks)
    # Given as one row, since the package loops over rows in Python.
    values = quants.dequantize(blocks.reshape(1, -1), GGMLQuantizationType[kind.name])
    return values.reshape(len(blocks), -1)


def split_codes(data: np.ndarray, kind: BlockType) -> Codes:
    """Takes bytes [rows, blocks × block] of a type in GROUPINGS."""
    if kind.layout:
        return ik.linear.split_codes(data, kind.layout)
    rows, blocks = len(data), data.reshape(-1, kind.nbytes)
    fields = {"scale": _scale(blocks, "<f2").reshape(rows, -1)}
    if kind.name != "Q4_0":
        fields["minimum"] = _scale(blocks, "<f2", 2).reshape(rows, -1)
    if kind.name == "Q4_K":
        levels = _six_bit_levels(blocks[:, 4:16])
        fields["subscales"], fields["subminimums"] = levels.reshape(2, rows, -1, 8)
    # A run of bytes holds one run of codes in its low nibbles, and the next in its high ones.
    run_words = 4 if kind.name == "Q4_K" else 2
    words = blocks[:, -kind.weights // 2 :].copy().view("<u8").reshape(-1, run_words)
    nibbles = np.uint64(0x0F0F_0F0F_0F0F_0F0F)
    codes = np.stack([words & nibbles, words >> 4 & nibbles], axis=1)
    return Codes(codes.view(np.uint8).reshape(rows, -1), fields)


def _six_bit_levels(packed: np.ndarray) -> np.ndarray:
    """Turns Q4_K's 12 bytes into [2, blocks, 8]: the subscales, then the subminimums.

    The first four of each fill the low six bits of four bytes. The other four have their high two
    bits above those, and their low four in a nibble of the last four bytes.
    """
    words = packed.copy().view("<u4").T
    first, shared = words[:2], np.stack([words[2], words[2] >> 4])
    last = shared & 0x0F0F_0F0F | first >> 2 & 0x3030_3030
    return np.ascontiguousarray(np.stack([first & 0x3F3F_3F3F, last], axis=-1)).view(np.uint8)
