"""Gathers the measures into parity.json and parity.html."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ktconvert import texts
from ktconvert.parity.layers import Walk
from ktconvert.parity.page import render_page
from ktconvert.parity.perplexity import other_perplexity
from ktconvert.parity.rounding import Rounding
from ktconvert.parity.tensors import measure_tensors
from ktconvert.parity.tower import measure_tower
from ktconvert.parity.verdict import ABSURD_PERPLEXITY, Judge
from ktconvert.planning.encodings import source_kinds
from ktconvert.sources import Source
from ktconvert.targets import PARITY_TOKENS
from ktconvert.workers import torch_workers
from ktformats.errors import InputError
from ktformats.manifest import REPORT_FILE, REPORT_PAGE_FILE
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.console import notice, progress
from ktrt.models import FAMILIES, model_of
from ktrt.models.decoder import LEFT_OUT_MTP, Decoder


def measure(
    source: Source, pack: Pack, device: Device, text: Path | None, allow_high_perplexity: bool
) -> dict[str, Any]:
    """`text` replaces the built-in one."""
    model = model_of(pack)
    passages = texts.load_passages(text or texts.PARITY, source, PARITY_TOKENS)
    sequences = [passage.tokens for passage in passages]
    tokens = sum(map(len, sequences))
    if tokens >= PARITY_TOKENS - 1:
        notice(f"Parity is measured on the first {tokens:,} tokens.")
    mtp = model.mtp if source.model.mtp else None
    tower = model.tower if source.model.tower else None
    if mtp and max(map(len, sequences)) < 3:
        raise InputError(f"{text} is too short to test an MTP layer. Give at least three tokens.")
    kinds = source_kinds(source)
    # If not, the errors include those of the rounded source that the pack was made from.
    own_source = pack.description.origin.get("kinds", kinds) == kinds
    rounding = Rounding(pack, foreign=not own_source)
    # Only for our own text do we know what perplexity a sound model has, and not if it was
    # trained to transcribe images: our text comes with none.
    known = text is None and not FAMILIES[source.family].has_tower
    perplexity_fails = known and not allow_high_perplexity
    layers, tensors, mtp_entry, vision = [], [], None, None
    with (
        progress("Parity", len(model.layers) + 1 + bool(mtp) + bool(tower)) as advance,
        torch_workers(device.threads) as workers,
    ):
        walk = Walk(source, pack, rounding, device, passages, workers)
        compare = partial(measure_tensors, source, pack, rounding, workers)
        for index, layer in enumerate(model.layers):
            tensors += compare(layer.weights, index)
            layers.append({"index": index, **walk.layer(layer)})
            pack.release()
            advance(1)
        tensors += compare(model.outer_weights)
        logits = walk.logits(model)
        advance(1)
        if mtp:
            tensors += compare(mtp.weights)
            mtp_entry = walk.mtp(mtp)
            pack.release()
            advance(1)
        if tower:
            tensors += compare(tower.weights)
            vision = measure_tower(source, pack, rounding, device, tower, workers)
            advance(1)
    other = None
    if perplexity_fails and not logits["perplexity_source"] <= ABSURD_PERPLEXITY:
        with torch_workers(device.threads) as workers:
            other = other_perplexity(source, PARITY_TOKENS, workers)
    report = {
        "source": source.location.name,
        "own_source": own_source,
        "target": pack.description.target,
        "pack_bytes": pack.nbytes,
        "bits_per_weight": 8 * pack.nbytes / sum(math.prod(w.shape) for w in model.weights),
        "family": source.family,
        "kernels": device.kernels,
        "text": text.name if text else "built-in",
        "tokens": tokens,
        "as_replies": any(each.scored < len(each.tokens) - 1 for each in passages),
        "logits": logits,
        "other_perplexity": other,
        "layers": layers,
        "mtp": mtp_entry,
        "vision": vision,
        "not_compared": list(_one_sided(model, source)),
        "tensors": tensors,
    }
    return _for_json(Judge(report, model, pack).conclude(perplexity_fails))


def report_files(report: dict[str, Any]) -> dict[str, bytes]:
    return {
        REPORT_FILE: (json.dumps(report, indent=1, allow_nan=False) + "\n").encode(),
        REPORT_PAGE_FILE: render_page(report).encode(errors="replace"),
    }


def _one_sided(model: Decoder, source: Source) -> Iterator[str]:
    mtp = source.model.mtp or (source.model.knows_mtp and LEFT_OUT_MTP in source.left_out)
    for part, packed, original in (
        ("MTP layer", model.mtp, mtp),
        ("vision tower", model.tower, source.model.tower),
    ):
        if packed and not original:
            yield f"The source has no {part}, so only the probe checks the pack's."
        elif original and not packed:
            yield f"The source's {part} is not in the pack."


def _for_json(value: Any) -> Any:
    """Six digits are all that mean anything, and JSON has null but no NaN."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
