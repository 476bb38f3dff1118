"""The MTP layer and the vision tower in the parity report and the probe."""

import json

import numpy as np
import pytest

import mtp_layers
import tiny_models
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktformats.writer import PackWriter
from ktrt.backends.native.recorder import NativeOps
from tiny_models import INT4_PRODUCT, INT8_PRODUCT

pytestmark = pytest.mark.usefixtures("short_parity")


def convert(command, source, target="amxint8", *flags):
    flags += ("--calibration-tokens", 200, "--allow-high-perplexity")
    outcome = command("ktconvert", source, "--to", target, "-o", "pack", *flags)
    with open("pack/parity.json") as file:
        return outcome, json.load(file)


@pytest.mark.parametrize("kind", ["deepseek_v32+mtp", "qwen3_next+mtp", "glm_ocr+mtp"])
def test_each_part_is_within_its_rounding(command, tiny, tmp_path, kind):
    """The counts of products are those of tests/models/test_every_family.py."""
    outcome, report = convert(command, tiny(kind)[1], "amxint4")
    assert outcome.status == 0, outcome.err
    mtp, page = report["mtp"], (tmp_path / "pack/parity.html").read_text()
    assert [layer["index"] for layer in report["layers"]] == [0, 1]
    assert 0 < mtp["projection_error"] < 1.2 * INT8_PRODUCT * 2**0.5  # And the embedding's.
    assert 0 < mtp["attention_error"] < 1.2 * INT8_PRODUCT * 19**0.5
    assert INT8_PRODUCT < mtp["experts_error"] < 1.2 * INT4_PRODUCT * 4.25**0.5
    # Logits of about 1 that are off by a share e diverge by about e² / 2.
    assert 0.1 < mtp["logits"]["kl_mean"] / (mtp["drift"] ** 2 / 2) < 3
    assert f"MTP layer        KL {mtp['logits']['kl_mean']:.4f}" in outcome.err
    assert f"{mtp['logits']['kl_mean']:.3g}" in page.partition("The MTP layer</h2>")[2]
    assert {each["name"] for each in report["tensors"]} == set(
        Pack(tmp_path / "pack").manifest.tensors
    )
    if "ocr" in kind:
        stages = report["vision"]["stages"]
        assert len(stages) == 7
        assert all(stage["error"] < 1.2 * INT8_PRODUCT * 7**0.5 for stage in stages)
        assert INT8_PRODUCT < report["vision"]["output_error"] < 1.2 * INT8_PRODUCT * 20**0.5
        assert "vision.layers.1.attention<" in page


def test_the_reported_mtp_perplexity_is_that_of_the_token_after_the_next(
    command, tiny, tiny_pack, tmp_path
):
    model, folder = tiny("glm4_moe+mtp")
    lines = ["The first text.", "And then a second one."]
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in lines))
    verify = ["ktconvert", "verify", tiny_pack("glm4_moe+mtp"), "--source", folder, "--json"]
    found = json.loads(command(*verify, "--text", "text.jsonl").out)["mtp"]["logits"]
    logs = []
    for tokens in map(open_source(str(folder)).text.tokenizer.encode, lines):
        logits = mtp_layers.logits(model, tokens)[:-1]
        logs += list(logits[range(len(logits)), tokens[2:]] - np.log(np.exp(logits).sum(1)))
    assert found["perplexity_source"] == pytest.approx(np.exp(-np.mean(logs)), rel=1e-4)

    (tmp_path / "short.txt").write_text("ab")
    outcome = command(*verify, "--text", "short.txt")
    assert (outcome.status, "too short" in outcome.err) == (2, True)


def test_a_source_whose_mtp_layer_alone_cannot_predict_gets_a_warning(
    command, tiny, tmp_path, monkeypatch
):
    model = tiny_models.build("glm_ocr+mtp")
    model.mtp.body.norm.weight.data *= 8
    monkeypatch.setattr("ktconvert.parity.verdict.ABSURD_PERPLEXITY", 2000.0)
    outcome, report = convert(command, tiny_models.save(model, tmp_path / "model"))
    [finding] = report["findings"]
    assert (outcome.status, finding["severity"]) == (0, "warn")
    assert "--no-mtp" in finding["fix"]


@pytest.mark.parametrize(
    ("kind", "tensor", "block"),
    [
        ("qwen3_next+mtp", "mtp.experts.down", "the experts of the MTP layer"),
        ("glm_ocr+mtp", "mtp.projection", "the MTP layer's projection"),
        ("glm_ocr+mtp", "vision.layers.1.attention.v", "vision.layers.1.attention"),
    ],
)
def test_parity_catches_a_fault_in_the_packer(command, tiny, monkeypatch, kind, tensor, block):
    write = PackWriter.write

    def doubling(self, name, parts, *where):
        write(
            self, name, parts | {"scales": 2 * parts["scales"]} if name == tensor else parts, *where
        )

    monkeypatch.setattr(PackWriter, "write", doubling)
    outcome, report = convert(command, tiny(kind)[1])
    assert (outcome.status, report["findings"][0]["tensor"]) == (1, tensor)
    assert f"--set '{tensor}=bf16'" in outcome.err.splitlines()[-1]
    failed = [each["message"] for each in report["findings"] if each["severity"] == "fail"]
    assert any(message.startswith(f"The error of {block} is") for message in failed)


def test_parity_catches_kernels_that_ignore_a_patchs_place(command, tiny, monkeypatch):
    rope = NativeOps.rope
    monkeypatch.setattr(
        NativeOps,
        "rope",
        lambda self, x, how, dim: rope(self, x, how, dim) if 0 in how.axes else x,
    )
    outcome, report = convert(command, tiny("glm_ocr")[1])
    assert outcome.status == 1
    assert "vision.layers.0.attention is" in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("kind", "tensor", "place"),
    [
        ("deepseek_v32+mtp", "mtp.embedding_norm", "the MTP layer's projection"),
        ("deepseek_v32+mtp", "mtp.attention.indexer.k_bias", "the MTP layer on"),
        ("glm_ocr+mtp", "mtp.norm", "the MTP layer's head"),
        ("glm_ocr+mtp", "vision.patches_bias", "the vision tower's patches"),
        ("glm_ocr+mtp", "vision.layers.1.attention.k_norm", "tower's layers.1.attention"),
        ("glm_ocr+mtp", "vision.merger.norm_bias", "the vision tower's merger"),
    ],
)
def test_the_probe_names_the_damaged_stage(command, tiny_pack, monkeypatch, kind, tensor, place):
    pack, parts = tiny_pack(kind), Pack.parts
    assert command("ktconvert", "verify", pack).status == 0

    def reversed_parts(self, name):
        found = parts(self, name)
        return {"values": np.flip(found["values"]).copy()} if name == tensor else found

    monkeypatch.setattr(Pack, "parts", reversed_parts)
    outcome = command("ktconvert", "verify", pack)
    assert outcome.status == 1
    assert place in outcome.err


def test_the_probe_passes_on_another_instruction_set(command, tiny_pack, monkeypatch):
    pack = tiny_pack("glm_ocr+mtp")
    monkeypatch.setenv("KTRT_ISA", "scalar")
    assert "passes on the scalar kernels" in command("ktconvert", "verify", pack).out
