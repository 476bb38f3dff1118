"""The native sampler against transformers' logits warpers."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ktrt.backends.native.device import Device

sample = Device(1).machine.sample
DRAWS = 2000


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 7, 300]),
    temperature=st.sampled_from([0.1, 0.7, 1.0, 20.0]),
    top_k=st.sampled_from([0, 1, 5, 40]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_evenly_spaced_draws_give_each_token_its_share(
    seed, size, temperature, top_k, top_p, min_p
):
    logits = 3 * np.random.default_rng(seed).standard_normal(size, np.float32)
    scores = torch.from_numpy(logits)[None].double()
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or size),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy() * DRAWS

    draws = (np.arange(DRAWS) + 0.5) / DRAWS
    counts = np.bincount(
        [sample(logits, temperature, top_k, top_p, min_p, u) for u in draws], minlength=size
    )
    assert np.abs(counts - expected).max() <= 1.01
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-7])
def test_greedy_takes_the_first_of_the_largest(temperature):
    logits = np.zeros(1000, np.float32)
    logits[[77, 900]] = 5
    assert sample(logits, temperature, 0, 1, 0, 0.99) == 77


@pytest.mark.parametrize("temperature", [0, 1, 1e300])
def test_faults_are_reported_and_masked_tokens_never_drawn(temperature):
    logits = np.full(100, -np.inf, np.float32)
    assert sample(logits, temperature, 0, 1, 0, 0.5) == -1
    logits[40] = -3
    assert {sample(logits, temperature, 0, 1, 0, u) for u in (0, 0.5, 1 - 2**-53)} == {40}
    for fault in (np.nan, np.inf):
        logits[99] = fault
        assert sample(logits, temperature, 0, 1, 0, 0.5) == -1
