"""The OpenAPI document, beside the routes. scripts/check_clients.py runs schemathesis on it."""

import jsonschema
import pytest

from ktrt.server import create_app
from server.scripted_engine import GENERATING, HELLO, ScriptedEngine, scripted_model
from server.test_refusals import FULL

BODIES = GENERATING | FULL
BODIES |= {
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"content": "é", "with_pieces": True},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": HELLO},
}


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def fits(document, described, value):
    schema = described["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(document | schema).is_valid(value)


def test_each_route_that_takes_a_body_is_described(document):
    routes = create_app(scripted_model(ScriptedEngine())).routes
    described = {path for path, methods in document["paths"].items() if "post" in methods}
    assert described == {route.path for route in routes if "POST" in route.methods}


@pytest.mark.parametrize("route", BODIES)
def test_requests_answers_and_refusals_fit(document, http, engine, route):
    operation = document["paths"][route]["post"]
    body = BODIES[route] | {"unknown": 1, "stream": None}
    assert fits(document, operation["requestBody"], body)
    assert fits(document, operation["responses"]["200"], http.post(route, json=body).json())
    body["model"] = 1
    assert not fits(document, operation["requestBody"], body)
    assert fits(document, operation["responses"]["4XX"], http.post(route, json=body).json())


@pytest.mark.parametrize("route", ["/health", "/props", "/v1/models", "/v1/models/{name}"])
def test_what_is_got_fits(document, http, engine, route):
    described = document["paths"][route]["get"]["responses"]["200"]
    assert fits(document, described, http.get(route).json())


@pytest.mark.parametrize(
    "given",
    [
        {"logprobs": False},
        {"logprobs": True},
        {"logprobs": 21},
        {"best_of": 1},
        {"best_of": 2},
        {"prompt": None},
        {"prompt": [1.5]},
        {"top_k": 4.0},
        {"stop": [1]},
        {"stream_options": {"include_usage": None}},
    ],
    ids=str,
)
def test_the_document_admits_what_the_route_does(document, http, engine, given):
    body, route = {"prompt": "x"} | given, "/v1/completions"
    admitted = fits(document, document["paths"][route]["post"]["requestBody"], body)
    assert admitted == (http.post(route, json=body).status_code == 200)
