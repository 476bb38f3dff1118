"""From config.json as people write it to the one spelling that families and packs use."""

import math
from typing import Any

from ktrt.models.config import MAX_CONTEXT, Config

CONTEXT = "model_max_length"  # vLLM's key for a context that is not max_position_embeddings.

_SHARED_BY_ROPES = ("rope_theta", "partial_rotary_factor")
_TRAINED = "original_max_position_embeddings"
# To transformers, a null in these is not the family's default.
_NULLS = {"norm_topk_prob": False, "rope_interleave": False, "q_lora_rank": 0}
_NULLS |= {"n_shared_experts": 0, "sliding_window": 0, "linear_lower_bound": 0}


def normalized(config: Config) -> dict[str, Any]:
    values = config.given
    values |= {key: meant for key, meant in _NULLS.items() if values.get(key, meant) is None}
    if values.get("num_key_value_heads", 0) is None:
        values["num_key_value_heads"] = config.size("num_attention_heads")
    if isinstance(values.get("vision_config"), dict):
        vision = config.section("vision_config")
        values["vision_config"] = vision.given | {"rope_parameters": _rope(vision)}
    values["rope_parameters"] = _rope(config)
    values.pop("rope_scaling", None)
    return values | {CONTEXT: _context(config.like(values))}


def overridden(config: Config) -> list[str]:
    """Gives notes on what a `rope_scaling` displaces from a `rope_parameters` beside it."""
    rope, displaced = _rope(config), config.section("rope_parameters").given
    used = {"rope_theta": 10000.0, "partial_rotary_factor": 1.0} | rope
    return [
        f"rope_scaling replaces all of rope_parameters, as in transformers, so {key} is "
        f"{used[key]} and not {displaced[key]}. To keep it, add it to rope_scaling."
        for key in _SHARED_BY_ROPES
        if displaced.get(key) not in (None, used[key])
    ]


def rope_key(config: Config) -> str:
    return "rope_scaling" if config.given.get("rope_scaling") else "rope_parameters"


def _rope(config: Config) -> dict[str, Any]:
    """Reads RoPE's settings with the precedence of transformers."""
    key = rope_key(config)
    section = config.section(key)
    rope = {name: value for name, value in section.given.items() if value is not None}
    for name, value in rope.items():
        if isinstance(value, dict):
            raise config.error(f"{key}.{name} is not implemented: all layers have the same RoPE")
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if rope.pop("type", kind) not in (kind, "mrope"):
        raise config.error(f"{key}.type and {key}.rope_type differ. Remove the wrong one")
    for name, neutral in (("extrapolation_factor", 1), ("rope_dim", None), ("use_fope", False)):
        section.require(name, neutral)
    outer = {name: config.number(name) for name in _SHARED_BY_ROPES if config.has(name)}
    if kind in ("llama3", "yarn"):
        longest = config.size("max_position_embeddings", 2048, MAX_CONTEXT)
        rope[_TRAINED] = config.size(
            _TRAINED, section.size(_TRAINED, longest, MAX_CONTEXT), MAX_CONTEXT
        )
    if kind == "yarn":
        rope.setdefault("factor", longest / rope[_TRAINED])
        rope["truncate"] = section.given.get("truncate", True) or False
        rope = {k: v for k, v in rope.items() if v or k not in ("beta_fast", "beta_slow")}
    if kind == "default":
        rope.pop("factor", None)
    return outer | rope


def _context(config: Config) -> int:
    """Users add RoPE scaling to lengthen it, and leave max_position_embeddings as it is."""
    rope = config.section("rope_parameters")
    longest = stretched = config.size("max_position_embeddings", limit=MAX_CONTEXT)
    if (kind := rope.given["rope_type"]) in ("linear", "yarn"):
        trained = rope.given[_TRAINED] if kind == "yarn" else longest
        stretched = min(math.floor(trained * rope.number("factor")), MAX_CONTEXT)
    return config.size(CONTEXT, max(longest, stretched), MAX_CONTEXT)
