"""Where llama.cpp cannot run a tiny model, or computes something else than transformers does.

Each function gives the changes to a family's settings that avoid the difference.
"""

from collections.abc import Callable
from typing import Any

Settings = dict[str, Any]


def _hadamard_indexer(_: Settings) -> Settings:
    """llama.cpp rotates index keys with a Hadamard matrix, and has none narrower than 64."""
    return {"index_head_dim": 64}


def _latent_epsilon(_: Settings) -> Settings:
    """In MLA's two inner norms, llama.cpp uses the config's epsilon and transformers 1e-6."""
    return {"rms_norm_eps": 1e-6}


def _unit_mscale(settings: Settings) -> Settings:
    """llama.cpp takes YaRN's mscale to be 1, as it is in the release."""
    return {"rope_parameters": settings["rope_parameters"] | {"mscale": 1, "mscale_all_dim": 1}}


def _square_states(settings: Settings) -> Settings:
    """llama.cpp has one size for DeltaNet's key heads and value heads."""
    return {"linear_value_head_dim": settings["linear_key_head_dim"]}


def _mrope_sections(settings: Settings) -> Settings:
    """The converter assumes the release's sections, which do not fit a tiny head."""
    rope = settings["rope_parameters"]
    pairs = int(settings["head_dim"] * rope["partial_rotary_factor"]) // 2
    sections = [len(range(axis, pairs, 3)) for axis in range(3)]
    return {"rope_parameters": rope | {"mrope_section": sections}}


def _full_width_ngrams(settings: Settings) -> Settings:
    """llama.cpp takes the n-gram rows together to be as wide as a stream."""
    return {"ple_embed_dim": settings["hidden_size"], "heads_per_ngram": 2}


def _truncated_yarn(settings: Settings) -> Settings:
    """llama.cpp rounds the ends of YaRN's ramp even where the config, as gpt-oss's, says not to."""
    return {"rope_parameters": settings["rope_parameters"] | {"truncate": True}}


def _released_strides(_: Settings) -> Settings:
    """llama.cpp has only these two strides."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    return {"compress_rates": rates}


def _equal_head_counts(settings: Settings) -> Settings:
    """llama.cpp has one count for KDA's heads and MLA's."""
    return {"linear_num_heads": settings["num_attention_heads"]}


def _equal_expert_widths(settings: Settings) -> Settings:
    """llama.cpp takes the shared expert to be as wide as a routed one."""
    return {"shared_intermediate_size": settings["intermediate_size"]}


def _four_streams(_: Settings) -> Settings:
    """llama.cpp's mHC has no other number."""
    return {"hc_mult": 4}


def _only_indexed_layers(settings: Settings) -> Settings:
    """llama.cpp selects blocks only under flash attention, which rounds the dense layers' keys."""
    return {"layer_types": ["indexed_attention"] * settings["num_hidden_layers"]}


_LIMITS: dict[str, list[Callable[[Settings], Settings]]] = {
    "deepseek_v32": [_hadamard_indexer, _unit_mscale],
    "deepseek_v4": [_hadamard_indexer, _released_strides, _four_streams],
    "glm_moe_dsa": [_hadamard_indexer, _latent_epsilon],
    "glm5_next": [_equal_head_counts, _four_streams],
    "gpt_oss": [_truncated_yarn],
    "kimi_linear": [_equal_head_counts, _latent_epsilon],
    "minimax_m3": [_only_indexed_layers, _equal_expert_widths],
    "qwen3_next": [_square_states],
    "qwen3_5": [_square_states, _mrope_sections],
    "qwen4": [_square_states, _mrope_sections, _full_width_ngrams],
}


def changes(family: str, settings: Settings) -> Settings:
    """`family` is transformers' model type."""
    limits = [limit for name, own in _LIMITS.items() if family.startswith(name) for limit in own]
    return {key: value for limit in limits for key, value in limit(settings).items()}


def needs_flash_attention(family: str) -> bool:
    return family.startswith("minimax_m3")
