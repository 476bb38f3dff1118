"""Makes rows ready for a matrix: values = H (x / d), with d = max|x| / 2048 for each row.

H is the orthonormal Hadamard transform of each block, or nothing. A value is then at most
2048 √128, so float16 holds it whatever the activations are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ktrt.backends.gpu.interface import ROUNDED_PEAK, Assignment, Rounded
from ktrt.backends.gpu.kernels.launch import blocks_of, power_of_two
from ktrt.backends.gpu.matrix import Matrix

_TILE = 8192


@triton.jit(do_not_specialize=["rows"])
def _round_kernel(
    x,
    order,
    slots,
    values,
    scales,
    rows,
    INPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    FAN: tl.constexpr,
    ROTATION: tl.constexpr,
    PEAK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = (row < rows)[:, None]
    x += (row // FAN * INPUTS)[:, None]
    if order is not None and slots is not None:
        order += tl.maximum(tl.load(slots + row[:, None], live, 0), 0) * INPUTS

    peak = tl.full([ROWS], 1e-30, tl.float32)
    for first in range(0, INPUTS, WIDTH):
        k = first + tl.arange(0, WIDTH)[None, :]
        peak = tl.maximum(peak, tl.max(tl.abs(tl.load(x + k, live & (k < INPUTS), 0.0)), 1))
    tl.store(scales + row, peak / PEAK, row < rows)

    if ROTATION:
        parity = tl.arange(0, ROTATION)[:, None] & tl.arange(0, ROTATION)[None, :]
        parity ^= parity >> 4
        signs = (1 - (0x6996 >> (parity & 15) & 1) * 2).to(tl.float16)  # The parities of 0 to 15.
    for first in range(0, PADDED, WIDTH):
        k = first + tl.arange(0, WIDTH)[None, :]
        inside = live & (k < INPUTS)
        if order is not None:
            source = tl.load(order + k, inside, 0)
            part = tl.load(x + source, inside & (source >= 0) & (source < INPUTS), 0.0)
        else:
            part = tl.load(x + k, inside, 0.0)
        rounded = (part * (PEAK / peak)[:, None]).to(tl.float16)
        if ROTATION:
            rotated = tl.dot(tl.reshape(rounded, [ROWS * WIDTH // ROTATION, ROTATION]), signs)
            rounded = tl.reshape(rotated * ROTATION**-0.5, [ROWS, WIDTH]).to(tl.float16)
        tl.store(values + row[:, None] * PADDED + k, rounded, live & (k < PADDED))


def round_inputs(x: Tensor, matrix: Matrix, assignment: Assignment | None) -> Rounded:
    slots = assignment.slots if assignment and matrix.order is not None else None
    rows, padded = len(x if slots is None else slots), matrix.padded_inputs
    out = Rounded(x.new_empty(rows, padded, dtype=torch.float16), x.new_empty(rows))
    width = min(_TILE, power_of_two(padded))
    _round_kernel[(blocks_of(rows, _TILE // width),)](
        x.contiguous(),
        matrix.order,
        slots,
        *out,
        rows,
        INPUTS=matrix.inputs,
        PADDED=padded,
        FAN=rows // len(x),
        ROTATION=matrix.rotation,
        PEAK=ROUNDED_PEAK,
        ROWS=_TILE // width,
        WIDTH=width,
        num_warps=8,
        num_stages=1,
    )
    return out
