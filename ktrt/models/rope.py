"""Rotary frequencies from a config."""

import numpy as np

from ktrt.models.config import Config
from ktrt.ops import Rope


def read_rope(config: Config, head_dim: int) -> Rope:
    if head_dim % 2:
        raise config.error(f"head_dim must be even, and is {head_dim}")
    rope = config.rope()
    rope.choice("partial_rotary_factor", 1.0)
    frequencies = rope.number("rope_theta", 10000.0) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.choice("rope_type", "default", "linear", "llama3")
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        # Slow waves are stretched, fast ones kept, and those between are blended.
        turns = frequencies * rope.size("original_max_position_embeddings") / (2 * np.pi)
        bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
        frequencies *= np.interp(turns, bounds, [1 / rope.number("factor"), 1])
    return Rope(tuple(frequencies.astype(np.float32).tolist()))
