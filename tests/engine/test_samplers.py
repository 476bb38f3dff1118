"""llama.cpp's samplers, against transformers and their definitions in float64."""

import math
import random

import numpy as np
import pytest
import torch
import transformers

from engines import FreeDrafts, Oracle, submit
from ktformats.errors import InputError
from ktrt.backends.native.device import Device
from ktrt.engine.logits import FORBIDDEN
from ktrt.engine.request import Sampling
from ktrt.engine.samplers import SamplerChain
from ktrt.engine.speculation.planner import Planner
from tiny_models import random_tokens

SIZE = 300


@pytest.fixture(scope="module")
def native():
    return Device(1).machine.sample


def softmax(logits):
    weights = np.exp(logits.astype(float) - logits.max())
    return weights / weights.sum()


def random_logits(noise):
    logits = (noise.standard_normal(SIZE) * noise.choice([1, 3, 6])).astype(np.float32)
    logits[noise.random(SIZE) < noise.choice([0, 0.9])] = -np.inf
    return logits


def offered(logits, stop_tokens=(), **settings):
    """The tokens that reach the draw, and its temperature."""
    seen = []

    def choose(left, temperature, *filters):
        seen.append((len(left), temperature))
        return len(seen) - 1

    chain = SamplerChain(Sampling(**settings), stop_tokens, choose)
    tokens = {chain.draw(logits)}
    count, temperature = seen[0]
    return tokens | {chain.draw(logits) for _ in range(count - 1)}, temperature


def warped(logits, *warpers):
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits).double()[None])
    return scores[0].numpy()


def finite(logits):
    return set(np.flatnonzero(np.isfinite(logits)).tolist())


@pytest.mark.parametrize("seed", range(20))
def test_a_requests_own_order(seed):
    logits = random_logits(np.random.default_rng(seed))
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper(2.0),
        "top_k": transformers.TopKLogitsWarper(25),
        "top_p": transformers.TopPLogitsWarper(0.8),
        "min_p": transformers.MinPLogitsWarper(0.1),
        "typ_p": transformers.TypicalLogitsWarper(0.9),
    }
    order = random.Random(seed).sample(list(warpers), 4)
    expected = warped(logits, *map(warpers.get, order))
    rules = Sampling(2, 25, 0.8, 0.1, typical_p=0.9, samplers=order)
    drawn = []
    SamplerChain(rules, (), lambda left, t, *_: drawn.append(left / t) or 0).draw(logits)
    likeliest = np.sort(softmax(expected[np.isfinite(expected)]))
    np.testing.assert_allclose(np.sort(softmax(drawn[0])), likeliest, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"samplers": ["temperature"]}, {"samplers": ["infill"]}])
def test_an_order_that_is_greedy(settings):
    logits = random_logits(np.random.default_rng(0))
    assert offered(logits, temperature=0, **settings)[0] == {logits.argmax()}


@pytest.mark.parametrize("seed", range(30))
def test_the_filters_in_their_order(seed):
    noise = np.random.default_rng(seed)
    logits = random_logits(noise)
    options = {"temperature": [0.5, 1, 2], "top_n_sigma": [0, 2.5], "top_k": [SIZE, 20]}
    options |= {"typical_p": [0.2, 0.9], "top_p": [1, 0.8], "min_p": [0, 0.3], "min_keep": [1, 5]}
    rules = Sampling(**{key: random.Random(f"{seed}{key}").choice(v) for key, v in options.items()})
    least = logits.max() - (rules.top_n_sigma or np.inf) * logits[np.isfinite(logits)].std()
    expected = warped(
        np.where(logits >= least, logits, -np.inf),
        transformers.TopKLogitsWarper(rules.top_k),
        transformers.TypicalLogitsWarper(rules.typical_p, min_tokens_to_keep=rules.min_keep),
        transformers.TemperatureLogitsWarper(float(rules.temperature)),
        transformers.TopPLogitsWarper(rules.top_p, min_tokens_to_keep=rules.min_keep),
        transformers.MinPLogitsWarper(rules.min_p, min_tokens_to_keep=rules.min_keep),
    )
    assert offered(logits, **vars(rules)) == (finite(expected), rules.temperature)


