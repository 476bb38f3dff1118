"""A model's definition from GGUF metadata, by way of the config.json that it stands for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ktconvert.sources.gguf.cursor import damaged, shortest_decimal
from ktconvert.sources.gguf.header import Header
from ktconvert.sources.wording import listed
from ktformats.errors import InputError
from ktrt.models import FAMILIES, build_model
from ktrt.models.config import MAX_CONTEXT
from ktrt.models.decoder import Decoder
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.mtp import HAS_MTP

ROPE_FACTORS = "rope_freqs.weight"

_MAX_LIST = 4096
_STILL = 1e29  # A pair whose frequency is divided by more does not turn.
# llama.cpp takes these as one number, or as one for each layer.
_PER_LAYER = ("feed_forward_length", "head_count", "head_count_kv", "expert_used_count")
_YARN_NUMBERS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_HARMLESS = {
    # The shapes of the tensors are checked instead.
    "vocab_size",
    "attention.value_length",
    "expert_shared_feed_forward_length",
    "embedding_length_out",
    # It is of a kind of norm that these models do not have.
    "attention.layer_norm_epsilon",
    # Only notes.
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    # Text has the same position in every section. A family that takes images reads them.
    "rope.dimension_sections",
}
_VALUES_WITHOUT_EFFECT: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "expert_gating_func": (0, 1),  # Not set, or softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.section_order": ("tyxz",),
}
# Outside the architecture's own keys, llama.cpp computes differently only for these. The rest
# are notes, to which publishers add their own.
_OTHER_PREFIXES = ("prism.",)
_OTHER_FILES = {
    "adapter": "a LoRA adapter. Merge it into its model with llama-export-lora, and give that",
    "imatrix": "an importance matrix. Give the model's own GGUF",
    "mmproj": "a vision or audio projector (mmproj). Give the language model's GGUF, and for "
    "GLM-OCR this one as --mmproj",
}


def read_architecture(header: Header) -> str:
    architecture = header.get("general.architecture", str)
    kind = "mmproj" if architecture == "clip" else header.get("general.type", str)
    if kind in _OTHER_FILES:
        raise InputError(f"{header.path} is not a model but {_OTHER_FILES[kind]}.")
    if architecture is None:
        raise damaged(header.path, "it lacks general.architecture")
    known = dict.fromkeys(filter(None, (each.gguf_architecture for each in FAMILIES.values())))
    if architecture not in known:
        raise InputError(
            f"{header.path}: the architecture {architecture!r:.80} is not supported. "
            f"This version reads GGUFs of {', '.join(known)}."
        )
    return architecture


def read_model(
    header: Header, mtp: bool = True, original: Decoder | None = None
) -> tuple[str, Decoder]:
    """The family's name, and its definition for this file. `original` fills what the file omits."""
    prefix = f"{read_architecture(header)}."
    if not header.tensors:
        raise InputError(f"{header.path} holds no tensors. Give the model's own GGUF.")
    values = plain_values(header, prefix)
    family, keys, own = _choose_family(header, values, prefix)
    shared = _shared_settings(header, keys, own)
    rope = _rope(header, keys, shared["head_dim"], FAMILIES[family].defaults)
    window = 0 if "sliding_window" in own else keys.count("attention.sliding_window")
    unread = [
        f"{prefix}{key} = {value!r:.40}"
        for key, value in values.items()
        if not (key in keys.used or key in _HARMLESS)
        and value not in _VALUES_WITHOUT_EFFECT.get(key, ())
    ]
    refuse_unknown(
        header, unread + [key for key in header.metadata if key.startswith(_OTHER_PREFIXES)]
    )

    known = original.config.used if original else {}
    known_rope = known.get("rope_parameters", {})
    rope, rope_notes = _filled(header, rope | own.pop("rope_parameters", {}), known_rope)
    config, notes = _filled(header, shared | own, known)
    config["rope_parameters"] = known_rope | rope
    mark = f"blk.{config['num_hidden_layers']}.nextn.eh_proj.weight"
    model = build_model(family, config | {HAS_MTP: mtp and mark in header.tensors}, header.path)
    if 0 < window < model.context:
        refuse_unknown(header, [f"{prefix}attention.sliding_window = {window}"])
    model.notes += notes + rope_notes
    return family, model


