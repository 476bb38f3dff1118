"""What coding agents send. scripts/check_clients.py drives the agents themselves."""

import json
from pathlib import Path

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from server.scripted_engine import (
    CITY,
    CONTEXT,
    GENERATING,
    HELLO,
    NAME,
    ScriptedEngine,
    scripted_model,
)
from server.serving_thread import http_client, served

pytestmark = pytest.mark.usefixtures("engine")

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
IGNORED = "x-ktrt-ignored-fields"
REFUSED = Path(__file__).parents[3] / "shared" / "data" / "refused-requests.jsonl"
LEFT_OUT = "[Left out: an image, which this model cannot read.]"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = '*** Begin Patch\n+"é" \\\n*** End Patch\n'
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
}


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat(http, route, messages, **others):
    return http.post(route, json={"input" if route == RESPONSES else "messages": messages} | others)


def after_a_call(route, *parts):
    """A question, a call, and a result that holds the parts."""
    if route == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
        return [*HELLO, call, {"role": "tool", "tool_call_id": "1", "content": parts}]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
        return [*HELLO, call, {"type": "function_call_output", "call_id": "1", "output": parts}]
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": parts}
    return [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    """The output's items, checked against OpenAI's types."""

    def create(**parameters):
        if request.param == "whole":
            response = client.responses.create(model="any", **parameters).to_dict()
            return Response.model_validate(response).to_dict()["output"]
        stream = client.responses.create(model="any", stream=True, **parameters)
        events = [TypeAdapter(ResponseStreamEvent).validate_python(e.to_dict()) for e in stream]
        return [e.item.to_dict() for e in events if e.type == "response.output_item.done"]

    return create


@pytest.mark.skipif(not REFUSED.exists(), reason="needs ../shared/data")
def test_each_request_that_was_once_refused():
    model = scripted_model(ScriptedEngine(fills=True))
    with served(model) as port, http_client(port) as http:
        for case in map(json.loads, REFUSED.read_text().splitlines()):
            response = http.request(*case["route"].split(), json=case["body"])
            assert response.status_code == 200, (case, response.text)


@pytest.mark.parametrize("route", GENERATING)
def test_any_model_name_gets_the_real_one(http, route):
    assert http.post(route, json=GENERATING[route] | {"model": "gpt"}).json()["model"] == NAME


@pytest.mark.parametrize("limit", [-1, 10**12])
@pytest.mark.parametrize("name", ["max_tokens", "max_output_tokens", "n_predict"])
@pytest.mark.parametrize("route", GENERATING)
def test_too_many_tokens_means_what_fits(http, engine, route, name, limit):
    assert http.post(route, json=GENERATING[route] | {name: limit}).status_code == 200
    assert {len(each.prompt) + each.max_tokens for each in engine.requests} == {CONTEXT}


@pytest.mark.parametrize("route", GENERATING)
def test_any_base_url(http, route):
    for path in route.removeprefix("/v1"), f"/v1{route}", f"/v1/{route[3:]}/":
        assert http.post(path, json=GENERATING[route]).status_code == 200
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert http.get("/v1/health").status_code == http.head("/api/hello").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_unknown_fields_are_named_and_change_nothing(http, engine, route, stream):
    body = GENERATING[route] | {"stream": stream, "user": "u", "seed": 1}
    assert IGNORED not in http.post(route, json=body).headers
    plain = engine.requests[-1]
    response = http.post(route, json=body | {"new": 1, "é\r\n,": [], "unset": None, "": 1})
    assert response.headers[IGNORED] == 'new, %C3%A9%0D%0A%2C, ""'
    assert (engine.requests[-1].prompt, engine.requests[-1].sampling) == (
        plain.prompt,
        plain.sampling,
    )


def test_nested_and_countless_unknown_fields(http):
    response = chat(http, CHAT, [HELLO[0] | {"mood": 1}] * 2, stream_options={"new": 1})
    assert set(response.headers[IGNORED].split(", ")) == {"messages.mood", "stream_options.new"}
    named = chat(http, CHAT, HELLO, **{f"{i}" * 99: 0 for i in range(999)}).headers[IGNORED]
    assert len(named) < 2048
    assert named.endswith(", ...")


@pytest.mark.parametrize(
    ("route", "kind"),
    [(CHAT, "web_search"), (RESPONSES, "web_search"), (MESSAGES, "web_search_20250305")],
)
def test_hosted_tools_are_left_out(http, engine, route, kind):
    response = chat(http, route, HELLO, tools=[{"type": kind, "name": "web_search"}])
    assert response.headers[IGNORED] == f"tools.{kind}"
    assert engine.last_prompt.startswith("[user]Hello")


def test_the_traces_of_hosted_tools_are_left_out(http, engine):
    blocks = [{"type": "server_tool_use"}, {"type": "text", "text": "Found"}]
    chat(http, MESSAGES, [*HELLO, {"role": "assistant", "content": blocks}, *HELLO])
    said = {"role": "assistant", "content": "Found"}
    chat(http, RESPONSES, [*HELLO, {"type": "web_search_call"}, said, *HELLO])
    prompts = {engine.tokenizer.decode(request.prompt)[:38] for request in engine.requests}
    assert prompts == {"[user]Hello[assistant]Found[user]Hello"}


@pytest.mark.parametrize("route", IMAGES)
def test_a_text_model_is_told_of_an_image_in_a_result(http, engine, route):
    chat(http, route, after_a_call(route, IMAGES[route]))
    assert f"[tool]{LEFT_OUT}[assistant]" in engine.last_prompt
    passed_on = {"role": "user", "content": [IMAGES[route]]}
    chat(http, route, [*after_a_call(route), passed_on])
    assert f"[tool][user]{LEFT_OUT}[assistant]" in engine.last_prompt


@pytest.mark.parametrize("between", [[], [{"role": "assistant", "content": "No"}]])
@pytest.mark.parametrize("route", IMAGES)
def test_an_image_is_refused_only_in_the_question(http, engine, route, between):
    shown = {"role": "user", "content": [IMAGES[route]]}
    reminder = {"role": "system", "content": "Go"}
    assert "reads only text" in chat(http, route, [*HELLO, *between, shown, reminder]).text
    assert chat(http, route, [shown, *between, *HELLO]).status_code == 200
    assert engine.last_prompt.startswith(f"[user]{LEFT_OUT}")


def test_documents(http, engine):
    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    text = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Rain"}}
    chat(http, MESSAGES, after_a_call(MESSAGES, pdf, text))
    assert (
        "[tool][Left out: a file, which this model cannot read.]\nNote\nRain" in engine.last_prompt
    )
    assert chat(http, MESSAGES, [{"role": "user", "content": [pdf]}]).status_code == 400


def test_a_tool_reference_declares_its_tool_and_keeps_the_prefix(claude, engine):
    search = {"name": "f", "input_schema": {"type": "object"}}
    found = {"name": "weather", "input_schema": CITY, "defer_loading": True}
    claude.messages.create(model="any", max_tokens=1, messages=HELLO, tools=[search])
    first = engine.last_prompt.removesuffix("<think></think>")
    engine.reply = calling("weather", city="Oslo")
    messages = after_a_call(MESSAGES, {"type": "tool_reference", "tool_name": "weather"})
    [call] = claude.messages.create(
        model="any", max_tokens=99, messages=messages, tools=[found, search]
    ).content
    assert engine.last_prompt.startswith(first)
    assert json.dumps({"name": "weather", "parameters": CITY}) in engine.last_prompt
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})


