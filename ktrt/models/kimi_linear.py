"""Kimi Linear: DeepSeek-V3's experts, mostly KDA, and some MLA that rotates nothing."""

from typing import Any

from ktrt.models import deepseek_v3
from ktrt.models.blocks import Block, Kda, LatentAttention
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.deepseek_v3 import Published
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.names import Names

LINEAR = "linear_attention"
_KINDS = ["full_attention", LINEAR]


def build(config: Config) -> Decoder:
    kinds = config.per_layer("layer_types", _KINDS, lambda i: _KINDS[not i or i % 4 > 0])

    def attention(names: Names, index: int) -> Block:
        if kinds[index] == LINEAR:
            return Kda(config, names, padded_rates=True)
        return LatentAttention(config, names, rotates=False)

    return Decoder(config, deepseek_v3.layers(config, attention))


def kda_settings(config: Config) -> dict[str, Any]:
    return config.section("linear_attn_config").renamed(
        linear_head_dim="head_dim",
        linear_num_heads="num_heads",
        linear_conv_kernel_dim="short_conv_kernel_size",
    )


def respell(config: Config) -> dict[str, Any]:
    settings = kda_settings(config) | config.renamed(
        max_position_embeddings="model_max_length",
        norm_topk_prob="moe_renormalize",
        n_group="num_expert_group",
        num_experts_per_tok="num_experts_per_token",
        n_shared_experts="num_shared_experts",
    )
    if config.given.get("moe_renormalize", True) is None:  # To transformers, that is false.
        settings["norm_topk_prob"] = False
    linear = config.section("linear_attn_config")
    listed = linear.has("full_attn_layers") and linear.has("kda_layers")
    if listed and not config.has("layer_types"):
        full, numbers = linear.indices("full_attn_layers"), list(range(1, config.layer_count() + 1))
        if sorted(full + linear.indices("kda_layers")) != numbers:
            raise config.error("full_attn_layers and kda_layers must name each layer once, from 1")
        settings["layer_types"] = [_KINDS[number not in full] for number in numbers]
    return settings


def mixers_from_gguf(keys: GgufKeys, model: Published, other: str) -> dict[str, Any]:
    """The layers that are not KDA are of the `other` kind."""
    dim, rope_dim = keys.size("kda.head_dim"), keys.count("rope.dimension_count")
    unused = {"rope_theta": keys.number("rope.freq_base", 10000.0), "partial_rotary_factor": 1.0}
    kv_heads = keys.layer_counts("attention.head_count_kv")
    return deepseek_v3.experts_from_gguf(keys, model) | {
        "layer_types": [other if count else LINEAR for count in kv_heads],
        "linear_head_dim": dim,
        "linear_num_heads": keys.width("ssm_dt.bias") // dim,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "num_key_value_heads": keys.size("attention.head_count"),
        "q_lora_rank": keys.count("attention.q_lora_rank"),
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": keys.size("attention.value_length_mla"),
        "attention_bias": False,
        "rope_parameters": unused,
    }


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    settings = mixers_from_gguf(keys, Published(None, 1, 1), _KINDS[0])
    if not keys.has(key := "expert_group_count"):  # The converter does not know its spelling.
        settings["n_group"] = Omitted(key, 1)
    return settings


_DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 163840,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "num_hidden_layers": 27,
    "num_attention_heads": 32,
    "max_position_embeddings": 1048576,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "q_lora_rank": 0,
    "rms_norm_eps": 1e-5,
    "linear_head_dim": 128,
    "linear_num_heads": 32,
    "linear_conv_kernel_dim": 4,
}
_FIXED = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid"}
FAMILY = Family(build, "kimi-linear", from_gguf, defaults=_DEFAULTS, fixed=_FIXED, respell=respell)
