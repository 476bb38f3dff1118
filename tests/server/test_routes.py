"""The routes, through the official client and its types."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from chat.sample_tokenizers import BYTE_EOS
from ktrt.chat import Tokenizer
from ktrt.engine.request import Sampling
from server.scripted_engine import (
    BYTES,
    CALLS,
    CALLS_REPLAYED,
    CALLS_REPLY,
    CITY,
    DEFAULTS,
    NAME,
    PATIENCE,
    REPLY,
)

pytestmark = pytest.mark.usefixtures("engine")

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_PROMPT = "[user]Hello[assistant]"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
REPLY_TOKENS = len(REPLY.encode()) + 1  # The stop token counts.


def chat(client, **parameters):
    return client.chat.completions.create(**{"model": NAME, "messages": HELLO, **parameters})


def test_chat(client, engine):
    engine.cached_tokens = 9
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
        "prompt_tokens_details": {"cached_tokens": 9},
        "completion_tokens_details": {"reasoning_tokens": 0},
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
    assert client.models.retrieve("owner/other") == listed


def test_choices_have_seeds_of_their_own_and_share_the_prompt(client, engine):
    reply = chat(client, n=3, seed=5)
    assert [(c.index, c.message.content) for c in reply.choices] == list(enumerate([REPLY] * 3))
    assert len({request.sampling.seed for request in engine.requests}) == 3
    assert reply.usage.prompt_tokens == len(HELLO_PROMPT)
    assert reply.usage.completion_tokens == 3 * REPLY_TOKENS
    with client.chat.completions.stream(model=NAME, messages=HELLO, n=3) as stream:
        assert [c.message.content for c in stream.get_final_completion().choices] == [REPLY] * 3


def test_a_batch_is_echoed_in_order(http):
    body = {"prompt": ["a", [*BYTES.encode("b").ids, BYTE_EOS]], "n": 2, "echo": True}
    reply = http.post("/v1/completions", json=body | {"max_tokens": 2}).json()
    assert [c["text"] for c in reply["choices"]] == ["aHi", "aHi", "b<eos>Hi", "b<eos>Hi"]
    reply = http.post("/v1/completions", json=body | {"max_tokens": 0}).json()
    assert [c["text"] for c in reply["choices"]] == ["a", "a", "b<eos>", "b<eos>"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 0)


def test_penalties_biases_and_stop_tokens_reach_the_engine(client, engine):
    [comma] = BYTES.encode(",").ids
    others = {"repetition_penalty": 1.5, "stop_token_ids": [comma]}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -1}
    reply = chat(client, logit_bias={"7": -100}, extra_body=others, **penalties)
    assert reply.choices[0].message.content == "Hi"
    expected = replace(DEFAULTS, logit_bias={7: -100}, repetition_penalty=1.5, **penalties)
    assert engine.requests[0].sampling == expected


@pytest.mark.parametrize(
    ("parameters", "ending"),
    [
        ({"reasoning_effort": "high"}, "[assistant]"),
        ({"reasoning_effort": "none"}, "[assistant]<think></think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "[assistant]<think></think>"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}}, "[assistant]"),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"always_thinks": True}},
            "[assistant]<think>\n</think>\n\n",
        ),
        ({"add_generation_prompt": False}, ""),
        ({"continue_final_message": True}, ""),
    ],
)
def test_how_the_prompt_ends(client, engine, parameters, ending):
    chat(client, extra_body=parameters)
    assert engine.last_prompt == "[user]Hello" + ending


def test_a_stop_string_does_not_end_the_reasoning(client, engine):
    engine.reply = "<think>a.b</think>c.d"
    reply = chat(client, stop=".")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("a.b", "c")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("<think>a.b")


@pytest.mark.parametrize("stream", [False, True])
def test_calls_and_their_results_go_round(client, engine, stream):
    engine.reply = CALLS_REPLY
    if stream:
        state = ChatCompletionStreamState()
        for chunk in chat(client, tools=TOOLS, stream=True):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        [choice] = state.get_final_completion().choices
    else:
        [choice] = ChatCompletion.model_validate(chat(client, tools=TOOLS).to_dict()).choices
    assert choice.finish_reason == "tool_calls"
    calls = choice.message.tool_calls
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ["Sun", "Snow"], strict=True)
    ]
    chat(client, tools=TOOLS, messages=[*HELLO, choice.message.to_dict(), *results])
    assert engine.last_prompt.startswith('[tool {"name": "weather"')
    assert engine.last_prompt.endswith(CALLS_REPLAYED)


def test_without_parallel_calls_the_first_ends_the_reply(client, engine):
    engine.reply = CALLS_REPLY
    [choice] = chat(client, tools=TOOLS, parallel_tool_calls=False).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


def test_tool_choice_none_hides_the_tools(client, engine):
    engine.reply = CALLS_REPLY
    assert chat(client, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    assert engine.last_prompt == HELLO_PROMPT


def test_tokenize(http):
    reply = http.post("/tokenize", json={"prompt": "é<eos>", "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"]) == (BYTES.encode("é<eos>").ids, 3)
    assert reply["token_strs"] == ["bytes:\\xc3", "bytes:\\xa9", "<eos>"]
    assert http.post("/detokenize", json={"tokens": reply["tokens"]}).json()["prompt"] == "é<eos>"
    reply = http.post("/tokenize", json={"messages": HELLO}).json()
    assert reply["tokens"] == BYTES.encode(HELLO_PROMPT).ids


def test_metrics(client, http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = read()
    chat(client)
    http.get("/private")
    after = read()
    for key in (
        ("ktrt_http_requests_total", "/v1/chat/completions", "200"),
        ("ktrt_http_requests_total", "other", "404"),
        ("ktrt_time_to_first_token_seconds_count",),
    ):
        assert after[key] == before.get(key, 0) + 1
    assert (after["ktrt_requests_waiting",], after["ktrt_generated_tokens_total",]) == (5, 11)
    assert after["ktrt_accepted_tokens_total",] == 6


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
