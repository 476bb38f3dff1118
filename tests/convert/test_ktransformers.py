"""The targets kt-int8 and kt-int4, against kt-kernel's own output and arithmetic."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ktconvert
import llama_cpp
import spec_reader
import tiny_models
from ktconvert import texts
from ktconvert.parity.report import measure
from ktconvert.quantize.encode import encode
from ktconvert.sources import open_source
from ktconvert.sources.metadata import read_model
from ktformats.reader import Pack
from ktformats.storage import Grouping, Storage
from ktformats.writer import PackWriter
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import run_isolated
from ktrt.ops import Routing
from quantized_models import FORMATS, matrix, rewrite

GOLDEN = Path(__file__).parents[3] / "shared/data/kt-kernel-golden.npz"
PLAINLY = {"calibration": "none", "parity": False}
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = tiny_models.build("granitemoe", **SIZES)
    return tiny_models.save(model, tmp_path_factory.mktemp("source") / "wide")


def written(folder, which, weights, bits, nodes):
    """The file's arrays after one expert is written 64 rows at a time, and what we read back."""
    name, inputs = f"layers.3.experts.{which}", weights.shape[1]
    grouping = Grouping(inputs // nodes if which == "down" else inputs, "f32", "centre")
    storage = Storage((1, *weights.shape), f"int{bits}-grouped", "none", "kt", grouping, nodes)
    writer = PackWriter(folder, {"file": {name: storage}})
    writer.allocate()
    for first in range(0, len(weights), 64):
        writer.write(name, encode(weights[first : first + 64], storage), 0, first)
    arrays = load_file(folder / "file")
    keys = [f"blk.3.ffn_{which}_exps.0.numa.{node}" for node in range(nodes)]
    parts = {p: np.stack([arrays[f"{key}.{p}"] for key in keys])[None] for p in ("weight", "scale")}
    return parts, storage.codec.decode(parts, 0, slice(0, len(weights)))


@pytest.mark.skipif(not GOLDEN.exists(), reason=f"{GOLDEN} is absent")
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("case", "ab")
@pytest.mark.parametrize(("which", "join"), [("up", np.vstack), ("down", np.hstack)])
def test_each_slice_has_kt_kernels_bytes(tmp_path, case, bits, which, join):
    golden = np.load(GOLDEN)
    rows = golden[f"{case}_input"]
    parts, _ = written(tmp_path, which, join([rows, 2 * rows]), bits, 2)
    weight, scale = golden[f"{case}_int{bits}_weight"], golden[f"{case}_int{bits}_scale"]
    np.testing.assert_array_equal(parts["weight"][0], np.stack([weight, weight]), strict=True)
    np.testing.assert_array_equal(parts["scale"][0], np.stack([scale, 2 * scale]), strict=True)


@pytest.mark.parametrize("bits", [8, 4])
def test_long_ragged_slices_follow_the_index_formula(tmp_path, bits):
    weights = np.random.default_rng(0).standard_normal((320, 3584 + 128), np.float32)
    weights[7] = 0
    parts, ours = written(tmp_path, "gate", weights, bits, 2)
    slices = zip(parts["weight"][0], parts["scale"][0], strict=True)
    found = np.vstack([spec_reader.kt_slice(*each, bits) for each in slices])
    peaks = np.abs(weights).max(1, keepdims=True)
    # Half a step, after a rounding to bf16 and, for int4, one to int8.
    assert (
        np.abs(found - weights) <= peaks * (0.5 / (2 ** (bits - 1) - 1) + 2**-7 + 1 / 224)
    ).all()
    np.testing.assert_allclose(ours, found, rtol=1e-6)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("target", ["kt-int8", "kt-int4"])
def test_we_measure_with_their_arithmetic(wide, tmp_path, target, nodes):
    pack = ktconvert.convert(wide, target, tmp_path / "pack", numa_nodes=nodes, **PLAINLY)
    weights = read_model(wide)[1].layers[1].routed
    x = np.random.default_rng(0).standard_normal((6, 128), np.float32)

    def part(ops):
        ones, chosen = ops.given(np.ones((6, 1))), ops.given(np.full((6, 1), 4))
        return ops.experts(ops.given(x), weights, Routing(ones, chosen, ones))

    def rounded(rows):
        step = np.abs(rows).max(1, keepdims=True) / 127
        return np.rint(rows / step) * step

    gate, up, down = (spec_reader.weights(pack, weight.name)[4] for weight in weights.matrices)
    gated = rounded(x) @ gate.T
    gated = gated / (1 + np.exp(-gated)) * (rounded(x) @ up.T)
    expected = np.hstack([rounded(own) for own in np.hsplit(gated, nodes)]) @ down.T
    found = run_isolated(Device(1), Pack(pack), [[0] * 6], part).output
    assert np.median(tiny_models.row_errors(found, expected)) < 1e-5


@pytest.mark.parametrize("form", ["fp8-block", "int4", "awq", "gguf"])
def test_every_source_converts(wide, tmp_path, form):
    source, weight = open_source(str(wide)), read_model(wide)[1].layers[1].routed.down
    if form == "gguf":
        path, expected = llama_cpp.convert(wide), source.read(weight, 5)
    else:
        path = tmp_path / "model"
        expected = np.asarray(matrix(rewrite(wide, path, FORMATS[form]), weight, 5))
    pack = ktconvert.convert(path, "kt-int8", tmp_path / "pack", **PLAINLY)
    found = spec_reader.weights(pack, weight.name)[5]
    # A step / √12, where rows peak within 4 sigma.
    assert np.linalg.norm(found - expected) < 4 / 127 / 12**0.5 * np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_commands(command, wide, tmp_path, bits):
    arguments = [wide, "--to", f"kt-int{bits}", "--allow-high-perplexity"]
    plan = command("ktconvert", *arguments, "--dry-run").out
    assert f"--kt-method AMXINT{bits} --kt-threadpool-count 2" in plan
    for name, options in (
        ("plain", ["--calibration", "none"]),
        ("pack", ["--calibration-tokens", 2000]),
    ):
        assert command("ktconvert", *arguments, *options, "-o", name).status == 0
    plain, calibrated = (Pack(tmp_path / name).report() for name in ("plain", "pack"))
    assert [finding["tensor"] for finding in calibrated["findings"]] == [None]  # Perplexity.
    assert calibrated["layers"][0]["experts_error"] < plain["layers"][0]["experts_error"]

    arrays = load_file(tmp_path / "pack/layer-001.safetensors")
    assert sum(key.startswith("blk.1.") for key in arrays) == 6 * 3 * 2 * 2
    codes = torch.cat([v for k, v in arrays.items() if k.startswith("blk") and "weight" in k])
    # The sign trick of their AVX-512 kernel cannot negate this.
    assert -128 not in (codes if bits == 8 else torch.cat([codes << 4, codes & -16]))

    assert json.loads(command("ktconvert", "inspect", "pack", "--json").out)["verdict"] == "warn"
    assert command("ktconvert", "archive", "pack").status == 0
    assert command("ktconvert", "pack.tar.zst", "-o", "copy").status == 0
    assert command("ktconvert", "verify", "copy").status == 0


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.tuples(st.integers(2, 400), st.integers(1, 300)), min_size=1, max_size=6))
def test_openings_are_neighbours_in_the_text_and_each_starts_differently(shapes):
    noise = np.random.default_rng(0)
    sequences = [noise.integers(vocabulary, size=length).tolist() for length, vocabulary in shapes]
    neighbours = {pair for sequence in sequences for pair in itertools.pairwise(sequence)}
    found = texts.openings(sequences)
    assert set(map(tuple, found)) <= neighbours
    expected = min(len({first for first, _ in neighbours}), sum(map(len, sequences)) // 64)
    assert len(found) == len({first for first, _ in found}) == expected


@pytest.mark.parametrize(
    ("target", "bos", "tokens"),
    [
        ("kt-int4", False, 660),
        ("kt-int4", True, 640),
        ("marlin", False, 660),
        ("amxint4", False, 640),
    ],
)
def test_unrotated_targets_learn_how_texts_open_unless_a_bos_opens_them(
    command, wide, tmp_path, target, bos, tokens
):
    source = shutil.copytree(wide, tmp_path / "model")
    if bos:
        tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<end> $A", special_tokens=[("<end>", 256)]
        )
        tokenizer.save(str(source / "tokenizer.json"))
    plan = command("ktconvert", source, "--to", target, "--calibration-tokens", 640, "--dry-run")
    assert f"{tokens} tokens of built-in text, for calibration" in plan.out


