"""Mixtral: Llama with routed experts."""

from typing import Any

from ktrt.models.blocks import Attention, Moe, softmax_router
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names
from ktrt.models.window import layer_windows


def build(config: Config) -> Decoder:
    windows = layer_windows(config)

    def layer(names: Names, index: int) -> Layer:
        attention = Attention(
            config,
            names.within("attention", "self_attn"),
            gguf_interleaves=True,
            window=windows[index],
        )
        own = names.within("experts", "block_sparse_moe", "mlp")
        experts = Moe(config, own, config.size("intermediate_size"), softmax_router(config, own))
        return transformer_layer(config, names, attention, experts)

    return Decoder(config, layer)


def from_gguf(keys: GgufKeys) -> dict[str, Any] | None:
    return {} if keys.count("expert_count") or keys.width("ffn_gate_inp.weight") else None


_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family(build, "llama", from_gguf, defaults=_DEFAULTS, has_window=True)
