"""Draws docs/kl.svg from the table of accuracy in docs/performance.md."""

import re

from harness import ROOT

from ktconvert.comparison.plot import Point, draw

PLOT = ROOT / "docs/kl.svg"
_ROW = re.compile(
    r"^\| (\S+) \| \**`?(.+?)`?\** \| ([\d,]+) \| ([\d.]+)(?: ± ([\d.]+))? \|", re.MULTILINE
)


def plot() -> str:
    manual = (ROOT / "docs/performance.md").read_text()
    rows = _ROW.findall(manual.partition("| Engine | Recipe |")[2].partition("\n\n")[0])
    points = [
        Point(label, engine, 1e6 * int(size.replace(",", "")), float(kl), float(error or 0))
        for engine, label, size, kl, error in rows
        if label != "amxint4"  # Our line joins the best pack of each size.
    ]
    points.sort(key=lambda point: point.series != "ktrt")
    return draw(points, "granite-3.1-1b-a400m-instruct, on WikiText-2")


if __name__ == "__main__":
    PLOT.write_text(plot())
