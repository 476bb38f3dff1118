"""The Triton kernels and their fallbacks, against float64."""

import dataclasses

import numpy as np
import pytest
import torch

from ktformats import marlin
from ktformats.groups import Codes, Grouping
from ktformats.storage import Storage
from ktrt.backends.gpu import matrix as matrices
from ktrt.backends.gpu.batch import BatchTable
from ktrt.backends.gpu.interface import Assignment, Heads
from ktrt.ops import Blocks, DeltaState, Span
from spec_reader import LOOKUP_RECORDS, lookup_weights, trellis_levels

# Rounding to float16 is off by 2^-11 / sqrt(3) at most, in RMS. A product has up to three of them.
HALF = 2**-11 / np.sqrt(3)
EXPERTS, OUTPUTS = 3, 72


def error(found, expected):
    """Of the worst row."""
    found, expected = (each.reshape(len(each), -1) for each in (found.cpu().numpy(), expected))
    sizes = np.linalg.norm(expected, axis=1)
    return (np.linalg.norm(found - expected, axis=1) / np.maximum(sizes, 1e-30)).max()


def sent(array, gpu):
    array = np.asarray(array)
    return torch.from_numpy(array.astype("f4") if array.dtype == "f8" else array).to(gpu)


def hadamard(size):
    return (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) / np.sqrt(size)


def random_codes(codec, codes, order, noise):
    shape = len(codes), codes.shape[1] // codec.record_inputs
    scale = {
        "mxfp4": noise.integers(118, 129, shape, "u1"),
        "nvfp4": noise.integers(0, 127, shape, "u1") >> noise.integers(0, 6, (len(codes), 1), "u1"),
    }.get(codec.encoding, noise.uniform(-0.002, 0.002, shape).astype("f2"))
    fields = {"scale": scale, "factor": noise.uniform(0.01, 0.02, len(codes)).astype("f4")}
    fields |= {"high": noise.integers(0, 1 << 16, shape), "low": noise.integers(0, 1 << 32, shape)}
    return Codes(codes, fields, order)


