"""FP8 and int8 checkpoints, against the values that their writer meant."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import tiny_models
from ktconvert.sources import open_source
from ktconvert.sources.safetensors import scaled
from ktformats.errors import InputError
from quantized_models import Bytes, edit_arrays, matrix, projections, rewrite
from tiny_models import edit_json

QUERY = "model.layers.0.self_attn.q_proj."
BLOCKS = Bytes(block=(32, 16))  # Of 72 and 100, both leave a ragged edge.
FORMS = {
    "blocks": BLOCKS,
    # The same count of blocks as 36 × 36 gives, so their size cannot be inferred.
    "blocks of 64": Bytes(block=(64, 64), scale_dtype=torch.bfloat16),
    "blocks beyond the matrix": Bytes(),
    "exponent bytes": Bytes(block=(1, 32), scale_dtype=torch.uint8),
    "e8m0": Bytes(block=(32, 16), scale_dtype=torch.float8_e8m0fnu),
    "e5m2": Bytes(block=(32, 16), dtype=torch.float8_e5m2),
    "compressed blocks": Bytes("compressed-tensors", (16, 32)),
    "compressed rows": Bytes("compressed-tensors", (1, None), scale_dtype=torch.bfloat16),
    "compressed tensors": Bytes("compressed-tensors", (None, None)),
    "fbgemm": Bytes("fbgemm_fp8", (1, None)),
    "modelopt": Bytes("modelopt", (None, None)),
    "fused blocks": Bytes(block=(32, 16), fused=True),
    "fused rows": Bytes("fbgemm_fp8", (1, None), fused=True),
    "fused tensors": Bytes("fp8", (None, None), fused=True),
    "int8": Bytes("compressed-tensors", (1, None), torch.int8),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quantized"


@pytest.fixture
def write(tiny, folder):
    return lambda form: rewrite(tiny("granitemoe")[1], folder, form)


def assert_reads(folder, weights, kind="FP8"):
    """A byte times a float32 is exact in float64, so one rounding gives the expected bits."""
    source = open_source(str(folder))
    for weight in projections(source.model):
        assert source.kind(weight) == kind
        assert source.exact_storage(weight) is None
        assert (source.code_bits(weight) is None) == (kind != "INT8")
        for expert in {0, weight.experts - 1}:
            expected = matrix(weights, weight, expert).astype(np.float32)
            for rows in slice(None), slice(5, 6), slice(13, 70):
                assert np.array_equal(source.read(weight, expert, rows), expected[rows])
                assert np.array_equal(source.read_again(weight, expert, rows), expected[rows])
    assert not source.left_out


@pytest.mark.parametrize("name", FORMS)
def test_both_readers_give_the_written_values(write, folder, name):
    kinds = {"int8": "INT8", "exponent bytes": "MXFP8"}
    assert_reads(folder, write(FORMS[name]), kinds.get(name, "FP8"))


@pytest.mark.parametrize("name", ["fused blocks", "fused rows", "fused tensors"])
def test_experts_fused_as_transformers_names_them(tiny, tmp_path, folder, name):
    fused = tiny_models.save(tiny("granitemoe")[0], tmp_path / "fused", save_original_format=False)
    weights = rewrite(fused, folder, FORMS[name])
    assert "model.layers.0.block_sparse_moe.experts.gate_up_proj" in weights
    assert_reads(folder, weights)


def test_odd_widths_in_several_passes(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(scaled, "_PASS_WEIGHTS", 3 * 33)
    odd = tiny_models.save(tiny_models.build("granitemoe", intermediate_size=33), tmp_path / "odd")
    assert_reads(folder, rewrite(odd, folder, BLOCKS))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_byte_means_what_it_does_to_torch(write, folder, dtype):
    write(Bytes("fp8", (None, None), dtype))
    every = torch.arange(256, dtype=torch.uint8)
    finite = every.view(dtype).float().isfinite()

    def read_with(octets):
        codes = octets.repeat(72 * 72)[: 72 * 72].view(72, 72).view(dtype)
        changes = {QUERY + "weight": codes, QUERY + "weight_scale": torch.ones(1)}
        edit_arrays(folder, lambda arrays: arrays.update(changes))
        source = open_source(str(folder))
        return source.read(projections(source.model)[0]), codes.float().numpy()

    found, expected = read_with(every[finite])
    assert found.tobytes() == expected.tobytes()
    for octet in every[~finite]:
        with pytest.raises(InputError, match=r"q_proj.weight holds -?(nan|inf) at \[0, 0\]"):
            read_with(octet[None])


def test_flat_row_scales_and_activation_scales(write, folder):
    weights = write(FORMS["fbgemm"])

    def change(arrays):
        arrays[QUERY + "weight_scale"] = arrays[QUERY + "weight_scale"].flatten()
        for name in "k_scale", "v_scale", "k_proj.k_scale", "q_proj.input_scale_ub":
            arrays[f"model.layers.0.self_attn.{name}"] = torch.tensor(2.0)

    edit_arrays(folder, change)
    assert_reads(folder, weights)


def test_modelopt_keeps_its_config_in_a_file_of_its_own(write, folder):
    weights = write(FORMS["modelopt"])
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_reads(folder, weights)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    with pytest.raises(InputError, match=r"hf_quant_config.json.*'NVFP4_AWQ' is not supported"):
        open_source(str(folder))


def test_a_dequantized_copy_may_keep_its_quantization_config(source):
    edit_json(source / "config.json", lambda c: c.update(quantization_config=BLOCKS.config()))
    opened = open_source(str(source))
    assert opened.kind(projections(opened.model)[0]) == "BF16"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "weight_scale_inv",
            None,
            r"q_proj.weight \(F8_E4M3 \[72, 72\]\) comes without its scales",
        ),
        ("weight", None, "q_proj.weight_scale_inv .* comes without its weights"),
        ("weight_scale_inv", torch.t, r"weight_scale_inv \(F32 \[5, 3\]\).*blocks of 32 × 16"),
        ("weight_scale_inv", lambda scales: scales[0, 0], "fit none"),
        ("weight_scale_inv", torch.Tensor.int, r"weight_scale_inv \(I32"),
        ("weight", torch.Tensor.bfloat16, "is not quantized, and yet has .*weight_scale_inv"),
        ("weight", lambda codes: codes.view(torch.uint8), r"q_proj.weight \(U8 .* has a type"),
    ],
)
def test_arrays_that_do_not_belong_together(write, folder, name, change, message):
    write(BLOCKS)

    def edit(arrays):
        old = arrays.pop(QUERY + name)
        arrays.update({QUERY + name: change(old)} if change else {})

    edit_arrays(folder, edit)
    with pytest.raises(InputError, match=message):
        open_source(str(folder))


def test_the_size_of_blocks_is_never_guessed(write, folder):
    write(BLOCKS)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(InputError, match="quantization_config"):
        open_source(str(folder))


def test_reading_does_not_import_torch(write, folder):
    write(BLOCKS)
    script = (
        "import sys; from ktconvert.sources import open_source;"
        f"source = open_source({json.dumps(str(folder))});"
        "[source.read(weight) for weight in source.model.weights];"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
