"""A parity report in a few lines of text."""

from typing import Any

_FINDINGS_SHOWN = 5


def summary(report: dict[str, Any]) -> str:
    logits, layers, findings = report["logits"], report["layers"], report["findings"]

    def number(value: float | None, form: str) -> str:
        return "not finite" if value is None else format(value, form)

    def worst(key: str) -> str:
        layer = max(layers, key=lambda entry: float("inf") if entry[key] is None else entry[key])
        return f"{number(layer[key], '.1%')} (layer {layer['index']})"

    lines = [
        f"Parity: {report['verdict'].upper()}, on {report['tokens']:,} tokens of {report['text']} "
        f"text, through the {report['kernels']} kernels",
        f"  KL divergence    {number(logits['kl_mean'], '.4f')} mean, "
        f"{number(logits['kl_p99'], '.4f')} at the 99th percentile",
        f"  Expected KL      {number(logits['kl_expected'], '.4f')} mean, from rounding alone",
        f"  Same top token   {number(logits['top1_agreement'], '.1%')}",
        f"  Perplexity       {number(logits['perplexity_source'], ',.3f')} source, "
        f"{number(logits['perplexity_pack'], ',.3f')} pack",
        f"  Largest error    attention {worst('attention_error')}, "
        f"experts {worst('experts_error')}",
    ]
    if not report["own_source"]:
        lines.insert(
            1, "  The pack was made from another form of this model, whose loss is included."
        )
    if agreements := [e["routing_agreement"] for e in layers if e["routing_agreement"] is not None]:
        lines.append(f"  Same experts     {sum(agreements) / len(agreements):.1%}")
    if mtp := report["mtp"]:
        lines.append(
            f"  MTP layer        KL {number(mtp['logits']['kl_mean'], '.4f')} mean, "
            f"same top token {number(mtp['logits']['top1_agreement'], '.1%')}"
        )
    if vision := report["vision"]:
        lines.append(
            f"  Vision tower     error {number(vision['output_error'], '.1%')} at its output"
        )
    lines += [f"  {sentence}" for sentence in report["not_compared"]]
    lines += [f"  {f['severity']}: {f['message']} {f['fix']}" for f in findings[:_FINDINGS_SHOWN]]
    if len(findings) > _FINDINGS_SHOWN:
        lines.append(f"  and {len(findings) - _FINDINGS_SHOWN} more findings in the report")
    return "\n".join(lines)
