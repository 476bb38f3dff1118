"""The backward pass, against what noise in each matrix really does to the forward one."""

import numpy as np
import pytest
import torch

import tiny_models
from ktconvert.quantize import sensitivity
from ktconvert.sources import open_source
from ktrt.backends.reference import ReferenceOps

SEQUENCES = [tiny_models.random_tokens(60, seed) for seed in range(12)]
NOISE = 1e-3


class Noisy(ReferenceOps):
    """Adds noise to one matrix, in proportion to each row, and keeps to the given routes."""

    def __init__(self, source, name, routes):
        super().__init__(source, SEQUENCES)
        self._name, self._routes, self._routed = name, routes, 0

    def read(self, weight, expert=0, rows=slice(None)):
        values = super().read(weight, expert, rows)
        if weight.name != self._name:
            return values
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(99 + expert))
        return values + NOISE * noise * values.square().mean(1, keepdim=True).sqrt()

    def choose(self, scores, router):
        self._routed += 1
        return self._routes.setdefault(self._routed, super().choose(scores, router))


@pytest.mark.parametrize(
    "kind",
    [
        "granitemoe",
        "llama",
        "deepseek_v32",
        "qwen3_next",
        "glm_ocr",
        "deepseek_v4",
        "kimi_linear",
    ],
)
def test_it_predicts_the_divergence_that_noise_causes(tiny, tmp_path, monkeypatch, kind):
    source, routes = open_source(str(tiny(kind)[1])), {}
    # Plain noise has no feedback to make up for it.
    monkeypatch.setattr(sensitivity._Passes, "_energies", lambda _, x, *rest: x.square().sum(1))
    measured = sensitivity.measure_sensitivity(source, SEQUENCES, 2, tmp_path / "scratch")
    assert list(tmp_path.iterdir()) == []

    def logs(name):
        return source.model(Noisy(source, name, routes)).double().log_softmax(1)

    exact, ratios = logs(None), {}
    for name, predicted in measured.items():
        if not predicted:  # No sequence is as long as a group of 128.
            assert torch.equal(logs(name), exact)
            continue
        divergence = float((exact.exp() * (exact - logs(name))).sum(1).mean())
        ratios[name] = predicted * NOISE**2 / divergence
    matrices = {w.name for w in source.model.main_weights if w.role in ("dense", "expert")}
    assert all(".indexer." in name or name.endswith("_b") for name in matrices - set(measured))
    assert np.median(list(ratios.values())) == pytest.approx(1, abs=0.15)
    # Both sides are one random draw. Before the first DeltaNet, a few tokens decide them.
    erratic = {"embedding", "layers.0.attention.qkv"} if kind == "qwen3_next" else set()
    erratic |= {"embedding"} if kind == "deepseek_v4" else set()  # Its noise flips selections.
    factors = {name: max(ratio, 1 / ratio) for name, ratio in ratios.items()}
    assert {n: f for n, f in factors.items() if f > (5 if n in erratic else 1.7)} == {}


def test_inputs_that_feedback_can_exploit_lower_it(tiny, tmp_path, monkeypatch):
    source = open_source(str(tiny("granitemoe")[1]))
    repetitive = [[token % 3 for token in sequence] for sequence in SEQUENCES]
    fed = [sensitivity.measure_sensitivity(source, repetitive, n, tmp_path / "s") for n in (1, 2)]
    assert fed[0] == fed[1]
    monkeypatch.setattr(sensitivity._Passes, "_energies", lambda _, x, *rest: x.square().sum(1))
    plain = sensitivity.measure_sensitivity(source, repetitive, 1, tmp_path / "s")
    # The first layer's inputs span three directions, into which GPTQ puts almost no error.
    assert fed[0]["layers.0.attention.v"] < 0.2 * plain["layers.0.attention.v"]
