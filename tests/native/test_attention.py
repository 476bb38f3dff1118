"""Attention against float64, and what must hold however many workers share it."""

import numpy as np
import pytest

import spec_reader
from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.attention_check import check_integer_attention
from ktrt.backends.native.caches import pages_for
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.commands.simulate import Simulated, SimulatedDevice
from ktrt.models import model_of
from ktrt.ops import FULL, CacheKind, KvState, RowState, Span
from tiny_models import row_errors

# Keys and values are off by half a step: 2^-11 in f16, and about 1% of their size in int8, as are
# queries and shares there. Scores of size 3 magnify the keys' and queries' part.
BOUNDS = {"f16": 4 * 2**-11, "int8": 4 * 0.01}
each_dtype = pytest.mark.parametrize("kv_dtype", BOUNDS)


@pytest.fixture(params=_native.usable_kernels())
def device(request):
    return Device(3, kernels=request.param)


def many(cores, nodes=1):
    return SimulatedDevice(Simulated(cores, nodes, 5e9))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def rms_error(found, expected):
    return np.sqrt(np.mean(row_errors(found, expected.reshape(len(found), -1)) ** 2))


def in_float64(q, k, v, scale):
    """Each is [tokens, heads, dim]."""
    q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v))
    shares = np.exp(q @ k.swapaxes(1, 2) * scale) * np.tri(q.shape[1])
    return (shares / shares.sum(2, keepdims=True) @ v).swapaxes(0, 1)


def in_steps(device, pack, kv_dtype, inputs, record, cuts):
    """Gives what `record` makes of the inputs' rows, which come in steps of these lengths."""
    pages = np.random.default_rng(0).permutation(pages_for(sum(cuts))).tolist()
    ops = NativeOps(device, pack, max(cuts), len(pages), kv_dtype)
    given = [ops.blank(x[0].size) for x in inputs]
    out, results, start = record(ops, *given), [], 0
    for count in cuts:
        for rows, x in zip(given, inputs, strict=True):
            rows.array()[:count] = x[start : start + count].reshape(count, -1)
        ops.run([0] * count, [Span(start, count, 0, pages)])
        results.append(out.array()[:count].copy())
        start += count
    return np.vstack(results)


