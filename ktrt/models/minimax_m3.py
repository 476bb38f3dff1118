"""MiniMax-M3: attention over selected blocks, a shared expert, and gpt-oss's clamped SwiGLU."""

from typing import Any

from ktrt.models import gpt_oss, minimax_m2
from ktrt.models.blocks import Attention, Block, Mlp, Moe, sigmoid_router
from ktrt.models.blocks.sparse import MaxIndexer, SparseAttention
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names

_KINDS = ["full_attention", "indexed_attention"]


def build(config: Config) -> Decoder:
    kinds = config.per_layer("layer_types", _KINDS, lambda _: _KINDS[0])
    routed, clamped = config.routed_layers(lambda _: True), gpt_oss.activation(config)

    def mlp(names: Names, index: int) -> Block:
        if not routed[index]:
            return Mlp(
                config,
                names.within("mlp", "mlp"),
                config.size("dense_intermediate_size"),
                activation=clamped,
            )
        own, width = (
            names.within("experts", "block_sparse_moe", "mlp"),
            config.size("shared_intermediate_size"),
        )
        shared = Mlp(
            config,
            own.within("shared", "shared_experts"),
            width,
            gguf_suffix="_shexp",
            activation=clamped,
        )
        router = sigmoid_router(config, own)
        return Moe(
            config, own, config.size("intermediate_size"), router, shared, activation=clamped
        )

    def layer(names: Names, index: int) -> Layer:
        own = names.within("attention", "self_attn")
        if kinds[index] == _KINDS[0]:
            attention = Attention(config, own, norm="head")
        else:
            attention = SparseAttention(
                config, own, MaxIndexer(config, names.within("attention.indexer", "self_attn"))
            )
        return transformer_layer(config, names, attention, mlp(names, index))

    return Decoder(config, layer, norms_less_one=True)


def respell(config: Config) -> dict[str, Any]:
    sparse = config.section("sparse_attention_config")
    for key, implemented in _SPARSE_FIXED.items():
        sparse.require(key, implemented)
    settings = minimax_m2.respell(config) | sparse.renamed(
        index_n_heads="sparse_num_index_heads",
        index_head_dim="sparse_index_dim",
        index_block_size="sparse_block_size",
        index_topk_blocks="sparse_topk_blocks",
        index_local_blocks="sparse_local_block",
    )
    if sparse.has("sparse_attention_freq") and not config.has("layer_types"):
        settings["layer_types"] = [
            _KINDS[bool(each)] for each in sparse.indices("sparse_attention_freq")
        ]
    if config.has("moe_layer_freq") and not config.has("mlp_layer_types"):
        settings["mlp_layer_types"] = [
            "sparse" if each else "dense" for each in config.indices("moe_layer_freq")
        ]
    config.choice("hidden_act", "swigluoai", "silu")
    return settings | {"hidden_act": "silu"}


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
    settings = minimax_m2.from_gguf(keys) | {
        key: Omitted(key, v) for key, v in gpt_oss.CLAMPED.items()
    }
    return settings | {
        "layer_types": [_KINDS[each] for each in indexed],
        "mlp_layer_types": [
            "sparse" if each else "dense" for each in keys.layers_with("ffn_gate_inp.weight")
        ],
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
