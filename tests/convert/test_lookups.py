"""MXFP4, NVFP4, IQ4_NL and IQ4_XS keep their codes and scales, from the source to the kernels."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ktconvert
import ktrt
import llama_cpp
import spec_reader
import tiny_models
from forced_choices import FLOAT32, INT8_FLIPS, Recorder
from gguf_files import random_blocks, refusal, rounded_copy
from ktconvert.sources import open_source
from ktconvert.sources.gguf import lookups
from ktformats.storage import Storage
from ktrt import _native
from ktrt.backends.native.device import Device
from ktrt.backends.native.matrix import mapped_matrix
from quantized_models import EXPERTS, FP4_FORMATS, edit_arrays, matrix, projections, rewrite

ENCODINGS = {"MXFP4": "mxfp4", "NVFP4": "nvfp4", "IQ4_NL": "iq4-nl", "IQ4_XS": "iq4-xs"}
SMALL = {"num_hidden_layers": 1, "num_local_experts": 3, "num_attention_heads": 2}
FACTORS = np.float32([0.5, 1.25, 0.75])


def experts_of(source):
    return [w for w in projections(open_source(str(source)).model) if w.role == "expert"]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Neither of its widths is a whole number of tiles."""
    model = tiny_models.build("granitemoe", **SMALL, hidden_size=96, intermediate_size=160)
    return tiny_models.save(model, tmp_path_factory.mktemp("narrow") / "model")


@pytest.fixture(scope="module")
def write_gguf(tmp_path_factory):
    model = tiny_models.build("granitemoe", **SMALL, hidden_size=256, intermediate_size=64)
    floats = llama_cpp.convert(tiny_models.save(model, tmp_path_factory.mktemp("wide") / "model"))
    types = {"ffn_gate_exps": Type.IQ4_XS, "ffn_up_exps": Type.MXFP4, "ffn_down_exps": Type.NVFP4}
    types |= {"attn_q": Type.IQ4_NL, "attn_k": Type.NVFP4, "attn_v": Type.Q4_0}

    def write(path, scales):
        def kind(name):
            return types.get(name.removeprefix("blk.0.").removesuffix(".weight"))

        named = {f"blk.0.{name}": values for name, values in scales.items()}
        return rounded_copy(floats, path, kind, lambda _, arrays: arrays.update(named))

    return write


@pytest.mark.parametrize("form", FP4_FORMATS)
def test_auto_keeps_each_vendors_weights_at_their_own_size(command, narrow, tmp_path, form):
    weights = rewrite(narrow, tmp_path / "model", FP4_FORMATS[form], EXPERTS)
    outcome = command("ktconvert", tmp_path / "model", "--to", "auto", "-o", "pack", "--parity=off")
    encoding, pack = form[:5], tmp_path / "pack"
    assert f"codes are kept, as {encoding}." in outcome.err
    for weight in experts_of(tmp_path / "model"):
        expected = np.stack([matrix(weights, weight, e) for e in range(weight.experts)])
        # Only the reciprocal of compressed-tensors' global scale is rounded.
        limit = 2**-24 * (form == "nvfp4-compressed")
        np.testing.assert_allclose(spec_reader.weights(pack, weight.name), expected, rtol=limit)
        assert spec_reader.entry_of(pack, weight.name)["encoding"] == encoding


@pytest.mark.parametrize(
    ("encoding", "inputs", "bits"),
    [
        ("mxfp4", 2880, 4.25),
        ("nvfp4", 704, 4.5 + 32 / 704),
        ("iq4-nl", 704, 4.5),
        ("iq4-xs", 512, 4.25),
    ],
)
def test_the_size(encoding, inputs, bits):
    assert 8 * Storage.usual((2, 48, inputs), encoding).nbytes / (96 * inputs) == pytest.approx(
        bits
    )


