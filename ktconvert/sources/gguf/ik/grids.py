"""The types with interleaved rows whose codes choose points of llama.cpp's grids."""

from functools import cache

import numpy as np
from gguf import quants

from ktconvert.sources.gguf.ik.codes import scaled, unpack, widen
from ktconvert.sources.gguf.ik.layout import F16_SCALE, Field, Fields, Layout


@cache
def _grid(name: str) -> np.ndarray:
    """Gives int8 [points, weights]."""
    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)


@cache
def _ternary_grid() -> np.ndarray:
    """Gives IQ1_S's points in eighths, moved up by one, and then again moved down by one."""
    return np.concatenate([8 * _grid("IQ1_S") + 1, 8 * _grid("IQ1_S") - 1])


def _signed(name: str, codes: np.ndarray, negative: np.ndarray, scales: np.ndarray) -> np.ndarray:
    signs = 1 - 2 * negative.view(np.int8).reshape(-1)
    return scaled(_grid(name).take(codes, axis=0).reshape(-1) * signs, scales)


def _bits(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed, bitorder="little")


def _odd(subscales: np.ndarray) -> np.ndarray:
    return 2 * subscales.astype(np.float32) + 1


def _xxs(name: str, step: float, block: Fields) -> np.ndarray:
    """A byte holds one bit of a subscale, and eight signs of even parity as a Gray code."""
    packed = block["signs"]
    subscales = unpack(np.packbits(packed & 1, bitorder="little").reshape(-1, 4), 4)
    gray = packed & 0xFE
    scales = block["scale"] * step * _odd(subscales)
    return _signed(name, block["low"], _bits(gray ^ gray >> 1), scales)


def _iq2_xxs(block: Fields) -> np.ndarray:
    return _xxs("IQ2_XXS", 1 / 8, block)


def _iq3_xxs(block: Fields) -> np.ndarray:
    return _xxs("IQ3_XXS", 1 / 4, block)


def _iq2_xs(block: Fields) -> np.ndarray:
    words = block["words"].view("<u2")
    negative = _bits((words >> 9 ^ words >> 9 << 1).astype(np.uint8))
    scales = block["scale"] / 8 * _odd(unpack(block["sub"], 4))
    return _signed("IQ2_XS", words & 511, negative, scales)


def _iq2_s(block: Fields) -> np.ndarray:
    codes = widen(block["low"], unpack(block["high"], 2))
    scales = block["scale"] / 8 * _odd(unpack(block["sub"], 4))
    return _signed("IQ2_S", codes, _bits(block["signs"]), scales)


def _iq3_s(block: Fields) -> np.ndarray:
    low = block["low"].reshape(-1, 4, 2).swapaxes(1, 2).reshape(-1)
    codes = widen(low, _bits(block["high"]))
    scales = block["scale"] * _odd(unpack(block["sub"], 4, 4))
    return _signed("IQ3_S", codes, unpack(block["signs"], 1, 4), scales)


def _iq1_s(block: Fields) -> np.ndarray:
    """A word holds three bits of each of four codes, a subscale, and which way the grid moves."""
    word = block["word"].view("<u2")
    high = np.hstack([word >> 3 * place & 7 | word >> 15 << 3 for place in range(4)])
    points = _ternary_grid().take(widen(block["low"], high), axis=0)
    return scaled(points, block["scale"] / 8 * _odd(word >> 12 & 7))


def _iq1_m(block: Fields) -> np.ndarray:
    points = _ternary_grid().take(widen(block["low"], unpack(block["high"], 4)), axis=0)
    return scaled(points, block["scale"] / 8 * unpack(block["sub"], 4))


_SIGNS, _HIGH = Field("signs", 32, 4), Field("high", 8)
_IQ1_M = (Field("low", 4), Field("high", 2), Field("sub", 1))
_IQ2_XS = (F16_SCALE, Field("words", 64, 8), Field("sub", 8))
_IQ2_S = (F16_SCALE, Field("low", 32, 4), _HIGH, _SIGNS, Field("sub", 8))
_IQ3_S = (F16_SCALE, Field("low", 64), _HIGH, _SIGNS, Field("sub", 4))

LAYOUTS = (
    Layout("IQ1_S_R4", 219, 32, (Field("low", 4), Field("word", 2, 2)), _iq1_s, "<f2", rows=4),
    Layout("IQ1_M_R4", 229, 32, _IQ1_M, _iq1_m, "<f2", rows=4),
    Layout("IQ2_XXS_R4", 216, 256, (F16_SCALE, _SIGNS, Field("low", 32, 4)), _iq2_xxs, rows=4),
    Layout("IQ2_XS_R4", 217, 256, _IQ2_XS, _iq2_xs, rows=4),
    Layout("IQ2_S_R4", 222, 256, _IQ2_S, _iq2_s, rows=4),
    Layout("IQ3_XXS_R4", 218, 256, (F16_SCALE, _SIGNS, Field("low", 64, 8)), _iq3_xxs, rows=4),
    Layout("IQ3_S_R4", 221, 256, _IQ3_S, _iq3_s, rows=4),
)
