"""Results do not depend on how the work was cut."""

import threading
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ktformats.errors import CheckError, InputError
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.device import Device
from ktrt.backends.native.runner import NativeRunner
from ktrt.engine.engine import Engine
from ktrt.engine.request import Failure, Request, Sampling, Token
from ktrt.engine.scheduler import Scheduler, Sequence
from ktrt.models import model_of
from ktrt.ops import Span
from tiny_models import random_tokens

GREEDY = Sampling(temperature=0)


def make_runner(path, batch_tokens=64, pages=32, threads=2, kernels="", kv_dtype="f16"):
    pack = Pack(path)
    device = Device(threads, kernels=kernels)
    return NativeRunner(device, pack, model_of(pack), batch_tokens, pages, kv_dtype)


@pytest.fixture
def start(tiny_pack):
    engines = []

    def make(*which, **options):
        engines.append(Engine(make_runner(tiny_pack(*which), **options), 1024))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


def submit(engine, prompt, max_tokens, sampling=GREEDY, **options):
    """Returns the request, and a function that waits for all of its events."""
    queue = SimpleQueue()
    request = Request(prompt, queue.put, max_tokens, sampling, **options)
    engine.submit(request)

    def wait():
        events = [queue.get(timeout=60)]
        while isinstance(events[-1], Token) and not events[-1].finish:
            events.append(queue.get(timeout=60))
        return events

    return request, wait


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["granitemoe", "llama"]),
    target=st.sampled_from(["amxint8", "amxint4", "bf16"]),
    kernels=st.sampled_from(_native.usable_kernels()[1:] or ["scalar"]),
    kv_dtype=st.sampled_from(["f16", "int8"]),
    threads=st.integers(1, 9),
    chunks=st.lists(
        st.sampled_from([1, 1, 2, 3, 6, 7, 17, 63, 64, 65, 255]), min_size=1, max_size=8
    ),
    neighbour=st.integers(1, 40),
)
def test_logits_are_bit_identical(
    tiny_pack, kind, target, kernels, kv_dtype, threads, chunks, neighbour
):
    path, total = tiny_pack(kind, target), sum(chunks)
    tokens, pages = random_tokens(total), list(range(32, 0, -1))
    alone = make_runner(path, total, 33, 1, kernels, kv_dtype)
    expected = alone.run(tokens, [Span(0, total, total, range(32))])

    runner, at = make_runner(path, 300, 33, threads, kernels, kv_dtype), 0
    for count in chunks:
        outputs = 1 + at % count
        spans = [Span(0, neighbour, 1, [0]), Span(at, count, outputs, pages)]
        found = runner.run(random_tokens(neighbour, at) + tokens[at : at + count], spans)
        at += count
        assert np.array_equal(found[1:], expected[at - outputs : at])


def test_greedy_decoding_matches_transformers(start, tiny):
    prompt = random_tokens(70)
    model = tiny("llama")[0]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=-1)[0, 70:]
    events = submit(start("llama", "bf16"), prompt, 12)[1]()
    assert [event.id for event in events] == expected.tolist()
    assert [event.finish for event in events] == [None] * 11 + ["length"]


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(top_p=0.9, seed=5)])
def test_a_reply_is_the_same_alone_and_in_a_crowd_that_overflows_the_cache(start, sampling):
    prompts = [random_tokens(length, length) for length in (1, 60, 63, 64, 65, 130, 5, 120)]
    roomy, tight = start(batch_tokens=512), start(batch_tokens=17, pages=4)
    expected = [submit(roomy, prompt, 80, sampling)[1]() for prompt in prompts]
    waits = [submit(tight, prompt, 80, sampling)[1] for prompt in prompts]
    assert np.array_equal(tight.logits(prompts[5]), roomy.logits(prompts[5]))
    assert [wait() for wait in waits] == expected


def test_seeds_differ_and_a_stop_token_ends_the_reply(start):
    engine = start()
    first, second = (submit(engine, [1], 20, Sampling(seed=seed))[1]() for seed in (1, 2))
    assert first != second
    stopped = submit(engine, [1], 20, Sampling(seed=1), stop_tokens=frozenset([first[3].id]))[1]()
    assert stopped == [*first[:3], Token(first[3].id, "stop")]


def test_a_cancelled_request_frees_the_cache_for_the_next(start):
    engine, seen = start(pages=16), []
    begun = threading.Event()

    def on_event(event):
        seen.append(event)
        request.cancel()
        begun.set()

    request = Request(random_tokens(900), on_event)
    engine.submit(request)
    assert begun.wait(60)
    assert len(submit(engine, random_tokens(1000), None)[1]()) == 24
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "field"),
    [
        ([], 1, "prompt"),
        ([261], 1, "prompt"),
        ([-1], 1, "prompt"),
        ([1.5], 1, "prompt"),
        ([1] * 1024, None, "prompt"),
        ([1] * 1000, 25, "max_tokens"),
        ([1], 0, "max_tokens"),
    ],
)
def test_bad_requests_are_refused_at_once(start, prompt, max_tokens, field):
    with pytest.raises(InputError) as error:
        submit(start(), prompt, max_tokens)
    assert error.value.field == field


def test_logits_that_are_not_finite_fail_one_request(start, monkeypatch):
    engine = start()
    real_run = engine.runner.run

    def run(tokens, spans):
        logits = real_run(tokens, spans)
        logits[:, 7] = np.nan if tokens == [9, 9] else logits[:, 7]
        return logits

    monkeypatch.setattr(engine.runner, "run", run)
    [failure] = submit(engine, [9, 9], 5)[1]()
    assert "not finite" in failure.message
    assert len(submit(engine, [9], 5)[1]()) == 5


def test_a_dead_engine_strands_nobody(start, monkeypatch):
    engine = start()
    monkeypatch.setattr(engine.runner, "run", lambda *_: 1 / 0)
    assert submit(engine, [1], 5)[1]() == [Failure("The engine failed: division by zero")]
    assert not engine.alive
    with pytest.raises(CheckError, match="stopped"):
        engine.logits([1])


@given(
    work=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 12)), min_size=1, max_size=8),
    batch_tokens=st.integers(1, 12),
    pages=st.integers(8, 16),
)
def test_the_scheduler_finishes_everything_within_its_budgets(work, batch_tokens, pages):
    scheduler = Scheduler(batch_tokens, pages, 4, 5)
    ends = {Sequence([0] * prompt): prompt + new for prompt, new in work}
    scheduler.waiting.extend(ends)
    for _ in range(5000):
        batch = scheduler.next_batch()
        held = [page for sequence in scheduler.sequences() for page in sequence.pages]
        assert len(held) == len(set(held)) <= pages
        assert sum(span.length for _, span in batch) <= batch_tokens
        assert {s for s in scheduler.running if s.remaining == 1} <= {s for s, _ in batch}
        for sequence, span in batch:
            assert span.start + span.length <= 4 * len(span.pages)
            sequence.computed += span.length
            sequence.tokens += [0] * span.outputs
            if len(sequence.tokens) == ends[sequence]:
                scheduler.remove(sequence)
        if not batch:
            break
    assert {sequence: len(sequence.tokens) for sequence in ends} == ends