def test_openings_pass_through_an_mtp_layer(tmp_path, short_parity):
    model = tiny_models.build("qwen3_next+mtp", hidden_size=128, moe_intermediate_size=256)
    source = tiny_models.save(model, tmp_path / "model")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 15)
    pack = ktconvert.convert(
        source, "kt-int4", tmp_path / "pack", calibration=text, allow_high_perplexity=True
    )
    report = Pack(pack).report()
    assert report["mtp"]["experts_error"] < report["mtp"]["experts_limit"]


@pytest.mark.parametrize("damaged", [False, True])
def test_only_what_their_input_rounding_explains_is_excused(tmp_path, damaged):
    model = tiny_models.build("granitemoe", **SIZES)
    layer = model.model.layers[0]
    # One input so large that int8 loses the others, and that no weight reads.
    model.model.embed_tokens.weight.data[:, 0] = 0.1
    layer.post_attention_layernorm.weight.data[0] = 2000
    for weight in layer.block_sparse_moe.parameters():
        if weight.shape[-1] == SIZES["hidden_size"]:
            weight.data[..., 0] = 0
    source = tiny_models.save(model, tmp_path / "model")
    pack = ktconvert.convert(source, "kt-int8", tmp_path / "pack", **PLAINLY)
    if damaged:
        content = bytearray((file := pack / "layer-000.safetensors").read_bytes())
        scales = load_file(file)["blk.0.ffn_down_exps.2.numa.0.scale"].numpy()
        at = content.index(scales.tobytes())
        content[at : at + scales.nbytes] = (1000 * scales).tobytes()
        file.write_bytes(content)
    report = measure(open_source(str(source)), Pack(pack), Device(1), None, True)
    findings = [f for f in report["findings"] if f["layer"] == 0 and "numbered" in f["message"]]
    failed = ["numbered 2 " in f["message"] for f in findings if f["severity"] == "fail"]
    assert failed == [True] * damaged
    assert "even with the source's own weights" in findings[-1]["message"]
    assert min(report["layers"][0]["input_rounding_errors"]) > 0.3
    assert max(report["layers"][1]["input_rounding_errors"]) < 0.05


