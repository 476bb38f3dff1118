"""--size, and the sizes that --to auto chooses."""

import itertools
import json
import os
import re

import numpy as np
import pytest
import synthetic
from gguf import GGMLQuantizationType, GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

import ktconvert
import llama_cpp
import tiny_models
from gguf_files import rounded_copy
from ktconvert.planning import fit
from ktconvert.planning.allocation import TOLERANCE, Option, allocate
from ktconvert.quantize import sensitivity
from ktformats.reader import Pack
from ktformats.writer import PackWriter
from tiny_models import contents

WIDE = {"hidden_size": 256, "intermediate_size": 256}
QUICK = ["--calibration-tokens", 700]


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def widths(folder):
    pack = Pack(folder)
    return {name: pack.storage(name).codec.bits for name in pack.manifest.tensors}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its weights outweigh its tokenizer and report. Layer 1's experts add almost nothing."""
    model = tiny_models.build("granitemoe", **WIDE)
    for name, parameter in model.named_parameters():
        if "layers.1." in name and re.search("output_linear|down_proj", name):
            parameter.data /= 64
    return tiny_models.save(model, tmp_path_factory.mktemp("wide") / "model")


def tensor(count, share, effect):
    return [Option(count * b, count * b * share, effect * 4.0**-b) for b in (2, 3, 4, 6)]


@settings(max_examples=40)
@given(st.integers(0, 999), st.floats(0, 1))
def test_the_allocation_fits_and_is_near_the_best_of_all(seed, fullness):
    rng = np.random.default_rng(seed)
    tensors = [tensor(100, rng.choice([0.03, 1]), rng.lognormal(0, 2)) for _ in range(6)]
    budget = int(1200 + 2400 * fullness)
    sums = np.sum(list(itertools.product(*tensors)), axis=1)
    picked = [own[at] for own, at in zip(tensors, allocate(tensors, budget), strict=True)]
    nbytes, _, divergence = np.sum(picked, axis=0)
    assert nbytes <= budget
    # A greedy search may leave less than one upgrade unspent.
    assert divergence <= TOLERANCE * sums[sums[:, 0] <= max(1200, budget - 100), 2].min() + 1e-12


@pytest.mark.parametrize(("effect", "expected"), [(1.02, [0, 1]), (2, [1, 0])])
def test_a_tensor_that_every_token_reads_gets_its_bit_only_if_that_matters(effect, expected):
    assert allocate([tensor(100, 1, effect), tensor(100, 0.03, 1)], 500) == expected


def test_more_room_gives_a_more_accurate_pack_within_it(command, wide, tmp_path, short_parity):
    divergences = []
    for kilobytes in 1300, 1700, 2300:
        flags = "--size", f"{kilobytes}KB", "--allow-high-perplexity", *QUICK
        outcome = command("ktconvert", wide, *flags)
        assert outcome.status == 0, outcome.err
        pack = tmp_path / f"model-{kilobytes / 1000}MB"
        assert 0.85 < folder_bytes(pack) / (1000 * kilobytes) <= 1
        divergences.append(json.loads((pack / "parity.json").read_text())["logits"]["kl_mean"])
    assert widths(pack)["layers.1.experts.up"] + 2 < widths(pack)["layers.0.experts.up"]
    assert divergences[0] > 2 * divergences[1] > 2 * divergences[2]


@pytest.mark.parametrize(
    "kind",
    [
        "deepseek_v32+mtp",
        "qwen3_next+mtp",
        "glm_ocr+mtp",
        "llama",
        "qwen4_exp",
        "gemma4",
        "glm5_next",
        "minimax_m3",
    ],
)
def test_the_least_size_is_named_and_holds_the_whole_folder(
    command, tiny, tmp_path, short_parity, kind
):
    flags = tiny(kind)[1], "--allow-high-perplexity", *QUICK, "-o", "pack"
    refusal = command("ktconvert", *flags, "--size", "1KB")
    assert refusal.status == 2
    assert os.listdir(tmp_path) == []
    least = int(re.search(r"at least (\d+)KB", refusal.err)[1])
    assert command("ktconvert", *flags, "--size", f"{least - 1}KB").status == 2
    assert command("ktconvert", *flags, "--size", f"{least}KB").status in (0, 1)  # It may be bad.
    assert folder_bytes(tmp_path / "pack") <= 1000 * least


