"""`Model`, over the scripted engine."""

import subprocess
import sys
from dataclasses import replace

import pytest

from ktformats.errors import CheckError, InputError
from server.scripted_engine import DEFAULTS, REPLY, ScriptedEngine, scripted_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def engine():
    """Not the shared one: a model closes its engine when it is dropped."""
    return ScriptedEngine()


@pytest.fixture
def model(engine):
    return scripted_model(engine)


@pytest.mark.parametrize(("given", "prompt"), [("Hi", "Hi"), (HELLO, "[user]Hello[assistant]")])
def test_generate_yields_whole_characters(model, engine, given, prompt):
    assert list(model.generate(given)) == list(REPLY)
    assert engine.last_prompt == prompt


def test_generate_leaves_reasoning_in_the_text(model, engine):
    engine.reply = "<think>Hm.</think>Hi"
    assert "".join(model.generate(HELLO)) == engine.reply


def test_arguments_override_only_their_own_defaults(model, engine):
    assert "".join(model.generate("x", 2, 0, seed=-1)) == "Hi"
    assert engine.requests[0].sampling == replace(DEFAULTS, temperature=0, seed=2**64 - 1)


@pytest.mark.parametrize(
    ("given", "options", "field"),
    [
        ("", {}, "prompt"),
        ("\ud800", {}, "prompt"),
        (None, {}, "messages"),
        ("x", {"max_tokens": 0}, "max_tokens"),
        ("x", {"max_tokens": 2.5}, "max_tokens"),
        ("x", {"temperature": "hot"}, "temperature"),
        ("x", {"top_p": 2}, "top_p"),
        ("x", {"stop": [1]}, "stop"),
    ],
)
def test_bad_input_raises_at_the_call(model, given, options, field):
    with pytest.raises(InputError) as caught:
        model.generate(given, **options)
    assert caught.value.field == field


def test_chat_needs_a_template(engine):
    with pytest.raises(InputError, match="no chat template"):
        scripted_model(engine, template=None).generate(HELLO)


@pytest.mark.parametrize("pieces_read", [0, 1])
def test_dropping_the_iterator_cancels(model, engine, pieces_read):
    pieces = model.generate("x")
    for _ in range(pieces_read):
        next(pieces)
    assert not engine.requests[0].cancelled
    del pieces
    assert engine.requests[0].cancelled


def test_a_failure_raises_after_the_text_before_it(model, engine):
    engine.reply, engine.fault = "a", "Layer 3 gave NaN."
    pieces = model.generate("x")
    assert next(pieces) == "a"
    with pytest.raises(CheckError, match="Layer 3"):
        next(pieces)


def test_leaving_the_context_closes_the_engine(model, engine):
    with model as entered:
        assert entered.logits([3, 5]).argmax(axis=1).tolist() == [3, 5]
    assert not engine.alive
    with pytest.raises(CheckError, match="stopped"):
        model.generate("x")


def test_importing_the_api_is_light():
    heavy = "{'fastapi', 'pydantic', 'torch', 'transformers'}"
    code = f"import sys, ktrt.inference; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
