"""The parity page, read back with an HTML parser."""

import base64
import io
import json
import random
import re
from html.parser import HTMLParser

import pytest
from PIL import Image

from ktconvert.parity.page import NO_EXPERT, NOT_FINITE, PAST_LIMIT, render_page

HOSTILE = '</script></title><img src=//example.com onerror=alert(1)>"\' onclick="x {{ 7*7 }} &amp;'


def make_report(layers=4, experts=8, dense=0):
    """A passing report whose first `dense` layers have no experts."""
    rng = random.Random(0)
    report = {
        "verdict": "pass",
        "source": "acme/tiny-moe",
        "target": "amxint4",
        "own_source": True,
        "pack_bytes": 544_900_000,
        "bits_per_weight": 3.266,
        "family": "granitemoe",
        "kernels": "avx512",
        "text": "built-in",
        "tokens": 2304,
        "findings": [],
        "logits": {
            "kl_mean": 0.0213,
            "kl_expected": 0.0254,
            "kl_limit": 0.064,
            "kl_p99": 0.187,
            "kl_max": 1.42,
            "top1_agreement": 0.934,
            "perplexity_source": 8.1234,
            "perplexity_pack": 8.2567,
        },
        "layers": [],
        "mtp": None,
        "vision": None,
        "not_compared": [],
        "tensors": [],
    }
    for index in range(layers):
        count = experts if index >= dense else 0
        level = rng.uniform(0.08, 0.12)
        errors = [level * rng.lognormvariate(0, 0.12) for _ in range(count)]
        worst = sorted(range(count), key=errors.__getitem__, reverse=True)[:3]
        report["layers"].append(
            {
                "index": index,
                "attention_error": rng.uniform(0.008, 0.014),
                "attention_limit": 0.06,
                "experts_error": level if count else level / 8,
                "experts_limit": 0.3 if count else 0.06,
                "drift": 0.02 * (index + 1) ** 0.5,
                "routing_agreement": rng.uniform(0.9, 0.99) if count else None,
                "expert_errors": errors,
                "expert_limits": [0.4] * count,
                "expert_tokens": [rng.randrange(200) for _ in errors],
                "worst_experts": [{"expert": e, "error": errors[e]} for e in worst],
            }
        )
        mlp = "experts" if count else "mlp"
        for name in ["attention.qkv", "attention.out", f"{mlp}.gate", f"{mlp}.up", f"{mlp}.down"]:
            routed = name.startswith("experts")
            error = rng.uniform(0.9, 1.1) * (0.1 if routed else 0.008)
            report["tensors"].append(
                {
                    "name": f"layers.{index}.{name}",
                    "layer": index,
                    "encoding": "int4" if routed else "int8",
                    "shape": [count, 2048, 7168] if routed else [1024, 1024],
                    "error": error,
                    "limit": 0.25 if routed else 0.03,
                    "worst_rows": [
                        {"expert": count - 1 if routed else None, "row": row, "error": 1.3 * error}
                        for row in rng.sample(range(1024), 3)
                    ],
                }
            )
    return report


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.chunks = [], []
        self.html = render_page(report)
        self.feed(self.html)
        self.text = " ".join(" ".join(self.chunks).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.chunks.append(data)

    def count(self, css_class):
        return sum(css_class in attrs.get("class", "").split() for _, attrs in self.tags)

    def readout(self):
        return json.loads(re.search(r'id="cells">(.*?)</script>', self.html)[1])

    def colour(self, layer, expert):
        (source,) = [attrs["src"] for tag, attrs in self.tags if tag == "img"]
        image = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
        return image.convert("RGB").getpixel((expert, layer))


def replace(value, kind, new):
    """A copy of a report with every leaf of type `kind` replaced."""
    if isinstance(value, dict):
        return {key: replace(item, kind, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace(item, kind, new) for item in value]
    return new if isinstance(value, kind) else value


def failing_report():
    report = make_report(experts=128, dense=1)
    report["verdict"] = "fail"
    report["findings"] = [
        {"severity": "warn", "layer": None, "tensor": None, "message": "Long tail.", "fix": None},
        {
            "severity": "fail",
            "layer": 0,
            "tensor": "layers.0.mlp.up",
            "message": "Too coarse.",
            "fix": "--set 'layers.0.mlp.*=bf16'",
        },
    ]
    report["tensors"][3]["error"] = 0.777
    report["layers"][0]["experts_error"] = 0.555
    report["layers"][2]["expert_errors"][5] = 1.41
    return report


def test_values_appear():
    report = make_report()
    page = Page(report)
    for value in ["pass", "acme/tiny-moe", "amxint4", "granitemoe", "avx512", "built-in", "2,304"]:
        assert value in page.text
    for value in ["0.0213", "0.187", "1.42", "93.4%", "8.1234", "8.2567", "8 × 2048 × 7168"]:
        assert value in page.text
    assert all(tensor["name"] in page.text for tensor in report["tensors"])
    assert page.count("past") == page.count("fault") == page.count("over") == 0


def test_it_opens_with_the_verdict_the_kl_and_the_worst_parts():
    report = make_report()
    # Neither has the largest error. Each is the nearest to its own limit.
    report["layers"][3] |= {"attention_error": 0.042}
    report["layers"][1]["expert_errors"][6] = 0.06
    report["layers"][1]["expert_limits"][6] = 0.1
    page = Page(report)
    wanted = [
        "544.9 MB, 3.27 bits a weight",
        "pass The pack agrees",
        "The pack loses about what this size should.",
        "This pack 0.0213 Expected at this size 0.0254 Limit 0.064",
        "Mean KL of granite",
        "Same top token 93.4%",
        "Worst layer Layer 3, attention Error 4.2%, limit 6% 70% of its limit",
        "Worst expert Layer 1, expert 6 Error 6%, limit 10% 60% of its limit",
        "The whole model",
    ]
    places = [page.text.index(words) for words in wanted]
    assert places == sorted(places)
    bars = [attrs["style"] for _, attrs in page.tags if attrs.get("class", "").startswith("kl_")]
    assert bars == ["width: 33.3%", "width: 39.7%", "width: 100.0%"]


def test_a_report_without_a_size_says_nothing_of_it():
    report = make_report()
    del report["pack_bytes"], report["bits_per_weight"]
    page = Page(report)
    assert "as amxint4 family granitemoe" in page.text
    assert page.count("fault") == 0


def test_the_worst_comes_first():
    text = Page(failing_report()).text
    assert "Layer 0 layers.0.mlp.up Too coarse. Fix: --set 'layers.0.mlp.*=bf16'" in text
    assert text.index("Too coarse.") < text.index("Long tail.") < text.index("This pack")
    assert "Worst experts / limit 0 " in text
    assert "Worst rows layers.0.mlp.up int8 1024 × 1024 77.7% / 3%" in text


def test_the_heat_map_marks_the_right_cells():
    report = failing_report()
    report["layers"][3]["expert_errors"][1] = None
    page = Page(report)
    assert page.colour(2, 5) == PAST_LIMIT
    assert page.colour(3, 1) == NOT_FINITE
    assert page.colour(0, 5) == NO_EXPERT
    assert page.colour(2, 4) not in (PAST_LIMIT, NOT_FINITE, NO_EXPERT)
    assert page.count("ring") == 2
    assert page.readout()[2]["errors"][5] == 141
    assert page.readout()[2]["tokens"] == report["layers"][2]["expert_tokens"]


def test_hostile_strings_stay_text():
    plain, hostile = Page(failing_report()), Page(replace(failing_report(), str, HOSTILE))
    assert HOSTILE in hostile.text
    assert sorted((tag, *attrs) for tag, attrs in hostile.tags) == sorted(
        (tag, *attrs) for tag, attrs in plain.tags
    )


@pytest.mark.parametrize(
    "path",
    [
        "tokens",
        *(f"logits.{key}" for key in make_report()["logits"]),
        *(f"layers.1.{a}_{b}" for a in ("attention", "experts") for b in ("error", "limit")),
        "layers.1.drift",
        "layers.1.routing_agreement",
        "layers.1.worst_experts.0.error",
        "tensors.2.error",
        "tensors.2.limit",
        "tensors.2.worst_rows.0.error",
    ],
)
def test_a_null_is_shown_as_a_fault(path):
    parent = report = make_report()
    *keys, last = path.split(".")
    for key in keys:
        parent = parent[int(key) if key.isdigit() else key]
    parent[last] = None
    # A layer's error or limit that is not finite also makes it the worst layer.
    repeated = re.fullmatch(r"layers\.1\.\w+_(error|limit)", path)
    assert Page(report).count("fault") == (2 if repeated else 1)


@pytest.mark.parametrize("value", [None, float("nan"), 0.0, 1e-30, 3e38])
def test_extreme_numbers_render(value):
    page = Page(replace(failing_report(), float, value))
    assert not re.search(r"\b(None|nan|inf)\b", re.sub(r'base64,[^"]*', "", page.html))


def test_a_dense_model_has_no_heat_map_and_no_fault():
    page = Page(make_report(experts=0))
    assert "MLP" in page.text
    assert "expert" not in page.text.lower()
    assert page.count("fault") == 0


def test_nothing_outside_is_referenced():
    page = Page(failing_report())
    for _, attrs in page.tags:
        assert "href" not in attrs
        assert attrs.get("src", "data:").startswith("data:")
    assert not re.search(r"https?:|url\(|@import|fetch\(", page.html)


def test_the_largest_model_makes_a_small_page():
    page = Page(make_report(layers=61, experts=384, dense=1))
    assert len(page.html.encode()) < 500_000
    assert len(page.tags) < 8_000