def test_set_holds_within_the_size_and_no_size_goes_past_int8(wide, tmp_path):
    options = {"calibration": "none", "parity": False}
    pack = ktconvert.convert(
        wide, output=tmp_path / "a", size="1.7MB", overrides=["layers.1.experts.up=int8"], **options
    )
    assert widths(pack)["layers.1.experts.up"] == 8
    assert folder_bytes(pack) <= 1.7e6
    roomy = ktconvert.convert(wide, output=tmp_path / "b", size="1GB", **options)
    assert widths(roomy) == widths(ktconvert.convert(wide, "amxint8", tmp_path / "c", **options))


def test_a_target_and_a_size_exclude_each_other(refused, source):
    refused(["ktconvert", source, "--to", "amxint4", "--size", "1GB"], "only one")
    refused(["ktconvert", source], "--to", "--size")
    refused(["ktconvert", source, "--size", "1GB", "--numa-nodes", 2], "--numa-nodes is for")


def test_a_resumed_conversion_measures_once(command, wide, tmp_path, monkeypatch):
    arguments = "ktconvert", wide, "--size", "1.7MB", "--parity", "off", *QUICK, "-o"
    assert command(*arguments, "whole").status == 0
    write = PackWriter.write

    def write_or_stop(self, name, *rest):
        if name == "layers.1.experts.down":
            raise KeyboardInterrupt
        write(self, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(PackWriter, "write", write_or_stop)
        assert command(*arguments, "pack").status == 130
    monkeypatch.delattr(sensitivity, "measure_sensitivity")
    assert "Resuming" in command(*arguments, "pack", "--threads", 1).err
    assert contents(tmp_path / "pack") == contents(tmp_path / "whole")


def gigabytes(label, plan):
    return float(re.search(rf"^{label} .*?([\d.]+) GB", plan, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("memory", "words", "least", "most"),
    [
        (64, "Chose amxint8, which fits", 30, 32),
        (24, "amxint8 would not fit in this machine's 24.00 GB", 16, 21),
        (8, "No sound pack", 8, 9),
    ],
)
def test_auto_suits_the_machine(command, tmp_path, monkeypatch, memory, words, least, most):
    """The model has 30.5 billion weights."""
    synthetic.write("Qwen3-30B-A3B", tmp_path / "model", range(48), filled=False)
    monkeypatch.setattr(fit, "this_machine", lambda: fit.Machine(memory * 10**9, 16))
    plan = command("ktconvert", "model", "--to", "auto", "--dry-run").out
    assert words in plan
    assert least < gigabytes("Pack", plan) < most


@pytest.mark.parametrize(
    ("kind", "target", "twice"),
    [
        ("Q5_0", "auto", True),
        ("Q5_0", "amxint4", True),
        ("Q8_0", "auto", False),
        ("Q4_0", "auto", False),
    ],
)
def test_a_gguf_grows_by_a_tenth_at_most(command, wide, tmp_path, kind, target, twice):
    kind = GGMLQuantizationType[kind]
    whole = llama_cpp.convert(wide)
    gguf = rounded_copy(whole, tmp_path / "m.gguf", lambda n: None if "gate_inp" in n else kind)
    flags = "--to", target, "--parity", "off", "--calibration", "none", "-o", "pack"
    outcome = command("ktconvert", gguf, *flags)
    assert outcome.status == 0, outcome.err
    pack = Pack(tmp_path / "pack")
    nbytes = sum(pack.storage(name).nbytes for name in pack.manifest.tensors)
    assert 0.8 < nbytes / sum(each.n_bytes for each in GGUFReader(gguf).tensors) <= 1.1
    assert ("rounded twice" in outcome.err) == ("BF16 or FP8" in outcome.err) == twice


def test_serving_a_model_takes_a_size(command, wide, quick_cache, tmp_path):
    for size in "1.7MB", "1.7MB", "2MB":
        flags = "--size", size, "--cache-dir", "cache", "--prompt", "a", "--max-tokens", 1
        assert command("ktrt", "run", wide, *flags).status == 0
    assert quick_cache.conversions == 2
    [pack] = tmp_path.glob("cache/model-1.7MB-*")
    assert folder_bytes(pack) <= 1.7e6
