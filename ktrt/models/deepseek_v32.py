"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 whose attention an indexer makes sparse."""

from pathlib import Path
from typing import Any

from ktrt.models import deepseek_v3
from ktrt.models.blocks import Indexer, LatentAttention
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.decoder import Decoder
from ktrt.models.deepseek_v3 import Published
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.names import Names

_KINDS = ["shared", "full"]
_GLM = Published(None, groups=1, kept_groups=1, scale=2.5, normalize=False)
_GLM_5_2_CONTEXT = 1 << 20  # By this llama.cpp tells it from GLM-5 and 5.1.


def indexed_layers(config: Config) -> list[bool]:
    """The others use the selection of the latest that has an indexer."""
    aside = config.aside()
    every, skipped = (
        aside.size("index_topk_freq", 1, least=0) or 1,
        aside.size("index_skip_topk_offset", 2, least=0),
    )
    spellings = [*_KINDS, "S", "F"]
    pattern = aside.per_layer(
        "index_topk_pattern", spellings, lambda i: _KINDS[max(i - skipped + 1, 0) % every == 0]
    )
    kinds = config.per_layer(
        "indexer_types", _KINDS, lambda i: _KINDS[spellings.index(pattern[i]) % 2]
    )
    if kinds[0] != "full":
        raise config.error("by indexer_types the first layer shares an indexer, and there is none")
    return [kind == "full" for kind in kinds]


def build(config: Config) -> Decoder:
    indexed = [*indexed_layers(config), True]  # The last is for MTP.

    def attention(names: Names, index: int) -> LatentAttention:
        indexer = Indexer(config, names.within("indexer", "indexer")) if indexed[index] else None
        return LatentAttention(config, names, indexer, sparse=True)

    return deepseek_v3.decoder(config, attention)


def from_gguf(keys: GgufKeys, model: Published | None = None) -> dict[str, Any]:
    key, indexed = "attention.indexer.types", keys.layers_with("indexer.attn_k.weight")
    long = keys.size("context_length", limit=MAX_CONTEXT) >= _GLM_5_2_CONTEXT
    if keys.has(key):
        kinds: Any = [_KINDS[each] for each in keys.layer_flags(key)]
    elif model is _GLM and all(indexed) and long:
        # Unsloth's files repeat the indexers on the layers that share them.
        kinds = Omitted(key, [_KINDS[i < 2 or i % 4 == 2] for i in range(len(indexed))], "GLM-5.2")
    else:
        kinds = Omitted(key, [_KINDS[each] for each in indexed])
    return deepseek_v3.from_gguf(keys, model) | {
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.optional(keys.size, "attention.indexer.top_k"),
        "indexer_types": kinds,
        "indexer_rope_interleave": Omitted("indexer_rope_interleave", model is _GLM),
    }


_DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
_GLM_DEFAULTS = _DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 202752,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "rms_norm_eps": 1e-5,
    "indexer_rope_interleave": True,
}
_FIXED = {"rope_interleave": True}
FAMILY = Family(
    build, "deepseek32", from_gguf, Path(__file__).with_suffix(".jinja"), _DEFAULTS, _FIXED
)
GLM = Family(
    build, "glm-dsa", lambda keys: from_gguf(keys, _GLM), defaults=_GLM_DEFAULTS, fixed=_FIXED
)
