"""mHC's Sinkhorn rounds. In torch they would be a hundred launches for each sublayer."""

import triton
import triton.language as tl
from torch import Tensor

from ktrt.backends.gpu.kernels.launch import power_of_two


@triton.jit
def _sinkhorn_kernel(
    logits, out, eps, ROUNDS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (i < SIZE) & (j < SIZE)
    at = tl.program_id(0).to(tl.int64) * (SIZE * SIZE) + i * SIZE + j
    given = tl.load(logits + at, inside, -1e30)
    shares = tl.exp(given - tl.max(given, 1)[:, None])
    matrix = tl.where(inside, shares / tl.sum(shares, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(out + at, matrix, inside)


def sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    out, size = logits.new_empty(logits.shape), logits.shape[1]
    _sinkhorn_kernel[(len(out),)](
        logits.contiguous(),
        out,
        eps,
        ROUNDS=rounds,
        SIZE=size,
        BLOCK=power_of_two(size),
        num_warps=1,
    )
    return out
