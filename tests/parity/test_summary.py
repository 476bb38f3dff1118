"""The report's few lines for the terminal."""

import re
from pathlib import Path

import pytest

from ktconvert.parity.summary import REFERENCES, summary
from parity.test_page import failing_report, make_report, replace


def test_it_opens_with_the_verdict_the_kl_and_the_worst_parts():
    report = make_report(dense=1)
    report["layers"][0]["experts_error"] = 0.042
    report["layers"][1]["expert_errors"][6] = 0.06
    report["layers"][1]["expert_limits"][6] = 0.1
    lines = [" ".join(line.split()) for line in summary(report).splitlines()]
    assert lines[0].startswith("Parity: PASS")
    assert lines[2:4] == [
        "Size 544.9 MB, 3.27 bits a weight",
        "KL divergence 0.0213 mean; expected 0.0254, limit 0.064",
    ]
    assert lines[5:8] == [
        "Same top token 93.4%",
        "Worst layer layer 0, MLP: error 4.20%, limit 6.00%",
        "Worst expert layer 1, expert 6: error 6.00%, limit 10.00%",
    ]


@pytest.mark.parametrize(
    ("mean", "expected", "limit", "words"),
    [
        (0.01, 0.02, 0.05, "loses less than this size should"),
        (0.021, 0.02, 0.05, "loses about what this size should"),
        (0.04, 0.02, 0.05, "more than this size should, but is within the limit"),
        (0.06, 0.02, 0.05, "more than this size should, and is past the limit"),
        (0.5, 0.6, 0.4, "too much for this model"),
        (0.41, 0.39, 0.4, "past the limit"),
        (None, 0.02, 0.05, "cannot be judged"),
    ],
)
def test_the_kl_is_judged_in_words(mean, expected, limit, words):
    report = make_report()
    report["logits"] |= {"kl_mean": mean, "kl_expected": expected, "kl_limit": limit}
    assert words in summary(report).splitlines()[1]


def test_an_indexer_can_be_the_worst_part():
    report = make_report()
    report["layers"][2] |= {"indexer_error": 0.03, "indexer_limit": 0.02}
    assert "layer 2, indexer: error 3.00%, limit 2.00%" in summary(report)


def test_what_a_report_lacks_is_left_out():
    report = make_report(experts=0)
    del report["pack_bytes"], report["bits_per_weight"]
    assert not re.search("Size|expert", summary(report))


def test_nulls_are_called_not_finite():
    text = summary(replace(failing_report(), float, None))
    assert "layer 0, attention: error not finite" in text


def test_the_reference_points_are_the_manuals():
    manual = (Path(__file__).parents[2] / "docs/performance.md").read_text().replace("**", "")
    for name, extremes in REFERENCES.items():
        row = re.search(rf"^\| \S+ \| {name.split()[-1]} \|.*±.*", manual, re.MULTILINE)[0]
        means = [float(mean) for mean in re.findall(r"([\d.]+) ±", row)]
        assert (min(means), max(means)) == extremes
