"""Render a parity report as one self-contained HTML page.

Everything is drawn here, as HTML and SVG. The page's only script is the heat map's read-out.
"""

import base64
import functools
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import groupby

import jinja2
import numpy as np
from PIL import Image

from ktconvert.parity import summary
from ktconvert.parity.summary import Record, finite, share
from ktconvert.parity.verdict import WARN_SHARE

# Cool colours only, so that red and magenta are left to mean trouble.
RAMP = ((240, 246, 232), (178, 221, 203), (104, 178, 198), (56, 118, 170), (34, 62, 116))
SHADES = 64
PAST_LIMIT = (226, 38, 28)
NOT_FINITE = (214, 0, 214)
NO_EXPERT = (255, 255, 255)

# Bad cells are ringed where they are too narrow to spot, unless the rings would hide the map.
MIN_RINGED_COLUMNS = 65
MAX_RINGS = 48

# The plot's drawing area, in the units of its 1080 × 330 view box.
LEFT, RIGHT, TOP, BOTTOM = 64, 1068, 34, 286


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = _percent
    environment.tests["finite"] = finite
    environment.globals |= {"share": share, "warn_share": WARN_SHARE}
    source = resources.files(__package__).joinpath("page.html.j2").read_text(encoding="utf-8")
    return environment.from_string(source)


def render_page(report: Record) -> str:
    """Return parity.html for the contents of parity.json."""
    layers, stages = report["layers"], report["vision"]["stages"] if report["vision"] else []
    return _template().render(
        report=report,
        size=summary.pack_size(report),
        standing=summary.standing(report),
        bars=_kl_bars(report["logits"]),
        reference_model=summary.REFERENCE_MODEL,
        references=summary.REFERENCES,
        worst_layer=summary.worst_layer(layers),
        worst_expert=summary.worst_expert(layers),
        stages=sorted(stages, key=_tensor_share, reverse=True),
        findings=sorted(report["findings"], key=lambda finding: finding["severity"] != "fail"),
        layers=sorted(layers, key=_layer_share, reverse=True),
        tensors=sorted(report["tensors"], key=_tensor_share, reverse=True),
        plot=_plot(layers) if layers else None,
        heat=_heat_map(layers) if any(layer["expert_errors"] for layer in layers) else None,
    )


def _percent(fraction: float) -> str:
    value = 100 * fraction
    return f"{value:.0f}%" if 1e3 <= value < 1e6 else f"{value:.3g}%"


def _kl_bars(logits: Record) -> dict[str, float]:
    """Gives each bar's length, in percent of the longest."""
    values = {key: logits[key] for key in ("kl_mean", "kl_expected", "kl_limit")}
    longest = max(filter(finite, values.values()), default=0.0)
    return {
        key: round(100 * value / longest, 1) if finite(value) and value > 0 else 0.0
        for key, value in values.items()
    }


def _tensor_share(tensor: Record) -> float:
    return share(tensor["error"], tensor["limit"])


def _layer_share(layer: Record) -> float:
    if not finite(layer["drift"]):
        return math.inf
    if layer["expert_errors"] and not finite(layer["routing_agreement"]):
        return math.inf
    return max(
        share(layer["attention_error"], layer["attention_limit"]),
        share(layer["experts_error"], layer["experts_limit"]),
        share(layer.get("indexer_error", 0), layer.get("indexer_limit", 0)),
        *map(share, layer["expert_errors"], layer["expert_limits"]),
    )


def _label_step(count: int, most: int) -> int:
    """The smallest power of two that labels `count` items with at most `most` labels."""
    return 1 << max(0, math.ceil(math.log2(count / most)))


@dataclass(frozen=True)
class Axes:
    """Layers across, and the decades from 10**low to 10**high upwards."""

    layers: int
    low: int
    high: int

    @classmethod
    def around(cls, layers: int, values: Iterable[float]) -> "Axes":
        # Clamped, so that one exploded or exact layer does not flatten all the others.
        logs = [min(max(math.log10(value), -7), 2) for value in values if value > 0] or [-2]
        low = math.floor(min(logs))
        return cls(layers, low, max(math.ceil(max(logs)), low + 1))

    def x(self, position: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (position + 0.5) / self.layers, 1)

    def y(self, value: float) -> float:
        height = (math.log10(value) - self.low) / (self.high - self.low) if value > 0 else 0
        return round(BOTTOM - (BOTTOM - TOP) * min(max(height, 0), 1), 1)

    def ticks(self) -> list[tuple[float, str]]:
        steps = (1, 2, 5) if self.high - self.low <= 4 else (1,)
        values = [step * 10.0**decade for decade in range(self.low, self.high) for step in steps]
        return [(self.y(value), _percent(value)) for value in [*values, 10.0**self.high]]


