"""Rotary frequencies from a config."""

import math

import numpy as np

from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.ops import AXES, Rope


def read_rope(config: Config, head_dim: int, mrope: bool = False, theta: float = 0) -> Rope:
    """If `mrope`, runs of the frequencies follow a token's time, row and column (M-RoPE)."""
    rope = config.rope()
    share = rope.number("partial_rotary_factor", 1.0)
    kind = rope.choice(
        "rope_type", "default", "linear", "llama3", "yarn", "factors", "proportional"
    )
    rotary_dim = head_dim if kind == "proportional" else int(head_dim * share + 1e-6)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise config.error(
            f"RoPE must rotate an even part of a head, not {rotary_dim} of {head_dim}"
        )
    theta = theta or rope.number("rope_theta", 10000.0)
    frequencies, scale = theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim), 1.0
    if kind == "proportional":  # The pairs span the whole head, and only the first ones turn.
        frequencies /= rope.number("factor", 1.0)
        frequencies[int(head_dim * share / 2 + 1e-6) :] = 0
    elif kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "factors":  # How a GGUF holds llama3.
        frequencies /= rope.numbers("factors", len(frequencies))
    elif kind == "llama3":
        # Slow waves are stretched, fast ones kept, and those between are blended.
        trained = rope.size("original_max_position_embeddings", limit=MAX_CONTEXT)
        rotations = frequencies * trained / (2 * np.pi)
        bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
        frequencies *= np.interp(rotations, bounds, [1 / rope.number("factor"), 1])
    elif kind == "yarn":
        frequencies *= _yarn_factors(config, rope, theta, rotary_dim)
        scale = _yarn_scale(rope)
    axes: list[int] = []
    if mrope:
        rope.require("mrope_interleaved", False)
        sections = rope.indices("mrope_section")
        if len(sections) != AXES or sum(sections) != len(frequencies):
            raise config.error(f"mrope_section must be {AXES} counts that sum to {rotary_dim // 2}")
        axes = np.repeat(range(AXES), sections).tolist()
    return Rope(tuple(frequencies.astype(np.float32).tolist()), scale, tuple(axes))


def plain_rope(theta: float, rotary_dim: int) -> Rope:
    frequencies = theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    return Rope(tuple(frequencies.astype(np.float32).tolist()))


def yarn_softmax_scale(config: Config) -> float:
    """DeepSeek multiplies all of its attention scores by this, with RoPE or without."""
    rope = config.rope()
    if not (rope.has("factor") and rope.has("mscale_all_dim")):
        return 1.0
    return _yarn_mscale(rope, rope.number("mscale_all_dim", allow_zero=True)) ** 2


def _yarn_factors(config: Config, rope: Config, theta: float, rotary_dim: int) -> np.ndarray:
    """They blend as llama3's do, but by the pair's number."""
    if theta <= 1:
        raise config.error("YaRN needs a rope_theta above 1")
    trained = rope.size("original_max_position_embeddings", limit=MAX_CONTEXT)
    first, last = (
        rotary_dim / 2 * math.log(trained / (2 * math.pi * rotations), theta)
        for rotations in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    stretched = ((np.arange(rotary_dim // 2) - first) / (last - first or 0.001)).clip(0, 1)
    return 1 - stretched + stretched / rope.number("factor")


def _yarn_scale(rope: Config) -> float:
    if rope.has("attention_factor"):
        return rope.number("attention_factor")
    own, shared = (rope.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))
    if own and shared:
        return _yarn_mscale(rope, own) / _yarn_mscale(rope, shared)
    return _yarn_mscale(rope, 1)


def _yarn_mscale(rope: Config, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(1, rope.number("factor")))
