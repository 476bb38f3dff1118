"""The layout of vLLM's and SGLang's Marlin kernels. Outputs run along the last axis here.

With K inputs and N outputs, weight[k, n] = (codes[k, n] − 2^(bits − 1)) × scales[k / group, n].
"""

import functools
from collections.abc import Mapping

import numpy as np

from ktformats.container import Array
from ktformats.errors import InputError
from ktformats.sizes import MARLIN_INPUTS, MARLIN_OUTPUTS, round_up

_BLOCK_INPUTS = 16
_BLOCK_CODES = _BLOCK_INPUTS * MARLIN_OUTPUTS


def pack(codes: np.ndarray, scales: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Turns unsigned codes [K, N] and scales [groups, N] into int32 words [K/16, N·bits/2] and
    scales in Marlin's order. Both may lead with an axis of experts."""
    codes, scales = np.asarray(codes), np.asarray(scales)
    _require_bits(bits)
    if codes.ndim < 2 or not codes.size or codes.dtype.kind not in "iu":
        raise InputError("Marlin's codes must be an array of integers, [inputs, outputs].")
    *stack, inputs, outputs = codes.shape
    if inputs % _BLOCK_INPUTS or outputs % MARLIN_OUTPUTS:
        raise InputError(
            f"Marlin cannot hold {inputs} inputs by {outputs} outputs. "
            f"Pad them to multiples of {MARLIN_INPUTS} and {MARLIN_OUTPUTS}."
        )
    groups = scales.shape[-2] if scales.ndim == codes.ndim else 0
    if not groups or inputs % groups or scales.shape != (*stack, groups, outputs):
        raise InputError(
            f"Scales {list(scales.shape)} do not fit codes {list(codes.shape)}. "
            "Give one row of scales for each group of inputs."
        )
    if codes.min() < 0 or codes.max() >> bits:
        raise InputError(f"{bits}-bit codes must be in 0..{(1 << bits) - 1}. Add the offset.")
    return _words(codes.astype(np.uint8).swapaxes(-1, -2), bits), reorder_scales(scales)


def unpack(words: np.ndarray, scales: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `pack`; the codes are uint8."""
    _require_bits(bits)
    return _codes(words, bits).swapaxes(-1, -2), reorder_scales(scales)


def stack_experts(
    gate: Mapping[str, np.ndarray], up: Mapping[str, np.ndarray], down: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """vLLM's fused experts, from the `words` and `scales` of three stacks. In w13, up's outputs
    follow gate's padded ones."""
    return {
        "w13": np.concatenate([gate["words"], up["words"]], axis=-1),
        "w13_scales": np.concatenate([gate["scales"], up["scales"]], axis=-1),
        "w2": down["words"],
        "w2_scales": down["scales"],
    }


def padded_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The outputs and inputs that a matrix's words hold."""
    return round_up(shape[-2], MARLIN_OUTPUTS), round_up(shape[-1], MARLIN_INPUTS)


def words_part(experts: int, shape: tuple[int, ...], bits: int) -> Array:
    outputs, inputs = padded_shape(shape)
    return Array("I32", (experts, inputs // _BLOCK_INPUTS, outputs * bits // 2))


def runs(part: Array, shape: tuple[int, ...], first_row: int, nbytes: int) -> list[tuple[int, int]]:
    """Where some rows go within one expert's words or scales, of which they are columns."""
    room, lines, outputs = part.nbytes // part.shape[0], part.shape[1], padded_shape(shape)[0]
    if nbytes >= room:
        return [(first_row * room // outputs, nbytes)]
    skipped = first_row * (room // lines) // outputs
    return [(line + skipped, nbytes // lines) for line in range(0, room, room // lines)]


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Takes uint8 [rows, inputs], and pads it with weights of zero."""
    (rows, inputs), (height, width) = codes.shape, padded_shape(codes.shape)
    padding = (0, height - rows), (0, width - inputs)
    return _words(np.pad(codes, padding, constant_values=1 << bits - 1), bits)


def unpack_words(words: np.ndarray, bits: int, rows: slice) -> np.ndarray:
    """Returns uint8 [rows, padded inputs] of one matrix."""
    run = words[:, rows.start * bits // 2 : round_up(rows.stop, MARLIN_OUTPUTS) * bits // 2]
    return _codes(run, bits)[: rows.stop - rows.start]


def _require_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise InputError(f"Marlin holds codes of 4 or 8 bits, not {bits}.")


@functools.cache
def _places(bits: int) -> np.ndarray:
    """Where each code of a block, [64 outputs, 16 inputs], goes among the block's bytes. With 4
    bits, all the low nibbles are counted before the high ones."""
    n, k = np.indices((MARLIN_OUTPUTS, _BLOCK_INPUTS)).reshape(2, -1)
    word = 4 * (4 * (n % 8) + k % 8 // 2) + n // 16
    upper_output, upper_input, odd = n % 16 // 8, k // 8, k % 2
    if bits == 4:
        return _BLOCK_CODES // 2 * upper_input + 4 * word + 2 * odd + upper_output
    return 8 * word + 4 * upper_output + 2 * odd + upper_input


def _words(rows: np.ndarray, bits: int) -> np.ndarray:
    """Takes [..., outputs, inputs]. Sixteen inputs move as one item."""
    runs = np.ascontiguousarray(rows).view(f"V{_BLOCK_INPUTS}").swapaxes(-1, -2)
    blocks = np.ascontiguousarray(runs).view(np.uint8).reshape(-1, _BLOCK_CODES)
    placed: np.ndarray = blocks.take(np.argsort(_places(bits)), axis=1, mode="wrap")
    if bits == 4:
        placed = placed[:, : _BLOCK_CODES // 2] | placed[:, _BLOCK_CODES // 2 :] << 4
    return placed.view("<i4").reshape(*runs.shape[:-1], -1)


def _codes(words: np.ndarray, bits: int) -> np.ndarray:
    placed: np.ndarray = (
        np.ascontiguousarray(words).view(np.uint8).reshape(-1, _BLOCK_CODES * bits // 8)
    )
    if bits == 4:
        placed = np.hstack([placed & 15, placed >> 4])
    blocks = placed.take(_places(bits), axis=1, mode="wrap")
    runs = blocks.view(f"V{_BLOCK_INPUTS}").reshape(*words.shape[:-1], -1)
    return np.ascontiguousarray(runs.swapaxes(-1, -2)).view(np.uint8)


def reorder_scales(scales: np.ndarray) -> np.ndarray:
    """Permutes scales to or from Marlin's order, which differs for a lone row of them."""
    runs = (8, 8, 1) if scales.shape[-2] > 1 else (4, 4, 2)
    return scales.reshape(*scales.shape[:-1], -1, *runs).swapaxes(-2, -3).reshape(scales.shape)
