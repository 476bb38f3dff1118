"""Rounding to int4, with and without calibration."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ktconvert
import spec_reader
from ktconvert import texts
from ktconvert.quantize.encode import encode
from ktconvert.quantize.hessian import error_model
from ktconvert.sources import open_source
from ktformats.errors import InputError
from ktformats.storage import Storage
from ktrt import _native
from real_models import SMOLLM
from tiny_models import row_errors


def decoded(weights, errors=None):
    storage = Storage.usual(weights.shape, "int4")
    parts = {name: part[None] for name, part in encode(weights, storage, errors).items()}
    rotated = storage.codec.decode(parts, 0, slice(0, len(weights))).astype(np.float64)
    return spec_reader.turn(rotated, storage.rotation)[: weights.shape[0], : weights.shape[1]]


def output_error(found, weights, x):
    return np.linalg.norm(x @ (found - weights).T) / np.linalg.norm(x @ weights.T)


@settings(max_examples=50)
@given(st.integers(1, 70), st.integers(1, 3), st.integers(-25, 25), st.integers(0, 99))
def test_codes_stay_in_range_and_near_their_weights_at_any_size(rows, tiles_across, power, seed):
    rng = np.random.default_rng(seed)
    weights = (rng.standard_t(2, (rows, 64 * tiles_across)) * 10.0**power).astype(np.float32)
    weights[rng.random(rows) < 0.2] = 0
    codes, subscales, scales = _native.round_int4(weights, None, None)
    assert -8 <= codes.min() <= codes.max() <= 7
    assert -15 <= subscales.min() <= subscales.max() <= 16
    found = codes * subscales.repeat(32, 1).astype(np.float64) * scales[:, None]
    assert (np.abs(found - weights).max(1) <= np.abs(weights).max(1) / 4).all()


def test_the_scale_search_beats_scaling_by_the_peak():
    weights = np.random.default_rng(0).standard_normal((256, 512), np.float32)
    groups = weights.reshape(-1, 32)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8  # As Q4_0 does.
    plain = np.clip(np.rint(groups / steps), -8, 7) * steps
    assert np.linalg.norm(decoded(weights) - weights) < 0.98 * np.linalg.norm(plain - groups)


def test_error_feedback_comes_near_the_bound_that_theory_gives():
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((100, 256), np.float32)
    basis, spectrum = np.linalg.qr(rng.standard_normal((256, 256)))[0], np.geomspace(1, 0.1, 256)
    x = spectrum[:, None] * basis  # Its xᵀx is the Hessian.
    hessian = torch.from_numpy(x.T @ x / np.mean(spectrum**2)).float()
    errors = error_model(hessian, Storage.usual(weights.shape, "int4"))
    gain = output_error(decoded(weights, errors), weights, x) / output_error(
        decoded(weights), weights, x
    )
    # Feedback turns the eigenvalues' mean into, at best, their geometric mean.
    best = np.sqrt(np.exp(np.mean(np.log(spectrum**2))) / np.mean(spectrum**2))
    assert 0.95 * best < gain < 1.15 * best


def convert(folder, output, **options):
    return ktconvert.convert(folder, "amxint4", output, **{"parity": False, **options})


@pytest.mark.parametrize("kind", ["granitemoe", "llama"])
def test_calibration_lowers_the_error_on_other_text(tiny, tmp_path, kind):
    def divergence(name, **options):
        pack = convert(
            tiny(kind)[1], tmp_path / name, parity=True, allow_high_perplexity=True, **options
        )
        layers = json.loads((pack / "parity.json").read_text())["layers"]
        return np.mean([layer["experts_error"] for layer in layers])

    assert divergence("calibrated") < 0.9 * divergence("plain", calibration="none")


def test_experts_that_calibration_never_reaches_still_come_out_well(tiny, tiny_pack, tmp_path):
    (tmp_path / "two.txt").write_text("aa")  # Two tokens reach at most four of six experts.
    thin = convert(tiny("granitemoe")[1], tmp_path / "thin", calibration=tmp_path / "two.txt")
    for name in ("layers.0.experts.gate", "layers.1.experts.down"):
        exact, plain, found = (
            spec_reader.weights(pack, name).reshape(6, -1)
            for pack in (tiny_pack(target="bf16"), tiny_pack(target="amxint4"), thin)
        )
        assert (row_errors(found, exact) < 1.1 * row_errors(plain, exact)).all()


def test_the_same_inputs_give_the_same_files_on_any_number_of_threads(source, tmp_path):
    one, two = (convert(source, tmp_path / str(n), threads=n, overrides=["*=int4"]) for n in (1, 2))
    for file in one.glob("*.safetensors"):
        assert file.read_bytes() == (two / file.name).read_bytes()


def test_set_overrides_encodings_and_the_last_match_holds(source, tiny, tmp_path):
    overrides = ["layers.0.*=int8", "*.gate=BF16", "layers.1.attention.[qv]=int4", "head=int4"]
    pack = convert(source, tmp_path / "pack", overrides=overrides)
    expected = {
        "layers.0.experts.up": "int8",
        "layers.0.experts.gate": "bf16",
        "layers.0.experts.router": "bf16",
        "layers.0.mlp_norm": "f32",
        "layers.1.experts.up": "int4",
        "layers.1.attention.q": "int4",
        "layers.1.attention.k": "int8",
        "head": "int4",
    }
    assert {name: spec_reader.entry_of(pack, name)["encoding"] for name in expected} == expected
    head = tiny("granitemoe")[0].lm_head.weight.detach().numpy()
    assert np.median(row_errors(spec_reader.weights(pack, "head"), head)) < 0.13


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("plain.txt", "one\r\ntwo", ["one\ntwo"]),
        ("code.txt", '{"a": 1}\n{"b": 2}', ['{"a": 1}\n{"b": 2}']),
        (
            "lines.jsonl",
            '\ufeff{"text": "a\u2028b"}\r\n\r\n{"text": "cd", "id": 4}\n',
            ["a\u2028b", "cd"],
        ),
        (
            "unnamed",
            '{"messages": [{"role": "user", "content": "hi"}]}',
            ["<user>hi<end><assistant>"],
        ),
    ],
)
def test_calibration_files(tiny, tmp_path, name, content, expected):
    source = open_source(str(tiny("llama")[1]))
    (tmp_path / name).write_bytes(content.encode())
    sequences = texts.load_sequences(tmp_path / name, source, 1000)
    assert sequences == [source.text.tokenizer.encode(text) for text in expected]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no text"),
        (b'{"text": "fine"}\n{"text": ', "line 2"),
        (b'{"prompt": "x"}', "line 1: it holds neither text nor messages"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"messages": [{"role": "user", "content": "\\ud83d"}]}', "record 1: .* lone surrogate"),
        (b'{"messages": [{"role": "user", "content": [["x"]]}]}', "record 1: content must be"),
        (b'{"messages": [{"role": "user", "content": {"refusal": "x"}}]}', "content must be"),
    ],
)
def test_bad_calibration_files(tiny, tmp_path, content, cause):
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        texts.load_sequences(tmp_path / "bad.jsonl", open_source(str(tiny("llama")[1])), 1000)


def test_parity_text_shares_no_passage_with_calibration_text():
    source = open_source(SMOLLM)

    def passages(path):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        bodies = [line.get("text") or line["messages"][-1]["content"] for line in lines]
        tokens = [source.text.tokenizer.encode(body) for body in bodies]
        return {tuple(ids[i : i + 24]) for ids in tokens for i in range(len(ids) - 23)}

    assert passages(texts.PARITY)
    assert not passages(texts.PARITY) & passages(texts.CALIBRATION)
