"""ik_llama.cpp's own types, against its library.

ik_types.npz has two arrays for each type, NAME.ID.bytes and NAME.ID.weights: two rows of 512
weights, or one group of interleaved rows. The bytes are random, seeded by the id, but for the float
scales, which are small and finite. The names, the rows' sizes and the weights come from libggml of
ik_llama.cpp 8337e4cd3, built for AVX2:

- IQ6_K, IQ2_KT, IQ3_KT and MXFP4_R8: `ggml_mul_mat` with 127 times each unit vector, over 127.
  For these its `to_float` differs from its kernels, or writes past its output.
- BF16_R16: the weights are random, and the bytes are what `ggml_quantize_chunk` made of them.
- The rest: the type's `to_float`.
"""

from pathlib import Path

import numpy as np
import pytest

import spec_reader
from gguf_files import DOWN, refusal, write
from ktconvert.sources import open_source
from ktconvert.sources.gguf import blocks, ik
from ktconvert.sources.gguf.header import read_header
from ktconvert.sources.source import DamagedTensorError
from local_hub import REPO

with np.load(Path(__file__).with_name("ik_types.npz")) as file:
    GOLDEN = dict(file)
IDS = {name: int(number) for name, number, _ in (key.split(".") for key in GOLDEN)}
FROM_PRODUCTS = ("IQ6_K", "IQ2_KT", "IQ3_KT")  # These have float rounding in another order.
SHAPE = (16, 512)