def grouped(state, scale):
    return lambda ops, q, k, v: ops.attention(q, k, v, state, scale)


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(4, 2, 64), (30, 1, 20), (1, 1, 144)])
def test_grouped_heads(device, tiny_pack, kv_dtype, heads, kv_heads, head_dim):
    tokens, scale = 330, 3 / head_dim**0.5
    q, (k, v) = normal(tokens, heads, head_dim), normal(2, tokens, kv_heads, head_dim)
    record = grouped(KvState("kv", kv_heads, head_dim), scale)
    found = in_steps(device, Pack(tiny_pack()), kv_dtype, (q, k, v), record, [tokens])
    expected = in_float64(q, *(np.repeat(x, heads // kv_heads, axis=1) for x in (k, v)), scale)
    assert rms_error(found, expected) < BOUNDS[kv_dtype]


@each_dtype
@pytest.mark.parametrize("window", [0, 1500])
def test_a_long_context_gives_the_same_bits_for_any_workers_and_steps(tiny_pack, kv_dtype, window):
    """It has 18 segments, so their partials merge on three levels."""
    tokens, pack = 4500, Pack(tiny_pack())
    inputs = normal(tokens, 4, 16), *normal(2, tokens, 2, 16)
    kind = CacheKind("window", window) if window else FULL
    record = grouped(KvState("kv", 2, 16, kind=kind), 0.5)

    def run(device, cuts):
        return in_steps(device, pack, kv_dtype, inputs, record, cuts)

    whole = run(Device(1), [tokens])
    for device in (many(96, 2), many(7, 3), Device(2)):
        assert np.array_equal(run(device, [4000, 1, 95, 1, 1, 3, 298, 100, 1]), whole)
    q, k, v = (x[:, 0].astype(np.float64) for x in inputs)
    shares = np.exp(k[-window:] @ q[-1] * 0.5)
    expected = shares @ v[-window:] / shares.sum()
    assert rms_error(whole[-1:, :16], expected) < BOUNDS[kv_dtype]


@each_dtype
def test_one_early_token_is_found_among_many(tiny_pack, kv_dtype):
    tokens = 8192
    q, k, v = normal(3, tokens, 1, 64)
    q[-1], v[17] = 2 * k[17], v[17] / 100  # A small value must not be lost among large ones.
    record = grouped(KvState("kv", 1, 64), 0.25)
    found = in_steps(Device(2), Pack(tiny_pack()), kv_dtype, (q, k, v), record, [tokens - 1, 1])
    assert rms_error(found[-1:], v[17]) < BOUNDS[kv_dtype]


@each_dtype
def test_values_of_zero_still_take_their_share_and_a_stale_nan_takes_none(tiny_pack, kv_dtype):
    ops = NativeOps(Device(1), Pack(tiny_pack()), 9, 1, kv_dtype)
    q, k, v = (ops.given(np.full((9, 64), np.nan, np.float32)) for _ in "qkv")
    out = ops.attention(q, k, v, KvState("kv", 1, 64), 1)
    ops.run([0] * 9, [Span(0, 9, 0, [0])])
    assert np.isnan(out.array()).all()
    q.array()[:] = k.array()[:] = v.array()[:] = 0
    v.array()[1] = normal(64)
    ops.run([0] * 4, [Span(0, 4, 0, [0])])
    assert not out.array()[0].any()
    assert rms_error(out.array()[1:4], normal(64) / [[2], [3], [4]]) < BOUNDS[kv_dtype]


@pytest.fixture
def mla(tiny_pack, request):
    """Gives the pack, inputs, what records MLA, and its result in float64."""
    pack, tokens = Pack(tiny_pack("deepseek_v3", request.param)), 600
    how = model_of(pack).layers[0].sublayers[0].block.latent
    keys, values = (
        np.reshape(spec_reader.weights(pack.path, w.name), w.shape) for w in (how.keys, how.values)
    )
    heads, rank, nope = keys.shape
    q, latent = normal(tokens, heads, nope), normal(tokens, rank)
    q_rope = normal(tokens, heads, how.cache.rope_dim) / 30
    k_rope = normal(tokens, 1, how.cache.rope_dim) * 30  # Far larger than the latent.
    k = np.dstack([np.einsum("tr,hrd->thd", latent, keys), k_rope.repeat(heads, 1)])
    v = np.einsum("tr,hdr->thd", latent, values)

    def record(ops, *given):
        return ops.latent_attention(*given, how, None)

    expected = in_float64(np.dstack([q, q_rope]), k, v, how.scale)
    return pack, (q, q_rope, latent, k_rope), record, expected


@each_dtype
@pytest.mark.parametrize("mla", ["bf16", "amxint8"], indirect=True)
def test_mla_is_right_both_absorbed_and_expanded(device, mla, kv_dtype):
    pack, inputs, record, expected = mla
    absorbed, expanded = (
        in_steps(device, pack, kv_dtype, inputs, record, cuts) for cuts in ([200] * 3, [300] * 2)
    )
    assert not np.array_equal(absorbed, expanded)
    bound = BOUNDS["int8" if pack.description.target == "amxint8" else kv_dtype]
    assert max(rms_error(absorbed, expected), rms_error(expanded, expected)) < bound


@each_dtype
@pytest.mark.parametrize("mla", ["amxint8"], indirect=True)
@pytest.mark.parametrize(
    ("cuts", "others"), [([200] * 3, [255, 1, 244, 99, 1]), ([600], [257, 343])]
)
def test_each_form_of_mla_keeps_its_bits(mla, kv_dtype, cuts, others):
    pack, inputs, record, _ = mla
    expected = in_steps(Device(1), pack, kv_dtype, inputs, record, cuts)
    assert np.array_equal(in_steps(many(96, 2), pack, kv_dtype, inputs, record, others), expected)


@each_dtype
def test_the_indexer_keeps_the_highest_scores_of_a_long_context(tiny_pack, kv_dtype):
    tokens, top_k, pack = 3000, 300, Pack(tiny_pack())
    inputs = q, k, weights = normal(tokens, 5, 32), normal(tokens, 32), normal(tokens, 5)

    def record(ops, *given):
        return ops.select_tokens(*given, RowState("keys", 32), top_k)

    found = in_steps(Device(2), pack, kv_dtype, inputs, record, [tokens]).astype(int)
    cut = in_steps(many(96, 2), pack, kv_dtype, inputs, record, [2899, 100, 1])
    assert np.array_equal(cut[top_k:], found[top_k:])
    for row in range(top_k, tokens, 7):
        scores = weights[row] @ np.maximum(q[row].astype(np.float64) @ k[: row + 1].T, 0)
        assert (np.diff(found[row]) > 0).all()
        slack = 2 * BOUNDS[kv_dtype] * np.linalg.norm(weights[row]) * 32**0.5
        assert scores[found[row]].min() > np.delete(scores, found[row]).max() - slack


def test_scratch_does_not_grow_with_the_context(tiny_pack):
    pack, pages = Pack(tiny_pack("deepseek_v3")), pages_for(1 << 15) + 2
    how = model_of(pack).layers[0].sublayers[0].block.latent
    heads, rank, nope = how.keys.shape
    ops = NativeOps(many(96, 2), pack, 100, pages, "int8")
    widths = heads * nope, heads * how.cache.rope_dim, rank, how.cache.rope_dim
    ops.latent_attention(*map(ops.blank, widths), how, None)
    sizes = []
    for start in (1 << 10, 1 << 15):
        ops.run([0] * 100, [Span(start, 100, 0, range(pages))])
        sizes.append(_native.resident_scratch_bytes())
    assert sizes[1] - sizes[0] < 16 << 20


def test_the_check_at_start_passes_and_can_fail(device, tiny_pack, monkeypatch):
    check_integer_attention(device, pack := Pack(tiny_pack()))
    attention = NativeOps.attention
    monkeypatch.setattr(NativeOps, "attention", lambda *a: attention(*a[:-1], 1.1 * a[-1]))
    with pytest.raises(CheckError, match="--kv-cache-dtype f16"):
        check_integer_attention(device, pack)
