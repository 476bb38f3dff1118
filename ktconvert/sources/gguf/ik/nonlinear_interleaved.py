"""The types with unevenly spaced levels and interleaved rows."""

import numpy as np

from ktconvert.sources.gguf.ik.codes import (
    NIBBLE_PLACES,
    Levels,
    centred,
    interleaved_nibbles,
    join,
    reorder,
    scaled,
    unpack,
)
from ktconvert.sources.gguf.ik.layout import F16_SCALE, Field, Fields, Layout
from ktconvert.sources.gguf.ik.nonlinear import (
    LEVELS_2,
    LEVELS_3,
    LEVELS_4,
    LEVELS_5,
    signed_odd,
    with_byte_subscales,
)
from ktformats.bfloat16 import widen_bf16
from ktformats.groups import Codes

_TWICE_FP4 = Levels((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


def _raised(block: Fields) -> np.ndarray:
    return unpack(block["raised"], 1, 2)


def _five_bits(block: Fields) -> np.ndarray:
    return reorder(join(unpack(block["low"], 4, 4), unpack(block["high"], 1, 4), 4), NIBBLE_PLACES)


def _six_bit_subscales(block: Fields) -> np.ndarray:
    low, high = block["sub_low"], block["sub_high"]
    return join(unpack(low, 4, low.shape[1]), unpack(high, 2, high.shape[1]), 4)


def _six_bit_scales(block: Fields) -> np.ndarray:
    return block["scale"] * centred(_six_bit_subscales(block), 32)


def _iq2_k(block: Fields) -> np.ndarray:
    levels = LEVELS_2.of(unpack(block["low"], 2, 4), _raised(block))
    return scaled(levels, block["scale"] * centred(unpack(block["sub"], 4, 8), 8))


def _iq3_k(block: Fields) -> np.ndarray:
    codes = join(unpack(block["low"], 2, 4), unpack(block["high"], 1, 4), 2)
    subscales = signed_odd(unpack(block["sub"], 4, 8), unpack(block["sub_signs"], 1, 2))
    return scaled(LEVELS_3.of(codes, _raised(block)), block["scale"] * subscales)


def _iq4_k(block: Fields) -> np.ndarray:
    levels = LEVELS_4.of(interleaved_nibbles(block["low"]), _raised(block))
    return scaled(levels, _six_bit_scales(block))


def _iq5_k(block: Fields) -> np.ndarray:
    return scaled(LEVELS_5.of(_five_bits(block), _raised(block)), _six_bit_scales(block))


def _iq4_ks(block: Fields) -> np.ndarray:
    codes = interleaved_nibbles(block["low"])
    return with_byte_subscales(LEVELS_4, codes, block["scale"], block["sub"])


def _iq5_ks(block: Fields) -> np.ndarray:
    return with_byte_subscales(LEVELS_5, _five_bits(block), block["scale"], block["sub"])


def _iq4_nl(block: Fields) -> np.ndarray:
    return scaled(LEVELS_4.of(interleaved_nibbles(block["low"])), block["scale"])


def _iq4_xs(block: Fields) -> np.ndarray:
    return scaled(LEVELS_4.of(unpack(block["low"], 4, 4)), _six_bit_scales(block))


def _mxfp4(block: Fields) -> np.ndarray:
    scales = np.ldexp(np.float32(1), block["exponent"].astype(np.int32) - 128)
    return scaled(_TWICE_FP4.of(unpack(block["low"], 4, 16)), scales)


def _bf16(block: Fields) -> np.ndarray:
    return widen_bf16(block["pair"].view("<u2"))


def split_codes(data: np.ndarray, layout: Layout) -> Codes:
    """Takes the bytes [rows, row] of whole groups of MXFP4_R8, IQ4_NL_R4 or IQ4_XS_R8."""
    rows, block = len(data), layout.split(data)
    if layout.name == "MXFP4_R8":
        codes, fields = unpack(block["low"], 4, 16), {"scale": block["exponent"]}
    elif layout.name == "IQ4_NL_R4":
        codes, fields = interleaved_nibbles(block["low"]), {"scale": block["scale"].astype("<f2")}
    else:
        codes, fields = unpack(block["low"], 4, 4), {"scale": block["scale"].astype("<f2")}
        subscales, runs = _six_bit_subscales(block).reshape(-1, 8), np.arange(8, dtype="<u4")
        fields["high"] = (subscales >> 4 << 2 * runs).sum(axis=1, dtype="<u2")
        fields["low"] = ((subscales & 15) << 4 * runs).sum(axis=1, dtype="<u4")
    return Codes(codes.reshape(rows, -1), {k: v.reshape(rows, -1) for k, v in fields.items()})


_K = (F16_SCALE, Field("raised", 2))
_SIX_BIT_SUBSCALES = (Field("sub_high", 4), Field("sub_low", 8))
_LOW_2, _LOW_4, _HIGH_1 = Field("low", 64, 4), Field("low", 128, 4), Field("high", 32, 4)
_IQ3_K = (*_K, Field("sub_signs", 2), Field("sub", 8), _LOW_2, _HIGH_1)
_IQ4_XS = (F16_SCALE, Field("sub_high", 2), Field("sub_low", 4), _LOW_4)

LAYOUTS = (
    Layout("IQ2_K_R4", 337, 256, (*_K, Field("sub", 8), _LOW_2), _iq2_k, rows=4),
    Layout("IQ3_K_R4", 338, 256, _IQ3_K, _iq3_k, rows=4),
    Layout("IQ4_K_R4", 339, 256, (*_K, *_SIX_BIT_SUBSCALES, _LOW_4), _iq4_k, rows=4),
    Layout("IQ5_K_R4", 340, 256, (*_K, *_SIX_BIT_SUBSCALES, _LOW_4, _HIGH_1), _iq5_k, rows=4),
    Layout("IQ4_KS_R4", 344, 256, (Field("sub", 8), _LOW_4), _iq4_ks, "<f4", rows=4),
    Layout("IQ5_KS_R4", 352, 256, (Field("sub", 8), _LOW_4, _HIGH_1), _iq5_ks, "<f4", rows=4),
    Layout("IQ4_NL_R4", 220, 32, (F16_SCALE, Field("low", 16, 4)), _iq4_nl, rows=4),
    Layout("IQ4_XS_R8", 223, 256, _IQ4_XS, _iq4_xs, rows=8),
    Layout("MXFP4_R8", 353, 32, (Field("exponent", 1), Field("low", 16, 4)), _mxfp4, rows=8),
    Layout("BF16_R16", 230, 2, (Field("pair", 4, 4),), _bf16, rows=16),
)
