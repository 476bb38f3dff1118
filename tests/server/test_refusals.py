"""Bad requests get an OpenAI-shaped error that names the field, and never reach the engine."""

import json

import pytest
from openai.types import ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "x"}]}, COMPLETIONS: {"prompt": "x"}}


@pytest.fixture
def refusal(http, engine):
    def post(route, content, status=400):
        response = http.post(route, content=content)
        assert response.status_code == status
        assert not engine.requests
        return ErrorObject.model_construct(**response.json()["error"])

    return post


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "1"),
        ("temperature", 10**400),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("top_k", 2**70),
        ("min_p", 2),
        ("seed", True),
        ("max_tokens", 0),
        ("max_tokens", 1000),
        ("max_completion_tokens", 1000),
        ("stream", "yes"),
        ("stream_options", 1),
        ("stop", 3),
        ("stop", ["a", 3]),
        ("stop", "\ud800"),
        ("stop", ["a"] * 65),
        ("n", 2),
        ("tools", [{"type": "function"}]),
        ("tool_choice", "required"),
        ("logprobs", True),
        ("logprobs", 0),
        ("frequency_penalty", 0.5),
        ("logit_bias", {"1": 5}),
        ("response_format", {"type": "json_object"}),
        ("echo", True),
        ("temprature", 1),
        ("\ud800", 1),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_parameters(refusal, route, name, value):
    error = refusal(route, json.dumps({**VALID[route], name: value}))
    assert (error.param, error.type) == (name, "invalid_request_error")


@pytest.mark.parametrize(("route", "types"), [(CHAT, ChatParams), (COMPLETIONS, CompletionParams)])
def test_every_openai_parameter_is_known(http, engine, route, types):
    for name in types.__annotations__:
        assert "Unknown" not in http.post(route, json={**VALID[route], name: {"a": 1}}).text


@pytest.mark.parametrize(
    "prompt",
    [None, "", [], 5, ["a", "b"], [1.5], [True], [-1], [999], [2**70], "x" * 300, "\udc00"],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_prompts(refusal, prompt):
    assert refusal(COMPLETIONS, json.dumps({"prompt": prompt})).param == "prompt"


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (None, "messages"),
        ([], "messages"),
        ("Hello", "messages"),
        ([{"role": "user", "content": "x" * 300}], "messages"),
        (["Hello"], "messages[0]"),
        ([{"role": ["user"], "content": "x"}], "messages[0].role"),
        ([{"role": "tool", "content": "x"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": "\ud83d"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0]"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls"),
    ],
)
def test_bad_messages(refusal, messages, param):
    assert refusal(CHAT, json.dumps({"messages": messages})).param == param


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "x"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "x", "top_p": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"metadata":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_bodies(refusal, content, cause):
    assert cause in refusal(COMPLETIONS, content).message


def test_a_body_at_both_limits_is_served(http, engine):
    content = b'{"prompt":"x","metadata":' + b"[" * 63 + b"]" * 63 + b"}"
    assert http.post(COMPLETIONS, content=content.ljust(8 * 2**20)).status_code == 200


def test_an_oversized_body(refusal):
    assert "8 MiB" in refusal(COMPLETIONS, b" " * (8 * 2**20 + 1), status=413).message


def test_unknown_routes_and_methods(refusal):
    assert "/v1/nothing" in refusal("/v1/nothing", b"{}", status=404).message
    assert "POST /health" in refusal("/health", b"{}", status=405).message