def golden(name, rows=16, pattern=(1, 0, 1, 1, 0, 0, 1)):
    """Gives bytes and weights. Groups of zeros, at uneven places, tell the copies apart."""
    data, weights = (GOLDEN[f"{name}.{IDS[name]}.{part}"] for part in ("bytes", "weights"))
    kept = np.resize(pattern, rows // len(data)).astype(np.uint8)[:, None, None]
    return (kept * data).reshape(rows, -1), (kept * weights).reshape(rows, -1)


def model_with(path, name, data=None, **options):
    data = golden(name)[0] if data is None else data
    return write(path, arrays={DOWN: (data, IDS[name], SHAPE)}, **options)


def down_of(source):
    return next(weight for weight in source.model.weights if weight.name.endswith("down"))


def test_every_type_that_is_read_has_golden_rows():
    assert {layout.name: number for number, layout in ik.LAYOUTS.items()} == IDS


@pytest.mark.parametrize("name", IDS)
def test_any_rows_of_stacked_experts(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blocks, "_RUN_WEIGHTS", 9 * 512)  # Not a whole number of groups.
    data, expected = golden(name, 96)
    path = write(tmp_path / "model.gguf", arrays={"experts": (data, IDS[name], (3, 32, 512))})
    tensor = read_header(path).tensors["experts"]
    assert (tensor.kind, tensor.nbytes) == (name, data.nbytes)
    for start, stop in [(0, 96), (0, 1), (1, 2), (3, 9), (15, 49), (32, 64), (95, 96)]:
        values = tensor.read(start, stop)
        assert values.dtype == np.float32
        tolerance = 5e-7 * (name in FROM_PRODUCTS)
        np.testing.assert_allclose(values, expected[start:stop], tolerance, strict=True)


@pytest.mark.parametrize(
    ("name", "code_bits"),
    [
        # These are the bits of ik_llama.cpp's blocks, and then the row's own bytes.
        ("IQ2_K", 2.375),
        ("IQ5_K_R4", 5.5),
        ("Q6_0", 6.5),
        ("IQ4_KS", 4.25 + 32 / 512),
        ("IQ2_KL", 2.6875 + 16 / 512),
        ("IQ1_KT", 1.75 + 32 / 512),
        ("IQ1_S_R4", 1.5 + 16 / 512),
        ("Q8_KV", 8 + 64 / 512),
        ("BF16_R16", None),
    ],
)
def test_the_bits_for_each_weight(tmp_path, name, code_bits):
    source = open_source(str(model_with(tmp_path / "model.gguf", name)))
    down = down_of(source)
    assert (source.kind(down), source.code_bits(down)) == (name, code_bits)
    assert source.exact_storage(down) is None


@pytest.mark.parametrize("name", ["Q4_K_R4", "Q4_0_R8"])
def test_interleaved_codes_carry_over(tmp_path, name):
    source = open_source(str(model_with(tmp_path / "model.gguf", name)))
    down, expected = down_of(source), golden(name)[1]
    grouping = source.exact_storage(down).grouping
    for rows in slice(None), slice(3, 10):
        codes = source.read_codes(down, 0, rows)
        assert np.array_equal(codes.decode(grouping), expected[rows])
        types = {field: grouping.record[field].base for field in grouping.record.names}
        assert {field: values.dtype for field, values in codes.fields.items()} == types


@pytest.mark.parametrize("name", ["MXFP4_R8", "IQ4_NL_R4", "IQ4_XS_R8"])
def test_interleaved_codes_that_index_a_table_carry_over(tmp_path, name):
    source = open_source(str(model_with(tmp_path / "model.gguf", name)))
    down, expected = down_of(source), golden(name)[1]
    codec = source.exact_storage(down).codec
    for rows in slice(None), slice(3, 10):
        assert np.array_equal(codec.weights(source.read_codes(down, 0, rows)), expected[rows])


@pytest.mark.usefixtures("short_parity")
@pytest.mark.parametrize(
    ("name", "target", "most_error"),
    [
        ("IQ4_KS", "amxint8", 0.02),
        ("IQ2_KT", "bf16", 0.004),
        ("IQ3_K_R4", "amxint8", 0.02),
        ("Q4_K_R4", "amxint4", 1e-6),
    ],
)
def test_a_conversion(tmp_path, command, name, target, most_error):
    data, expected = golden(name, pattern=[1])
    path = model_with(tmp_path / "model.gguf", name, data)
    outcome = command("ktconvert", path, "--to", target, "-o", "pack", "--allow-high-perplexity")
    assert outcome.status == 0, outcome.err
    assert name in outcome.out + outcome.err
    found = spec_reader.weights(tmp_path / "pack", down_of(open_source(str(path))).name)
    assert np.linalg.norm(found - expected) < most_error * np.linalg.norm(expected)


def test_a_row_scale_that_is_not_a_number_is_named(tmp_path):
    data, _ = golden("IQ4_KS_R4")
    data[8, 4:8] = 0xFF  # A group starts with the scales of its four rows.
    source = open_source(str(model_with(tmp_path / "model.gguf", "IQ4_KS_R4", data)))
    with pytest.raises(DamagedTensorError, match=rf"{DOWN} holds nan at \[9, 0\]"):
        source.read(down_of(source))


@pytest.mark.parametrize(
    ("number", "shape", "words"),
    [
        (135, SHAPE, ["type IQ2_BN", "Q4_K_M"]),
        (397, SHAPE, ["type Q8_K_R16", "Q4_K_M"]),
        (142, SHAPE, ["unknown ggml type 142", "Q4_K_M"]),
        (IDS["IQ4_KS"], (16, 128), ["[16, 128], which IQ4_KS cannot hold"]),
        (IDS["IQ4_KS_R4"], (2, 6, 512), ["[2, 6, 512], which IQ4_KS_R4 cannot hold"]),
        (IDS["Q8_0_R8"], (512,), ["[512], which Q8_0_R8 cannot hold"]),
        (IDS["IQ4_KS"], SHAPE, ["truncated"]),
    ],
)
def test_refusals(tmp_path, number, shape, words):
    without_row_scales = np.ones(16 * 2 * 136, np.uint8)
    path = write(tmp_path / "model.gguf", arrays={DOWN: (without_row_scales, number, shape)})
    refusal(path, DOWN, *words)


@pytest.fixture
def recipes(tmp_path, local_hub):
    """A repository with a folder of splits for each recipe."""
    root = tmp_path / "repository"
    for recipe in "IQ4_KS", "IQ4_KSS", "IQ4_KS_R4", "IQ2_KS", "smol-IQ2_KS":
        path = root / recipe / f"Tiny-{recipe}.gguf"
        model_with(path, recipe.removeprefix("smol-"), split_max_tensors=6)
    local_hub.push({str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*.gguf")})
    return local_hub


@pytest.mark.parametrize("tag", ["IQ4_KS", "IQ4_KSS", "IQ4_KS_R4", "IQ2_KS", "smol-IQ2_KS"])
def test_a_tag_on_the_hub(recipes, tag):
    source = open_source(f"{REPO}:{tag.lower()}")
    splits = [f"{tag}/Tiny-{tag}-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert sorted(recipes.downloaded) == splits
    assert np.array_equal(source.read(down_of(source)), golden(tag.removeprefix("smol-"))[1])


def test_the_recipes_are_listed(recipes):
    refusal(REPO, "IQ2_KS, IQ4_KS, IQ4_KSS, IQ4_KS_R4, smol-IQ2_KS")
    assert recipes.downloaded == []
