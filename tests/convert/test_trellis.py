"""Rounding to trellis codes, and packs of them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ktconvert
import ktrt
import spec_reader
import tiny_models
from ktconvert.quantize.encode import encode
from ktconvert.quantize.hessian import error_model
from ktformats.codecs.trellis import Trellis3
from ktformats.storage import Storage

# The squared error of the best scalar levels for Gaussians (Max, 1960).
LLOYD_MAX = {2: 0.1175, 3: 0.03454, 4: 0.009497, 5: 0.002499, 6: 0.000644}


def decoded(weights, bits, errors=None):
    """Encodes them, and decodes by the specification and by the codec, which must agree."""
    storage = Storage.usual(weights.shape, f"trellis{bits}")
    parts = encode(weights, storage, errors)
    rotated = spec_reader.trellis_levels(parts["codes"], bits) * parts["scales"].reshape(-1, 1)
    stacked = {name: part[None] for name, part in parts.items()}
    ours = storage.codec.decode(stacked, 0, slice(0, len(weights)))
    assert np.array_equal(ours, rotated[: len(weights)].astype(np.float32))
    return spec_reader.turn(rotated, storage.rotation)[: weights.shape[0], : weights.shape[1]]


@pytest.mark.parametrize("bits", LLOYD_MAX)
def test_it_beats_any_scalar_code_by_the_margin_that_it_claims(bits):
    weights = np.random.default_rng(0).standard_normal((144, 1024), np.float32)
    error = np.mean((decoded(weights, bits) - weights) ** 2)
    assert 4.0**-bits < error < 0.75 * LLOYD_MAX[bits]  # The first is Shannon's bound.
    noise = Storage.usual(weights.shape, f"trellis{bits}").codec.noise
    assert error == pytest.approx(noise, rel=0.02)


@settings(max_examples=50)
@given(
    st.integers(2, 6),
    st.integers(1, 150),
    st.integers(1, 4),
    st.integers(-25, 25),
    st.integers(0, 99),
)
def test_each_row_is_near_its_weights_at_any_size(bits, rows, tiles_across, power, seed):
    rng = np.random.default_rng(seed)
    weights = (rng.standard_t(2, (rows, 64 * tiles_across)) * 10.0**power).astype(np.float32)
    weights[rng.random(rows) < 0.2] = 0
    found = decoded(weights, bits)
    errors, sizes = (np.linalg.norm(x.astype("f8"), axis=1) for x in (found - weights, weights))
    assert (errors <= 3 * LLOYD_MAX[bits] ** 0.5 * sizes).all()


def test_a_huge_weight_is_not_clipped():
    weights = np.random.default_rng(0).standard_normal((16, 7168), np.float32)
    weights[:, 5] = 1000
    assert decoded(weights, 5)[:, 5] == pytest.approx(1000, rel=0.02)


@pytest.mark.parametrize("bits", [3, 6])
def test_error_feedback_comes_near_the_bound_that_theory_gives(bits):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((144, 256), np.float32)
    basis, spectrum = np.linalg.qr(rng.standard_normal((256, 256)))[0], np.geomspace(1, 0.1, 256)
    x = spectrum[:, None] * basis  # Its xᵀx is the Hessian.
    hessian = torch.from_numpy(x.T @ x / np.mean(spectrum**2)).float()
    errors = error_model(hessian, Storage.usual(weights.shape, f"trellis{bits}"))
    fed, plain = (
        np.linalg.norm(x @ (decoded(weights, bits, e) - weights).T) for e in (errors, None)
    )
    # Feedback turns the eigenvalues' mean into, at best, their geometric mean.
    best = np.sqrt(np.exp(np.mean(np.log(spectrum**2))) / np.mean(spectrum**2))
    assert 0.95 * best < fed / plain < 1.1 * best


@pytest.mark.parametrize("kind", ["granitemoe", "llama", "deepseek_v32+mtp", "qwen3_next"])
@pytest.mark.parametrize(("target", "bulk", "rest"), [("amxint3", 3, 6), ("amxint2", 2, 5)])
def test_the_presets_pass_parity(tiny, tmp_path, short_parity, kind, target, bulk, rest):
    flags = {"allow_high_perplexity": True, "calibration": tmp_path / "text"}
    flags["calibration"].write_text(json.dumps(list(range(300))))
    pack = ktconvert.convert(tiny(kind)[1], target, tmp_path / "pack", **flags)
    report = json.loads((pack / "parity.json").read_text())
    assert not [each for each in report["findings"] if each["severity"] == "fail"]
    encodings = {entry["name"]: entry["encoding"] for entry in report["tensors"]}
    assert encodings["head"] == f"trellis{rest}"
    assert encodings[f"layers.1.{'mlp' if kind == 'llama' else 'experts'}.down"] == f"trellis{bulk}"


@pytest.mark.parametrize("bits", LLOYD_MAX)
def test_the_kernels_multiply_what_the_specification_decodes(tiny, tmp_path, bits):
    """The oracle is transformers, with the weights that the tests' own reader finds."""
    folder = tiny("llama")[1]
    options = {"calibration": "none", "parity": False, "overrides": [f"*=trellis{bits}"]}
    pack = ktconvert.convert(folder, "amxint8", tmp_path / "pack", **options)
    twin = tiny_models.build("llama")
    for name, parameter in twin.named_parameters():
        ours = name.removeprefix("model.").removesuffix(".weight").removesuffix("_proj")
        ours = {"embed_tokens": "embedding", "lm_head": "head"}.get(ours, ours)
        ours = (
            "head" if parameter is twin.lm_head.weight else ours.replace("self_attn", "attention")
        )
        if parameter.ndim == 2:
            parameter.data = torch.from_numpy(spec_reader.weights(pack, ours)).float()
    tokens = tiny_models.random_tokens(12)
    with ktrt.load(pack, "cpu", kv_cache_dtype="f16") as loaded:
        errors = tiny_models.row_errors(loaded.logits(tokens), tiny_models.logits(twin, tokens))
    assert np.median(errors) < 1.5 * np.sqrt(15) * tiny_models.INT8_ROUNDING


def test_marlin_refuses_them(refused, source):
    refused(["ktconvert", source, "--to", "marlin", "--set", "*.q=trellis4"], "no trellis4", "amx")


def test_parity_fails_codes_with_the_wrong_scales(source, tmp_path, short_parity, monkeypatch):
    pack = Trellis3.pack
    monkeypatch.setattr(
        Trellis3, "pack", lambda self, codes, scales: pack(self, codes, 1.4 * scales)
    )
    with pytest.raises(ktrt.CheckError, match=r"layers\.0\.experts\.\S+=trellis4"):
        ktconvert.convert(source, "amxint3", tmp_path / "pack", allow_high_perplexity=True)
