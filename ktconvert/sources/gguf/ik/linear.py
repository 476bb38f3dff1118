"""The types with evenly spaced levels: Q6_0, Q8_KV, and llama.cpp's with interleaved rows."""

import numpy as np

from ktconvert.sources.gguf.ik.codes import (
    centred,
    interleaved_nibbles,
    join,
    reorder,
    scaled,
    unpack,
)
from ktconvert.sources.gguf.ik.layout import F16_SCALE, Field, Fields, Layout
from ktformats.groups import Codes

_K_HIGH_PLACES = (0, 2, 1, 3, 4, 6, 5, 7)
_Q5_0_HIGH_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def _minimum(block: Fields) -> np.ndarray:
    return block["minimum"].view("<f2").astype(np.float32)


def _less_minimums(codes: np.ndarray, scales: np.ndarray, minimums: np.ndarray) -> np.ndarray:
    values = scaled(codes, scales)
    values -= minimums.reshape(-1, 1)
    return values


def _six_bit_levels(block: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Gives the subscales and subminimums of Q4_K_R4 or Q5_K_R4."""
    low, high = block["sub_low"], unpack(block["sub_high"], 4, 4)
    return join(low & 15, high & 3, 4), join(low >> 4, high >> 2, 4)


def _two_level(codes: np.ndarray, block: Fields) -> np.ndarray:
    subscales, subminimums = _six_bit_levels(block)
    return _less_minimums(codes, block["scale"] * subscales, _minimum(block) * subminimums)


def _q6_0(block: Fields) -> np.ndarray:
    high = reorder(unpack(block["high"], 2, 8), (0, 1, 4, 5, 2, 3, 6, 7))
    return scaled(centred(join(unpack(block["low"], 4, 16), high, 4), 32), block["scale"])


def _int8(block: Fields) -> np.ndarray:
    return scaled(block["codes"].view(np.int8), block["scale"])


def _q4_0_r8(block: Fields) -> np.ndarray:
    return scaled(centred(unpack(block["low"], 4, 16), 8), block["scale"])


def _q5_0_r4(block: Fields) -> np.ndarray:
    high = reorder(unpack(block["high"], 1, 4), _Q5_0_HIGH_PLACES)
    return scaled(centred(join(interleaved_nibbles(block["low"]), high, 4), 16), block["scale"])


def _q6_0_r4(block: Fields) -> np.ndarray:
    codes = join(interleaved_nibbles(block["low"]), unpack(block["high"], 2, 4), 4)
    return scaled(centred(codes, 32), block["scale"])


def _q2_k_r4(block: Fields) -> np.ndarray:
    scales, minimums = block["scale"] * (block["sub"] & 15), _minimum(block) * (block["sub"] >> 4)
    return _less_minimums(unpack(block["low"], 2, 4), scales, minimums)


def _q3_k_r4(block: Fields) -> np.ndarray:
    codes = join(unpack(block["low"], 2, 4), unpack(block["high"], 1, 4), 2)
    subscales = join(unpack(block["sub_low"], 4, 8), unpack(block["sub_high"], 2, 4), 4)
    return scaled(centred(codes, 4), block["scale"] * centred(subscales, 32))


def _q4_k_r4(block: Fields) -> np.ndarray:
    return _two_level(interleaved_nibbles(block["low"]), block)


def _q5_k_r4(block: Fields) -> np.ndarray:
    high = reorder(unpack(block["high"], 1, 4), _K_HIGH_PLACES)
    return _two_level(join(interleaved_nibbles(block["low"]), high, 4), block)


def _q6_k_r4(block: Fields) -> np.ndarray:
    high = reorder(unpack(block["high"], 2, 4), _K_HIGH_PLACES)
    codes = join(interleaved_nibbles(block["low"]), high, 4)
    return scaled(centred(codes, 32), block["scale"] * block["sub"].view(np.int8))


def split_codes(data: np.ndarray, layout: Layout) -> Codes:
    """Takes the bytes [rows, row] of whole groups of Q4_0_R8 or Q4_K_R4."""
    rows, block = len(data), layout.split(data)
    fields: Fields = {"scale": block["scale"].astype("<f2").reshape(rows, -1)}
    if layout.name == "Q4_0_R8":
        return Codes(unpack(block["low"], 4, 16).reshape(rows, -1), fields)
    fields["minimum"] = block["minimum"].view("<f2").reshape(rows, -1)
    fields["subscales"], fields["subminimums"] = (
        each.reshape(rows, -1, 8) for each in _six_bit_levels(block)
    )
    return Codes(interleaved_nibbles(block["low"]).reshape(rows, -1), fields)


_CODES_32, _CODES_256 = Field("codes", 32, 4), Field("codes", 256, 4)
_LOW_32, _LOW_2, _LOW_4 = Field("low", 16, 4), Field("low", 64, 4), Field("low", 128, 4)
_SCALE_AND_MINIMUM = (F16_SCALE, Field("minimum", 2, 2))
_SUBSCALES = (Field("sub_high", 4), Field("sub_low", 8))
_Q6_0 = (F16_SCALE, Field("high", 8, 4), _LOW_32)
_Q3_K = (F16_SCALE, *_SUBSCALES, Field("high", 32, 4), _LOW_2)
_Q5_K = (*_SCALE_AND_MINIMUM, *_SUBSCALES, Field("high", 32, 4), _LOW_4)
_Q6_K = (F16_SCALE, Field("sub", 16), Field("high", 64, 4), _LOW_4)

LAYOUTS = (
    Layout("Q6_0", 133, 32, _Q6_0, _q6_0),
    Layout("Q8_KV", 151, 32, (_CODES_32,), _int8, "<f4", row_padding=4),
    Layout("Q4_0_R8", 202, 32, (F16_SCALE, _LOW_32), _q4_0_r8, rows=8),
    Layout("Q5_0_R4", 206, 32, (F16_SCALE, Field("high", 4, 4), _LOW_32), _q5_0_r4, rows=4),
    Layout("Q6_0_R4", 233, 32, _Q6_0, _q6_0_r4, rows=4),
    Layout("Q8_0_R8", 208, 32, (F16_SCALE, _CODES_32), _int8, rows=8),
    Layout("Q2_K_R4", 210, 256, (*_SCALE_AND_MINIMUM, Field("sub", 16), _LOW_2), _q2_k_r4, rows=4),
    Layout("Q3_K_R4", 211, 256, _Q3_K, _q3_k_r4, rows=4),
    Layout("Q4_K_R4", 212, 256, (*_SCALE_AND_MINIMUM, *_SUBSCALES, _LOW_4), _q4_k_r4, rows=4),
    Layout("Q5_K_R4", 213, 256, _Q5_K, _q5_k_r4, rows=4),
    Layout("Q6_K_R4", 214, 256, _Q6_K, _q6_k_r4, rows=4),
    Layout("Q8_K_R8", 399, 256, (F16_SCALE, _CODES_256), _int8, rows=8),
    Layout("Q8_KV_R8", 398, 32, (_CODES_32,), _int8, "<f4", rows=8),
)
