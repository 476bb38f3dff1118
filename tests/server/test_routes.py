"""The routes, through the official client and its types."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ktrt.chat import Tokenizer
from ktrt.engine.request import Sampling
from server.scripted_engine import BYTES, DEFAULTS, NAME, PATIENCE, REPLY

pytestmark = pytest.mark.usefixtures("engine")

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "[user]Hello[assistant]"
REPLY_TOKENS = len(REPLY.encode()) + 1  # The stop token counts.


def chat(client, **parameters):
    return client.chat.completions.create(**{"model": NAME, "messages": HELLO, **parameters})


def test_chat(client, engine):
    reply = ChatCompletion.model_validate(chat(client).to_dict())
    assert engine.last_prompt == HELLO_PROMPT
    assert engine.requests[0].sampling == DEFAULTS
    assert engine.requests[0].max_tokens is None
    assert reply.model == NAME
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (REPLY, "stop")
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(HELLO_PROMPT),
        "completion_tokens": REPLY_TOKENS,
        "total_tokens": len(HELLO_PROMPT) + REPLY_TOKENS,
    }


def test_chat_stream(client):
    stream = chat(client, stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    first, *middle, finish, usage = chunks
    assert len({chunk.id for chunk in chunks}) == 1
    assert first.choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in middle] == list(REPLY)
    assert all(chunk.choices[0].finish_reason is chunk.usage is None for chunk in middle)
    assert finish.choices[0].finish_reason == "stop"
    assert (usage.choices, usage.usage.completion_tokens) == ([], REPLY_TOKENS)


def test_stream_framing(http, engine):
    engine.reply = 'a"\n\n\u2028<text>'
    response = http.post("/v1/completions", json={"prompt": "x", "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == engine.reply
    assert Completion.model_validate(chunks[-1]).usage is None


@pytest.mark.parametrize("prompt", ["né", ["né"], BYTES.encode("né").ids, [BYTES.encode("né").ids]])
@pytest.mark.filterwarnings("ignore:deprecated")  # The client deprecates this route.
def test_completion_stops_at_16_tokens(client, engine, prompt):
    reply = client.completions.create(model=NAME, prompt=prompt)
    [choice] = Completion.model_validate(reply.to_dict()).choices
    assert engine.last_prompt == "né"
    assert (choice.text, choice.finish_reason) == (REPLY.encode()[:16].decode(), "length")


def test_ignore_eos(client):
    reply = chat(client, max_tokens=40, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (40, "length")
    assert reply.choices[0].message.content == REPLY


@pytest.mark.parametrize(
    ("parameters", "text", "finish"),
    [
        ({"stop": "界🙂"}, "Hi, 世", "stop"),
        ({"stop": ["Bye", ", "]}, "Hi", "stop"),
        ({"stop": "Bye. Now"}, REPLY, "stop"),
        ({"stop": "i, x", "max_tokens": 3}, "Hi,", "length"),
        ({"stop": "i,", "max_tokens": 3}, "H", "stop"),
        ({"max_tokens": 99, "max_completion_tokens": 5}, "Hi, \ufffd", "length"),
    ],
)
def test_endings(client, parameters, text, finish):
    [whole] = chat(client, **parameters).choices
    assert (whole.message.content, whole.finish_reason) == (text, finish)
    choices = [chunk.choices[0] for chunk in chat(client, stream=True, **parameters)]
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert choices[-1].finish_reason == finish


def test_sampling_reaches_the_engine(client, engine):
    chat(client, temperature=0, top_p=0.5, seed=7, extra_body={"top_k": 0, "min_p": 0.1})
    assert engine.requests[0].sampling == Sampling(0, top_k=0, top_p=0.5, min_p=0.1, seed=7)


def test_newer_message_spellings(client, engine):
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "user", "content": parts, "name": None},
    ]
    chat(client, messages=messages)
    assert engine.last_prompt == "[system]Be brief.[assistant][user]a\nb[assistant]"


def test_nulls_and_neutral_and_advisory_parameters(http):
    nulls = dict.fromkeys(["model", "stop", "stream", "stream_options", "audio", "novel"])
    neutral = {"n": 1, "tools": [], "logprobs": False, "presence_penalty": 0.0}
    advisory = {"user": "u", "metadata": {"a": "b"}, "store": True}
    body = {"messages": HELLO, **nulls, **neutral, **advisory}
    assert http.post("/v1/chat/completions", json=body).json()["model"] == NAME


def test_models(client):
    [listed] = client.models.list()
    assert Model.model_validate(listed.to_dict()).id == NAME
    assert client.models.retrieve(NAME) == listed
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_an_unknown_model_is_told_the_served_name(client):
    with pytest.raises(openai.NotFoundError, match=NAME) as caught:
        chat(client, model="other")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_a_dead_engine(http, engine):
    assert http.get("/health").status_code == 200
    engine.close()
    assert http.get("/health").status_code == 503
    assert http.post("/v1/completions", json={"prompt": "x"}).status_code == 503


def test_a_failure_is_an_error_also_in_mid_stream(client, engine):
    engine.reply, engine.failure = "ok", "Layer 3 gave NaN."
    with pytest.raises(openai.InternalServerError, match="Layer 3"):
        chat(client)
    stream = chat(client, stream=True)
    assert [next(stream).choices[0].delta.content for _ in range(3)] == ["", "o", "k"]
    with pytest.raises(openai.APIError, match="Layer 3"):
        next(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_before_any_token(port, engine, stream):
    engine.reply, engine.stall = "", True
    body = json.dumps({"prompt": "x", "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert engine.submitted.wait(PATIENCE)
        assert not engine.requests[0].cancelled
    assert engine.saw_cancel.wait(PATIENCE)


def test_concurrent_replies_do_not_cross(client, engine):
    engine.reply = "abcdefghijklmnop"
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: chat(client, max_tokens=n), range(1, 17)))
    texts = [reply.choices[0].message.content for reply in replies]
    assert texts == [engine.reply[:n] for n in range(1, 17)]


def test_slow_tokenizing_does_not_block_other_requests(client, http, monkeypatch):
    started, release = threading.Event(), threading.Event()

    def encode(*arguments, **keywords):
        started.set()
        assert release.wait(PATIENCE)
        return [1]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat, client)
        assert started.wait(PATIENCE)
        assert http.get("/health").status_code == 200
        release.set()
        assert reply.result().usage.prompt_tokens == 1
