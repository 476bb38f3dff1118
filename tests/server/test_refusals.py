"""Bad requests get an OpenAI-shaped error that names the field, and never reach the engine."""

import json

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import EmbeddingCreateParams, ErrorObject
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from server.scripted_engine import EVERY

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "x"}]}, COMPLETIONS: {"prompt": "x"}}
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

# Requests that use every nested form.
_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
_TEXT = [{"type": "text", "text": "x"}]
FULL = {
    CHAT: {
        "messages": [
            {"role": "user", "content": _TEXT},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "x"},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "text"},
    },
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "x"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "x"},
            {"type": "tool_search_call", "call_id": "3", "arguments": {}},
            {"type": "tool_search_output", "call_id": "3", "tools": []},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **_FUNCTION}]}],
        "tool_choice": "auto",
        "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
    },
    "/completion": {
        "prompt": ["x", 1],
        "logit_bias": [[1, False], ["x", 1]],
        "samplers": ["top_k"],
        "dry_multiplier": 1,
        "dry_sequence_breakers": '["x"]',
        "bad_words": ["x"],
        "n_indent": 1,
        "t_max_predict_ms": 1,
        "response_fields": ["timings/prompt_n"],
        "structured_outputs": {"choice": ["x"]},
    },
    MESSAGES: {
        "system": _TEXT,
        "messages": [
            {"role": "user", "content": "x"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": _TEXT}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "adaptive"},
    },
}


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
        ("max_tokens", -2),
        ("max_completion_tokens", 0),
        ("stream", "yes"),
        ("stream_options", 1),
        ("grammar", ["a"]),
        ("regex", "\ud800"),
        ("guided_choice", "ab"),
        ("stop", 3),
        ("stop", "\ud800"),
        ("stop", ["a"] * 65),
        ("n", 0),
        ("n", 129),
        ("best_of", 2),
        ("logprobs", 21),
        ("frequency_penalty", 3),
        ("logit_bias", {"a": 5}),
        ("logit_bias", {"1": 500}),
        ("stop_token_ids", [999]),
        ("response_format", "json"),
        ("min_tokens", -3),
        ("repeat_penalty", 0),
        ("repeat_last_n", -2),
        ("typ_p", 2),
        ("mirostat_mode", 3),
        ("dry_sequence_breakers", "[1"),
        ("logit_bias", [[1.5, 1]]),
        ("logit_bias", [[1, True]]),
        ("ebnf", "root ::= missing"),
        ("guided_regex", "("),
        ("guided_json", "{"),
        ("json_schema", {"type": "nothing"}),
        ("use_beam_search", True),
        ("adaptive_target", 0.5),
        ("lora", [{"id": 0, "scale": 1}]),
        ("grammar_lazy", True),
        ("truncate_prompt_tokens", 5),
        ("\ud800", 1),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_parameters(refusal, route, name, value):
    error = refusal(route, json.dumps({**VALID[route], name: value}))
    assert (error.param, error.type) == (name, "invalid_request_error")


@pytest.mark.parametrize(
    ("route", "types"),
    [
        (CHAT, ChatParams),
        (COMPLETIONS, CompletionParams),
        (RESPONSES, ResponseCreateParamsBase),
        ("/v1/embeddings", EmbeddingCreateParams),
        (MESSAGES, MessageCreateParamsBase),
    ],
)
def test_every_official_parameter_is_known(http, engine, route, types):
    in_headers = {"user_profile_id", "workspace_id"}
    for name in types.__annotations__.keys() - in_headers:
        given = EVERY[route] | {name: {}}
        engine.busy = "embed" in route  # The scripted engine never finishes an embedding.
        ignored = http.post(route, json=given).headers.get("x-ktrt-ignored-fields")
        assert ignored == (name if name == "web_search_options" else None)


@pytest.mark.parametrize("route", FULL)
def test_no_value_anywhere_is_a_server_error(http, engine, route):
    engine.reply = ""
    assert http.post(route, json=FULL[route]).status_code == 200
    for body in mutations(FULL[route]):
        response = http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400), body