def test_what_ktransformers_cannot_load_is_refused_before_any_work(refused, wide, tiny, tmp_path):
    int4 = ["ktconvert", wide, "--to", "kt-int4"]
    refused([*int4, "--numa-nodes", 4], "layers.0.experts.gate", "256", "--numa-nodes 1 or 2")
    refused([*int4, "--set", "layers.1.*=int8"], "layers.1.experts.gate", "one encoding")
    refused(["ktconvert", tiny("granitemoe")[1], "--to", "kt-int8"], "72", "another target")
    refused(["ktconvert", tiny("llama")[1], "--to", "kt-int8"], "has none")
    refused(["ktconvert", wide, "--to", "amxint8", "--numa-nodes", 2], "--numa-nodes is for")
    assert not list(tmp_path.iterdir())


def test_a_manifest_with_the_wrong_node_count_is_refused(refused, wide, tmp_path):
    pack = ktconvert.convert(wide, "kt-int8", tmp_path / "pack", **PLAINLY)
    for nodes in (1, 0, 3, None, 2**40):
        change = {"numa_nodes": nodes}
        tiny_models.edit_json(
            pack / "manifest.json",
            lambda m, c=change: m["tensors"]["layers.0.experts.up"].update(c),
        )
        refused(["ktconvert", "inspect", pack], "layers.0.experts.up")
