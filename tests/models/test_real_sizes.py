"""Released checkpoints' tensor lists, and offsets past 32 bits. The files are sparse."""

import json
import math
import os
import re

import numpy as np
import pytest
import synthetic

from ktconvert.quantize.encode import encode
from ktconvert.sources import open_source
from ktformats.container import read_header
from ktformats.manifest import Description
from ktformats.reader import Pack
from ktformats.storage import Storage
from ktformats.writer import PackWriter
from ktrt.backends.native.caches import group_bytes
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.backends.native.runner import NativeRunner
from ktrt.models import model_of
from ktrt.ops import FULL, RECURRENT, SILU, ConvolutionState, Gated, Ngrams, Routing, Span, Weight
from tiny_models import INT8_ROUNDING, random_tokens, row_errors

COMPANIONS = re.compile(r"(weight_scale(_inv)?|weight_shape|_proj_scales|(?<!router)\.scale)$")
HASHING = "layer_multipliers|ngram_heads_"
# A pack repeats a scale for all that it multiplies, and puts zeros between a dilated kernel's taps.
WIDENED = {"layer_scalar": 2816, "hc_head_scale": 4, "hc_attn_scale": 24, "hc_ffn_scale": 24}
WIDENED |= {"ple.conv1d.weight": 10 * 10240}


def values_in(name, array):
    """Codes of four bits are stored eight to a word, or two to a byte."""
    if name.endswith(tuple(WIDENED)):
        return next(count for end, count in WIDENED.items() if name.endswith(end))
    each = 8 if "packed" in name else 2 if array.dtype in ("U8", "I8") else 1
    return each * math.prod(array.shape)


@pytest.mark.parametrize("model", synthetic.MODELS)
def test_a_dry_run_accounts_for_every_tensor(command, tmp_path, model):
    config, arrays = synthetic.described(model)
    layers = config.get("text_config", config)["num_hidden_layers"]
    copies = rf"\.layers\.{layers}\.(embed_tokens|shared_head\.head)"
    towers = [] if model == "GLM-OCR" else ["visual|vision|projector|patch_merge_mlp"]
    drafter = ["^mtp"] * ("dspark_block_size" in config)
    unused = re.compile("|".join([copies, "inv_freq", HASHING, *towers, *drafter]))
    weights = {name: array for name, array in arrays.items() if not COMPANIONS.search(name)}
    needed = {name: array for name, array in weights.items() if not unused.search(name)}

    synthetic.write(model, tmp_path / "model", filled=False)
    outcome = command("ktconvert", "model", "--to", "amxint4", "--dry-run", "--max-memory", "64G")
    assert outcome.status == 0, outcome.err

    def numbers(pattern):
        return [int(text.replace(",", "")) for text in re.findall(pattern, outcome.out)]

    further_shards = max(0, sum(".shard_" in name for name in needed) - 1)
    assert numbers(r"([\d,]+) converted") == [len(needed) - further_shards]
    assert sum(numbers(r"; ([\d,]+) of")) == len(weights) - len(needed)
    assert sum(numbers(r"([\d,]+) weights")) == sum(map(values_in, needed, needed.values()))
    assert ("DSpark, which this version does not run" in outcome.out) == bool(drafter)
    assert ("vision tower left out" in outcome.out) == bool(towers and "text_config" in config)


@pytest.mark.parametrize(
    ("model", "layers", "blocks"),
    [
        ("gpt-oss-120b", [1], ["Attention", "Moe"]),
        ("Gemma-4-26B-A4B", [0, 5], ["Attention", "_Branches"] * 2),
        (
            "Qwen3.8-Flash-Next",
            [1, 3],
            ["NgramEmbedding", "DeltaNet", "Moe", "SparseAttention", "Moe"],
        ),
        ("DeepSeek-V4-Flash", [2, 3], ["PooledAttention", "Moe"] * 2),
        ("Kimi-Linear-48B-A3B", [0, 3], ["Kda", "Mlp", "LatentAttention", "Moe"]),
        ("GLM-5.3-Flash", [2, 3], ["Kda", "Mlp", "LatentAttention", "Moe"]),
        ("MiniMax-M3", [2, 3], ["Attention", "Mlp", "SparseAttention", "Moe"]),
    ],
)
def test_a_slice_has_the_chosen_layers(tmp_path, model, layers, blocks):
    source = open_source(str(synthetic.write(model, tmp_path / "model", layers, 12, filled=False)))
    assert [type(each.block).__name__ for each in source.model.sublayers] == blocks


