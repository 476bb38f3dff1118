"""numpy has no bfloat16, so its bits travel as uint16."""

import numpy as np


def widen_bf16(bits: np.ndarray) -> np.ndarray:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def round_to_bf16(weights: np.ndarray) -> np.ndarray:
    bits = weights.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # Ties go to even.
