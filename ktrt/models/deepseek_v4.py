"""DeepSeek-V4: mHC streams, attention over a window and pooled rows, and some routing by token."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ktrt.models.blocks import Block, Chain, Mlp, Moe, softmax_router
from ktrt.models.blocks.experts import router_bias
from ktrt.models.blocks.pooling import PooledAttention
from ktrt.models.blocks.streams import HyperConnection
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.decoder import Decoder, plain_norm
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, hyper_connected, transformer_layer
from ktrt.models.mtp import Spelling
from ktrt.models.names import Names
from ktrt.models.rope import plain_rope, read_rope
from ktrt.models.spellings import rope_key
from ktrt.models.window import SLIDING
from ktrt.ops import Activation, Stored

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: SLIDING, 4: _SPARSE, 128: _HEAVY}


def _collapse(config: Config, names: Names) -> Block:
    return Chain(HyperConnection(config, names, "head"), plain_norm(config, names))


_MTP = Spelling(("mtp.0.",), ("mtp.0.",), "enorm", "hnorm", ("e_proj", "h_proj"), _collapse)


def _experts(config: Config, names: Names, by_token: bool) -> Moe:
    scale = config.number("routed_scaling_factor")
    router = replace(softmax_router(config, names), scoring="sqrt_softplus", scale=scale)
    count, shape = router.weight.shape[0], (config.size("vocab_size"), router.top_k)

    def checked(table: np.ndarray) -> np.ndarray:
        if table.min() < 0 or table.max() >= count:
            raise config.error(f"the tensor tid2eid names an expert that is not among the {count}")
        return table

    if by_token:
        spellings = "gate.tid2eid", "ffn_gate_tid2eid.weight"
        way, in_gguf = (Stored(each, shape, adjust=checked) for each in spellings)
        table = names.weight("by_token", (shape[0] * shape[1],), "vector", way, gguf=[in_gguf])
        router = replace(router, table=table)
    else:
        router = replace(router, bias=router_bias(names, count))
    width, own = config.size("moe_intermediate_size"), names.within("shared", "shared_experts")
    clamped = Activation(limit=config.number("swiglu_limit"))
    shared = Mlp(config, own, width, gguf_suffix="_shexp", activation=clamped)
    return Moe(config, names, width, router, shared, activation=clamped)


def build(config: Config) -> Decoder:
    kinds = config.per_layer(
        "layer_types", list(_KINDS.values()), lambda i: _SPARSE if i > 1 and i % 2 else _HEAVY
    )
    hashed = config.aside().size("num_hash_layers", 3, least=0)
    routers = config.per_layer(
        "mlp_layer_types", ["moe", "hash_moe"], lambda i: "hash_moe" if i < hashed else "moe"
    )
    rates = config.section("compress_rates", {kind: rate for rate, kind in _KINDS.items()})
    rope_dim = config.size("qk_rope_head_dim", limit=config.size("head_dim"), least=2)
    # Only the layers that compress take any scaling.
    scaled = read_rope(config, rope_dim, theta=config.number("compress_rope_theta"))
    plain = plain_rope(config.rope().number("rope_theta", 10000.0), rope_dim)

    def layer(names: Names, index: int) -> Layer:
        kind, router = [*kinds, SLIDING][index], [*routers, "moe"][index]  # The last is for MTP.
        rope, stride = (plain, 0) if kind == SLIDING else (scaled, rates.size(kind, limit=1024))
        own, rope = names.within("attention", "attn", "self_attn"), replace(rope, trailing=True)
        attention = PooledAttention(
            config, own, rope, stride, "selected" if kind == _SPARSE else "all"
        )
        experts = _experts(config, names.within("experts", "ffn", "mlp"), router == "hash_moe")
        return hyper_connected(config, names, transformer_layer(config, names, attention, experts))

    streams = config.size("hc_mult")
    model = Decoder(
        config, layer, mtp_names=_MTP, streams=streams, collapse=_collapse, unprefixed=True
    )
    if config.has("dspark_block_size") and not model.mtp:
        model.left_out["mtp.*"] = "the DSpark drafter"
        model.knows_mtp = False
        model.notes.append(
            "Its drafter is DSpark, which this version does not run. It can draft with n-grams."
        )
    return model


def respell(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {"partial_rotary_factor": None}
    if config.has("compress_ratios") and not config.has("layer_types"):
        settings["layer_types"] = _layer_types(config, "compress_ratios", config.layer_count())
    rates = config.renamed(**{_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"})
    settings["compress_rates"] = config.section("compress_rates").given | rates
    key = rope_key(config)
    rope, share = config.section(key), config.number("partial_rotary_factor", 0, allow_zero=True)
    scaled = rope.given
    if rope.has("main") and rope.has("compress"):
        main, own = rope.section("main"), rope.section("compress")
        main.require("rope_type", "default")
        scaled = own.given | {"rope_theta": main.number("rope_theta")}
        share = own.number("partial_rotary_factor", 1.0)
        settings["compress_rope_theta"] = own.number("rope_theta")
    elif scaled.get("rope_type", scaled.get("type")) == "yarn":
        scaled = {"attention_factor": 1.0} | scaled
    if share or not config.has("qk_rope_head_dim"):
        settings["qk_rope_head_dim"] = int(config.size("head_dim") * (share or 1 / 8) + 1e-6)
    return settings | {key: scaled | {"partial_rotary_factor": 1.0}}


def _layer_types(config: Config, key: str, count: int) -> list[str]:
    """The list may go on with a drafter's layers."""
    ratios = config.indices(key)[:count]
    if len(ratios) < count or not set(ratios) <= _KINDS.keys():
        raise config.error(f"{key} must have 0, 4 or 128 for each of the {count} layers")
    return [_KINDS[ratio] for ratio in ratios]


def hyper_connections_from_gguf(keys: GgufKeys) -> dict[str, Any]:
    return {
        "hc_mult": keys.size("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.number("hyper_connection.epsilon"),
        "swiglu_limit": keys.one_number("swiglu_clamp_exp", "swiglu_clamp_shexp"),
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.size("attention.indexer.top_k"),
    }


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    keys.choice("expert_gating_func", 4, 0)  # The root of the softplus, or not set.
    keys.choice("expert_shared_count", 1)
    return hyper_connections_from_gguf(keys) | {
        "layer_types": _layer_types(keys, "attention.compress_ratios", keys.layer_count()),
        "num_hash_layers": keys.count("hash_layer_count"),
        "sliding_window": keys.size("attention.sliding_window", limit=MAX_CONTEXT),
        "q_lora_rank": keys.size("attention.q_lora_rank"),
        "o_groups": keys.size("attention.output_group_count"),
        "o_lora_rank": keys.size("attention.output_lora_rank"),
        "qk_rope_head_dim": keys.size("rope.dimension_count"),
        "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
    }


_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "max_position_embeddings": 1048576,
    "num_local_experts": 256,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "sliding_window": 128,
    "compress_rope_theta": 160000.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
}
_FIXED = {
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "attention_bias": False,
}
FAMILY = Family(
    build,
    "deepseek4",
    from_gguf,
    Path(__file__).with_suffix(".jinja"),
    _DEFAULTS,
    _FIXED,
    respell,
    has_window=True,
    layer_types=(_SPARSE, _HEAVY),
)
