"""Refuses the settings that transformers or vLLM would act on, and that no block implements."""

from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.family import Family
from ktrt.models.spellings import CONTEXT
from ktrt.models.window import SLIDING, short_window

_FIXED = {
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "layer_scale": False,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "use_bidirectional_attention": False,
}
# With the names that older versions of transformers gave them.
_LAYER_TYPES = ["full_attention", "attention", "indexed_attention", "deepseek_sparse_attention"]
_LAYER_TYPES += ["linear_attention"]


def refuse_unsupported(config: Config, family: Family) -> None:
    for key, implemented in {**_FIXED, **family.fixed}.items():
        config.require(key, implemented)
    if config.given.get("per_layer_config"):
        raise config.error("per_layer_config is not implemented: all layers have the same settings")
    _refuse_window(config, family)


def _refuse_window(config: Config, family: Family) -> None:
    """In a family that has none in transformers, vLLM would still apply it."""
    kinds = [
        *_LAYER_TYPES,
        *family.layer_types,
        *[SLIDING] * bool(config.size("sliding_window", 0, MAX_CONTEXT, 0)),
    ]
    types = config.per_layer("layer_types", kinds, lambda _: kinds[0])
    if family.has_window or not (window := short_window(config)):
        return
    if SLIDING in types if config.has("layer_types") else config.flag("use_sliding_window", True):
        context = config.size(CONTEXT, limit=MAX_CONTEXT)
        switch = ", with use_sliding_window," * (config.given.get("use_sliding_window") is True)
        raise config.error(
            f"sliding_window = {window}{switch} is shorter than the context of {context}, and is "
            f"not implemented for this family. To serve only that many tokens, "
            f"set {CONTEXT} to {window}"
        )
