"""Results do not depend on how the work was cut."""

import itertools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engines import GREEDY, make_runner, submit
from ktformats.errors import InputError
from ktrt import _native
from ktrt.engine.request import Request, Sampling, Token
from ktrt.ops import FULL, RECURRENT, Span
from tiny_models import logits, random_tokens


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


def test_each_running_sequence_has_a_recurrent_state_of_its_own(start, tiny):
    prompts = [random_tokens(length, length) for length in (1, 60, 5, 130, 64)]
    engine, model = start("qwen3_next", "bf16", batch_tokens=17, pages=4), tiny("qwen3_next")[0]
    waits = [submit(engine, prompt, 10)[1] for prompt in prompts]
    for prompt, wait in zip(prompts, waits, strict=True):
        reply = [event.id for event in wait()]
        assert reply == logits(model, prompt + reply)[len(prompt) - 1 : -1].argmax(1).tolist()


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


@pytest.mark.parametrize("kind", ["granitemoe", "deepseek_v32", "qwen3_next"])
def test_every_prompt_length_to_past_two_chunks_and_every_crowd(start, kind):
    """Against one whole step for each prompt. The crowds end on each side of a kernel's limits."""
    whole = start(kind, "amxint4", batch_tokens=512)
    cut = start(kind, "amxint4", batch_tokens=128, pages=99, cache={FULL: 20, RECURRENT: 4})
    prompts = [random_tokens(300)[:length] for length in range(1, 2 * 128 + 4)]
    expected = [submit(whole, prompt, 3)[1]() for prompt in prompts]
    crowds, found = itertools.cycle([1, 2, 3, 4, 6, 7, 8, 11, 12, 13, 16, 17, 33, 63, 65]), []
    while rest := prompts[len(found) :]:
        found += [wait() for wait in [submit(cut, p, 3)[1] for p in rest[: next(crowds)]]]
    assert found == expected
