"""IBM Granite 3 MoE: routed experts in every layer, and four fixed multipliers."""

from typing import Any

from ktrt.models import llama
from ktrt.models.blocks import Attention, Moe, softmax_router
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names


def build(config: Config) -> Decoder:
    if config.given.get("attention_multiplier", 1.0) is None:  # Loaders differ on its meaning.
        raise config.error("attention_multiplier must be a positive number, and is null")

    def layer(names: Names, index: int) -> Layer:
        attention = Attention(
            config,
            names.within("attention", "self_attn"),
            scale=config.number("attention_multiplier", 1.0),
            gguf_interleaves=True,
        )
        own = names.within("experts", "block_sparse_moe")
        experts = Moe(
            config,
            own,
            config.size("intermediate_size"),
            softmax_router(config, own, True, "router.layer.weight", "router.weight"),
            gate_up=("input_linear.weight",),
            down=("output_linear.weight",),
        )
        return transformer_layer(
            config, names, attention, experts, config.number("residual_multiplier", 1.0)
        )

    return Decoder(
        config,
        layer,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    return {
        "attention_multiplier": keys.optional(keys.number, "attention.scale"),
        "embedding_multiplier": keys.optional(keys.number, "embedding_scale"),
        "residual_multiplier": keys.optional(keys.number, "residual_scale"),
        "logits_scaling": keys.optional(keys.number, "logit_scale"),
    }


_DEFAULTS = llama.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
FAMILY = Family(build, "granitemoe", from_gguf, defaults=_DEFAULTS)
