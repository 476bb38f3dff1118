"""DRY against a naive search, and `no_repeat_ngram_size` against transformers."""

import random

import numpy as np
import pytest
import torch
import transformers

from engines import submit
from ktrt.engine.logits import FORBIDDEN, Penalties
from ktrt.engine.request import Sampling

SIZE = 6


def penalties_along(rules, text, prompt_length, breakers=None):
    penalties = Penalties(rules, text[:prompt_length], breakers)
    for length in range(prompt_length, len(text)):
        penalties.apply(row := np.zeros(SIZE, np.float32))
        yield text[:length], -row
        penalties.count(text[length])


def repetitive(noise):
    text = [noise.randrange(SIZE)]
    while len(text) < 60:
        start = noise.randrange(len(text))
        text += [*text[start : start + noise.randrange(12)], noise.randrange(SIZE)]
    return text


def naive_dry(rules, text, runs):
    ends = [end for end in range(len(text) + 1) for run in runs if text[:end][-len(run) :] == run]
    unbroken = len(text) - max(ends, default=0)
    if rules.dry_penalty_last_n > 0:
        text = text[-rules.dry_penalty_last_n :]
    penalties = np.zeros(SIZE)
    for place, token in enumerate(text):
        for length in range(rules.dry_allowed_length, min(place, unbroken) + 1):
            if [token] not in runs and text[place - length : place] == text[len(text) - length :]:
                penalty = rules.dry_multiplier * rules.dry_base ** (
                    length - rules.dry_allowed_length
                )
                penalties[token] = max(penalties[token], penalty)
    return penalties


@pytest.mark.parametrize("seed", range(40))
def test_dry(seed):
    noise = random.Random(seed)
    rules = Sampling(
        dry_multiplier=0.8,
        dry_base=noise.choice([1, 1.75]),
        dry_allowed_length=noise.randrange(4),
        dry_penalty_last_n=noise.choice([-1, -1, 2, 15, 10**30]),
    )
    runs = noise.sample([[0], [1, 2], [3, 3, 4], [4, 1, 1]], noise.randrange(3))
    breakers = {tuple(run[1:]): frozenset(run[:1]) for run in runs}
    for text, found in penalties_along(rules, repetitive(noise), noise.choice([1, 30]), breakers):
        assert np.allclose(found, naive_dry(rules, text, runs)), text


def test_dry_stays_finite_on_a_long_text_of_one_token():
    rules = Sampling(dry_multiplier=0.8)
    for _, found in penalties_along(rules, [3] * 100_003, 100_000):
        assert np.flatnonzero(found).tolist() == [3]
        assert 1e6 < found[3] < -FORBIDDEN


@pytest.mark.parametrize("size", [1, 2, 3, 5, 100])
def test_no_repeat_ngram_size(size):
    rules = Sampling(no_repeat_ngram_size=size)
    oracle = transformers.NoRepeatNGramLogitsProcessor(size)
    for text, found in penalties_along(rules, repetitive(random.Random(size)), 3):
        expected = oracle(torch.tensor([text]), torch.zeros(1, SIZE))[0]
        assert (found > 0).tolist() == expected.isinf().tolist()


def test_a_request_brings_its_breakers(start):
    engine, rules = start(), Sampling(0, logit_bias={7: 50}, dry_multiplier=100)

    def reply(**options):
        return [event.id for event in submit(engine, [1], 4, rules, **options)[1]()]

    assert reply(dry_breakers={(): frozenset([7])}) == [7] * 4
    assert reply().count(7) == 3


def test_min_new_tokens_holds_back_a_requests_stop_tokens(start):
    rules = Sampling(0, logit_bias={7: 100}, min_new_tokens=3)
    events = submit(start(), [1], 9, rules, stop_tokens=frozenset([7]))[1]()
    assert [event.finish for event in events] == [None, None, None, "stop"]
