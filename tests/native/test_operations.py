"""The threaded operations on packed bytes, against float64 on what the specification stores."""

import numpy as np
import pytest

import spec_reader
from ktconvert.quantize.encode import encode
from ktformats.reader import Pack
from ktformats.storage import Storage
from ktrt import _native
from ktrt.backends.native.device import Device, choose_kernels
from ktrt.backends.native.isolated import run_isolated
from ktrt.backends.native.recorder import NativeOps
from ktrt.models import model_of
from ktrt.ops import Router, Routing, Span
from tiny_models import row_errors

TARGETS = ["amxint8", "amxint4", "bf16"]


@pytest.fixture(params=_native.usable_kernels())
def device(request):
    return Device(3, kernels=request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_but_for_rounding(found, expected):
    """Rarely an input lies so near a half step that float32 rounds it the other way."""
    errors = row_errors(found, expected)
    assert np.median(errors) < 2e-6
    assert errors.max() < 2 / 127


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [3, 70])
def test_experts(device, tiny_pack, target, tokens):
    path = tiny_pack("granitemoe", target)
    pack = Pack(path)
    gated = model_of(pack).layers[1].sublayers[1].block.gated
    x, shares = normal(tokens, 72), normal(tokens, 2)
    chosen = np.argsort(normal(tokens, 5))[:, :2]  # Expert 5 stays idle.
    chosen[1::7, 0] = -1  # These run elsewhere.

    def part(ops):
        return ops.experts(ops.given(x), gated, Routing(None, ops.given(chosen), ops.given(shares)))

    expected = np.zeros(x.shape)
    for expert in range(5):
        gate, up = (spec_reader.product(path, w.name, x, expert) for w in gated.matrices[:2])
        result = spec_reader.product(path, gated.down.name, gate / (1 + np.exp(-gate)) * up, expert)
        expected += result * (shares * (chosen == expert)).sum(axis=1, keepdims=True)
    assert_same_but_for_rounding(run_isolated(device, pack, [[0] * tokens], part).output, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_linear_and_lookup(device, tiny_pack, target):
    path = tiny_pack("llama", target)
    pack = Pack(path)
    up = model_of(pack).layers[0].sublayers[1].block.gated.up
    x, tokens = normal(9, 192), [[0, 15, 16, 99, 3, 3, 64, 65, 1]]
    found = run_isolated(device, pack, tokens, lambda ops: ops.linear(ops.given(x), up)[0])
    assert_same_but_for_rounding(found.output, spec_reader.product(path, up.name, x))
    rows = run_isolated(device, pack, tokens, lambda ops: ops.embed(up, 3)).output
    assert row_errors(rows, 3 * spec_reader.weights(path, up.name)[tokens[0]]).max() < 1e-6


@pytest.mark.parametrize("encoding", ["int8", "bf16"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_sum_that_many_workers_split_keeps_its_bits(device, encoding, tokens):
    """The second output's weights and the first token's inputs give the largest possible sum."""
    weights, x = normal(40, 2000), normal(tokens, 2000)
    weights[1] = x[0] = 1
    storage = Storage(
        weights.shape, encoding, "none", Storage.usual(weights.shape, encoding).layout
    )
    parts = {part: np.ascontiguousarray(a) for part, a in encode(weights, storage).items()}
    codes = parts.get("codes", parts.get("values"))
    kernel = getattr(_native.Encoding, encoding)
    matrix = _native.Matrix(kernel, 1, 40, 2000, 0, codes, parts.get("scales"), None, None, None)

    def product(threads):
        program = _native.Program(Device(threads, kernels=device.kernels).machine, tokens)
        given, out = (_native.Tensor(tokens, width, False) for width in (2000, 40))
        given.array()[:] = x
        program.linear("split", given, [matrix], False, [out])
        for _ in range(2):
            program.run([0] * tokens, [(0, tokens, 0, [], 0, ())])
        return out.array()

    assert np.array_equal(product(7), product(1))
    assert row_errors(product(7), x.astype(np.float64) @ weights.T).max() < 0.03


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (6, 6), (32, 8), (384, 10)])
def test_top_k_is_a_stable_sort_and_survives_nan(device, tiny_pack, experts, top_k):
    scores = np.round(normal(40, experts), 1)  # With ties.
    scores[0, ::3] = np.nan
    scores[1] = np.nan

    def part(ops):
        return ops.choose(ops.given(scores), Router(None, top_k, "softmax"))

    chosen = run_isolated(device, Pack(tiny_pack()), [[0] * 40], part).output
    assert np.array_equal(chosen[2:], np.argsort(-scores[2:], kind="stable")[:, :top_k])
    assert set(chosen[:2].ravel()) <= set(range(experts))


@pytest.mark.parametrize(
    ("tokens", "span", "cause"),
    [
        ([261], Span(0, 1, 1, [0]), "vocabulary"),
        ([-1], Span(0, 1, 1, [0]), "negative"),
        ([1], Span(0, 1, 1, [2]), "beyond the KV cache"),
        ([1], Span(64, 1, 1, [0]), "too few pages"),
        ([1], Span(0, 2, 1, [0]), "outside the batch"),
        ([1] * 5, Span(0, 5, 1, [0]), "larger than the program"),
    ],
)
def test_a_batch_that_would_leave_its_buffers_is_refused(tiny_pack, tokens, span, cause):
    pack = Pack(tiny_pack())
    ops = NativeOps(Device(1), pack, 4, 2)
    model_of(pack)(ops)
    with pytest.raises(ValueError, match=cause):
        ops.run(tokens, [span])


def test_the_environment_caps_the_kernels(monkeypatch):
    monkeypatch.setattr(_native, "usable_kernels", lambda: ["scalar", "avx2", "avx512"])
    for cap, chosen in {
        "": "avx512",
        "AMX": "avx512",
        "avxvnni": "avx2",
        "scalar": "scalar",
    }.items():
        monkeypatch.setenv("KTRT_ISA", cap)
        assert choose_kernels() == chosen
    monkeypatch.setenv("KTRT_ISA", "sse")
    with pytest.raises(ValueError, match="KTRT_ISA=sse is unknown"):
        choose_kernels()
