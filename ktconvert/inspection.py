"""`ktconvert inspect`: what a source or a pack holds."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from ktconvert.planning.encodings import Choices, plan_files, storages
from ktconvert.sources import Source, open_headers
from ktconvert.targets import TARGETS
from ktformats.errors import InputError
from ktformats.manifest import is_pack
from ktformats.reader import Pack
from ktrt.console import size_text
from ktrt.models import model_of
from ktrt.models.decoder import Decoder


def inspect(given: str) -> dict[str, Any]:
    if is_pack(Path(given)):
        pack = Pack(Path(given))
        model, description = model_of(pack), pack.description
        encodings = {name: entry.storage.encoding for name, entry in pack.manifest.tensors.items()}
        return {
            "kind": "pack",
            "name": description.origin.get("name"),
            "family": description.family,
            "target": description.target,
            "format_version": pack.manifest.version,
            "bytes": pack.nbytes,
            "verdict": (pack.report() or {}).get("verdict"),
            **_facts(model, encodings),
        }
    with open_headers(given) as source:
        return {
            "kind": "source",
            "name": source.location.name,
            "family": source.family,
            "bytes": source.nbytes,
            "pack_bytes": _pack_sizes(source),
            **_facts(source.model, {w.name: source.kind(w).lower() for w in source.model.weights}),
        }


def _pack_sizes(source: Source) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name in TARGETS:
        try:
            planned = storages(plan_files(source, Choices(name)))
            sizes[name] = sum(each.nbytes for each in planned.values())
        except InputError:
            if not sizes:  # The first target suits any model that can be packed at all.
                raise
    return sizes


def _facts(model: Decoder, encodings: dict[str, str]) -> dict[str, Any]:
    routed = [layer.routed for layer in model.layers if layer.routed]
    return {
        "parameters": sum(math.prod(weight.shape) for weight in model.weights),
        "layers": len(model.layers),
        "experts": max((each.gate.experts for each in routed), default=1),
        "experts_per_token": model.top_k,
        "context": model.context,
        "mtp": bool(model.mtp),
        "vision": bool(model.tower),
        "config": model.config.used,
        "tensors": [
            {"name": w.name, "shape": list(w.shape), "encoding": encodings[w.name]}
            for w in model.weights
        ],
    }


def describe(facts: dict[str, Any]) -> str:
    weights: Counter[str] = Counter()
    for tensor in facts["tensors"]:
        weights[tensor["encoding"]] += math.prod(tensor["shape"])
    config = facts["config"]
    rows = {
        facts["kind"].capitalize(): facts["name"],
        "Family": facts["family"],
        "Size": size_text(facts["bytes"]),
        "Parameters": ", ".join(f"{count:,} in {name}" for name, count in weights.most_common()),
        "Layers": f"{facts['layers']}, {config['hidden_size']} wide",
        "Context": f"{facts['context']:,} tokens",
    }
    if facts["experts"] > 1:
        rows["Experts"] = f"{facts['experts']}, of which a token uses {facts['experts_per_token']}"
    parts = {"mtp": "an MTP layer", "vision": "a vision tower"}
    if held := [text for key, text in parts.items() if facts[key]]:
        rows["Also"] = " and ".join(held)
    if facts["kind"] == "pack":
        rows["Target"] = f"{facts['target']}, format version {facts['format_version']}"
        rows["Parity"] = facts["verdict"] or "not measured"
    else:
        rows["As a pack"] = ", ".join(f"{t} {size_text(n)}" for t, n in facts["pack_bytes"].items())
    return "\n".join(f"{label:12}{value}" for label, value in rows.items())
