"""The IQ*_KT types, in which a code seeds a generator of four or eight weights."""

from functools import cache

import numpy as np

from ktconvert.sources.gguf.ik.codes import centred, join, scaled, unpack, widen
from ktconvert.sources.gguf.ik.layout import Field, Fields, Layout
from ktconvert.sources.gguf.ik.nonlinear import LEVELS_4

_MULTIPLIER, _FIRST_SEED = 0xCBAC1FED, 4096
# ik_llama.cpp's matrix kernels apply these gains, so they are part of the model that it runs.
# Its dequantizer leaves them out.
_IQ2_GAIN, _IQ3_GAIN = np.float32(1.05), np.float32(1.01)


@cache
def _sequences(length: int) -> np.ndarray:
    """Gives int8 [code, length]. A weight sums the low six bits of each byte of the state."""
    state = np.arange(_FIRST_SEED, _FIRST_SEED + (1 << 16), dtype=np.uint32)
    table = np.empty((len(state), length), np.int8)
    for step in range(length):
        state *= np.uint32(_MULTIPLIER)
        table[:, step] = (state.view(np.uint8) & 63).reshape(-1, 4).sum(1, np.int16) - 126
    return table


def _iq1_kt(block: Fields) -> np.ndarray:
    top = unpack(block["sub"], 1).reshape(-1, 8, 8)[..., 4:].reshape(-1, 32)
    codes = widen(block["low"], join(unpack(block["high"], 4, 16), top, 4))
    scales = block["scale"] * LEVELS_4.values.take(block["sub"] & 15)
    return scaled(_sequences(8).take(codes, axis=0), scales)


def _iq2_kt(block: Fields) -> np.ndarray:
    scales = block["scale"] * _IQ2_GAIN * LEVELS_4.values.take(unpack(block["sub"], 4, 4))
    return scaled(_sequences(8).take(block["codes"].view("<u2"), axis=0), scales)


def _iq3_kt(block: Fields) -> np.ndarray:
    magnitudes = np.abs(_sequences(8).take(block["codes"].view("<u2"), axis=0))
    signs = 1 - 2 * unpack(block["signs"], 1, 32).view(np.int8)
    scales = block["scale"] * _IQ3_GAIN * unpack(block["sub"], 4, 4)
    return scaled(magnitudes.reshape(signs.shape) * signs, scales)


def _iq4_kt(block: Fields) -> np.ndarray:
    """A word for each 32 weights holds their codes' top bit, a subscale, and 3 bits of each."""
    words = block["words"].view("<u4")
    upper = np.empty((*words.shape, 8), np.uint8)
    for place in range(8):
        upper[..., place] = words >> 8 + 3 * place & 7 | (words & 1) << 3
    codes = widen(block["low"], join(unpack(block["high"], 4, 32), upper.reshape(-1, 64), 4))
    scales = block["scale"] * centred(words >> 1 & 127, 64)
    return scaled(_sequences(4).take(codes, axis=0), scales)


_IQ1_KT = (Field("sub", 8), Field("low", 32), Field("high", 16))
_IQ2_KT = (Field("sub", 4), Field("codes", 64))
_IQ4_KT = (Field("words", 32), Field("low", 64), Field("high", 32))

LAYOUTS = (
    Layout("IQ1_KT", 158, 256, _IQ1_KT, _iq1_kt, "<f4"),
    Layout("IQ2_KT", 153, 256, _IQ2_KT, _iq2_kt, "<f4"),
    Layout("IQ3_KT", 154, 256, (*_IQ2_KT, Field("signs", 32)), _iq3_kt, "<f4"),
    Layout("IQ4_KT", 155, 256, _IQ4_KT, _iq4_kt, "<f4"),
)
