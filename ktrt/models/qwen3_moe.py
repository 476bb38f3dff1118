"""Qwen3-235B-A22B, Qwen3-30B-A3B and Qwen3-Coder: Qwen3 with routed experts."""

from typing import Any

from ktrt.models.blocks import Attention, Mlp, Moe, softmax_router
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names
from ktrt.models.window import layer_windows


def routed_layers(config: Config) -> list[bool]:
    aside = config.aside()
    dense, step = aside.indices("mlp_only_layers"), aside.size("decoder_sparse_step", 1)
    return config.routed_layers(lambda index: index not in dense and (index + 1) % step == 0)


def build(config: Config) -> Decoder:
    windows = layer_windows(config, "use_sliding_window")
    routed = routed_layers(config)

    def layer(names: Names, index: int) -> Layer:
        attention = Attention(
            config, names.within("attention", "self_attn"), norm="head", window=windows[index]
        )
        if not routed[index]:
            mlp = Mlp(config, names.within("mlp", "mlp"), config.size("intermediate_size"))
            return transformer_layer(config, names, attention, mlp)
        own = names.within("experts", "mlp")
        router = softmax_router(config, own, config.flag("norm_topk_prob", False))
        experts = Moe(config, own, config.size("moe_intermediate_size"), router)
        return transformer_layer(config, names, attention, experts)

    return Decoder(config, layer)


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    routed = keys.layers_with("ffn_gate_inp.weight")
    return {
        "mlp_only_layers": [index for index, layer in enumerate(routed) if not layer],
        # No converter writes this. llama.cpp always normalizes, as every released model does.
        "norm_topk_prob": keys.optional(keys.flag, "expert_weights_norm", True),
    }


DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "sliding_window": 4096,
}
FAMILY = Family(build, "qwen3moe", from_gguf, defaults=DEFAULTS, has_window=True)
