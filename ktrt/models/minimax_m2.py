"""MiniMax-M2: sigmoid routing, and one norm over all heads' queries and one over their keys."""

from typing import Any

from ktrt.models.blocks import Attention, Moe, sigmoid_router
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names


def build(config: Config) -> Decoder:
    config.aside().per_layer("attn_type_list", [1], lambda _: 1)  # 0 is lightning attention.

    def layer(names: Names, index: int) -> Layer:
        attention = Attention(config, names.within("attention", "self_attn"), norm="all")
        own = names.within("experts", "block_sparse_moe", "mlp")
        experts = Moe(config, own, config.size("intermediate_size"), sigmoid_router(config, own))
        return transformer_layer(config, names, attention, experts)

    return Decoder(config, layer)


def respell(config: Config) -> dict[str, Any]:
    if config.has("partial_rotary_factor") or not config.has("rotary_dim"):
        return {}
    return {"partial_rotary_factor": config.size("rotary_dim") / config.size("head_dim")}


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    keys.choice("expert_gating_func", 2, 0)  # Sigmoid, or not set.
    half = Omitted("rope.dimension_count", 0.5, "MiniMax-M2")
    return {} if keys.has(half.key) else {"rope_parameters": {"partial_rotary_factor": half}}


_DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "max_position_embeddings": 196608,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "head_dim": 128,
    "rope_theta": 5e6,
}
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}
FAMILY = Family(
    build,
    "minimax-m2",
    from_gguf,
    defaults=_DEFAULTS,
    fixed=_FIXED,
    respell=respell,
    partial_rope=True,
)
