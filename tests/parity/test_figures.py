"""The report's figures, measured again through transformers and the serving engine."""

import json

import numpy as np
import pytest
import torch
import transformers

import ktconvert
import ktrt
import tiny_models
from ktconvert import texts
from ktconvert.sources import open_source


def assert_agrees(pack, source):
    report = json.loads((pack / "parity.json").read_text())
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    divergences, same, losses = [], [], []
    with ktrt.load(pack) as model:
        for tokens in texts.load_sequences(
            texts.PARITY, open_source(str(source)), report["tokens"]
        ):
            expected = torch.tensor(tiny_models.logits(reference, tokens)[:-1]).double()
            found = torch.tensor(model.logits(tokens)[:-1]).double()
            pair = (torch.distributions.Categorical(logits=x) for x in (expected, found))
            divergences += torch.distributions.kl_divergence(*pair).tolist()
            same += (expected.argmax(1) == found.argmax(1)).tolist()
            losses += torch.nn.functional.cross_entropy(
                expected, torch.tensor(tokens[1:]), reduction="none"
            ).tolist()
    logits = report["logits"]
    assert logits["kl_mean"] == pytest.approx(np.mean(divergences), rel=1e-3)
    assert logits["kl_p99"] == pytest.approx(np.quantile(divergences, 0.99), rel=1e-2)
    assert logits["top1_agreement"] == pytest.approx(np.mean(same), abs=1e-3)
    assert logits["perplexity_source"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    return report


def test_on_a_tiny_model(source, tmp_path):
    pack = ktconvert.convert(source, "amxint4", tmp_path / "pack", allow_high_perplexity=True)
    assert_agrees(pack, source)


def test_on_granite(granite):
    assert assert_agrees(granite, tiny_models.GRANITE)["verdict"] == "pass"
