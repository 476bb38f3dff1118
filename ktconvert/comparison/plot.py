"""KL divergence against size, as one self-contained SVG."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ktconvert.comparison.labels import ADJACENT, Box, Segment, Spot, place, text_width

OPENING = '<svg class="ktconvert-plot" '  # A file that starts so is a plot of ours.
LEAST_KL = 1e-6  # Anything less is drawn here, so that an exact copy does not flatten the rest.

_WIDTH, _PLOT_HEIGHT, _LEFT, _RIGHT, _MARGIN = 820, 380, 92, 796, 20
_FONT, _TITLE_FONT, _LINE = 13, 16, 18
_LABEL_WIDTH = 250
# Each series has a shape too, for readers who cannot tell its colour.
_SHAPES = (
    "m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
    "m-4.5-4.5h9v9h-9z",
    "m0-6 6 6-6 6-6-6z",
    "m0-6 6 10h-12z",
    "m0 6 6-10h-12z",
)
# It paints its own background, since a page's theme need not be the system's.
_STYLE = """
.ktconvert-plot { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; }
.ktconvert-plot text { fill: currentColor; }
.paper { fill: #fff; } .ink { color: #1c2430; } .soft { color: #56606e; } .grid { stroke: #e3e6eb; }
.s0 { color: #1a62b3; } .s1 { color: #a85400; } .s2 { color: #17703c; } .s3 { color: #8d3fb0; }
.s4 { color: #56606e; }
.line, .bar, .leader { fill: none; stroke: currentColor; stroke-width: 1.3; }
.line { stroke-width: 2; opacity: 0.55; } .leader { stroke-width: 0.8; stroke-dasharray: 2 2; }
.mark { fill: currentColor; } .title { font-size: 16px; font-weight: 600; }
@media (prefers-color-scheme: dark) {
.paper { fill: #0d1117; } .ink { color: #e6edf3; } .soft { color: #a3adba; }
.grid { stroke: #2a313c; } .s0 { color: #6cb2ff; } .s1 { color: #f5a85a; }
.s2 { color: #62cf8a; } .s3 { color: #d2a0f0; } .s4 { color: #a3adba; }
}
"""


@dataclass(frozen=True)
class Point:
    label: str
    series: str
    nbytes: float
    kl: float
    error: float = 0.0  # The bar reaches this far on each side.


def printable(text: str) -> str:
    """A file's name may hold what neither XML nor a terminal can."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def draw(points: Sequence[Point], title: str | None = None) -> str:
    """A line joins each series' points by size. Series take colours in their order here."""
    if not points or not all(math.isfinite(p.nbytes + p.kl + p.error) for p in points):
        raise ValueError("A plot needs at least one point, and finite numbers.")
    series = list(dict.fromkeys(point.series for point in points))
    parts, top = [], _MARGIN + 8.0
    if title:
        shown = _shortened(title, _WIDTH - 2 * _MARGIN, 1.15 * _TITLE_FONT)
        parts.append(_text(_MARGIN, top, shown, 'class="title ink"'))
        top += 26
    legend, top = _legend(series, top)
    axes = _Axes(points, Box(_LEFT, top + 16, _RIGHT, top + 16 + _PLOT_HEIGHT))
    parts += [*legend, *axes.drawing(), *_series(points, series, axes)]
    height = round(axes.area.bottom + 56)
    name = _escaped(title or "KL divergence against size")
    return "\n".join(
        [
            f'{OPENING}xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
            f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{name}">',
            f"<style>{_STYLE}</style>",
            f'<rect class="paper" width="{_WIDTH}" height="{height}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


class _Axes:
    def __init__(self, points: Sequence[Point], area: Box) -> None:
        self.area = area
        sizes = [point.nbytes for point in points]
        room = 0.1 * (max(sizes) - min(sizes)) + 0.02 * max(*sizes, 1)
        self._least, self._most = max(0, min(sizes) - room), max(sizes) + room
        # A bar that reaches zero has no end on a log axis.
        low = min(max(point.kl - point.error, point.kl / 3, LEAST_KL) for point in points)
        high = max(max(point.kl + point.error, LEAST_KL) for point in points)
        room = max(0.08 * math.log10(high / low), 0.55 - math.log10(high / low) / 2)
        self._low, self._high = math.log10(low) - room, math.log10(high) + room

    def x(self, size: float) -> float:
        share = (size - self._least) / (self._most - self._least)
        return round(self.area.left + share * (self.area.right - self.area.left), 1)

    def y(self, kl: float) -> float:
        share = (math.log10(max(kl, LEAST_KL)) - self._low) / (self._high - self._low)
        return round(self.area.bottom - max(share, 0) * _PLOT_HEIGHT, 1)

    def drawing(self) -> Iterator[str]:
        left, top, right, bottom = self.area
        unit, scale = ("GB", 1e9) if self._most >= 3e9 else ("MB", 1e6)
        yield '<g class="soft" text-anchor="middle">'
        for size in self._sizes():
            yield f'<path class="grid" d="M{self.x(size)} {top}V{bottom}"/>'
            yield _text(self.x(size), bottom + 18, f"{size / scale:,g}", 'class="x"')
        for kl in self._divergences():
            digits = f"{kl:.6f}".rstrip("0").rstrip(".")
            yield f'<path class="grid" d="M{left} {self.y(kl)}H{right}"/>'
            yield _text(left - 6, self.y(kl) + 4, digits, 'class="y" text-anchor="end"')
        yield _text((left + right) / 2, bottom + 42, f"Size, {unit}")
        turned = f'transform="translate(15 {(top + bottom) / 2}) rotate(-90)"'
        yield _text(0, 0, "KL divergence from the source (lower is better)", turned)
        yield "</g>"

    def _sizes(self) -> list[float]:
        rough = (self._most - self._least) / 8
        steps = (digit * 10.0 ** math.floor(math.log10(rough)) for digit in (1, 2, 5, 10))
        step = next(step for step in steps if step >= rough)
        return [n * step for n in range(math.ceil(self._least / step), int(self._most / step) + 1)]

    def _divergences(self) -> list[float]:
        digits = (1, 2, 5) if self._high - self._low <= 4 else (1,)
        decades = range(math.floor(self._low), math.ceil(self._high))
        ticks = (digit * 10.0**decade for decade in decades for digit in digits)
        return [t for t in ticks if self._low <= math.log10(t) <= self._high and t > 0.9 * LEAST_KL]


def _legend(series: Sequence[str], y: float) -> tuple[list[str], float]:
    """Also gives the height of its last row."""
    parts, x = [], float(_MARGIN)
    for index, name in enumerate(series):
        shown = _shortened(name, _WIDTH - 2 * _MARGIN - 44, _FONT)
        if x + (width := 44 + text_width(shown, _FONT)) > _WIDTH and index:
            x, y = _MARGIN, y + _LINE + 2
        line = f'<path class="line" d="M{x:.1f} {y - 4.5}h24"/>'
        key = line + _mark((x + 12, y - 4.5), index) + _text(x + 30, y, shown)
        parts.append(f'<g class="s{index % len(_SHAPES)}">{key}</g>')
        x += width
    return parts, y


def _series(points: Sequence[Point], series: Sequence[str], axes: _Axes) -> Iterator[str]:
    points = sorted(points, key=lambda point: (point.nbytes, -point.kl))
    spots = [(axes.x(point.nbytes), axes.y(point.kl)) for point in points]
    bars = [(axes.y(point.kl + point.error), axes.y(point.kl - point.error)) for point in points]
    lines: list[Segment] = []
    for index, name in enumerate(series):
        own = [spot for spot, point in zip(spots, points, strict=True) if point.series == name]
        lines += itertools.pairwise(own)
        path = "L".join(f"{x} {y}" for x, y in own)
        yield f'<path class="line s{index % len(_SHAPES)}" d="M{path}"/>'
    marks = [Box(x - 6, y - 6, x + 6, y + 6) for x, y in spots]
    marks += [Box(x - 7, top, x + 7, end) for (x, _), (top, end) in zip(spots, bars, strict=True)]
    texts = [_label(point) for point in points]
    sizes = [(text_width(text, _FONT) + 2, _LINE) for text in texts]
    boxes = place(spots, sizes, marks, lines, axes.area._replace(right=_WIDTH - 4))
    for point, spot, bar, text, box in zip(points, spots, bars, texts, boxes, strict=True):
        index, x = series.index(point.series), spot[0]
        yield f'<g class="point s{index % len(_SHAPES)}">'
        figures = f"{point.nbytes / 1e6:,.1f} MB, KL {point.kl:.3g} ± {point.error:.2g}"
        yield f"<title>{_escaped(point.label)}: {figures}</title>"
        if point.error:
            yield f'<path class="bar" d="M{x} {bar[0]}V{bar[1]}m-7 0h14M{x} {bar[0]}m-7 0h14"/>'
        yield _mark(spot, index)
        if box.distance(spot) > ADJACENT:
            end = box.nearest(spot)
            yield f'<path class="leader" d="M{x} {spot[1]}L{end[0]:.1f} {end[1]:.1f}"/>'
        # The text may be narrower than its box, so it keeps to the side of its point.
        anchor = "start" if x <= box.left + 8 else "end" if x >= box.right - 8 else "middle"
        at = {"start": box.left + 1, "end": box.right - 1}.get(anchor, (box.left + box.right) / 2)
        yield _text(at, box.bottom - 4.5, text, f'class="label" text-anchor="{anchor}"')
        yield "</g>"


def _label(point: Point) -> str:
    text = _shortened(point.label, _LABEL_WIDTH, _FONT)
    return f"{text} (KL under {LEAST_KL:f})" if point.kl < LEAST_KL else text


def _shortened(text: str, width: float, size: float) -> str:
    """Names of one model's files differ at their ends, so most of what stays is from there."""
    shown = text = printable(text)
    keep = min(len(text), int(3 * width / size))
    while text_width(shown, size) > width:
        keep -= 1
        shown = f"{text[: keep // 3]}…{text[len(text) - (keep - keep // 3) :]}"
    return shown


def _mark(spot: Spot, series: int) -> str:
    shape = _SHAPES[series % len(_SHAPES)]
    return f'<path class="mark" d="M{spot[0]:.1f} {spot[1]:.1f}{shape}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{_escaped(text)}</text>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))
