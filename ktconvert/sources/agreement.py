"""Whether a GGUF and a config describe the same model, and where they do not."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ktconvert.sources.wording import listed
from ktrt.models.decoder import Decoder
from ktrt.models.mtp import HAS_MTP
from ktrt.models.spellings import CONTEXT

# A GGUF holds float32, and llama.cpp computes Llama 3's RoPE factors in it, over several steps.
_TOLERANCE = 1e-5
# The first is compared by its effect, and the others by the weights that follow from them.
_COMPARED_OTHERWISE = (
    "rope_parameters",
    "tie_word_embeddings",
    "num_nextn_predict_layers",
    "ngram_table_rows",
    "make_ngram_vocab_size_divisible_by",
)
# These tell of parts that either may lack, or of how images are prepared.
_OPTIONAL = (HAS_MTP, "vision_config", "image_token_id", "image_processor")
# The same weights are published, and run, with several lengths of context.
_LENGTHS = ("max_position_embeddings", CONTEXT)
# llama.cpp's converter leaves out a window.
_WINDOW = ("sliding_window", "use_sliding_window", "layer_types")
_LABELS = ("the GGUF", "the config")


def differences(
    converted: Decoder, original: Decoder, labels: tuple[str, str] = _LABELS
) -> list[str]:
    """Lists every setting that differs, then the first few tensors.

    `converted` may have a head of its own where `original` ties it: llama.cpp keeps a tied table
    that was saved twice as two tensors, and rounds them differently. An MTP layer or a vision tower
    is compared only if both have it. It may also lack the indexers, as GGUFs of DeepSeek-V3.2 do
    that are older than llama.cpp's support for them.
    """
    ours, theirs = converted.config.used, original.config.used
    indexed = any("index" in key for key in ours)
    theirs = {key: value for key, value in theirs.items() if indexed or "index" not in key}
    if "sliding_window" in theirs and "sliding_window" not in ours:
        theirs = {key: value for key, value in theirs.items() if key not in _WINDOW}
    fields = _differing(ours, theirs, skip=_COMPARED_OTHERWISE + _OPTIONAL + _LENGTHS)
    if converted.tower and original.tower:
        fields |= _differing(_tower_fields(ours), _tower_fields(theirs))
    if not _same_ropes(converted, original):
        fields |= _differing(_rope_fields(ours), _rope_fields(theirs))
    shapes, original_shapes = _shapes(converted, original), _shapes(original, converted)
    original_shapes = {n: s for n, s in original_shapes.items() if indexed or ".indexer." not in n}
    if original.head is original.embedding:
        original_shapes[converted.embedding.name] = list(original.embedding.shape)
    elif converted.head is converted.embedding:
        fields["tie_word_embeddings"] = True, False
    found = _sentences(fields, labels)
    if not found and not _same_ropes(converted, original):
        found.append("the RoPE frequencies differ")
    if tensors := _sentences(_differing(shapes, original_shapes), labels, "tensor "):
        found.append(listed(tensors, 6, "; "))
    return found


def token_differences(converted: Mapping[int, str], original: Mapping[int, str]) -> list[str]:
    """The first few ids that stand for different text."""

    def text(tokens: Mapping[int, str], index: int) -> str:
        # llama.cpp's converter spells the spaces of added tokens as plain ones.
        return tokens.get(index, "").replace("▁", " ")

    differing = {
        str(index): (converted.get(index), original.get(index))
        for index in sorted(converted.keys() | original.keys())
        if text(converted, index) != text(original, index)
    }
    return [listed(_sentences(differing, _LABELS, "token "), 4, "; ")] if differing else []


def _shapes(model: Decoder, other: Decoder) -> dict[str, list[int]]:
    weights = model.main_weights
    for ours, theirs in ((model.mtp, other.mtp), (model.tower, other.tower)):
        weights += ours.weights if ours and theirs else []
    return {weight.name: list(weight.shape) for weight in weights}


def _tower_fields(config: dict[str, Any]) -> dict[str, Any]:
    fields = {f"vision_config.{key}": value for key, value in config["vision_config"].items()}
    return fields | {"image_token_id": config["image_token_id"]}


def _rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    return {f"rope_parameters.{k}": v for k, v in config.get("rope_parameters", {}).items()}


def _same_ropes(a: Decoder, b: Decoder) -> bool:
    # In MLA this also scales the nope part of each score.
    mscales = (m.config.used.get("rope_parameters", {}).get("mscale_all_dim", 0.0) for m in (a, b))
    return (
        _same(*mscales)
        and len(a.ropes) == len(b.ropes)
        and all(
            (len(x.frequencies), x.axes) == (len(y.frequencies), y.axes)
            and np.allclose(
                [*x.frequencies, x.scale], [*y.frequencies, y.scale], _TOLERANCE, atol=0
            )
            for x, y in zip(a.ropes, b.ropes, strict=True)
        )
    )


def _differing(
    a: Mapping[str, Any], b: Mapping[str, Any], skip: tuple[str, ...] = ()
) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (a.get(key), b.get(key)) for key in (*a, *b) if key not in skip}
    return {key: pair for key, pair in pairs.items() if not _same(*pair)}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def _sentences(
    pairs: Mapping[str, tuple[Any, Any]], labels: tuple[str, str], noun: str = ""
) -> list[str]:
    def shown(value: Any) -> str:
        text = "absent" if value is None else repr(value)
        return text if len(text) <= 60 else f"{text[:57]}..."

    return [
        f"{noun}{name} is {shown(a)} in {labels[0]} and {shown(b)} in {labels[1]}"
        for name, (a, b) in pairs.items()
    ]