@pytest.mark.usefixtures("short_parity")
def test_a_gguf_keeps_its_weights_passes_parity_and_runs(write_gguf, tmp_path, monkeypatch):
    scales = {"ffn_down_exps.scale": FACTORS, "ffn_down_exps.input_scale": 9 * FACTORS}
    scales |= {"attn_k.scale": FACTORS[:1], "attn_v.scale": FACTORS[1:2]}
    source = write_gguf(tmp_path / "model.gguf", scales)
    pack = ktconvert.convert(source, "amxint4", tmp_path / "pack", allow_high_perplexity=True)
    decoded = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(source).tensors
    }
    for which, factor in ("gate", 1), ("up", 1), ("down", FACTORS[:, None, None]):
        found = spec_reader.weights(pack, f"layers.0.experts.{which}").astype(np.float32)
        assert np.array_equal(found, decoded[f"blk.0.ffn_{which}_exps.weight"] * factor)
    # llama.cpp's converter interleaves the halves of each head.
    for which, factor in ("q", 1), ("k", 0.5):
        rows = decoded[f"blk.0.attn_{which}.weight"].reshape(-1, 64, 2, 256).swapaxes(1, 2)
        found = spec_reader.weights(pack, f"layers.0.attention.{which}")
        assert np.array_equal(found, rows.reshape(-1, 256) * factor)
    values = spec_reader.weights(pack, "layers.0.attention.v")  # Q4_0 has no room for a factor.
    expected = decoded["blk.0.attn_v.weight"] * 1.25
    assert np.linalg.norm(values - expected) < 0.01 * np.linalg.norm(expected)
    tensors = json.loads((pack / "manifest.json").read_text())["tensors"]
    assert {entry["encoding"] for entry in tensors.values()} >= set(ENCODINGS.values())
    recorder, tokens = Recorder(monkeypatch), tiny_models.random_tokens(40)
    with ktrt.load(pack, "cpu", kv_cache_dtype="f16") as model:
        recorder.assert_close(model.logits(tokens), pack, tokens, INT8_FLIPS, FLOAT32)


# The expanded form of MLA rounds other inputs than the reference does, at every position.
@pytest.mark.parametrize(("tokens", "median"), [(20, FLOAT32), (260, INT8_FLIPS)])
def test_every_matrix_of_a_latent_model_may_be_fp4(tmp_path, monkeypatch, tokens, median):
    sizes = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "q_lora_rank"], 48)
    sizes |= {"hidden_size": 80, "kv_lora_rank": 32, "v_head_dim": 16, "num_hidden_layers": 2}
    original = tiny_models.save(tiny_models.build("deepseek_v3", **sizes), tmp_path / "floats")
    rewrite(original, tmp_path / "model", FP4_FORMATS["nvfp4"])
    pack = ktconvert.convert(tmp_path / "model", "amxint4", tmp_path / "pack", parity=False)
    assert spec_reader.entry_of(pack, "layers.0.attention.v_b")["encoding"] == "nvfp4"
    recorder, ids = Recorder(monkeypatch), tiny_models.random_tokens(tokens)
    with ktrt.load(pack, "cpu", kv_cache_dtype="f16") as model:
        recorder.assert_close(model.logits(ids), pack, ids, INT8_FLIPS + 2 * median, median)


@pytest.mark.parametrize("form", ["nvfp4", "nvfp4-compressed"])
def test_nvfp4_means_what_it_does_to_llama_cpps_converter(tmp_path, form):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 128, "intermediate_size": 64}
    floats = tiny_models.save(tiny_models.build("qwen3_moe", **sizes), tmp_path / "floats")
    rewrite(floats, tmp_path / "model", FP4_FORMATS[form], EXPERTS)
    ours, theirs = (
        open_source(str(path))
        for path in (tmp_path / "model", llama_cpp.convert(tmp_path / "model"))
    )
    for weight in experts_of(tmp_path / "model"):
        assert theirs.kind(weight) == "NVFP4"
        for expert in range(weight.experts):
            assert np.array_equal(ours.read(weight, expert), theirs.read(weight, expert))


