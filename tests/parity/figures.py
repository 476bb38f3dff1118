"""The report's figures, measured again through transformers and the serving engine."""

import json

import numpy as np
import torch
import transformers
from numpy.testing import assert_allclose

import ktrt
import tiny_models
from ktconvert import texts
from ktconvert.sources import open_source


def assert_agrees(pack, source):
    report = json.loads((pack / "parity.json").read_text())
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    divergences, same, losses = [], [], []
    with ktrt.load(pack) as model:
        for tokens, scored in texts.load_passages(
            texts.PARITY, open_source(str(source)), report["tokens"]
        ):
            rows = tiny_models.logits(reference, tokens)[:-1], model.logits(tokens)[:-1], tokens[1:]
            rows = [each[len(each) - scored :] for each in rows]
            # A few rows at a time stay in the CPU's cache.
            for expected, found, targets in zip(
                *(torch.tensor(x).split(8) for x in rows), strict=True
            ):
                expected, found = expected.double(), found.double()
                pair = (torch.distributions.Categorical(logits=x) for x in (expected, found))
                divergences += torch.distributions.kl_divergence(*pair).tolist()
                same += (expected.argmax(1) == found.argmax(1)).tolist()
                losses += torch.nn.functional.cross_entropy(
                    expected, targets, reduction="none"
                ).tolist()
    logits = report["logits"]
    assert np.isfinite(divergences + losses).all()
    assert_allclose(logits["kl_mean"], np.mean(divergences), rtol=1e-3)
    assert_allclose(logits["kl_p99"], np.quantile(divergences, 0.99), rtol=1e-2)
    assert_allclose(logits["top1_agreement"], np.mean(same), rtol=0, atol=1e-3)
    assert_allclose(logits["perplexity_source"], np.exp(np.mean(losses)), rtol=1e-3)
    return report
