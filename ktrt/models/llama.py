"""Llama 2 and 3, and the dense models of the same shape, such as SmolLM2."""

from typing import Any

from ktrt.models.blocks import Attention, Mlp
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names


def build(config: Config) -> Decoder:
    def layer(names: Names, index: int) -> Layer:
        attention = Attention(config, names.within("attention", "self_attn"), gguf_interleaves=True)
        mlp = Mlp(config, names.within("mlp", "mlp"), config.size("intermediate_size"), "expert")
        return transformer_layer(config, names, attention, mlp)

    return Decoder(config, layer)


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    # Files of Llama 2 are older than this key.
    return {"rope_parameters": {"rope_theta": keys.optional(keys.number, "rope.freq_base", 1e4)}}


DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
FAMILY = Family(build, "llama", from_gguf, defaults=DEFAULTS)
