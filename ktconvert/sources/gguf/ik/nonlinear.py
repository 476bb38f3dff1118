"""The IQ*_K and IQ*_KS types, whose codes choose among unevenly spaced levels."""

import numpy as np

from ktconvert.sources.gguf.ik.codes import Levels, centred, join, scaled, unpack
from ktconvert.sources.gguf.ik.layout import F16_SCALE, Field, Fields, Layout

# fmt: off
LEVELS_2 = Levels((-31, -13, 1, 17), 5)
LEVELS_3 = Levels((-63, -40, -23, -10, 1, 13, 28, 47), 4)
LEVELS_4 = Levels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), 4)
LEVELS_5 = Levels((
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
), 2)
# ik_llama.cpp quantizes and multiplies with these. Only its dequantizer fits a cubic to them.
_LEVELS_6 = Levels((
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
    -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
    47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
), 1)
# A code of IQ2_KL stands for two neighbouring weights.
_PAIRS = np.array([
    (-63, -23), (-63, 13), (-40, -63), (-40, -10), (-40, 13), (-40, 47), (-23, -40), (-23, -23),
    (-23, 1), (-23, 13), (-23, 28), (-10, -63), (-10, 1), (-10, 13), (-10, 47), (1, -23),
    (1, -10), (1, 1), (1, 13), (1, 28), (13, -40), (13, -23), (13, -10), (13, 1),
    (13, 13), (28, -63), (28, -23), (28, 1), (28, 28), (28, 47), (47, -23), (47, 13),
], np.float32)
# fmt: on


def with_byte_subscales(
    levels: Levels, codes: np.ndarray, scale: np.ndarray, subscales: np.ndarray
) -> np.ndarray:
    """The lowest bit of each subscale chooses the table."""
    return scaled(levels.of(codes, subscales & 1), scale * centred(subscales & 0xFE, 127))


def signed_odd(magnitudes: np.ndarray, negative: np.ndarray) -> np.ndarray:
    return (2 * magnitudes.astype(np.float32) + 1) * (1 - 2 * negative.astype(np.float32))


def _three_bits(block: Fields) -> np.ndarray:
    return join(unpack(block["low"], 2, 32), unpack(block["high"], 1, 32), 2)


def _five_bits(block: Fields) -> np.ndarray:
    return join(unpack(block["low"], 4, 32), unpack(block["high"], 1, 32), 4)


def _six_bit_scales(block: Fields) -> np.ndarray:
    subscales = join(unpack(block["sub_low"], 4), unpack(block["sub_high"], 2), 4)
    return block["scale"] * centred(subscales, 32)


def _iq2_k(block: Fields) -> np.ndarray:
    levels = LEVELS_2.of(unpack(block["low"], 2, 32), unpack(block["raised"], 1))
    return scaled(levels, block["scale"] * centred(unpack(block["sub"], 4), 8))


def _iq3_k(block: Fields) -> np.ndarray:
    levels = LEVELS_3.of(_three_bits(block), unpack(block["raised"], 1))
    subscales = signed_odd(unpack(block["sub"], 4), unpack(block["sub_signs"], 1))
    return scaled(levels, block["scale"] * subscales)


def _iq4_k(block: Fields) -> np.ndarray:
    levels = LEVELS_4.of(unpack(block["low"], 4, 16), unpack(block["raised"], 1))
    return scaled(levels, _six_bit_scales(block))


def _iq5_k(block: Fields) -> np.ndarray:
    levels = LEVELS_5.of(_five_bits(block), unpack(block["raised"], 1))
    return scaled(levels, _six_bit_scales(block))


def _iq6_k(block: Fields) -> np.ndarray:
    codes = join(unpack(block["low"], 4, 32), unpack(block["high"], 2, 32), 4)
    levels = _LEVELS_6.of(codes, unpack(block["raised"], 1))
    return scaled(levels, block["scale"] * block["sub"].view(np.int8))


