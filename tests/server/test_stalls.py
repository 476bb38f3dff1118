"""One client's costly or abandoned request, or its silence, holds up nobody else."""

import contextlib
import socket
import threading
import time

import pytest
from pydantic import ValidationError

from ktrt.cancellation import Cancelled, check_cancelled
from ktrt.chat import Tokenizer, grammar
from ktrt.server import connections
from ktrt.server.listener import _Server
from ktrt.server.protocols.chat import ChatParameters
from server.scripted_engine import (
    EVERY,
    HELLO,
    PATIENCE,
    ScriptedEngine,
    scripted_model,
    wait_until,
)
from server.serving_thread import connect, http_client, served

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"properties": {f"p{i}": {"type": "string"} for i in range(1000)}}
HELD = {
    "messages": HELLO,
    "n": 128,
    "max_tokens": 1,
    "response_format": {"type": "json_schema", "schema": SCHEMA},
}


@pytest.fixture
def endless(monkeypatch):
    """Makes a function last until it is cancelled. Returns the calls begun and those stopped."""
    begun, stopped, over = [], [], threading.Event()

    def work(*arguments, **_):
        begun.append(arguments)
        try:
            while not over.wait(0.005):
                check_cancelled()
        except Cancelled:
            stopped.append(arguments)
            raise

    def patch(owner, name):
        monkeypatch.setattr(owner, name, work)
        return begun, stopped

    yield patch
    over.set()


@pytest.fixture
def impatient(monkeypatch):
    """Looks at the connections at every tick."""
    tick = _Server.on_tick
    monkeypatch.setattr(_Server, "on_tick", lambda server, _: tick(server, 0))


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(2**20):
            pass
    return True


def test_all_choices_share_one_compile(http, engine, monkeypatch):
    compiled, compile_grammar = [], grammar._compile
    monkeypatch.setattr(grammar, "_compile", lambda *a: compiled.append(1) or compile_grammar(*a))
    assert http.post(CHAT, json=HELD).status_code == 200
    assert len(compiled) == 1
    assert len({id(request.constraint) for request in engine.requests}) == 128


def test_compiles_keep_no_plain_request_waiting_and_end_with_their_clients(
    port, http, engine, endless
):
    begun, stopped = endless(grammar, "call")
    with contextlib.ExitStack() as clients:
        for _ in range(12):
            clients.enter_context(connect(port, CHAT, HELD))
        wait_until(lambda: len(begun) == 2)
        assert http.post(CHAT, json={"messages": HELLO}).status_code == 200
    wait_until(lambda: len(stopped) == len(begun))
    time.sleep(0.1)
    assert len(stopped) == len(begun)
    assert len(engine.requests) == 1


@pytest.mark.parametrize("route", [*EVERY, "/tokenize"])
def test_tokenizing_ends_with_its_client(port, engine, endless, route):
    begun, stopped = endless(Tokenizer, "encode")
    with connect(port, route, EVERY.get(route, {"prompt": "x"})):
        wait_until(lambda: begun)
    wait_until(lambda: stopped)


def test_large_bodies_keep_no_small_one_waiting(port, http, engine, endless):
    begun, _ = endless(Tokenizer, "encode")
    with contextlib.ExitStack() as clients:
        for _ in range(40):
            clients.enter_context(connect(port, "/tokenize", {"prompt": "a " * 50_000}))
        wait_until(lambda: begun)
        assert http.post(COMPLETIONS, json={"prompt": [1]}).status_code == 200


def test_a_full_queue_is_refused_before_any_work(endless):
    begun, _ = endless(grammar, "call")
    model = scripted_model(ScriptedEngine())  # Five requests wait in it.
    with served(queue_of(model, 5)) as port, connect(port, CHAT, {}, missing=1) as unfinished:
        assert unfinished.recv(12) == b"HTTP/1.1 429"
    with served(queue_of(model, 100)) as port, http_client(port) as http:
        assert http.post(CHAT, json=HELD).status_code == 429
    assert not begun


def test_too_many_requests_in_preparation(endless, monkeypatch):
    monkeypatch.setattr("ktrt.server.workers._MIN_CAPACITY", 1)
    endless(Tokenizer, "encode")
    model = scripted_model(ScriptedEngine())
    with served(queue_of(model, 1)) as port, http_client(port) as http:
        with connect(port, "/tokenize", {"prompt": "x"}):
            wait_until(lambda: http.post("/detokenize", json={"tokens": []}).status_code == 429)
        wait_until(lambda: http.post("/detokenize", json={"tokens": []}).status_code == 200)


def test_an_oversized_body_is_refused_before_it_arrives(port):
    with connect(port, CHAT, {}, missing=2**26) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_long_list_of_wrong_items_gives_one_error():
    wrong = {"messages": [{"role": "user", "content": [1] * 99}] * 9}
    wrong |= {"stop_token_ids": ["a"] * 99, "logit_bias": dict.fromkeys("123", "a")}
    with pytest.raises(ValidationError) as caught:
        ChatParameters.model_validate(wrong)
    assert caught.value.error_count() == 3


def test_replies_that_multiply_their_request_have_limits(http, engine, monkeypatch):
    monkeypatch.setattr("ktrt.server.protocols.completions.MAX_CHARACTERS", 1000)
    monkeypatch.setattr("ktrt.server.protocols.token_text.MAX_CHARACTERS", 1000)
    monkeypatch.setattr("ktrt.server.delivery.MAX_REPLY_LOGPROBS", 100)
    for route, body, param in (
        (COMPLETIONS, {"prompt": "x" * 10, "n": 128, "echo": True}, "echo"),
        ("/detokenize", {"tokens": [256] * 201}, "tokens"),
        (COMPLETIONS, {"prompt": "x", "logprobs": 20}, "logprobs"),
    ):
        response = http.post(route, json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nHo"])
def test_a_connection_without_a_request_is_closed(port, impatient, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(sent)
        assert is_closed(connection)


def test_idle_connections_make_way_and_a_reply_does_not(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    model = scripted_model(engine := ScriptedEngine())
    engine.stall = True
    with served(model) as port, http_client(port) as http, contextlib.ExitStack() as clients:
        clients.enter_context(connect(port, CHAT, {"messages": HELLO}))
        assert engine.submitted.wait(PATIENCE)
        idle = [clients.enter_context(connect(port, CHAT, {}, missing=1)) for _ in range(9)]
        assert http.get("/health").status_code == 200
        assert is_closed(idle[0])
        assert not engine.requests[0].cancelled


def test_a_client_that_stops_reading_loses_its_request(port, engine, impatient, monkeypatch):
    monkeypatch.setattr(connections, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr("ktrt.server.protocols.chat._ChatReply.heartbeat", lambda _: ":" * 2**24)
    monkeypatch.setattr("ktrt.server.delivery.HEARTBEAT_SECONDS", 0.01)
    engine.stall = True
    with connect(port, CHAT, {"messages": HELLO, "stream": True}):
        assert engine.saw_cancel.wait(PATIENCE)


def test_a_client_that_leaves_after_a_pipelined_request(port, engine, impatient):
    engine.stall = True
    with connect(port, CHAT, {"messages": HELLO}) as connection:
        assert engine.submitted.wait(PATIENCE)
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert engine.saw_cancel.wait(PATIENCE)


def queue_of(model, places):
    model._pipeline.engine.max_waiting = places
    return model