def test_gpt_oss_keeps_the_codes_of_its_alternating_rows(tmp_path):
    model = tiny_models.build("gpt_oss", hidden_size=96, intermediate_size=32)
    folder, stem = tiny_models.save(model, tmp_path / "model"), "model.layers.1.mlp.experts."
    form, written = FP4_FORMATS["mxfp4"], {}

    def quantize(arrays):
        for name in [name for name in arrays if name.endswith(("gate_up_proj", "down_proj"))]:
            written.update(form.encode(name, arrays.pop(name).mT.contiguous(), None)[0])
        arrays.update(written)

    edit_arrays(folder, quantize)
    tiny_models.edit_json(
        folder / "config.json", lambda c: c.update(quantization_config=form.config())
    )
    pack = ktconvert.convert(folder, "auto", tmp_path / "pack", parity=False)
    blocks, scales = (written[f"{stem}gate_up_proj_{part}"] for part in ("blocks", "scales"))
    both = convert_moe_packed_tensors(blocks, scales).double().mT
    for which, expected in ("gate", both[:, 0::2]), ("up", both[:, 1::2]):
        assert np.array_equal(spec_reader.weights(pack, f"layers.1.experts.{which}"), expected)


def test_a_ggufs_factors_must_be_one_for_each_matrix(write_gguf, tmp_path):
    source = write_gguf(tmp_path / "model.gguf", {"ffn_down_exps.scale": FACTORS[:2]})
    refusal(source, "ffn_down_exps.scale is F32 [2]", "one float for each matrix")


def test_a_scale_that_is_not_a_number_stops_the_conversion(command, narrow, tmp_path):
    rewrite(narrow, tmp_path / "model", FP4_FORMATS["mxfp4"], EXPERTS)
    name = "model.layers.0.block_sparse_moe.experts.1.up_proj_scales"
    edit_arrays(tmp_path / "model", lambda arrays: arrays[name][5, 2].fill_(255))
    outcome = command("ktconvert", tmp_path / "model", "--to", "amxint4", "--parity=off")
    assert outcome.status
    assert "experts.1.up_proj_blocks holds nan at [5, 64]" in outcome.err


def test_a_plan_from_the_config_alone_expects_fp4(command, narrow, tmp_path):
    rewrite(narrow, tmp_path / "model", FP4_FORMATS["nvfp4"], EXPERTS)
    (tmp_path / "model/model.safetensors").unlink()
    outcome = command("ktconvert", "plan", tmp_path / "model", "--to", "amxint4")
    assert "its experts are NVFP4" in outcome.out + outcome.err


@settings(max_examples=40)
@given(
    name=st.sampled_from(list(ENCODINGS)),
    outputs=st.integers(1, 90),
    blocks=st.integers(1, 5),
    rows=st.integers(1, 26),
    permuted=st.booleans(),
)
def test_any_blocks_multiply_as_their_weights_do(name, outputs, blocks, rows, permuted):
    noise, inputs = np.random.default_rng(rows), blocks * gguf.GGML_QUANT_SIZES[Type[name]][0]
    data = random_blocks(Type[name], (outputs, inputs), noise)
    weights, order = gguf.dequantize(data, Type[name]), np.arange(inputs)
    order = noise.permutation(order) if permuted else order
    storage = Storage((outputs, inputs), ENCODINGS[name], ("none", "permutation")[permuted], "tile")
    codes = lookups.split_codes(data, lookups.LOOKUPS[name], None)
    kept = storage.codec.keep(replace(codes, order=order), None)
    parts = {part: kept[part].reshape(array.shape) for part, array in storage.parts.items()}
    assert np.array_equal(storage.codec.decode(parts, 0, slice(0, outputs))[:, :inputs], weights)

    # These inputs lose nothing to int8: each 32 of them peak at 127 times a power of two.
    x = noise.integers(-127, 128, (rows, inputs)).astype(np.float64)
    x[:, ::32] = 127
    x *= 2.0 ** noise.integers(-9, 9, (rows, inputs // 32)).repeat(32, axis=1)
    stored = mapped_matrix(SimpleNamespace(storage=lambda _: storage, parts=lambda _: parts), "")
    for kernels in _native.usable_kernels():
        program = _native.Program(Device(1, kernels=kernels).machine, rows)
        source, out = (_native.Tensor(rows, width, False) for width in (inputs, outputs))
        source.array()[:, order] = x
        program.linear("product", source, [stored], False, [out])
        program.run([0] * rows, [(0, rows, 0, [], 0, ())])
        allowed = (inputs / 16 + 3) * 2**-24 * (np.abs(x) @ np.abs(weights.T))
        assert (np.abs(out.array() - x @ weights.T) <= allowed).all()
