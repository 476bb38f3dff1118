"""A sound pack of any family passes, and one with three times the due error does not."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny_models
from ktconvert.packing import packer
from ktconvert.parity.report import measure
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from tiny_models import INT4_PRODUCT, INT8_PRODUCT

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256}
TARGETS = ["amxint8", "amxint4", "marlin", "marlin8", "kt-int8", "kt-int4", "amxint4+marlin"]


@pytest.fixture(autouse=True)
def in_own_folder(short_parity, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """KTransformers' layout needs these widths."""
    return tiny_models.save(tiny_models.build("granitemoe", **WIDE), tmp_path_factory.mktemp("m"))


def report_of(command, source, target, *flags):
    flags = "--allow-high-perplexity", "--calibration-tokens", 600, *flags
    shutil.rmtree("pack", ignore_errors=True)
    command("ktconvert", source, "--to", target, "-o", "pack", *flags)
    return json.loads(Path("pack/parity.json").read_text())


def faults(report):
    """A random model cannot predict text, which says nothing of its pack."""
    return [each for each in report["findings"] if "perplexity" not in each["message"]]


@pytest.mark.parametrize("kind", [*tiny_models.KINDS, *tiny_models.MTP_KINDS[1::3]])
def test_a_sound_pack_of_each_family_has_no_finding(command, tiny, kind):
    for target in "amxint4", "bf16":
        assert faults(report_of(command, tiny(kind)[1], target)) == []


@pytest.mark.parametrize("calibration", [[], ["--calibration", "none"]])
@pytest.mark.parametrize("target", TARGETS)
def test_a_sound_pack_of_each_target_has_no_finding(command, wide, target, calibration):
    assert faults(report_of(command, wide, target, *calibration)) == []


@pytest.mark.parametrize(("target", "one"), [("amxint8", INT8_PRODUCT), ("amxint4", INT4_PRODUCT)])
def test_the_expected_errors_are_those_of_the_arithmetic(command, wide, target, one):
    report = report_of(command, wide, target, "--calibration", "none")
    [gate] = (each for each in report["tensors"] if each["name"] == "layers.0.experts.gate")
    weights_alone = one / np.sqrt(2) if target == "amxint8" else one
    assert gate["expected"] == pytest.approx(weights_alone, rel=0.15)
    # An expert is three products.
    assert report["layers"][0]["experts_expected"] == pytest.approx(np.sqrt(3) * one, rel=0.25)


@pytest.mark.parametrize("where", ["every expert", "one matrix of one expert"])
@pytest.mark.parametrize("target", TARGETS)
def test_three_times_the_rounding_error_fails(command, wide, monkeypatch, target, where):
    flags = ["--calibration", "none"]
    due = {t["name"]: t["error"] for t in report_of(command, wide, target, *flags)["tensors"]}
    encode, noise = packer.Packer._encode, np.random.default_rng(0)

    def coarsely(self, piece, storage, errors):
        name, one = piece.weight.name, ("layers.1.experts.down", 4)
        if piece.weight.role != "expert" or (
            where != "every expert" and (name, piece.expert) != one
        ):
            return encode(self, piece, storage, errors)
        rows = self.source.read(piece.weight, piece.expert, piece.rows)
        # With the rounding's own, that is nine times its variance.
        rows += np.sqrt(8) * due[name] * rows.std() * noise.standard_normal(rows.shape, "f4")
        return packer.encode(rows, storage, errors)

    monkeypatch.setattr(packer.Packer, "_encode", coarsely)
    report = report_of(command, wide, target, *flags)
    assert report["verdict"] == "fail"
    assert ".experts." in report["findings"][0]["tensor"]


@pytest.mark.parametrize("target", ["amxint8", "amxint4", "marlin8"])
def test_three_times_the_error_from_the_kernels_alone_fails(command, wide, monkeypatch, target):
    sound = report_of(command, wide, target, "--calibration", "none")
    off_by, total = 3 * sound["layers"][0]["experts_error"], NativeOps._sum
    monkeypatch.setattr(
        NativeOps, "_sum", lambda ops, outs: ops.scale(total(ops, outs), 1 + off_by)
    )
    report = measure(open_source(str(wide)), Pack(Path("pack")), Device(1), None, True)
    assert report["verdict"] == "fail"
    assert "the experts of layer 0" in report["findings"][0]["message"]


def test_a_loss_that_rounding_explains_may_still_be_too_large(command, tiny):
    source = shutil.copytree(tiny("llama")[1], Path("model").absolute())
    tiny_models.edit_tensors(source, lambda tensors: tensors["model.norm.weight"].mul_(30))
    report = report_of(command, source, "amxint4", "--calibration", "none")
    assert report["logits"]["kl_mean"] < 1.5 * report["logits"]["kl_expected"]
    assert report["verdict"] == "fail"
    assert "where the limit is 0.4." in report["findings"][0]["message"]
