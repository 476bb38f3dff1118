"""Failures, a full queue, long waits and clients that leave."""

import openai
import pytest

from ktrt.chat import ReplyParser
from server.scripted_engine import EMBEDDING, EVERY, GENERATING, HELLO, NAME, PATIENCE, wait_until
from server.serving_thread import connect


@pytest.mark.parametrize("route", EVERY)
def test_a_dead_engine(http, engine, route):
    assert http.get("/health").status_code == 200
    engine.close()
    assert http.get("/health").status_code == 503
    assert http.post(route, json=EVERY[route]).status_code == 503


@pytest.mark.parametrize("route", EVERY)
def test_a_full_queue(http, engine, route):
    engine.busy = True
    response = http.post(route, json=EVERY[route])
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize("route", GENERATING)
def test_a_failure_names_the_layer_and_frees_the_other_choices(http, engine, route):
    engine.reply, engine.fault = "ok", "Layer 3 gave NaN."
    response = http.post(route, json=GENERATING[route])
    assert (response.status_code, response.json()["error"]["message"]) == (500, engine.fault)
    wait_until(lambda: all(request.cancelled for request in engine.requests))


def test_a_failure_in_mid_stream_follows_the_text_before_it(client, engine):
    engine.reply, engine.fault = "ok", "Layer 3 gave NaN."
    stream = client.chat.completions.create(model=NAME, messages=HELLO, stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(3)] == ["", "o", "k"]
    with pytest.raises(openai.APIError, match="Layer 3"):
        next(stream)


def test_a_fault_of_the_server_ends_a_stream_with_an_error(client, engine, monkeypatch):
    monkeypatch.setattr(ReplyParser, "push", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="Internal error"):
        list(client.chat.completions.create(model=NAME, messages=HELLO, stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_a_disconnect_cancels_every_choice_before_any_token(port, engine, route, stream):
    engine.reply, engine.stall = "", True
    with connect(port, route, GENERATING[route] | {"stream": stream}):
        assert engine.submitted.wait(PATIENCE)
        assert not any(request.cancelled for request in engine.requests)
    wait_until(lambda: all(request.cancelled for request in engine.requests))


@pytest.mark.parametrize("route", EMBEDDING)
def test_a_disconnect_cancels_embeddings(port, engine, route):
    with connect(port, route, EMBEDDING[route]):
        assert engine.submitted.wait(PATIENCE)
    wait_until(lambda: all(future.cancelled() for future in engine.embeddings))


def test_a_body_that_never_ends(port, engine, monkeypatch):
    monkeypatch.setattr("ktrt.server.body.MAX_BODY_SECONDS", 0.01)
    with connect(port, "/tokenize", {}, missing=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
