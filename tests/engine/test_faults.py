"""A fault ends the request that caused it, and names its place. The others go on."""

import threading

import numpy as np
import pytest

from engines import submit
from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt.engine.request import BusyError, Failure, Request
from ktrt.ops import FULL, RECURRENT
from tiny_models import random_tokens

CURSED = 9
PROMPTS = [[t for t in random_tokens(length, length) if t != CURSED] for length in (5, 70, 140)]


def poison(monkeypatch, tensor, change):
    parts = Pack.parts

    def poisoned(self, name):
        found = parts(self, name)
        return {"values": change(found["values"].copy())} if name == tensor else found

    monkeypatch.setattr(Pack, "parts", poisoned)


def replies(engine, prompts):
    return [wait() for wait in [submit(engine, prompt, 6)[1] for prompt in prompts]]


@pytest.mark.parametrize(
    "kind", ["llama", "qwen4_exp", "deepseek_v32", "deepseek_v4", "minimax_m3"]
)
def test_a_nan_for_one_token_fails_its_request_alone_and_is_never_cached(
    start, tiny_pack, monkeypatch, kind
):
    expected = replies(start(kind, "bf16"), PROMPTS)

    def nan_row(table):
        table[0, 0, :, CURSED] = 0x7FC0
        return table

    poison(monkeypatch, "embedding", nan_row)
    engine = start(kind, "bf16", cache={FULL: 8, RECURRENT: 2}, pages=8)
    for _ in range(2):
        [failure], *others = replies(engine, [[CURSED, *PROMPTS[2]], *PROMPTS])
        assert "the embedding is not finite" in failure.message
        assert others == expected
    assert engine.status().failures == 2


@pytest.mark.parametrize(
    ("tensor", "place"),
    [
        ("layers.0.mlp_norm", "the experts of layer 0"),
        ("layers.1.attention_norm", "the attention of layer 1"),
        ("layers.1.mlp_norm", "the experts of layer 1"),
        ("norm", "the final norm"),
    ],
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_the_first_place_is_named(start, tiny_pack, monkeypatch, tensor, place, value):
    tiny_pack()
    poison(monkeypatch, tensor, lambda gains: gains * value)
    [[failure]] = replies(start(), PROMPTS[:1])
    assert f"a value in {place} is not finite" in failure.message


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_next"])
def test_an_exception_in_a_shared_step_fails_only_its_cause(start, monkeypatch, kind):
    expected, engine = replies(start(kind, "bf16"), PROMPTS), start(kind, "bf16", batch_tokens=256)
    run, gate = engine.runner.run, threading.Event()

    def breaking(tokens, spans):
        gate.wait()
        logits = run(tokens, spans)  # So the slots have changed.
        if tokens.count(CURSED) > 2:
            raise RuntimeError("in layer 1, it broke")
        return logits

    monkeypatch.setattr(engine.runner, "run", breaking)
    waits = [submit(engine, prompt, 6)[1] for prompt in [*PROMPTS, [CURSED] * 3]]
    gate.set()
    assert [wait() for wait in waits] == [
        *expected,
        [Failure("The request failed after 0 tokens: in layer 1, it broke.")],
    ]
    assert engine.alive


def test_a_constraint_that_breaks_fails_its_request_in_mid_reply(start):
    class Breaking:
        steps = 0

        def mask(self, logits):
            logits[: 5 if self.steps < 2 else None] = -np.inf

        def advance(self, token):
            self.steps += 1

    engine = start()
    *tokens, failure = submit(engine, [1], 9, constraint=Breaking())[1]()
    assert [token.id >= 5 for token in tokens] == [True, True]
    assert "no token is allowed" in failure.message
    assert len(replies(engine, [[1]])[0]) == 6


def test_a_dead_engine_strands_nobody(start, monkeypatch):
    engine = start()
    monkeypatch.setattr(engine.runner, "run", lambda *_: 1 / 0)
    assert submit(engine, [1], 5)[1]() == [Failure("The engine failed: division by zero")]
    assert (engine.alive, engine.failure) == (False, "The engine failed: division by zero")
    with pytest.raises(CheckError, match="stopped"):
        engine.logits([1])


def test_a_full_queue_takes_none_of_a_group(start):
    engine, held, release = start(max_waiting=3), threading.Event(), threading.Event()
    engine.submit(Request([1], lambda _: held.set() or release.wait(), 1))
    assert held.wait(60)
    waits = [submit(engine, [1], 1)[1] for _ in range(2)]
    with pytest.raises(BusyError):
        engine.embed([1], [2])
    assert engine.status().waiting == 2
    release.set()
    assert [len(wait()) for wait in waits] == [1, 1]
