"""The plot, read back as XML and measured in a browser."""

import itertools
import re
import shutil
from xml.etree import ElementTree

import pytest
from numpy.testing import assert_allclose
from playwright.sync_api import sync_playwright

from ktconvert.comparison.plot import Point, draw

SERIES = {
    "ours": [(470, 0.2), (545, 0.09), (620, 0.055), (780, 0.023), (1348, 0.004)],
    "theirs": [(472, 0.22), (623, 0.06), (787, 0.025)],
    "others": [(822, 0.075), (822, 0.041), (1422, 0.0036)],
}
SPREAD = [
    Point(f"{name} at {size} MB", name, size * 1e6, kl, kl / 20)
    for name, own in SERIES.items()
    for size, kl in own
]
HEAPED = [
    Point(f"Qwen3-235B-A22B-Instruct-2507-模型-WWW-Q{n}_K_XL", "a", 130e9, 0.02, 0.004)
    for n in range(10)
]


def of_class(root, name):
    return [each for each in root.iter() if name in each.get("class", "").split()]


def numbers(path):
    return [float(each) for each in re.findall(r"-?[\d.]+", path.get("d"))]


def test_points_and_bars_lie_where_the_axes_say():
    root = ElementTree.fromstring(
        draw([Point("a", "s", 400e6, 0.1, 0.05), Point("b", "s", 800e6, 0.01, 0.005)])
    )
    across = {each.text: float(each.get("x")) for each in of_class(root, "x")}
    down = {each.text: float(each.get("y")) - 4 for each in of_class(root, "y")}
    a, b = of_class(root, "point")
    assert_allclose(numbers(of_class(a, "mark")[0])[:2], [across["400"], down["0.1"]])
    assert_allclose(numbers(of_class(b, "mark")[0])[:2], [across["800"], down["0.01"]])
    assert_allclose(numbers(of_class(a, "bar")[0])[2], down["0.05"])
    assert_allclose(down["0.01"] - down["0.02"], down["0.05"] - down["0.1"], atol=0.2)


def test_a_line_joins_each_series_by_size():
    root = ElementTree.fromstring(draw(SPREAD[::-1]))
    lines = [numbers(each)[::2] for each in root if "line" in each.get("class", "")]
    assert [len(line) for line in lines] == [3, 3, 5]
    assert all(line == sorted(line) for line in lines)


def test_names_stay_text():
    name = '"/><script>&amp;'
    root, plain = (
        ElementTree.fromstring(draw([Point(each, each, 1e9, 0.1)], each))
        for each in (name + "\0\udc80", "a")
    )
    assert [each.tag for each in root.iter()] == [each.tag for each in plain.iter()]
    assert sum(each.text == name + "\ufffd\ufffd" for each in root.iter()) == 3


@pytest.mark.parametrize(("kl", "error"), [(0, 0), (1e-14, 1e-15), (0.1, 0.5), (300, 1)])
def test_extreme_points_stay_inside(kl, error):
    root = ElementTree.fromstring(draw([Point("a", "s", 1e5, kl, error)]))
    x, y = numbers(of_class(of_class(root, "point")[0], "mark")[0])[:2]
    assert 0 < x < int(root.get("width"))
    assert 0 < y < int(root.get("height"))
    assert of_class(root, "y")


@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs chromium.")
def test_in_a_browser_no_text_covers_another_or_a_point():
    boxes = "all => all.map(e => e.getBoundingClientRect().toJSON())"

    def apart(a, b):
        sides = ("right", "left"), ("bottom", "top")
        return any(a[end] <= b[start] or b[end] <= a[start] for end, start in sides)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for points in SPREAD, HEAPED, [*SPREAD, Point("F32", "others", 5e9, 0)]:
            page.set_content(draw(points, "A long title " * 20))
            texts, marks, [paper] = (
                page.eval_on_selector_all(each, boxes) for each in ("text", ".mark", ".paper")
            )
            assert len(texts) > len(points)
            assert all(apart(*pair) for pair in itertools.combinations(texts, 2))
            assert all(apart(*pair) for pair in itertools.product(texts, marks))
            assert all(paper["left"] <= t["left"] and t["right"] <= paper["right"] for t in texts)