def random_matrix(storage, noise):
    """The parts of one matrix, and its weights by the formulas of the specification."""
    (height, width), inputs = storage.padded_shape[-2:], storage.shape[-1]
    codec = storage.codec
    if storage.layout == "panel":
        weights = torch.from_numpy(noise.standard_normal((height, width), "f4")).bfloat16().float()
        return codec.pack(weights.numpy()), weights.double().numpy()[:OUTPUTS]
    if storage.encoding.startswith("trellis"):
        codes = noise.integers(0, 256, storage.parts["codes"].shape[1:], "u1")
        scales = noise.uniform(0.001, 0.002, height).astype("f4")
        stored = trellis_levels(codes, codec.bits) * scales[:, None].astype("f8")
        stored = (stored.reshape(-1, storage.block) @ hadamard(storage.block)).reshape(height, -1)
        return {"codes": codes, "scales": scales}, stored[:OUTPUTS, :inputs]
    codes = noise.integers(int(codec.bits == 8), 1 << codec.bits, (height, width))
    centred, scales = (
        codes - (1 << codec.bits - 1),
        noise.uniform(-0.02, 0.02, height).astype("f4"),
    )
    run = storage.grouping.inputs if storage.grouping else 32

    def spread(each, run=run):
        return each.astype("f8").reshape(height, -1).repeat(run, 1)[:, :width]

    if storage.layout == "marlin":
        scales = noise.uniform(-0.02, 0.02, (height, width // run)).astype("f2")
        parts = dict(zip(storage.parts, marlin.pack(codes.T, scales.T, codec.bits), strict=True))
        return parts, (centred * spread(scales))[:OUTPUTS, :inputs]
    order = noise.permutation(inputs) if storage.permuted else np.arange(inputs)
    if storage.encoding in LOOKUP_RECORDS:
        parts = codec.keep(random_codes(codec, codes.astype("u1"), order, noise), None)
        stored = lookup_weights(
            lambda n: parts[n].reshape(1, *storage.parts[n].shape[1:]),
            storage.encoding,
            *np.indices(codes.shape),
        )[0]
    elif grouping := storage.grouping:
        shape = (height, -(-width // run))
        scale = torch.from_numpy(noise.uniform(0.01, 0.02, shape)).bfloat16()
        low, zero = noise.normal(0, 0.1, shape).astype("f2"), noise.integers(0, 16, shape, "u1")
        a, b = noise.integers(0, 64, (2, *shape, 8), "u1")
        bits, scale = scale.view(torch.uint16).numpy(), scale.double().numpy()
        if grouping.offset == "two-level":
            fields = {"minimum": low, "subscales": a, "subminimums": b}
            stored = spread(scale) * spread(a, 32) * codes - spread(low) * spread(b, 32)
        else:
            fields, stored = {
                "centre": ({}, spread(scale) * centred),
                "zero": ({"zero": zero}, spread(scale) * (codes - spread(zero))),
                "minimum": ({"minimum": low}, spread(scale) * codes + spread(low)),
            }[grouping.offset]
        fields["scale"] = {"bf16": bits, "f16": scale.astype("f2"), "f32": scale.astype("f4")}[
            grouping.scale
        ]
        parts = codec.keep(Codes(codes.astype("u1"), fields, order), grouping)
    elif codec.bits == 8:
        parts, stored = codec.pack(centred.astype("i1"), scales), centred * scales[:, None]
    else:
        subscales = noise.integers(-15, 17, (height, width // 32)).astype("i1")
        parts = codec.pack(centred.astype("i1"), subscales, scales)
        stored = centred * spread(subscales) * scales[:, None]
    if storage.block:
        stored = (stored.reshape(-1, storage.block) @ hadamard(storage.block)).reshape(height, -1)
    return parts, stored[:OUTPUTS, :inputs][:, np.argsort(order)]


def stack_of(inputs, encoding, rotation="none", layout="tile", *grouping):
    shape = (EXPERTS, OUTPUTS, inputs)
    return Storage(shape, encoding, rotation, layout, Grouping(*grouping) if grouping else None)


STORAGES = {
    "int8": stack_of(600, "int8", "hadamard128"),
    "int4": stack_of(150, "int4", "hadamard64"),
    **{
        f"trellis{b}": stack_of(600 if b == 3 else 150, f"trellis{b}", "hadamard64")
        for b in range(2, 7)
    },
    "int8 and words": stack_of(150, "int8", "hadamard64", "tile+marlin"),
    "int4 and words": stack_of(150, "int4", "hadamard64", "tile+marlin"),
    "marlin 4": stack_of(600, "int4-grouped", "none", "marlin", 32, "f16", "centre"),
    "marlin 8": stack_of(200, "int8-grouped", "none", "marlin", 128, "f16", "centre"),
    "marlin, one group": stack_of(100, "int4-grouped", "none", "marlin", 128, "f16", "centre"),
    "centre": stack_of(160, "int4-exact", "none", "tile", 32, "bf16", "centre"),
    "zero, ordered": stack_of(192, "int4-exact", "permutation", "tile", 96, "f32", "zero"),
    "minimum": stack_of(64, "int4-exact", "none", "tile", 64, "f16", "minimum"),
    "two-level": stack_of(512, "int4-exact", "none", "tile", 256, "f16", "two-level"),
    "mxfp4 and words": stack_of(160, "mxfp4", "none", "tile+marlin"),
    "nvfp4, ordered": stack_of(176, "nvfp4", "permutation"),
    "iq4-nl": stack_of(96, "iq4-nl"),
    "iq4-xs": stack_of(512, "iq4-xs"),
    "bf16": stack_of(100, "bf16", "none", "panel"),
    "f32": stack_of(100, "f32", "none", "panel"),
}


def random_stack(storage, noise):
    each, weights = zip(*(random_matrix(storage, noise) for _ in range(EXPERTS)), strict=True)
    parts = {
        name: np.stack([parts[name] for parts in each]).reshape(array.shape)
        for name, array in storage.parts.items()
    }
    return parts, np.stack(weights)


@pytest.mark.parametrize("storage", STORAGES.values(), ids=list(STORAGES))
def test_products(gpu, each_kernels, storage, monkeypatch):
    noise = np.random.default_rng(0)
    parts, weights = random_stack(storage, noise)
    monkeypatch.setattr(matrices, "RUN_BYTES", 2 * matrices.sent_bytes(storage))
    held = [2, 0, 1]
    one, stack = (matrices.upload(storage, parts, each, gpu) for each in ([1], held))
    assert sum(t.nbytes for t in stack.tensors.values()) == 3 * matrices.device_bytes(storage)
    for rows in (2, 19):  # By vectors, and by blocks.
        # Rows far beyond the range of float16, at both ends.
        x = (
            noise.standard_normal((rows, storage.shape[-1]))
            * np.geomspace(1e9, 1e-9, rows)[:, None]
        )
        rounded = each_kernels.round_inputs(sent(x, gpu), one, None)
        assert error(each_kernels.multiply(rounded, one, None, None), x @ weights[1].T) < 3 * HALF

        slots = np.r_[-1, noise.choice([-1, 0, 2, 2, 2], 2 * rows - 2), 0]
        assignment = Assignment(sent(slots, gpu), EXPERTS, EXPERTS)
        expected = np.einsum("rk,rnk->rn", x.repeat(2, 0), weights[held][slots])
        rounded = each_kernels.round_inputs(sent(x, gpu), stack, assignment)
        found = each_kernels.multiply(rounded, stack, assignment, None)
        assert error(found, expected * (slots >= 0)[:, None]) < 3 * HALF


@pytest.mark.parametrize("rows", [70, 140])
def test_taller_blocks(gpu, each_kernels, rows):
    noise, storage = np.random.default_rng(1), STORAGES["int4"]
    parts, weights = random_stack(storage, noise)
    stack, x = (
        matrices.upload(storage, parts, range(3), gpu),
        noise.standard_normal((3 * rows, 150)),
    )
    slots = noise.choice([0, 2, 2], 3 * rows)
    assignment = Assignment(sent(slots, gpu), EXPERTS, EXPERTS)
    rounded = each_kernels.round_inputs(sent(x, gpu), stack, assignment)
    found = each_kernels.multiply(rounded, stack, assignment, None)
    assert error(found, np.einsum("rk,rnk->rn", x, weights[slots])) < 3 * HALF


@pytest.mark.parametrize(("name", "rows"), [("int4", 4), ("int4", 20), ("int8", 20)])
def test_pieces_of_a_stack_fill_one_output(gpu, each_kernels, name, rows):
    noise, storage, out = np.random.default_rng(8), STORAGES[name], None
    parts, weights = random_stack(storage, noise)
    x, chosen = noise.standard_normal((rows, storage.shape[-1])), np.arange(rows) % 2
    for expert in (0, 1):
        piece = matrices.upload(storage, parts, [expert], gpu)
        own = Assignment(sent(np.where(chosen == expert, 0, -1), gpu), 1, EXPERTS)
        rounded = each_kernels.round_inputs(sent(x, gpu), piece, own)
        out = each_kernels.multiply(rounded, piece, own, out)
    assert error(out, np.einsum("rk,rnk->rn", x, weights[chosen])) < 3 * HALF


def test_the_worst_row_for_a_rotation_does_not_overflow(gpu, each_kernels):
    storage = stack_of(8320, "int8", "hadamard128")  # Wider than the kernel's tile.
    parts, weights = random_stack(storage, np.random.default_rng(2))
    matrix, x = matrices.upload(storage, parts, [0], gpu), np.full((1, 8320), 6e4)
    rounded = each_kernels.round_inputs(sent(x, gpu), matrix, None)
    assert error(each_kernels.multiply(rounded, matrix, None, None), x @ weights[0].T) < 3 * HALF


@pytest.mark.parametrize("name", ["int8 and words", "int4 and words"])
def test_tiles_are_repacked_to_marlins_words(gpu, name):
    both = STORAGES[name]
    parts, _ = random_stack(both, np.random.default_rng(3))
    repacked = matrices.upload(dataclasses.replace(both, layout="tile"), parts, range(3), gpu)
    scales = np.ones((3, 1, 128), "f2")
    found, expected = (
        marlin.unpack(words, scales, both.codec.bits)[0][:, :192, :80]
        for words in (repacked.words.cpu().numpy(), parts["words"])
    )
    assert np.array_equal(found, expected)


PREFILL = [Span(130, 19, 1, [5, 0, 3], 2), Span(0, 3, 1, [4], 0), Span(63, 1, 1, [1], 1)]
DECODE = [Span(148, 1, 1, [5, 0, 3], 2), Span(0, 1, 1, [4], 0)]
STEPS = pytest.mark.parametrize("spans", [PREFILL, DECODE], ids=["prefill", "decode"])
DRAFTS = [Span(148, 3, 3, [5, 0, 3], 2, (3, 1)), DECODE[1]]
RECURRENT_STEPS = pytest.mark.parametrize(
    "spans", [PREFILL, DECODE, DRAFTS], ids=["prefill", "decode", "drafts"]
)


def batch_of(spans, gpu):
    table = BatchTable(spans)
    integers = np.zeros(table.size, np.int64)
    table.write(integers)
    return table.view(sent(integers, gpu))


def random_cache(spans, width, noise, stride=1):
    """What no sequence has reached is NaN. Also each row's context."""
    each = -(-64 // stride)
    cache, contexts = np.full((6 * each, width), np.nan, "f2"), []
    for span in spans:
        ends = range(stride - 1, span.start + span.length, stride)
        places = [span.pages[at // 64] * each + at % 64 // stride for at in ends]
        cache[places] = noise.standard_normal((len(places), width))
        contexts += [
            cache[places[: (span.start + 1 + i) // stride]].astype("f8") for i in range(span.length)
        ]
    return cache, contexts


@STEPS
@pytest.mark.parametrize(
    ("count", "heads", "top_k"),
    [
        (10, Heads(2, 20, values_at=40), 0),
        (18, Heads(1, 136, extra=8), 0),
        (3, Heads(1, 36, extra=8), 70),
        (10, Heads(2, 20, values_at=40, window=9), 0),
        (10, Heads(2, 20, values_at=40, window=67), 0),
        (3, Heads(1, 36, blocks=Blocks(4)), 9),
        (6, Heads(2, 20, values_at=40, blocks=Blocks(16, 17, 2)), 3),
        (3, Heads(1, 36, stride=3), 20),
        (3, Heads(1, 36, stride=128), 0),
    ],
    ids=[
        "grouped",
        "latent",
        "selected",
        "short window",
        "long window",
        "groups",
        "blocks",
        "pooled",
        "few pooled",
    ],
)
def test_attention(gpu, each_kernels, spans, count, heads, top_k):
    noise, dim, key_dim = np.random.default_rng(4), heads.dim, heads.dim + heads.extra
    cache, contexts = random_cache(
        spans, heads.values_at + heads.count * key_dim, noise, heads.stride
    )
    q, scale = noise.standard_normal((len(contexts), count, key_dim)) * 1e5, 2e-5 / np.sqrt(key_dim)
    (size, lag, choices), logs = dataclasses.astuple(heads.blocks), np.zeros((len(q), count))
    selected = np.zeros((len(q), top_k, choices), np.int64)
    expected = np.zeros((len(q), count, dim))
    for row, whole in enumerate(contexts):
        candidates, seen = max(0, len(whole) - lag) // size, [whole[-heads.window :]] * choices
        for choice in range(choices if top_k else 0):
            picks = noise.permutation(candidates)[:top_k]
            selected[row, : len(picks), choice] = picks
            chosen = whole[(picks[:, None] * size + np.arange(size)).ravel()]
            seen[choice] = np.vstack([chosen, whole[candidates * size :]])
        for head in range(count if len(whole) else 0):
            own = head // (count // heads.count)
            context = seen[own % choices]
            weights = np.exp(context[:, own * dim :][:, :key_dim] @ q[row, head] * scale)
            values = context[:, heads.values_at + own * dim :][:, :dim]
            expected[row, head] = weights @ values / weights.sum()
            logs[row, head] = np.log(weights.sum())
    if heads.window:
        cache[5 * 64 : 6 * 64] = np.nan  # The first sequence has freed this page.
    picked = sent(selected.reshape(len(q), -1), gpu) if top_k else None
    found, found_logs = each_kernels.attend(
        sent(q, gpu), sent(cache, gpu), heads, scale, batch_of(spans, gpu), picked
    )
    # Scores of size 2 double the queries' rounding. A row with no keys must count for nothing.
    some, found_logs = np.array([len(each) > 0 for each in contexts]), found_logs.cpu()[..., 0]
    assert error(found.cpu()[some], expected[some]) < 4 * HALF
    assert error(found_logs[some], logs[some]) < 4 * HALF
    assert found.cpu().isfinite().all()
    assert (found_logs[~some] < -1e20).all()


@STEPS
@pytest.mark.parametrize("stride", [1, 4])
def test_index_scores(gpu, each_kernels, spans, stride):
    noise = np.random.default_rng(5)
    cache, contexts = random_cache(spans, 12, noise, stride)
    q, head_weights = (
        noise.standard_normal((len(contexts), 5, 12)),
        noise.random((len(contexts), 5)),
    )
    given = (sent(each, gpu) for each in (q.reshape(len(q), -1), head_weights, cache))
    found = each_kernels.index_scores(*given, stride, batch_of(spans, gpu), slice(1, len(q))).cpu()
    for row, scores in enumerate(found, 1):
        expected = head_weights[row] @ np.maximum(q[row] @ contexts[row].T, 0)
        assert error(scores[None, : len(expected)], expected[None]) < 3 * HALF
        assert (scores[len(expected) :] == -np.inf).all()


def test_sinkhorn(gpu, each_kernels):
    logits = 3 * np.random.default_rng(8).standard_normal((5, 3, 3))
    expected = np.exp(logits) / np.exp(logits).sum(2, keepdims=True) + 0.01
    for axis in (1, 2, 1, 2, 1):
        expected /= expected.sum(axis, keepdims=True) + 0.01
    assert error(each_kernels.sinkhorn(sent(logits, gpu), 3, 0.01), expected) < 1e-6


def each_sequence(spans, states):
    """Runs of rows, each with its state: zero at a sequence's start, and a copy for a draft."""
    first = 0
    for span in spans:
        states[span.slot] = states[span.slot] if span.start else 0
        own, slot = span.length - len(span.draft_slots), span.slot
        yield range(first, first + own), states[slot]
        for row, spare in enumerate(span.draft_slots, first + own):
            states[spare], slot = states[slot], spare
            yield [row], states[slot]
        first += span.length


@RECURRENT_STEPS
def test_convolution(gpu, each_kernels, spans):
    noise, rows = np.random.default_rng(6), sum(span.length for span in spans)
    x, weight, states = (noise.standard_normal(s) for s in ((rows, 150), (4, 150), (4, 3, 150)))
    states[0] = np.nan
    held, expected = sent(states, gpu), np.zeros_like(x)
    found = each_kernels.conv_silu(sent(x, gpu), sent(weight, gpu), held, batch_of(spans, gpu))
    for own, recent in each_sequence(spans, states):
        for row in own:
            window = np.vstack([recent, x[row]])
            expected[row], recent[:] = (window * weight).sum(0), window[1:]
    assert error(found, expected / (1 + np.exp(-expected))) < 1e-6
    assert error(held, states) < 1e-6


@RECURRENT_STEPS
@pytest.mark.parametrize("channels", [1, 12])
def test_delta_rule(gpu, each_kernels, spans, channels):
    noise, rows = np.random.default_rng(7), sum(span.length for span in spans)
    shape = DeltaState("memory", key_heads=2, heads=4, key_dim=12, value_dim=20)
    mixed, states = noise.standard_normal((rows, 128)), noise.standard_normal((4, 4, 12, 20))
    decays, beta = (noise.uniform(0.5, 1, each) for each in ((rows, 4, channels), (rows, 4)))
    states[0] = np.nan
    held, expected = sent(states, gpu), np.zeros((rows, 4, 20))
    given = (sent(each, gpu) for each in (mixed, decays, beta))
    found = each_kernels.delta_rule(*given, held, shape, batch_of(spans, gpu))
    for own, memories in each_sequence(spans, states):
        for row, (head, memory) in ((r, each) for r in own for each in enumerate(memories)):
            q, k = (
                x / np.sqrt(x @ x + 1e-6) for x in mixed[row, :48].reshape(2, 2, 12)[:, head // 2]
            )
            memory *= decays[row, head, :, None]
            v = mixed[row, 48:].reshape(4, 20)[head]
            memory += np.outer(k, beta[row, head] * (v - k @ memory))
            expected[row, head] = q @ memory / np.sqrt(12)
    assert error(found, expected) < 1e-5
    assert error(held, states) < 1e-5