def _plot(layers: Sequence[Record]) -> Record:
    keys = ("attention_error", "attention_limit", "experts_error", "experts_limit", "drift")
    values = (layer[key] for layer in layers for key in keys if finite(layer[key]))
    axes = Axes.around(len(layers), values)
    labelled = range(0, len(layers), _label_step(len(layers), 32))
    return {
        "left": LEFT,
        "right": RIGHT,
        "bottom": BOTTOM,
        "y_ticks": axes.ticks(),
        "x_ticks": [(axes.x(position), layers[position]["index"]) for position in labelled],
        "series": [
            _series(axes, layers, "drift", "drift", None),
            _series(axes, layers, "attention", "attention_error", "attention_limit"),
            _series(axes, layers, "experts", "experts_error", "experts_limit"),
        ],
    }


def _series(
    axes: Axes, layers: Sequence[Record], name: str, key: str, limit_key: str | None
) -> Record:
    """One curve, broken wherever a value is not finite, and the steps of its limit."""
    line, limits, points, faults = "", "", [], []
    pen = "M"
    for position, layer in enumerate(layers):
        x, value = axes.x(position), layer[key]
        if not finite(value):
            faults.append({"x": x, "layer": layer["index"]})
            pen = "M"
            continue
        y = axes.y(value)
        line += f"{pen}{x} {y}"
        pen = "L"
        past = limit_key is not None and share(value, layer[limit_key]) > 1
        points.append({"x": x, "y": y, "layer": layer["index"], "value": value, "past": past})
    start = 0
    for limit, run in groupby(layer[limit_key] for layer in layers if limit_key):
        stop = start + len(list(run))
        if finite(limit):
            limits += f"M{axes.x(start - 0.5)} {axes.y(limit)}H{axes.x(stop - 0.5)}"
        start = stop
    return {"name": name, "line": line, "limits": limits, "points": points, "faults": faults}


def _heat_map(layers: Sequence[Record]) -> Record:
    """One pixel for each expert: 61 × 384 elements would make the page large and slow."""
    rows, columns = len(layers), max(len(layer["expert_errors"]) for layer in layers)
    errors = np.zeros((rows, columns))
    shares = np.full((rows, columns), -1.0)  # Negative where a layer has no such expert.
    for row, layer in enumerate(layers):
        cells = layer["expert_errors"]
        errors[row, : len(cells)] = [error if finite(error) else math.nan for error in cells]
        shares[row, : len(cells)] = list(map(share, cells, layer["expert_limits"]))

    # Only sound cells set the scale, so that a fault does not wash out the rest.
    sound = errors[(shares > 0) & (shares <= 1)]
    # Nor may a few unusually exact ones.
    low, high = np.quantile(sound, [0.05, 1]).tolist() if sound.size else (0.01, 0.1)
    high = max(high, 1.1 * low)
    level = np.log(np.nan_to_num(errors).clip(low, high) / low) / math.log(high / low)
    pixels = np.rint(level * (SHADES - 1)).astype(np.uint8)
    pixels[shares > 1] = SHADES
    pixels[np.isinf(shares)] = SHADES + 1
    pixels[shares < 0] = SHADES + 2
    stops = np.linspace(0, SHADES - 1, len(RAMP))
    ramp = [np.interp(np.arange(SHADES), stops, channel) for channel in zip(*RAMP, strict=True)]
    palette = np.vstack([np.transpose(ramp), PAST_LIMIT, NOT_FINITE, NO_EXPERT]).astype(np.uint8)

    bad = np.argwhere(shares > 1).tolist()
    row_height = min(max(480 // rows, 8), 18)
    labelled = range(0, rows, _label_step(rows, rows * row_height // 16 or 1))
    return {
        "rows": rows,
        "columns": columns,
        "height": rows * row_height,
        "png": base64.b64encode(_png(pixels, palette)).decode(),
        "scale": [low, math.sqrt(low * high), high] if sound.size else [],
        "ramp": RAMP,
        "past_limit": PAST_LIMIT,
        "not_finite": NOT_FINITE,
        "past_count": int((pixels == SHADES).sum()),
        "fault_count": int((pixels == SHADES + 1).sum()),
        "rings": bad if columns >= MIN_RINGED_COLUMNS and len(bad) <= MAX_RINGS else [],
        "row_ticks": [(row, layers[row]["index"]) for row in labelled],
        "column_ticks": range(0, columns, _label_step(columns, 16)),
        "data": [_readout(layer) for layer in layers],
    }


def _readout(layer: Record) -> Record:
    """A layer's numbers for the script, in percent and cut to the digits that it shows."""

    def short(value: float) -> float | None:
        return float(f"{100 * value:.3g}") if finite(value) and finite(100 * value) else None

    return {
        "index": layer["index"],
        "limit": short(min(filter(finite, layer["expert_limits"]), default=math.nan)),
        "errors": list(map(short, layer["expert_errors"])),
        "tokens": [count if finite(count) else None for count in layer["expert_tokens"]],
    }


def _png(pixels: np.ndarray, palette: np.ndarray) -> bytes:
    """Encode uint8 pixels [height, width] that index a uint8 palette [colours, 3]."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.putpalette(palette.tobytes())
    image.save(file, "PNG")
    return file.getvalue()
