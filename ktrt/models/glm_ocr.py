"""GLM-OCR: a vision tower, and a dense model with M-RoPE and a norm after each block."""

from typing import Any

from ktrt.models.blocks import Attention, Mlp
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.mtp import NEXTN
from ktrt.models.names import Names
from ktrt.models.vision import Tower
from ktrt.ops import AXES


def build(config: Config) -> Decoder:
    def layer(names: Names, index: int) -> Layer:
        own = names.within("attention", "self_attn")
        attention = Attention(config, own, interleaves=True, mrope=True)
        width = config.size("intermediate_size")
        mlp = Mlp(config, names.within("mlp", "mlp"), width, "expert", gate_in_up=True)
        return transformer_layer(config, names, attention, mlp, post_norms=True)

    tower = Tower(config) if config.has("vision_config") else None
    return Decoder(config, layer, mtp_names=NEXTN, tower=tower)


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    """GLM-4 and GLM-4V have the same architecture's name, and rotate only half of a head."""
    head_dim = keys.size("embedding_length") // keys.size("attention.head_count")
    whole = keys.size("rope.dimension_count") == keys.size("attention.key_length", head_dim)
    if not (whole and (sections := keys.indices("rope.dimension_sections"))):
        raise keys.error(
            "this is GLM-4 or GLM-4V, which this version does not run. "
            "Of the architecture glm4, only GLM-OCR is supported"
        )
    if any(sections[AXES:]):
        raise keys.error(f"glm4.rope.dimension_sections = {sections} has more than {AXES} axes")
    return {"rope_parameters": {"mrope_section": sections[:AXES]}}


_DEFAULTS = {
    "vocab_size": 59392,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "image_token_id": 59280,
}
FAMILY = Family(
    build, "glm4", from_gguf, defaults=_DEFAULTS, fixed={"attention_bias": False}, has_tower=True
)
