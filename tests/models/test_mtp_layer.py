"""The MTP layer's definition, from each kind of source, against tests/mtp_layers.py."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_layers import MtpModel

import llama_cpp
import mtp_layers
import tiny_models
from ktconvert.sources import open_source
from ktrt.backends.reference import ReferenceOps
from ktrt.ops import FINAL_NORM, MTP_INPUT
from tiny_models import INT8_PRODUCT, MTP_KINDS, MTP_KINDS_WITH_STREAMS, random_tokens, row_errors

TOKENS = random_tokens(100)  # More than an indexer keeps.


def float_logits(path, tokens):
    source, seen = open_source(str(path)), {}
    source.model(ReferenceOps(source, [tokens]), seen.__setitem__)
    features = seen.get(MTP_INPUT, seen[FINAL_NORM])
    ops = ReferenceOps(source, [tokens[1:]], previous_hidden=features[:-1])
    return source.model.mtp(ops).numpy()


@pytest.mark.parametrize("kind", [*MTP_KINDS, "glm_moe_dsa+mtp", "qwen3_5_moe+mtp"])
def test_the_float_backend_matches_from_safetensors_and_gguf(tiny, kind):
    model, folder = tiny(kind)
    expected = mtp_layers.logits(model, TOKENS)
    assert row_errors(float_logits(folder, TOKENS), expected).max() < 1e-4
    # llama.cpp's converter drops DeepSeek-V3's layer, and writes V4's only as a file of its own.
    if kind in MTP_KINDS and kind not in ("deepseek_v3+mtp", "deepseek_v4+mtp"):
        assert row_errors(float_logits(llama_cpp.convert(folder), TOKENS), expected).max() < 1e-4


@pytest.mark.parametrize("kind", MTP_KINDS_WITH_STREAMS)
def test_calibration_and_parity_of_models_with_streams(command, tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("ktconvert.parity.report.PARITY_TOKENS", 200)
    flags = "--allow-high-perplexity", "--calibration-tokens", 200, "-o", "pack"
    outcome = command("ktconvert", tiny(kind)[1], "--to", "amxint4", *flags)
    assert outcome.status == 0, outcome.err
    report = json.loads((tmp_path / "pack/parity.json").read_text())
    assert [each for each in report["findings"] if "perplexity" not in each["message"]] == []
    assert 0 < report["mtp"]["projection_error"] < 2 * INT8_PRODUCT


def test_the_drafts_of_transformers_generate(tmp_path, monkeypatch):
    """It reads the layer from the checkpoint by itself, but only at GLM-4.5-Air's depth."""
    thin = {"num_hidden_layers": 46, "first_k_dense_replace": 45, "intermediate_size": 8}
    folder = tiny_models.save(tiny_models.build("glm4_moe+mtp", **thin), tmp_path / "model")
    forward, drafts = MtpModel.forward, {}

    def recorded(self, **given):
        result = forward(self, **given)
        drafts[int(given["position_ids"][0, -1])] = result[1][0, -1].numpy()
        return result

    monkeypatch.setattr(MtpModel, "forward", recorded)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.tensor([TOKENS[:20]])
    [tokens] = model.generate(prompt, use_mtp=True, do_sample=False, max_new_tokens=6).tolist()
    assert len(drafts) >= 3
    found = float_logits(folder, tokens)[[position - 1 for position in drafts]]
    assert row_errors(found, np.stack(list(drafts.values()))).max() < 1e-4