def _filled(
    header: Header, settings: dict[str, Any], known: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Fills in omitted settings, with notes on those that were taken from a published model."""
    filled, notes = dict(settings), []
    for name, omitted in settings.items():
        if not isinstance(omitted, Omitted):
            continue
        filled[name] = known.get(name, omitted.value)
        key = f"{read_architecture(header)}.{omitted.key}"
        if filled[name] is None:
            raise InputError(
                f"{header.path} lacks {key}, which changes the model's answers. Give --config the "
                "folder or Hugging Face id of the model that it was made from."
            )
        if omitted.model and name not in known:
            notes.append(
                f"The GGUF lacks {key}, so the pack takes that of {omitted.model}. "
                "--config gives the original model's own."
            )
    return filled, notes


def plain_values(header: Header, prefix: str) -> dict[str, Any]:
    """The metadata whose keys have the prefix, by the rest of the key."""
    return {
        key.removeprefix(prefix): _plain(header, key, value)
        for key, value in header.metadata.items()
        if key.startswith(prefix)
    }


def _plain(header: Header, key: str, value: Any) -> Any:
    """Converts a metadata value to what JSON would give."""
    if not isinstance(value, list | np.ndarray):
        return value
    if len(value) > _MAX_LIST:
        raise damaged(header.path, f"{key} has {len(value):,} items")
    if isinstance(value, list):
        if not all(isinstance(item, str) for item in value):
            raise damaged(header.path, f"{key} holds arrays")
        return value
    if key.endswith(_PER_LAYER) and len(set(value.tolist())) == 1:
        return value.tolist()[0]
    return list(map(shortest_decimal, value)) if value.dtype == np.float32 else value.tolist()


def _choose_family(
    header: Header, values: dict[str, Any], prefix: str
) -> tuple[str, GgufKeys, dict[str, Any]]:
    shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
    for name, family in FAMILIES.items():
        if f"{family.gguf_architecture}." == prefix:
            keys = GgufKeys(values, header.path, prefix, header.metadata, shapes)
            if (own := family.from_gguf(keys)) is not None:
                return name, keys, own
    raise InputError(
        f"{header.path}: this kind of {prefix[:-1]} model is not supported. "
        f"This version runs {', '.join(FAMILIES)}."
    )


def _shared_settings(header: Header, keys: GgufKeys, own: Mapping[str, Any]) -> dict[str, Any]:
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise InputError(f"{header.path} lacks the tensor token_embd.weight. Give a whole model.")
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    layers, routed = keys.layer_count(), keys.width("ffn_gate_inp.weight")
    expert_width = keys.width("ffn_down_exps.weight")
    sizes: dict[str, Any] = {
        "intermediate_size": keys.count("feed_forward_length")
        or keys.width("ffn_down.weight")
        or expert_width,
        "moe_intermediate_size": keys.count("expert_feed_forward_length") or expert_width,
    }
    for name, key in (("num_local_experts", "count"), ("num_experts_per_tok", "used_count")):
        sizes[name] = keys.count(f"expert_{key}") or (routed and Omitted(f"expert_{key}"))
    return {name: size for name, size in sizes.items() if size} | {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": keys.size("block_count") - layers,
        "num_key_value_heads": own.get("num_key_value_heads")
        or keys.count("attention.head_count_kv")
        or Omitted("attention.head_count_kv", heads),
        "rms_norm_eps": keys.optional(keys.number, "attention.layer_norm_rms_epsilon"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "head_dim": keys.size("attention.key_length", hidden // heads),
        "max_position_embeddings": keys.size("context_length", limit=MAX_CONTEXT),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "use_qk_norm": any(name.endswith(".attn_q_norm.weight") for name in header.tensors),
        "attention_bias": any(
            ".attn_" in name and name.endswith(".bias") for name in header.tensors
        ),
    }


def _rope(
    header: Header, keys: GgufKeys, head_dim: int, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The RoPE parameters that the file states, and those that no model can do without."""
    rope = _scaling(keys)
    theta, share = defaults.get("rope_theta"), defaults.get("partial_rotary_factor")
    published = "this family's published models"
    rope["rope_theta"] = keys.optional(keys.number, "rope.freq_base", theta, published)
    rope["partial_rotary_factor"] = keys.optional(
        lambda key: keys.count(key) / head_dim,
        "rope.dimension_count",
        share or 1.0,
        published if share else None,
    )
    if factors := header.tensors.get(ROPE_FACTORS):
        turned = keys.size("rope.dimension_count", head_dim)
        if (kind := rope.get("rope_type", "default")) != "default":
            refuse_unknown(header, [f"{ROPE_FACTORS} together with {kind} RoPE scaling"])
        if factors.shape != (turned // 2,) or turned > _MAX_LIST:
            cause = f"{ROPE_FACTORS} is {list(factors.shape)} where RoPE turns {turned} dimensions"
            raise damaged(header.path, cause)
        with np.errstate(all="ignore"):
            divisors = list(map(shortest_decimal, factors.read(0, 1)[0]))
        turning = divisors.count(1)
        if 0 < turning < len(divisors) and all(each > _STILL for each in divisors[turning:]):
            return rope | {
                "rope_type": "proportional",
                "partial_rotary_factor": turning / len(divisors),
            }
        rope |= {"rope_type": "factors", "factors": divisors}
    return rope


def _scaling(keys: GgufKeys) -> dict[str, Any]:
    older = keys.has("rope.scale_linear") and not keys.has("rope.scaling.factor")
    factor_key = "rope.scale_linear" if older else "rope.scaling.factor"
    if not (keys.has("rope.scaling.type") or keys.has(factor_key)):
        return {}
    kind = keys.choice("rope.scaling.type", "linear", "yarn", "none")
    factor = keys.optional(lambda key: keys.number(key, allow_zero=True) or 1.0, factor_key)
    if kind == "none" or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    rope = {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return rope
    rope |= {name: keys.number(key) for name, key in _YARN_NUMBERS.items() if keys.has(key)}
    if keys.has(key := "rope.scaling.yarn_truncate"):
        rope["truncate"] = keys.flag(key)
    rope["original_max_position_embeddings"] = keys.optional(
        lambda key: keys.size(key, limit=MAX_CONTEXT), "rope.scaling.original_context_length"
    )
    # The converter also writes a config's attn_factor here, which no loader reads. Where that is
    # given, as in DeepSeek-R1-0528-Qwen3-8B, it is the inverse of YaRN's own factor.
    own = 1 + 0.1 * math.log(max(1, keys.used.get(factor_key, 1)))
    if own > 1 and math.isclose(rope.get("attention_factor", 0) * own, 1, rel_tol=1e-5):
        del rope["attention_factor"]
    return rope


def refuse_unknown(header: Header, unknown: list[str]) -> None:
    if unknown:
        raise InputError(
            f"{header.path} sets {listed(unknown)}, which this version does not implement and "
            "which may change the model's answers. Upgrade ktrt, or give the model's safetensors."
        )
