"""What a reader of a parity report needs first, for its page and as a few lines of text."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

from ktrt.console import size_text

Record = dict[str, Any]

_FINDINGS_SHOWN = 5

# The least and the most mean KL over the three texts of docs/performance.md.
REFERENCE_MODEL = "granite-3.1-1b-a400m"
REFERENCES = {
    "amxint8": (0.00318, 0.00997),
    "amxint4": (0.0189, 0.0545),
    "llama.cpp's Q4_K_M": (0.0663, 0.1365),
}


class Worst(NamedTuple):
    layer: int
    part: str
    error: float | None
    limit: float | None


def finite(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def share(error: float | None, limit: float | None) -> float:
    """The error as a multiple of its limit. A missing number is worse than any other."""
    if not (finite(error) and finite(limit)):
        return math.inf
    if limit <= 0:
        return math.inf if error > 0 else 0.0
    return error / limit


def worst_layer(layers: Iterable[Record]) -> Worst | None:
    """Gives the sublayer that is nearest to its own limit, or farthest past it."""
    return _worst(
        Worst(layer["index"], part, layer[f"{key}_error"], layer[f"{key}_limit"])
        for layer in layers
        for key, part in (
            ("attention", "attention"),
            ("indexer", "indexer"),
            ("experts", "experts" if layer["expert_errors"] else "MLP"),
        )
        if f"{key}_limit" in layer
    )


def worst_expert(layers: Iterable[Record]) -> Worst | None:
    return _worst(
        Worst(layer["index"], f"expert {expert}", *pair)
        for layer in layers
        for expert, pair in enumerate(
            zip(layer["expert_errors"], layer["expert_limits"], strict=True)
        )
    )


def _worst(parts: Iterable[Worst]) -> Worst | None:
    return max(parts, key=lambda part: share(part.error, part.limit), default=None)


def pack_size(report: Record) -> str:
    """It is empty for a report that does not say."""
    size, bits = report.get("pack_bytes"), report.get("bits_per_weight")
    parts = [size_text(size)] if finite(size) else []
    return ", ".join(parts + ([f"{bits:.2f} bits a weight"] if finite(bits) else []))


def standing(report: Record) -> str:
    """Says in a sentence how the mean KL stands to the expected one, and to the limit."""
    mean, expected, limit = (report["logits"][f"kl_{key}"] for key in ("mean", "expected", "limit"))
    if not (finite(mean) and finite(expected) and finite(limit)):
        return "The KL divergence cannot be judged, since a figure is not finite."
    basis = "this size should" if report.get("own_source", True) else "its rounded source should"
    if mean > limit and limit < expected:
        return f"The pack is past the limit: even what {basis} lose is too much for this model."
    if mean > limit:
        return f"The pack loses more than {basis}, and is past the limit."
    if mean > 1.25 * expected:
        return f"The pack loses more than {basis}, but is within the limit."
    return f"The pack loses {'less than' if mean < 0.8 * expected else 'about what'} {basis}."


def _number(value: float | None, form: str) -> str:
    return format(value, form) if finite(value) else "not finite"


def _opening(report: Record) -> Iterator[str]:
    logits, layers = report["logits"], report["layers"]
    yield (
        f"Parity: {report['verdict'].upper()}, on {report['tokens']:,} tokens of {report['text']} "
        f"text, through the {report['kernels']} kernels"
    )
    yield f"  {standing(report)}"
    if not report["own_source"]:
        yield "  The pack was made from another form of this model, whose loss is included."
    if size := pack_size(report):
        yield f"  Size             {size}"
    mean, expected, limit = (
        _number(logits[f"kl_{k}"], ".3g") for k in ("mean", "expected", "limit")
    )
    yield f"  KL divergence    {mean} mean; expected {expected}, limit {limit}"
    known = (f"{name} {low:.2g}-{high:.2g}" for name, (low, high) in REFERENCES.items())
    yield f"  Granite's KL     {', '.join(known)}"
    yield f"  Same top token   {_number(logits['top1_agreement'], '.1%')}"
    for label, worst in ("layer", worst_layer(layers)), ("expert", worst_expert(layers)):
        if worst:
            yield (
                f"  Worst {label:11}layer {worst.layer}, {worst.part}: "
                f"error {_number(worst.error, '.2%')}, limit {_number(worst.limit, '.2%')}"
            )


def summary(report: Record) -> str:
    logits, layers, findings = report["logits"], report["layers"], report["findings"]
    lines = [
        *_opening(report),
        f"  Perplexity       {_number(logits['perplexity_source'], ',.3f')} source, "
        f"{_number(logits['perplexity_pack'], ',.3f')} pack",
        f"  Tail of the KL   {_number(logits['kl_p99'], '.3g')} at the 99th percentile",
    ]
    if agreements := [e["routing_agreement"] for e in layers if e["routing_agreement"] is not None]:
        lines.append(f"  Same experts     {sum(agreements) / len(agreements):.1%}")
    if mtp := report["mtp"]:
        lines.append(
            f"  MTP layer        KL {_number(mtp['logits']['kl_mean'], '.4f')} mean, "
            f"same top token {_number(mtp['logits']['top1_agreement'], '.1%')}"
        )
    if vision := report["vision"]:
        lines.append(
            f"  Vision tower     error {_number(vision['output_error'], '.1%')} at its output"
        )
    lines += [f"  {sentence}" for sentence in report["not_compared"]]
    lines += [f"  {f['severity']}: {f['message']} {f['fix']}" for f in findings[:_FINDINGS_SHOWN]]
    if len(findings) > _FINDINGS_SHOWN:
        lines.append(f"  and {len(findings) - _FINDINGS_SHOWN} more findings in the report")
    return "\n".join(lines)