def _iq2_ks(block: Fields) -> np.ndarray:
    levels = LEVELS_2.of(unpack(block["low"], 2, 32), unpack(block["raised"], 1))
    subscales = join(unpack(block["sub_low"], 4), unpack(block["sub_high"], 1), 4)
    return scaled(levels, block["scale"] * centred(subscales, 16))


def _iq3_ks(block: Fields) -> np.ndarray:
    levels = LEVELS_3.of(_three_bits(block), unpack(block["raised"], 1))
    subscales = join(unpack(block["sub_low"], 4, 4), unpack(block["sub_high"], 1), 4)
    return scaled(levels, block["scale"] * centred(subscales, 16))


def _iq4_ks(block: Fields) -> np.ndarray:
    return with_byte_subscales(LEVELS_4, unpack(block["low"], 4, 16), block["scale"], block["sub"])


def _iq5_ks(block: Fields) -> np.ndarray:
    return with_byte_subscales(LEVELS_5, _five_bits(block), block["scale"], block["sub"])


def _iq4_kss(block: Fields) -> np.ndarray:
    """Each 16 bits hold one bit of a subscale, and four codes of even parity as a Gray code."""
    words = block["words"].view("<u2")
    subscales = np.packbits((words & 1).astype(np.uint8), bitorder="little").reshape(-1, 8)
    gray = words & 0xFFFE
    codes = unpack((gray ^ gray >> 1).view(np.uint8), 4, 16)
    return with_byte_subscales(LEVELS_4, codes, block["scale"], subscales)


def _iq2_kl(block: Fields) -> np.ndarray:
    codes = join(unpack(block["low"], 4, 16), unpack(block["high"], 1, 16), 4)
    subscales = join(unpack(block["sub_low"], 4, 4), unpack(block["sub_high"], 2), 4)
    return scaled(_PAIRS.take(codes, axis=0), block["scale"] * centred(subscales, 32))


_K = (F16_SCALE, Field("raised", 2))
_SIX_BIT_SUBSCALES = (Field("sub_high", 4), Field("sub_low", 8))
_LOW_2, _LOW_4, _HIGH_1 = Field("low", 64), Field("low", 128), Field("high", 32)
_IQ3_K = (*_K, Field("sub_signs", 2), Field("sub", 8), _LOW_2, _HIGH_1)
_IQ2_KS = (Field("raised", 1), Field("sub_high", 1), Field("sub_low", 4), _LOW_2)
_IQ3_KS = (Field("sub_high", 1), Field("raised", 1), Field("sub_low", 4), _LOW_2, _HIGH_1)
_IQ2_KL = (Field("sub_high", 2), Field("sub_low", 4), _LOW_2, Field("high", 16))

LAYOUTS = (
    Layout("IQ2_K", 137, 256, (*_K, Field("sub", 8), _LOW_2), _iq2_k),
    Layout("IQ3_K", 138, 256, _IQ3_K, _iq3_k),
    Layout("IQ4_K", 139, 256, (*_K, *_SIX_BIT_SUBSCALES, _LOW_4), _iq4_k),
    Layout("IQ5_K", 140, 256, (*_K, *_SIX_BIT_SUBSCALES, _LOW_4, _HIGH_1), _iq5_k),
    Layout("IQ6_K", 141, 256, (*_K, Field("sub", 16), _LOW_4, Field("high", 64)), _iq6_k),
    Layout("IQ2_KS", 145, 256, _IQ2_KS, _iq2_ks, "<f2"),
    Layout("IQ3_KS", 156, 256, _IQ3_KS, _iq3_ks, "<f2"),
    Layout("IQ4_KS", 144, 256, (Field("sub", 8), _LOW_4), _iq4_ks, "<f4"),
    Layout("IQ5_KS", 152, 256, (Field("sub", 8), _LOW_4, _HIGH_1), _iq5_ks, "<f4"),
    Layout("IQ4_KSS", 146, 256, (Field("words", 128),), _iq4_kss, "<f4"),
    Layout("IQ2_KL", 157, 256, _IQ2_KL, _iq2_kl, "<f2"),
)
