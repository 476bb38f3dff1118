"""Qwen3.8-Flash-Next: Qwen3.5 MoE with four gated streams, sparse attention and an n-gram table."""

from dataclasses import replace
from typing import Any

from ktrt.models import qwen3_next
from ktrt.models.blocks import Block, DeltaNet
from ktrt.models.blocks.ngrams import MULTIPLIERS, OFFSETS, SIZES, NgramEmbedding
from ktrt.models.blocks.sparse import MeanIndexer, SparseAttention
from ktrt.models.blocks.streams import GatedResidual
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.layer import Layer, Sublayer
from ktrt.models.mtp import QWEN
from ktrt.models.names import Names

_LINEAR, _INDEXED = "linear_attention", "indexed_attention"


def _mixer(config: Config, names: Names) -> Block:
    own = names.within("mixer", "hyper_connection_mixer")
    return GatedResidual(config, own, "hc_head" if names.gguf else "output_hc", writes=False)


_MTP = replace(
    QWEN, projections=("fc_embedding", "fc_hidden"), collapse=_mixer, norm_spans_streams=True
)


def build(config: Config) -> Decoder:
    every = config.aside().size("full_attention_interval", 4)
    kinds = config.per_layer(
        "layer_types", [_INDEXED, _LINEAR], lambda i: _LINEAR if (i + 1) % every else _INDEXED
    )
    with_ngrams = sorted({number - 1 for number in config.indices("ple_layer_ids")})
    if not all(0 <= index < len(kinds) for index in with_ngrams):
        raise config.error(f"ple_layer_ids must count layers from 1 to {len(kinds)}")

    def layer(names: Names, index: int) -> Layer:
        def connected(kind: str, block: Block, stored: str, gguf: str) -> Sublayer:
            own = names.within(f"hc_{gguf}", f"{stored}_hyper_connection")
            connection = GatedResidual(config, own, f"hc_{gguf}")
            return Sublayer(names.pack, kind, None, block, connection=connection)

        mixer: Block
        if kinds[index : index + 1] == [_LINEAR]:  # The MTP layer comes after the last.
            gate = config.choice("output_gate_type", "silu", "sigmoid")
            mixer = DeltaNet(config, names.within("attention", "linear_attn"), True, gate)
        else:
            own = names.within("attention", "self_attn")
            indexer = MeanIndexer(config, own.within("indexer", "indexer"))
            mixer = SparseAttention(config, own, indexer, gated=True)
        experts = qwen3_next.experts(config, names.within("experts", "mlp"))
        sublayers = [
            connected("attention", mixer, "attn", "attn"),
            connected("experts", experts, "mlp", "ffn"),
        ]
        if index in with_ngrams:
            place = with_ngrams.index(index), len(with_ngrams)
            ngrams = NgramEmbedding(config, names.within("ngrams", "ple"), *place)
            sublayers.insert(0, Sublayer(names.pack, "ngrams", None, ngrams))
        return Layer(*sublayers)

    streams = config.size("hc_count")
    return Decoder(
        config, layer, norms_less_one=True, mtp_names=_MTP, streams=streams, collapse=_mixer
    )


def respell(config: Config) -> dict[str, Any]:
    settings, ends = {}, config.given.get("eos_token_id")
    if ends not in (None, []) and not config.has("ngram_end_token_id"):
        settings["ngram_end_token_id"] = ends[0] if isinstance(ends, list) else ends
    if isinstance(kinds := config.given.get("layer_types"), list):
        settings["layer_types"] = [_INDEXED if kind == "full_attention" else kind for kind in kinds]
    return settings


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    # Some versions of the converter write only zeros.
    ratios = set(keys.layer_counts("attention.compress_ratios")) - {0}
    if len(ratios) > 1:
        raise keys.error("attention.compress_ratios must be the same in all layers of attention")
    published = Omitted("attention.compress_ratios", 4, "Qwen3.8-Flash-Next")
    settings = qwen3_next.from_gguf(keys) | {
        "output_gate_type": Omitted("output_gate_type", "sigmoid"),
        "hc_count": keys.size("hyper_connection.count"),
        "hc_lowrank": keys.size("hyper_connection.low_rank"),
        "indexer_n_heads": keys.size("attention.indexer.head_count"),
        "indexer_head_dim": keys.size("attention.indexer.key_length"),
        "indexer_budget": keys.size("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop() if ratios else published,
        "ple_layer_ids": [index + 1 for index in keys.indices("ple.layers")],
    }
    if not settings["ple_layer_ids"]:
        return settings
    for key in ("ple.image_token_id", "embedding_length_per_layer_input"):
        keys.count(key)  # No image is taken, and the table tells its width.
    return settings | {
        "ngram_size": keys.size("ple.ngram_size"),
        "heads_per_ngram": keys.size("ple.heads_per_ngram"),
        "ple_conv_kernel_size": keys.size("ple.conv_kernel"),
        "ple_embed_dim": keys.width("ple_key.weight"),
        "ngram_end_token_id": keys.count("ple.eos_token_id"),
        "ngram_table_rows": keys.shapes.get("per_layer_token_embd.weight", (0,))[0],
        MULTIPLIERS: keys.indices("ple.layer_multipliers"),
        SIZES: keys.indices("ple.head_vocab_sizes"),
        OFFSETS: keys.indices("ple.head_offsets"),
    }


_DEFAULTS = {k: v for k, v in qwen3_next.DEFAULTS_3_5.items() if k != "partial_rotary_factor"} | {
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}
_MOE_DEFAULTS = {
    "indexer_n_heads": 4,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
FAMILY = Family(
    build,
    "qwen4exp",
    from_gguf,
    defaults=_DEFAULTS,
    respell=respell,
    partial_rope=True,
    buffers=(MULTIPLIERS, SIZES, OFFSETS),
)
MOE = replace(FAMILY, defaults=_DEFAULTS | _MOE_DEFAULTS)