def test_min_keep_alone_widens_the_native_filters():
    logits = np.log(np.float32([0.05, 0.8, 0.05, 0.1]))
    assert offered(logits, top_p=0.5, min_keep=3)[0] == {0, 1, 3}
    assert offered(logits, min_p=0.5, min_keep=2)[0] == {1, 3}
    assert offered(logits, min_p=0.5, min_keep=10**30)[0] == {0, 1, 2, 3}


def test_a_banned_token_does_not_widen_sigma():
    logits = np.float32([4, 0, 0, 0, FORBIDDEN, -np.inf])
    assert offered(logits, top_n_sigma=1)[0] == {0}
    assert offered(logits[4:], top_n_sigma=1)[0] == {0}  # Unless nothing else is allowed.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"xtc_threshold": 0.09}, {0}),
        ({"xtc_threshold": 0.19}, {0, 3}),
        ({"xtc_threshold": 0.29}, {0, 2, 3}),
        ({"xtc_threshold": 0.39}, {0, 1, 2, 3}),
        ({"xtc_threshold": 0.29, "temperature": 0.1}, {0, 2, 3}),
        ({"xtc_threshold": 0.39, "top_k": 2}, {2}),
        ({"xtc_threshold": 0.19, "min_keep": 3}, {0, 1, 2, 3}),
        ({"xtc_threshold": 0.19, "stop_tokens": [2]}, {0, 1, 2, 3}),
        ({"xtc_threshold": 0.19, "stop_tokens": [3]}, {0, 3}),
    ],
)
def test_xtc_leaves_the_least_of_the_top_choices(settings, expected):
    logits = np.log(np.float32([0.1, 0.4, 0.3, 0.2]))
    assert offered(logits, xtc_probability=1, **settings)[0] == expected


def test_xtc_acts_as_often_as_asked(native):
    chain = SamplerChain(Sampling(xtc_probability=0.25, seed=0), (), native)
    tokens = [chain.draw(np.log(np.float32([0.8, 0.2]))) for _ in range(2000)]
    assert tokens.count(0) / 2000 == pytest.approx(0.75 * 0.8, abs=0.03)


@pytest.mark.parametrize(("temperature", "low", "high"), [(1, 0.5, 1.5), (0, 0, 0.5)])
def test_a_dynamic_temperature_follows_the_entropy_of_what_is_left(temperature, low, high):
    logits = random_logits(np.random.default_rng(1))
    left = warped(logits, transformers.TopPLogitsWarper(0.9))
    chances = softmax(left[np.isfinite(left)])
    share = -(chances * np.log(chances)).sum() / math.log(len(chances))
    found = offered(
        logits, temperature=temperature, top_p=0.9, dynatemp_range=0.5, dynatemp_exponent=2
    )
    assert found == (finite(left), pytest.approx(low + (high - low) * share**2, rel=1e-4))


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat(native, version):
    counts = []

    def sample(left, *rest):
        counts.append(len(left))
        return native(left, *rest)

    rules = Sampling(0.8, top_k=1, seed=0, mirostat=version, mirostat_tau=3, mirostat_eta=0.2)
    chain, noise = SamplerChain(rules, (), sample), np.random.default_rng(0)
    mu, surprises = 6, []
    for _ in range(300):
        logits = noise.permutation(-np.log(np.arange(1, SIZE + 1)) * noise.uniform(0.5, 1.5))
        chances = softmax(logits / 0.8)
        ranked = np.sort(chances)[::-1]
        if version == 1:
            steps = np.log(np.arange(2, 101) / np.arange(1, 100))
            zipf = steps @ np.log(ranked[:99] / ranked[1:100]) / (steps @ steps)
            count = int(((zipf - 1) * 2**mu / (1 - SIZE ** (1 - zipf))) ** (1 / zipf))
        else:
            count = np.count_nonzero(-np.log2(ranked) <= mu)
        token, count = chain.draw(logits.astype(np.float32)), min(max(count, 1), SIZE)
        assert counts[-1] == count
        assert chances[token] >= ranked[count - 1]
        surprises.append(-math.log2(chances[token] / ranked[:count].sum()))
        mu -= 0.2 * (surprises[-1] - 3)
    assert np.mean(surprises) == pytest.approx(3, abs=0.2)


