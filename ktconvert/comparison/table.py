"""A comparison as a table for the terminal."""

import textwrap
from typing import Any

from rich.cells import cell_len

from ktconvert.comparison.plot import LEAST_KL, printable
from ktrt.console import size_text

_HEADINGS = ["Kind", "Size", "Bits", "Read a token", "KL ± error", "× the first", "Same top token"]
_NOTE_WIDTH = 100


def describe(facts: dict[str, Any]) -> str:
    candidates = facts["candidates"]
    rows = [["", *_HEADINGS], *map(_row, candidates)]
    # A ratio needs a second candidate, and a first that differs from the source.
    if not (has_ratios := len(candidates) > 1 and (candidates[0]["kl_mean"] or 0) >= LEAST_KL):
        rows = [row[:-2] + row[-1:] for row in rows]
    else:
        rows[1][-2] = "1"
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        f"Against {printable(facts['source'])} in float32, on {facts['tokens']:,} tokens of "
        f"{printable(facts['text'])} text:",
        "",
        *("  ".join(map(_padded, row, widths, range(len(row)))).rstrip() for row in rows),
        "",
        *(textwrap.fill(note, _NOTE_WIDTH) for note in _notes(facts, has_ratios)),
    ]
    if facts["plot"]:
        lines.append(f"The plot is in {printable(facts['plot'])}.")
    return "\n".join(lines)


def _row(entry: dict[str, Any]) -> list[str]:
    return [
        printable(entry["name"]),
        "GGUF" if entry["kind"] == "gguf" else printable(entry["target"]),
        size_text(entry["bytes"]),
        f"{entry['bits_per_weight']:.2f}",
        size_text(entry["bytes_per_token"]),
        _with_error(entry["kl_mean"], entry["kl_error"], 5),
        _with_error(entry["kl_ratio"], entry["kl_ratio_error"], 3),
        f"{entry['top1_agreement']:.1%}",
    ]


def _with_error(value: float | None, error: float | None, places: int) -> str:
    if value is None:
        return "not finite"
    form = ".1e" if 0 < value < 10 ** (1 - places) / 2 else f".{places}f"
    return format(value, form) + ("" if error is None else f" ± {error:{form}}")


def _padded(cell: str, width: int, column: int) -> str:
    space = " " * (width - cell_len(cell))
    return cell + space if column < 2 else space + cell


def _notes(facts: dict[str, Any], has_ratios: bool) -> list[str]:
    candidates, kinds = facts["candidates"], {entry["kind"] for entry in facts["candidates"]}
    notes = ["KL is the mean KL divergence from the source, in nats: lower is better."]
    if facts["error_groups"] > 1:
        notes[0] += (
            f" Errors are standard errors across {facts['error_groups']} {facts['error_unit']}."
        )
        if has_ratios:
            notes[0] += " The ratio pairs the same tokens, so go by it to tell two rows apart."
    if "pack" in kinds:
        notes.append(f"Packs run on the {facts['kernels']} kernels, with their default KV cache.")
    if "gguf" in kinds:
        notes.append(
            "GGUFs are decoded to float. That spares them llama.cpp's rounding of activations, and "
            "so flatters them slightly, most of all at 8 bits."
        )
    failed = (printable(entry["name"]) for entry in candidates if entry["verdict"] == "fail")
    return notes + [f"{name} fails its parity check, so ktrt refuses it." for name in failed]
