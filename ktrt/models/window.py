"""Which layers have sliding-window attention, as transformers reads it from a config."""

from collections.abc import Callable

from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.spellings import CONTEXT

SLIDING = "sliding_attention"
_KINDS = ["full_attention", SLIDING, "attention"]


def short_window(config: Config) -> int:
    """Gives 0 for one that holds the whole context, and so changes nothing."""
    window = config.size("sliding_window", 0, MAX_CONTEXT, least=0)
    trained = config.size("max_position_embeddings", limit=MAX_CONTEXT)
    return window if window < config.size(CONTEXT, trained, MAX_CONTEXT) else 0


def layer_windows(
    config: Config, switch: str | None = None, slides: Callable[[int], bool] | None = None
) -> list[int]:
    """Gives each layer's window, or 0. The flag `switch`, if the family has one, turns them on.

    All layers slide, unless the family has `layer_types`, whose default is then by `slides`.
    """
    aside = config.aside()
    window, on = short_window(aside), not switch or aside.flag(switch, False)
    if not window or not (on or (slides and aside.has("layer_types"))):
        return [0] * config.layer_count()
    kinds = aside.per_layer(
        "layer_types", _KINDS if slides else [SLIDING], lambda i: _KINDS[not slides or slides(i)]
    )
    if SLIDING in kinds:
        if not on:
            raise config.error(f"layer_types has {SLIDING}, but {switch} is not true")
        # A pack keeps these keys only where they matter.
        config.used |= {"sliding_window": window} | ({switch: True} if switch else {})
        config.used |= {"layer_types": kinds} if slides else {}
    return [window * (kind == SLIDING) for kind in kinds]
