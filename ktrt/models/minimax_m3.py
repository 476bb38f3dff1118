"""MiniMax-M3: attention over selected blocks, a shared expert, and gpt-oss's clamped SwiGLU."""

from collections.abc import Sequence
from typing import Any

from ktrt.models import gpt_oss, minimax_m2
from ktrt.models.blocks import Attention, Block, Mlp, Moe, sigmoid_router
from ktrt.models.blocks.sparse import MaxIndexer, SparseAttention
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names
from ktrt.models.spellings import rope_key

_KINDS = ["full_attention", "indexed_attention"]
_MLPS = ["dense", "sparse"]


def _experts(config: Config, names: Names) -> Moe:
    clamped, own = gpt_oss.activation(config), names.within("shared", "shared_experts")
    width, shared_width = map(config.size, ("intermediate_size", "shared_intermediate_size"))
    shared = Mlp(config, own, shared_width, gguf_suffix="_shexp", activation=clamped)
    return Moe(config, names, width, sigmoid_router(config, names), shared, activation=clamped)


def build(config: Config) -> Decoder:
    kinds = config.per_layer("layer_types", _KINDS, lambda _: _KINDS[0])
    routed = config.routed_layers(lambda _: True)

    def mlp(names: Names, index: int) -> Block:
        if routed[index]:
            return _experts(config, names.within("experts", "block_sparse_moe", "mlp"))
        width, clamped = config.size("dense_intermediate_size"), gpt_oss.activation(config)
        return Mlp(config, names.within("mlp", "mlp"), width, activation=clamped)

    def layer(names: Names, index: int) -> Layer:
        own = names.within("attention", "self_attn")
        if kinds[index] == _KINDS[0]:
            attention = Attention(config, own, norm="head")
        else:
            indexer = MaxIndexer(config, names.within("attention.indexer", "self_attn"))
            attention = SparseAttention(config, own, indexer)
        return transformer_layer(config, names, attention, mlp(names, index))

    return Decoder(config, layer, norms_less_one=True)


def respell(config: Config) -> dict[str, Any]:
    sparse = config.section("sparse_attention_config")
    for key, implemented in _SPARSE_FIXED.items():
        sparse.require(key, implemented)
    settings = sparse.renamed(
        index_n_heads="sparse_num_index_heads",
        index_head_dim="sparse_index_dim",
        index_block_size="sparse_block_size",
        index_topk_blocks="sparse_topk_blocks",
        index_local_blocks="sparse_local_block",
    )
    if sparse.has("sparse_attention_freq") and not config.has("layer_types"):
        settings["layer_types"] = _named(sparse.indices("sparse_attention_freq"), _KINDS)
    if config.has("moe_layer_freq") and not config.has("mlp_layer_types"):
        settings["mlp_layer_types"] = _named(config.indices("moe_layer_freq"), _MLPS)
    _require_rotary_factor(config)
    config.choice("hidden_act", "swigluoai", "silu")
    return settings | {"hidden_act": "silu"}


def _named(flags: Sequence[int], kinds: list[str]) -> list[str]:
    return [kinds[bool(each)] for each in flags]


def _require_rotary_factor(config: Config) -> None:
    """Given only `rotary_dim`, transformers rotates all of a head, unlike for MiniMax-M2."""
    key, dim = rope_key(config), config.size("head_dim")
    stated = any(each.has("partial_rotary_factor") for each in (config, config.section(key)))
    if not stated and (rotated := config.size("rotary_dim", dim)) != dim:
        raise config.error(
            f"rotary_dim = {rotated} needs partial_rotary_factor = {rotated / dim}, "
            f"beside it or in {key}"
        )


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    keys.choice("expert_shared_count", 1)
    keys.count("leading_dense_block_count")  # The tensors tell, as they do of the indexers.
    indexed = keys.layers_with("indexer.k_proj.weight")
    if keys.has(key := "attention.indexer.types"):
        indexed = keys.layer_flags(key)
    if not any(indexed):
        raise keys.error(
            "it has no indexer, without which MiniMax-M3 answers worse. Older converters left it "
            "out: give a newer GGUF, or the safetensors"
        )
    settings = minimax_m2.from_gguf(keys) | gpt_oss.OMITTED_CLAMP
    return settings | {
        "layer_types": _named(indexed, _KINDS),
        "mlp_layer_types": _named(keys.layers_with("ffn_gate_inp.weight"), _MLPS),
        "intermediate_size": keys.width("ffn_down_exps.weight"),
        "dense_intermediate_size": keys.width("ffn_down.weight"),
        "shared_intermediate_size": keys.width("ffn_down_shexp.weight"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_block_size": keys.size("attention.indexer.block_size"),
        "index_topk_blocks": keys.size("attention.indexer.top_k"),
        "index_local_blocks": keys.count("attention.indexer.local_blocks"),
    }


_DEFAULTS = gpt_oss.CLAMPED | {
    "vocab_size": 200064,
    "hidden_size": 6144,
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "shared_intermediate_size": 3072,
    "num_hidden_layers": 60,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 524288,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.0,
    "rope_theta": 5e6,
    "index_n_heads": 4,
    "index_head_dim": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
}
_FIXED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "use_gemma_norm": True,
    "use_routing_bias": True,
    "attention_output_gate": False,
    "attention_bias": False,
    "n_shared_experts": 1,
    "n_group": 1,
    "norm_topk_prob": True,
}
_SPARSE_FIXED = {"use_sparse_attention": True, "sparse_init_block": 0, "sparse_score_type": "max"}
FAMILY = Family(
    build,
    "minimax-m3",
    from_gguf,
    defaults=_DEFAULTS,
    fixed=_FIXED,
    respell=respell,
    partial_rope=True,
)
