"""Other servers' names for sampling and reasoning."""

from dataclasses import replace

import pytest

from ktrt.inference.options import ChatDefaults
from server.scripted_engine import (
    BYTES,
    DEFAULTS,
    GENERATING,
    HELLO,
    REPLY,
    ScriptedEngine,
    scripted_model,
)
from server.serving_thread import http_client, served

pytestmark = pytest.mark.usefixtures("engine")

CHAT = "/v1/chat/completions"
CHATS = [route for route in GENERATING if route != "/v1/completions"]
A, B, SPACE = BYTES.encode("ab ").ids
OFF = "[assistant]<think></think>"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_last_n": 64}),
        (
            {"repeat_penalty": 2, "repeat_last_n": 9},
            {"repetition_penalty": 2, "penalty_last_n": 9},
        ),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"typ_p": 0.9, "top_k": 40.0}, {"typical_p": 0.9, "top_k": 40}),
        ({"mirostat_mode": 2, "min_tokens": 3}, {"mirostat": 2, "min_new_tokens": 3}),
        ({"seed": -1}, {}),
        ({"xtc_probability": 0.5, "top_n_sigma": 1}, {"xtc_probability": 0.5, "top_n_sigma": 1}),
        (
            {"dry_multiplier": 0.8, "dry_sequence_breakers": '["a", "\\n"]'},
            {"dry_multiplier": 0.8, "dry_sequence_breakers": ["a", "\n"]},
        ),
        (
            {"logit_bias": [[A, False], ["bb", 2], [1, -999]]},
            {"logit_bias": {A: -100, B: 4, 1: -100}},
        ),
        ({"bad_words": ["ab"]}, {"bad_words_ids": [[A, B]]}),
        ({"samplers": "ekt"}, {"samplers": ["penalties", "top_k", "temperature"]}),
        (
            {"samplers": ["temp", "min-p"], "presence_penalty": 1, "dry_multiplier": 1},
            {"samplers": ["temperature", "min_p"]},
        ),
        ({"grammar": "", "lora": [], "use_beam_search": False, "adaptive_target": -0.01}, {}),
    ],
    ids=lambda value: ",".join(value),
)
def test_sampling_on_each_route(http, engine, given, expected):
    for route, body in GENERATING.items():
        response = http.post(route, json=body | given)
        assert "x-ktrt-ignored-fields" not in response.headers
        request = engine.requests.pop()
        assert (request.sampling, request.constraint) == (replace(DEFAULTS, **expected), None)
        assert bool(request.dry_breakers) == ("dry_multiplier" in expected)


def test_an_unknown_sampler_is_named(http):
    response = http.post(CHAT, json={"messages": HELLO, "samplers": ["top_k", "top_z"]})
    assert response.headers["x-ktrt-ignored-fields"] == "samplers.top_z"


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"stop": "!", "include_stop_str_in_output": True}, "Hi, 世界🙂!"),
        ({"stop": "!", "no_stop_trim": True}, "Hi, 世界🙂!"),
        ({"ignore_eos": True, "max_tokens": 21, "skip_special_tokens": False}, f"{REPLY}<eos>"),
        ({"n_predict": 0}, ""),
    ],
)
def test_what_a_reply_shows(http, given, text):
    choice = http.post(CHAT, json={"messages": HELLO} | given).json()["choices"][0]
    assert choice["message"]["content"] == text


@pytest.mark.parametrize(
    "given",
    [
        {"enable_thinking": False},
        {"thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "off"},
        {"thinking_budget_tokens": 0},
    ],
    ids=str,
)
def test_reasoning_is_turned_off(http, engine, given):
    for route in CHATS:
        http.post(route, json=GENERATING[route] | given)
        assert engine.last_prompt.endswith(OFF)
    http.post(CHAT, json={"messages": HELLO, "chat_template_kwargs": {"always_thinks": 1}} | given)
    assert engine.last_prompt.endswith("<think>\n</think>\n\n")


@pytest.mark.parametrize(
    "given",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning": {"max_tokens": 7}},
        {"thinking_token_budget": 7},
        {"reasoning_budget": 7},
    ],
    ids=str,
)
def test_a_budget(http, engine, given):
    for route in CHATS:
        http.post(route, json=GENERATING[route] | given)
        assert engine.last_prompt.endswith("[assistant]")
        assert engine.requests[-1].constraint.budget == 7


@pytest.mark.parametrize(
    ("given", "content", "reasoning"),
    [
        ({"reasoning_format": "auto"}, "Yes", "Hm"),
        ({"reasoning_format": "none"}, "<think>Hm</think>Yes", None),
        ({"separate_reasoning": False}, "<think>Hm</think>Yes", None),
        ({"reasoning_format": "deepseek-legacy"}, "<think>Hm</think>Yes", "Hm"),
        ({"include_reasoning": False}, "Yes", None),
        ({"reasoning": {"exclude": True}}, "Yes", None),
    ],
)
def test_where_reasoning_goes(http, engine, given, content, reasoning):
    engine.reply = "<think>Hm</think>Yes"
    message = http.post(CHAT, json={"messages": HELLO} | given).json()["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


@pytest.mark.parametrize("switch", [False, True])
def test_a_request_overrides_the_operators_defaults(switch):
    template = "{{ enable_thinking }} {{ tone }}<think></think>."
    model = scripted_model(engine := ScriptedEngine(), template)
    model._pipeline.chat_defaults = ChatDefaults({"thinking": switch, "tone": "dry"}, 5)
    with served(model) as port, http_client(port) as http:
        for route in CHATS:
            for given, prompt, budget in (
                ({}, f"{switch} dry", 5),
                ({"enable_thinking": not switch}, f"{not switch} dry", 5),
                ({"chat_template_kwargs": {"enable_thinking": not switch}}, f"{not switch} dry", 5),
                ({"chat_template_kwargs": {"tone": "warm"}}, f"{switch} warm", 5),
                ({"reasoning_budget": -1}, f"{switch} dry", None),
            ):
                http.post(route, json=GENERATING[route] | given)
                assert engine.last_prompt.startswith(prompt)
                assert getattr(engine.requests[-1].constraint, "budget", None) == budget
