"""Logprobs, penalties and embeddings, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from engines import submit
from ktformats.errors import InputError
from ktrt.engine.logits import Penalties
from ktrt.engine.request import Sampling
from ktrt.ops import FULL
from tiny_models import logits, random_tokens

PROMPT = random_tokens(150)


def test_logprobs_of_the_prompt_and_the_reply(start, tiny):
    engine = start("llama", "bf16", cache={FULL: 8})
    submit(engine, PROMPT, 1)[1]()  # A cached prompt is scored all the same.
    biased = Sampling(temperature=0, logit_bias={7: 100})
    request, wait = submit(engine, PROMPT, 3, biased, logprobs=2, score_prompt=True)
    events = wait()
    assert [event.id for event in events] == [7, 7, 7]

    tokens = [*PROMPT, 7, 7, 7]
    expected = torch.from_numpy(logits(tiny("llama")[0], tokens)).log_softmax(1)[:-1]
    found = [*request.prompt_logprobs, *(event.logprob for event in events)]
    assert np.allclose([each.value for each in found], expected[range(152), tokens[1:]], atol=0.01)
    listed = np.array([each.top for each in found])
    assert np.allclose(listed[..., 1], expected.topk(2).values, atol=0.01)
    assert np.allclose(
        listed[..., 1], expected.gather(1, torch.tensor(listed[..., 0]).long()), atol=0.01
    )


def test_penalties():
    row = np.random.default_rng(0).standard_normal(9, np.float32)
    rules = Sampling(presence_penalty=0.5, frequency_penalty=-0.25, repetition_penalty=1.5)
    penalties, reply = Penalties(rules, [0, 1, 1]), [4, 1, 4, 4]
    for token in reply:
        penalties.count(token)
    repeated = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    expected = repeated(torch.tensor([[0, 1, 1, *reply]]), torch.tensor(row)[None])[0].numpy()
    counts = np.bincount(reply, minlength=9)
    penalties.apply(row)
    assert np.allclose(row, expected - 0.5 * (counts > 0) + 0.25 * counts)


def test_a_bias_for_no_token_is_refused(start):
    with pytest.raises(InputError, match="261") as error:
        submit(start(), [1], 1, Sampling(logit_bias={261: 1}))
    assert error.value.field == "logit_bias"


def test_an_embedding_is_the_last_tokens_final_state(start, tiny):
    prompts = [PROMPT, PROMPT[:3]]
    for prompt, found in zip(prompts, start("llama", "bf16").embed(*prompts), strict=True):
        with torch.inference_mode():
            last = tiny("llama")[0].model(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert np.allclose(found.result(60), last / last.norm(), atol=1e-3)
