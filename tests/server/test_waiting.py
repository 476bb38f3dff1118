"""A client keeps waiting through a long prefill, and can see how far it has come."""

import json
import logging
import time

import httpx
import pytest

from ktrt.engine.request import Failure, Token
from server.scripted_engine import BYTES, GENERATING, HELLO, NAME, PATIENCE, wait_until
from server.serving_thread import connect

CHAT = "/v1/chat/completions"
[X] = BYTES.encode("x").ids


@pytest.fixture(autouse=True)
def _silent(engine, monkeypatch):
    engine.reply, engine.stall = "", True
    for name in "HEARTBEAT_SECONDS", "TICK_SECONDS", "WHOLE_REPLY_SECONDS":
        monkeypatch.setattr(f"ktrt.server.delivery.{name}", 0.002)


def events(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def test_a_text_completion_gets_comments(http):
    with http.stream("POST", "/v1/completions", json={"prompt": "x", "stream": True}) as response:
        assert next(response.iter_lines()) == ": waiting"


def test_a_chat_gets_empty_chunks(client):
    with client.chat.completions.create(model=NAME, messages=HELLO, stream=True) as stream:
        deltas = [next(stream).choices[0].delta.to_dict() for _ in range(3)]
    assert deltas == [{"role": "assistant", "content": ""}, {}, {}]


def test_codex_gets_events(client, engine):
    with client.responses.stream(model=NAME, input="x") as stream:
        seen = [next(stream) for _ in range(5)]
        engine.requests[0].on_event(Token(X, "length"))
        seen += stream
    assert [event.type for event in seen[1:5]] == ["response.in_progress"] * 4
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen[-1].response.output_text == "x"


@pytest.mark.parametrize(("said", "kind"), [("", "message_delta"), ("a", "content_block_delta")])
def test_claude_code_gets_more_than_pings(claude, engine, said, kind):
    engine.reply = said
    with claude.messages.stream(model=NAME, messages=HELLO, max_tokens=9) as stream:
        raw = (event.type for event in stream if event.type != "text")
        seen = [next(raw) for _ in range(5)]
        engine.requests[0].on_event(Token(X, "length"))
        message = stream.get_final_message()
    assert (seen[0], seen[-2:]) == ("message_start", [kind] * 2)
    assert [block.text for block in message.content] == [f"{said}x"]
    assert message.usage.output_tokens == len(said) + 1


def test_tokens_that_show_nothing_do_not_silence_a_stream(http, engine, monkeypatch):
    monkeypatch.setattr("ktrt.server.delivery.TICK_SECONDS", 60)
    body = {"messages": HELLO, "stream": True, "include_reasoning": False}
    body["chat_template_kwargs"] = {"always_thinks": True}
    with http.stream("POST", CHAT, json=body) as response:
        chunks = events(response)
        next(chunks)
        for _ in range(3):
            time.sleep(0.005)
            engine.requests[0].on_event(Token(X))
            assert next(chunks)["choices"][0]["delta"] == {}


@pytest.mark.parametrize("route", GENERATING)
def test_a_whole_reply_begins_early(http, engine, route):
    with http.stream("POST", route, json=GENERATING[route]) as response:
        pieces = response.iter_bytes()
        first = next(pieces)
        for request in engine.requests:
            request.on_event(Token(X, "length"))
        assert first.isspace()
        assert json.loads(first + b"".join(pieces))["model"] == NAME


def test_a_whole_reply_that_then_fails_is_no_answer(http, engine):
    body = bytearray()
    with http.stream("POST", CHAT, json={"messages": HELLO}) as response:
        engine.requests[0].on_event(Failure("Layer 3 gave NaN."))
        with pytest.raises(httpx.RemoteProtocolError):
            list(map(body.extend, response.iter_bytes()))
    assert json.loads(body)["error"]["message"] == "Layer 3 gave NaN."


@pytest.mark.parametrize(
    ("route", "body"), [(CHAT, {"messages": HELLO}), ("/completion", {"prompt": "x" * 22})]
)
def test_progress_is_streamed_on_request(http, engine, monkeypatch, route, body):
    monkeypatch.setattr("ktrt.server.delivery.HEARTBEAT_SECONDS", 60)
    engine.cached_tokens = 4
    asked = body | {"stream": True, "return_progress": True}
    with http.stream("POST", route, json=asked) as response:
        told = (
            event["prompt_progress"] for event in events(response) if "prompt_progress" in event
        )
        assert next(told)["processed"] == 4
        engine.requests[0].progress.prompt_tokens = 10
        assert next(told) == {"total": 22, "cache": 4, "processed": 10, "time_ms": 2000}


@pytest.mark.parametrize("stream", [False, True])
def test_progress_is_logged(port, engine, monkeypatch, caplog, stream):
    monkeypatch.setattr("ktrt.server.request_log.PROGRESS_SECONDS", 0)
    caplog.set_level(logging.INFO, "ktrt")
    with connect(port, "/v1/completions", {"prompt": "x" * 100, "stream": stream}):
        assert engine.submitted.wait(PATIENCE)
        wait_until(lambda: "0/100 tokens (0%), waiting" in caplog.text)
        engine.requests[0].progress.prompt_tokens = 40
        wait_until(lambda: "40/100 tokens (40%), 0 cached, 20.0 tok/s, 3 s left" in caplog.text)
    assert caplog.text.count("prefill progress") == 2
