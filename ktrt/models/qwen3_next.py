"""Qwen3-Next and Qwen3.5 MoE: mostly DeltaNet, gated attention, and a gated shared expert."""

import functools
from typing import Any

from ktrt.models import qwen3_moe
from ktrt.models.blocks import Attention, Block, DeltaNet, Mlp, Moe, softmax_router
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.mtp import QWEN
from ktrt.models.names import Names

_KINDS = ["full_attention", "linear_attention"]


def experts(config: Config, names: Names) -> Moe:
    hidden, width = config.size("hidden_size"), config.size("shared_expert_intermediate_size")
    shared = Mlp(config, names.within("shared", "shared_expert"), width, gguf_suffix="_shexp")
    in_gguf = "ffn_gate_inp_shexp.weight"
    gate = names.weight(
        "shared_gate", (1, hidden), "float", "shared_expert_gate.weight", gguf=[in_gguf]
    )
    router = softmax_router(config, names, config.flag("norm_topk_prob", True))
    return Moe(config, names, config.size("moe_intermediate_size"), router, shared, gate)


def build(config: Config, gguf_tiles: bool = False) -> Decoder:
    config.require("attn_output_gate", True)
    every = config.aside().size("full_attention_interval", 4)
    kinds = config.per_layer("layer_types", _KINDS, lambda i: _KINDS[bool((i + 1) % every)])
    kinds = [*kinds, "full_attention"]  # The last of each is for MTP.
    routed = [*qwen3_moe.routed_layers(config), True]

    def layer(names: Names, index: int) -> Layer:
        mixer: Block
        if kinds[index] == "linear_attention":
            mixer = DeltaNet(config, names.within("attention", "linear_attn"), gguf_tiles)
        else:
            mixer = Attention(
                config, names.within("attention", "self_attn"), norm="head", gated=True
            )
        mlp: Block
        if routed[index]:
            mlp = experts(config, names.within("experts", "mlp"))
        else:
            mlp = Mlp(config, names.within("mlp", "mlp"), config.size("intermediate_size"))
        return transformer_layer(config, names, mixer, mlp)

    return Decoder(config, layer, norms_less_one=True, mtp_names=QWEN)


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    heads, recurrent = keys.size("ssm.time_step_rank"), keys.layers_with("ssm_a")
    keys.count("full_attention_interval")  # The tensors tell, and older files have neither key.
    if keys.has("attention.recurrent_layers"):
        recurrent = keys.layer_flags("attention.recurrent_layers")
    shared = keys.count("expert_shared_feed_forward_length") or keys.width("ffn_down_shexp.weight")
    return qwen3_moe.from_gguf(keys) | {
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "shared_expert_intermediate_size": shared,
        "layer_types": [_KINDS[each] for each in recurrent],
    }


_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
DEFAULTS_3_5 = _DEFAULTS | {
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
FAMILY = Family(build, "qwen3next", from_gguf, defaults=_DEFAULTS, partial_rope=True)
# Its M-RoPE gives text the same position on every axis, and is then plain RoPE.
QWEN3_5 = Family(
    functools.partial(build, gguf_tiles=True),
    "qwen35moe",
    from_gguf,
    defaults=DEFAULTS_3_5,
    fixed={"norm_topk_prob": True},
    partial_rope=True,
)
