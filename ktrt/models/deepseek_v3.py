"""DeepSeek-V3 and R1, and Kimi-K2: MLA, sigmoid routing, shared experts, leading dense layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ktrt.models.blocks import Block, LatentAttention, Mlp, Moe, sigmoid_router
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.mtp import NEXTN
from ktrt.models.names import Names
from ktrt.ops import SILU, Activation

DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


@dataclass(frozen=True)
class Published:
    """A released model's settings, for the GGUFs of converters that did not write them."""

    name: str | None  # None where llama.cpp assumes the same.
    groups: int | None = None
    kept_groups: int | None = None
    scale: float | None = None
    normalize: bool = True
    theta: float | None = None
    beta_fast: float | None = None


_DEEPSEEK = Published("DeepSeek-V3", 8, 4, 2.5, theta=1e4)
_KIMI = Published("Kimi-K2", 1, 1, 2.827, theta=5e4, beta_fast=1.0)
_UNKNOWN = Published(None, normalize=False)  # llama.cpp's converter writes only a true.
_UNSCALED_CONTEXT = 8192  # Past this, both of the published ones have YaRN.


def layers(
    config: Config, attention: Callable[[Names, int], Block], activation: Activation = SILU
) -> Callable[[Names, int], Layer]:
    """DeepSeek's layers around any attention."""
    config.require("moe_layer_freq", 1)
    dense = config.aside().size("first_k_dense_replace", least=0)
    routed = [*config.routed_layers(lambda index: index >= dense), True]  # The last is for MTP.

    def layer(names: Names, index: int) -> Layer:
        mixer = attention(names.within("attention", "self_attn"), index)
        if not routed[index]:
            mlp = Mlp(
                config,
                names.within("mlp", "mlp", "block_sparse_moe"),
                config.size("intermediate_size"),
                activation=activation,
            )
            return transformer_layer(config, names, mixer, mlp)
        own, width = (
            names.within("experts", "mlp", "block_sparse_moe"),
            config.size("moe_intermediate_size"),
        )
        shared = None
        if count := config.size("n_shared_experts", 1, limit=64, least=0):
            shared_names = own.within("shared", "shared_experts")
            shared = Mlp(
                config, shared_names, count * width, gguf_suffix="_shexp", activation=activation
            )
        experts = Moe(
            config, own, width, sigmoid_router(config, own), shared, activation=activation
        )
        return transformer_layer(config, names, mixer, experts)

    return layer


def decoder(config: Config, attention: Callable[[Names, int], Block]) -> Decoder:
    return Decoder(config, layers(config, attention), mtp_names=NEXTN)


def build(config: Config) -> Decoder:
    return decoder(config, lambda names, _: LatentAttention(config, names))


def _recognize(keys: GgufKeys) -> Published:
    experts = keys.count("expert_count"), keys.count("expert_used_count")
    tokenizer = str(keys.metadata.get("tokenizer.ggml.pre"))
    if tokenizer == "kimi-k2" or experts == (384, 8):
        later = re.search(r"(?i)K2\.\d", str(keys.metadata.get("general.name")))
        return replace(_KIMI, name="Kimi-K2.5", beta_fast=32.0) if later else _KIMI
    if tokenizer == "deepseek-v3" or (experts == (256, 8) and keys.has("rope.scaling.factor")):
        return _DEEPSEEK
    return _UNKNOWN


def experts_from_gguf(keys: GgufKeys, model: Published) -> dict[str, Any]:
    # Sigmoid, or not set. Then only the router's bias tells it from DeepSeek-V2's softmax.
    if not keys.choice("expert_gating_func", 0, 2) and not keys.width("exp_probs_b.bias"):
        raise keys.error(
            "it has no expert_gating_func and no exp_probs_b.bias, so it routes as DeepSeek-V2 "
            "does, which is not implemented"
        )

    count, kept = keys.count("expert_group_count"), keys.count("expert_group_used_count")
    # Where the file has one of the two, only a 1 tells the other.
    usual = (1 if count == 1 else None,) * 2 if count or kept else (model.groups, model.kept_groups)
    name = model.name if usual[0] != 1 else None
    dense = keys.layers_with("ffn_gate_inp.weight").count(False)
    shared = keys.width("ffn_down_shexp.weight") // max(1, keys.width("ffn_down_exps.weight"))
    scale = keys.number("expert_weights_scale", 0, allow_zero=True)
    return {
        "first_k_dense_replace": keys.size("leading_dense_block_count", dense, least=0),
        "n_shared_experts": keys.size("expert_shared_count", shared, least=0),
        "n_group": count or Omitted("expert_group_count", usual[0], name),
        "topk_group": kept or Omitted("expert_group_used_count", usual[1], name),
        "norm_topk_prob": keys.optional(
            keys.flag, "expert_weights_norm", model.normalize, model.name
        ),
        "routed_scaling_factor": scale or Omitted("expert_weights_scale", model.scale, model.name),
    }


def from_gguf(keys: GgufKeys, model: Published | None = None) -> dict[str, Any]:
    model = model or _recognize(keys)
    # Files from before llama.cpp split kv_b give a head's true sizes under the plain keys.
    key, value = (
        keys.size(f"attention.{name}_length_mla", keys.size(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    rope_dim = keys.size("rope.dimension_count")
    rope = {
        "rope_theta": keys.optional(keys.number, "rope.freq_base", model.theta, model.name),
        "partial_rotary_factor": 1.0,
    }
    if keys.has(logarithm := "rope.scaling.yarn_log_multiplier"):
        mscale = round(10 * keys.number(logarithm, allow_zero=True), 6)
        rope |= {"mscale_all_dim": mscale, "mscale": Omitted("mscale", mscale)}
    stretched = keys.size("context_length", limit=MAX_CONTEXT) > _UNSCALED_CONTEXT
    if model.name and stretched and not keys.has("rope.scaling.type"):
        rope["rope_type"] = Omitted("rope.scaling.type")
    if model.name and keys.given.get("rope.scaling.type") == "yarn":
        rope.setdefault("mscale_all_dim", Omitted(logarithm, 1.0, model.name))
        rope.setdefault("mscale", Omitted("mscale", 1.0))
        if model.beta_fast:
            fast = "rope.scaling.yarn_beta_fast"
            rope["beta_fast"] = keys.optional(keys.number, fast, model.beta_fast, model.name)
    return experts_from_gguf(keys, model) | {
        "q_lora_rank": keys.count("attention.q_lora_rank") or keys.width("attn_q_a_norm.weight"),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value,
        "attention_bias": False,
        "rope_parameters": rope,
    }


FAMILY = Family(build, "deepseek2", from_gguf, defaults=DEFAULTS)
