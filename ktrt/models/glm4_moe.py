"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention that rotates half a head."""

from typing import Any

from ktrt.models import deepseek_v3
from ktrt.models.blocks import Attention
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.deepseek_v3 import Published
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.names import Names


def build(config: Config) -> Decoder:
    def attention(names: Names, index: int) -> Attention:
        norm = config.flag("use_qk_norm", False)
        return Attention(config, names, norm="head" if norm else None, biased="qkv")

    return deepseek_v3.decoder(config, attention)


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    return deepseek_v3.experts_from_gguf(keys, Published(None, groups=1, kept_groups=1))


_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
}
FAMILY = Family(build, "glm4moe", from_gguf, defaults=_DEFAULTS, partial_rope=True)