def test_a_source_tensor_longer_than_4_gib(tmp_path):
    folder = synthetic.write("Qwen3.5-35B-A3B", tmp_path / "model", [0], 1100, filled=False)
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    path = (
        folder
        / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    )
    experts = {520: 0x3F80, 1099: 0x4000}  # Each takes 4 MiB. These are 1 and 2 in BF16.
    with path.open("r+b") as file:
        for expert, bits in experts.items():
            file.seek(read_header(path)[name].offset + (expert << 22) + (1 << 22) - 2)
            file.write(bits.to_bytes(2, "little"))
    source = open_source(str(folder))
    up = source.model.layers[0].routed.up
    for expert, value in zip(experts, (1, 2), strict=True):
        for found in (source.read(up, expert), source.read_again(up, expert, slice(None))):
            assert (found[-1, -1], found.sum()) == (value, value)


@pytest.mark.parametrize("encoding", ["int8", "int4", "bf16"])
def test_experts_past_2_and_4_gib_of_their_tensor(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(os, "posix_fallocate", lambda file, _, size: os.ftruncate(file, size))
    each = Storage.usual((1024, 1024), encoding).nbytes
    experts = [0, (9 << 28) // each, (9 << 29) // each + 200]
    gated = Gated(*(Weight(name, (experts[-1] + 1, 1024, 1024), "expert") for name in "gud"), SILU)
    storages = {weight.name: Storage.usual(weight.shape, encoding) for weight in gated.matrices}
    writer = PackWriter(tmp_path, {"layer": storages})
    writer.allocate()
    noise = np.random.default_rng(0)
    matrices = noise.standard_normal((3, 1024, 1024), np.float32) / 32
    for (name, storage), matrix in zip(storages.items(), matrices, strict=True):
        for expert in experts:
            writer.write(name, encode(matrix, storage), expert)
    description = Description("none", encoding, {}, {}, {}, {})
    pack = Pack(tmp_path, writer.manifest(description, dict.fromkeys(storages, "")))

    x = noise.standard_normal((1, 1024))
    ops = NativeOps(Device(2), pack, 3, 1)
    ones, chosen = ops.given(np.ones((3, 1))), ops.given(np.array(experts)[:, None])
    out = ops.experts(ops.given(x.repeat(3, 0)), gated, Routing(ones, chosen, ones))
    ops.run([0] * 3, [Span(0, 3, 0, [0])])
    gate, up = x @ matrices[0].T, x @ matrices[1].T
    expected = (gate / (1 + np.exp(-gate)) * up) @ matrices[2].T
    assert np.linalg.norm(out.array()[0] - expected) < 0.2 * np.linalg.norm(expected)
    assert (out.array() == out.array()[0]).all()


def test_rows_across_a_table_of_qwens_size(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda file, _, size: os.ftruncate(file, size))
    table, sizes = Weight("table", (320_001_536, 160), "table"), (20_000_003,) * 16
    multipliers, tokens = (23703573157769, 20109073645365), [248_000, 247_999]
    storage = Storage.usual(table.shape, "int8")
    writer = PackWriter(tmp_path, {"layer": {table.name: storage}})
    writer.allocate()
    place = (tokens[1] * multipliers[0] ^ tokens[0] * multipliers[1]) % sizes[0]
    panels, expected = np.random.default_rng(0).standard_normal((16, 64, 160), np.float32), []
    for head, panel in enumerate(panels):
        row = head * sizes[0] + place
        writer.write(table.name, encode(panel, storage), 0, row - row % 64)
        expected.append(panel[row % 64])
    description = Description("none", "int8", {}, {}, {}, {})
    pack = Pack(tmp_path, writer.manifest(description, {table.name: ""}))

    ops = NativeOps(Device(2), pack, 2, 1)
    out = ops.embed_ngrams(Ngrams(table, multipliers, sizes, 0, ConvolutionState("tokens", 1, 2)))
    ops.run(tokens, [Span(0, 2, 0, [0])])
    assert row_errors(out.array()[1].reshape(16, -1), np.array(expected)).max() < 2 * INT8_ROUNDING


@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen3_next"])
def test_pages_and_slots_past_2_and_4_gib_of_their_state(tiny_pack, kind):
    pack, tokens = Pack(tiny_pack(kind)), random_tokens(100)
    model = model_of(pack)
    sizes = [group_bytes([state], "f16") for state in model.states]
    pages = (9 << 29) // min(size[FULL] for size in sizes if FULL in size)
    slots = (9 << 29) // max(size.get(RECURRENT, 1 << 10) for size in sizes)
    runner = NativeRunner(Device(2), pack, model, 100, pages, slots=slots)
    expected = runner.run(tokens, [Span(0, 100, 100, [0, 1])]).copy()
    far = [pages // 2, pages - 1]
    runner.run(tokens[:96], [Span(0, 96, 0, far, slots - 1)])
    runner.run(tokens[::-1], [Span(0, 100, 0, [0, 1])])
    found = runner.run(tokens[96:], [Span(96, 4, 4, far, slots - 1)])
    assert np.array_equal(found, expected[96:])