def test_deferred_tools_are_listed_when_only_a_hosted_search_could_find_them(http, engine):
    deferred = {"name": "weather", "input_schema": CITY, "defer_loading": True}
    other = {"name": "f", "input_schema": {}}
    chat(http, MESSAGES, HELLO, tools=[{"type": "tool_search_tool_bm25"}, other, deferred])
    assert "weather" in engine.last_prompt
    tools = [{"type": "tool_search"}, WEATHER | {"name": "f"}, WEATHER | {"defer_loading": True}]
    chat(http, RESPONSES, HELLO, tools=tools)
    assert "weather" in engine.last_prompt
    assert "tool_search" not in engine.last_prompt


@pytest.mark.parametrize("spelling", ["sky.weather", "weather", "functions.sky.weather"])
def test_a_namespaced_call_goes_round(respond, engine, spelling):
    tools = [{"type": "namespace", "name": "sky", "description": "Above", "tools": [WEATHER]}]
    engine.reply = calling(spelling, city="Oslo")
    [call] = respond(input=HELLO, tools=tools)
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    assert json.loads(call["arguments"]) == {"city": "Oslo"}
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": text}
        for text in ("Sun", "Wind")
    ]
    respond(input=[*HELLO, call, *results], tools=tools)
    assert '"name": "sky.weather", "description": "sky: Above' in engine.last_prompt
    assert engine.last_prompt.endswith(
        '<tool_call>sky.weather{"city": "Oslo"}</tool_call>[tool]Sun\nWind[assistant]'
    )


def test_a_custom_call_from_additional_tools_goes_round(respond, engine):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    custom = {"type": "custom", "name": "apply_patch", "format": grammar}
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": [custom]}]
    start = [{"type": "additional_tools", "role": "developer", "tools": tools}, *HELLO]
    engine.reply = calling("apply_patch", input=PATCH)
    [call] = respond(input=start)
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert "start: hunk+" in engine.last_prompt.partition("[user]")[0]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    respond(input=[*start, call, result])
    arguments = json.dumps({"input": PATCH}, ensure_ascii=False)
    assert f"<tool_call>apply_patch{arguments}</tool_call>[tool]Done" in engine.last_prompt


def test_tools_that_come_later_keep_the_prefix(respond, engine):
    tools = [{"type": "tool_search", "execution": "client", "parameters": CITY}]
    engine.reply = calling("tool_search", city="Oslo")
    [search] = respond(input=HELLO, tools=tools)
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Oslo"})
    first = engine.last_prompt
    sky = {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [sky]}
    added = {"type": "additional_tools", "tools": [{"type": "custom", "name": "exec"}]}
    engine.reply = calling("sky.weather", city="Oslo") + calling("exec", code="1")
    calls = respond(input=[*HELLO, search, found, added], tools=tools)
    assert [call["type"] for call in calls] == ["function_call", "custom_tool_call"]
    assert (calls[0]["namespace"], calls[1]["input"]) == ("sky", "1")
    later = engine.last_prompt.removeprefix(first)
    assert later.startswith("<tool_call>")
    assert '"name": "sky.weather"' in later
    assert '"name": "exec"' in later


@pytest.mark.parametrize(
    ("verbosity", "added"),
    [("low", "\n\nKeep your replies brief."), ("medium", ""), ("high", "\n\nMake your")],
)
def test_verbosity(http, engine, verbosity, added):
    chat(http, RESPONSES, HELLO, instructions="Code.", text={"verbosity": verbosity})
    assert engine.last_prompt.startswith(f"[system]Code.{added or '[user]'}")


def test_a_full_context_is_told_in_the_words_that_agents_know(http):
    message = chat(http, CHAT, [{"role": "user", "content": "x" * CONTEXT}]).json()["error"]
    assert f"prompt is too long: {CONTEXT + 17} tokens > {CONTEXT - 1}" in message["message"]
    assert "This model's maximum context length is" in message["message"]