def mutations(value):
    yield from (None, -1, 10**400, "\ud800", "x", [{}], {"type": []})
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: changed} for changed in mutations(child))
    elif isinstance(value, list):
        for i, child in enumerate(value):
            yield from ([*value[:i], changed, *value[i + 1 :]] for changed in mutations(child))


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n"),
        (COMPLETIONS, {"prompt": "x" * 900, "n": 128, "echo": True, "logprobs": 20}, "logprobs"),
        (RESPONSES, {"input": []}, "input"),
        (COMPLETIONS, {"prompt": "x", "stop": ["a", 3]}, "stop[1]"),
        (COMPLETIONS, {"prompt": "x", "grammar": "a", "regex": "b"}, "regex"),
        (COMPLETIONS, {"prompt": "x", "guided_choice": [1]}, "guided_choice[0]"),
        (COMPLETIONS, {"prompt": "x", "suffix": "y"}, "suffix"),
        *(
            (CHAT, VALID[CHAT] | {name.split(".")[0].split("[")[0]: value}, name)
            for name, value in (
                ("tool_choice", "required"),
                ("tool_choice.allowed_tools", {"type": "allowed_tools"}),
                ("top_logprobs", 2),
                ("chat_template_kwargs", {"messages": []}),
                ("chat_template", "{{ 1 }}"),
                ("functions", [_FUNCTION]),
                ("tools", {}),
                ("tools", [{"function": {"name": f"f{i}"}} for i in range(2049)]),
                ("tools", [{"function": _FUNCTION}, {"function": {"name": "f"}}]),
                ("tools[0].type", [{"type": "custom", "custom": {"name": "f"}}]),
                ("tools[0].function", [{"type": "function"}]),
            )
        ),
        *(
            (
                CHAT,
                VALID[CHAT] | {"tools": [{"function": {"name": "f", key: value}}]},
                f"tools[0].function.{key}",
            )
            for key, value in (
                ("name", "f" * 129),
                ("description", "\ud800"),
                ("parameters", "{}"),
                ("parameters", {"type": "array"}),
                ("parameters", {"title": "a" * 2**18}),
            )
        ),
        (RESPONSES, {"input": "x", "max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"input": "x", "previous_response_id": "r"}, "previous_response_id"),
        (RESPONSES, {"input": "x", "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
        ("/v1/embeddings", {"input": ""}, "input"),
        ("/v1/embeddings", {"input": [[999]]}, "input"),
        ("/v1/embeddings", {"input": ["a", "x" * 3000]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/tokenize", {}, "prompt"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_other_routes_name_the_field(refusal, route, body, param):
    assert refusal(route, json.dumps(body)).param == param


def test_a_long_prompt_has_the_code_that_agents_know(refusal):
    error = refusal(RESPONSES, json.dumps({"input": "x" * 3000}))
    assert (error.param, error.code) == ("input", "context_length_exceeded")


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        "",
        [],
        5,
        ["a", 1],
        ["a"] * 129,
        [1.5],
        [True],
        [-1],
        [999],
        [2**70],
        "x" * 3000,
        "\udc00",
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_prompts(refusal, prompt):
    assert refusal(COMPLETIONS, json.dumps({"prompt": prompt})).param in ("prompt", "prompt[0]")


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (None, "messages"),
        ([], "messages"),
        ("Hello", "messages"),
        ([{"role": "user", "content": "x" * 3000}], "messages"),
        (["Hello"], "messages[0]"),
        ([{"role": ["user"], "content": "x"}], "messages[0].role"),
        ([{"role": "tool", "content": "x"}], "messages[0].tool_call_id"),
        ([{"role": "user"}], "messages[0].content"),
        ([{"role": "user", "content": "\ud83d"}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "messages[0].content[0]"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0].function"),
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
        (b'{"prompt": "x", "metadata": {"a": 1e999}}', "metadata.a"),
        (b"[]", "JSON object"),
        (b'{"metadata":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
        (b'{"messages":[' + b"{}," * 200_000 + b"{}]}", "200,000 objects"),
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


def test_a_client_on_the_wrong_route_is_told_the_right_one(http, refusal):
    assert "/openapi.json" in refusal("/v2/chat/completions", b"{}", status=404).message
    assert "/v1/chat/completions" in http.post("/api/chat", json={}).json()["error"]