EXTREMES = [
    {"typical_p": 0, "top_p": 0, "min_p": 1, "temperature": 1e-6},
    {"typical_p": 0.999999999, "top_p": 0.999999999, "temperature": 1e300, "top_k": 10**30},
    {"xtc_probability": 1, "xtc_threshold": 0, "top_n_sigma": 100},
    {"dynatemp_range": 100, "dynatemp_exponent": 0, "temperature": 0},
    {"mirostat": 1, "mirostat_tau": 100, "mirostat_eta": 10, "temperature": 1e-6},
    {"mirostat": 1, "mirostat_tau": 0, "temperature": 1e300},
    {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 10},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", EXTREMES)
def test_any_settings_draw_an_allowed_token_or_report_a_fault(native, settings):
    chain, noise = SamplerChain(Sampling(**settings), (), native), np.random.default_rng(0)
    rows = [random_logits(noise) for _ in range(20)]
    rows += map(np.float32, ([0] * 9, [-np.inf, 1], [-1e8, 0, -np.inf], [-np.inf, FORBIDDEN]))
    for row in rows:
        assert chain.draw(row) in finite(row)
    for row in ([-np.inf] * 2, [0, np.nan], [0, np.inf]):
        assert chain.draw(np.float32(row)) == -1


def test_what_front_ends_send_for_off_changes_no_token(native):
    off = {"typical_p": 1, "top_n_sigma": 0, "dry_base": 0, "dry_allowed_length": -1, "min_keep": 1}
    off |= {"xtc_threshold": 9, "mirostat_tau": -1, "dynatemp_exponent": -1, "dynatemp_range": -1}
    chain = SamplerChain(Sampling(0.7, 40, 0.9, 0.05, seed=3, **off), (), native)
    noise, uniforms = np.random.default_rng(0), random.Random(3)
    for row in (random_logits(noise) for _ in range(50)):
        assert chain.draw(row) == native(row, 0.7, 40, 0.9, 0.05, uniforms.random())


def test_a_temperature_of_0_stays_greedy(native):
    chain = SamplerChain(Sampling(0, xtc_probability=1, typical_p=0.1, mirostat=2), (), native)
    assert chain.draw(np.log(np.float32([0.3, 0.4, 0.3]))) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 1.1},
        {"top_n_sigma": math.nan},
        {"dry_multiplier": -1},
        {"dry_base": 0.5, "dry_multiplier": 1},
        {"dry_allowed_length": 1.5, "dry_multiplier": 1},
        {"dry_penalty_last_n": -2, "dry_multiplier": 1},
        {"xtc_probability": 2},
        {"xtc_threshold": -1, "xtc_probability": 1},
        {"mirostat": 3},
        {"mirostat_tau": math.inf, "mirostat": 1},
        {"mirostat_eta": -1, "mirostat": 2},
        {"dynatemp_range": math.inf},
        {"dynatemp_exponent": -1, "dynatemp_range": 1},
        {"min_keep": -1},
        {"no_repeat_ngram_size": -1},
        {"penalty_last_n": -2},
        {"min_new_tokens": -1},
    ],
)
def test_a_value_out_of_range_is_refused(settings):
    with pytest.raises(InputError) as error:
        Sampling(**settings)
    assert error.value.field == next(iter(settings))


def test_a_seed_gives_the_same_reply_with_drafts_and_preemption(start):
    dry = {"dry_multiplier": 2, "dry_allowed_length": 1, "no_repeat_ngram_size": 3, "seed": 1}
    samplings = [
        Sampling(mirostat=2, **dry),
        Sampling(xtc_probability=0.5, xtc_threshold=0.05, top_k=8, dynatemp_range=0.5, **dry),
        Sampling(typical_p=0.5, top_n_sigma=1, **dry),
    ]
    prompt = random_tokens(40)

    def replies(engine):
        waits = [submit(engine, prompt, 100, sampling)[1] for sampling in samplings]
        return [prompt + [event.id for event in wait()] for wait in waits]

    expected = replies(start())
    crowded = start(pages=4, planner=Planner(Oracle(expected), 4, FreeDrafts()))
    assert replies(crowded) == expected
    assert crowded.status().preemptions
    assert crowded.status().accepted_tokens
