"""GLM-5.3-Flash: mHC streams, mostly KDA, and sparse MLA whose indexer pools its keys."""

from typing import Any

from ktrt.models import deepseek_v3, deepseek_v4, deepseek_v32, kimi_linear
from ktrt.models.blocks import Block, Chain, Kda, LatentAttention
from ktrt.models.blocks.latent import PoolingIndexer
from ktrt.models.blocks.pooling import aligned_stride
from ktrt.models.blocks.streams import Mean
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder, plain_norm
from ktrt.models.deepseek_v3 import Published
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.kimi_linear import LINEAR
from ktrt.models.layer import Layer, hyper_connected
from ktrt.models.mtp import NEXTN
from ktrt.models.names import Names
from ktrt.ops import Activation, Blocks

_INDEXED = "indexed_attention"


def _collapse(config: Config, names: Names) -> Block:
    return Chain(Mean(config), plain_norm(config, names))


def build(config: Config) -> Decoder:
    kinds = config.per_layer(
        "layer_types", [_INDEXED, LINEAR], lambda i: _INDEXED if i % 4 == 3 else LINEAR
    )
    kinds, indexed = [*kinds, _INDEXED], [*deepseek_v32.indexed_layers(config), True]  # For MTP.

    def attention(names: Names, index: int) -> Block:
        if kinds[index] == LINEAR:
            return Kda(config, names, config.negative("linear_lower_bound"))
        if not indexed[index] and kinds[index - 1] == LINEAR:
            raise config.error(f"by indexer_types layer {index} shares an indexer, and follows KDA")
        own = PoolingIndexer(config, names.within("indexer", "indexer")) if indexed[index] else None
        eps, blocks = config.number("rms_norm_eps"), Blocks(aligned_stride(config, "index_kpool"))
        return LatentAttention(
            config, names, own, sparse=True, rotates=False, eps=eps, blocks=blocks
        )

    plain = deepseek_v3.layers(config, attention, Activation(limit=config.number("swiglu_limit")))

    def layer(names: Names, index: int) -> Layer:
        """The MTP layer has one stream."""
        own = plain(names, index)
        return hyper_connected(config, names, own) if index < config.layer_count() else own

    return Decoder(
        config, layer, mtp_names=NEXTN, streams=config.size("hc_mult"), collapse=_collapse
    )


def respell(config: Config) -> dict[str, Any]:
    settings, linear = kimi_linear.kda_settings(config), config.section("linear_attn_config")
    if linear.given:
        bound = linear.given.get("gate_lower_bound", config.given.get("linear_lower_bound", -5.0))
        settings["linear_lower_bound"] = (
            -5.0 if bound is None and linear.flag("safe_gate", True) else bound
        )
    if isinstance(kinds := config.given.get("layer_types"), list):
        older = ("full_attention", "deepseek_sparse_attention")
        settings["layer_types"] = [_INDEXED if kind in older else kind for kind in kinds]
    return settings


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    own = kimi_linear.mixers_from_gguf(keys, Published(None, 1, 1, normalize=False), _INDEXED)
    if keys.has(key := "attention.indexer.types"):
        own["indexer_types"] = ["full" if each else "shared" for each in keys.layer_flags(key)]
    own |= deepseek_v4.hyper_connections_from_gguf(keys)
    return own | {
        "linear_lower_bound": keys.negative("kda.gate_lower_bound"),
        "index_kpool": keys.size("attention.indexer.kpool"),
        "index_kpool_always_select_tail": keys.flag("attention.indexer.kpool_select_tail", True),
    }


_DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 45,
    "num_attention_heads": 64,
    "max_position_embeddings": 1048576,
    "num_local_experts": 288,
    "n_group": 1,
    "topk_group": 1,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "rms_norm_eps": 1e-5,
    "swiglu_limit": 10.0,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 16,
    "linear_head_dim": 128,
    "linear_num_heads": 64,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
_FIXED = {
    "qk_rope_head_dim": 0,
    "index_kpool_always_select_tail": True,
    "index_kpool_compress": True,
    "mla_use_nope": True,
    "mhc": True,
}
FAMILY = Family(build, "glm5-next", from_gguf, defaults=_DEFAULTS, fixed=_FIXED, respell=respell)
