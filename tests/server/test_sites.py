"""No web page can use a server that has no key, and the user's own programs can."""

import pytest

from ktrt.server import Access, create_app
from server.scripted_engine import ScriptedEngine, scripted_model
from server.serving_thread import http_client, served

ROUTE, BODY = "/v1/completions", b'{"prompt": "x"}'
SITE = "https://chat.example"


@pytest.fixture(scope="module")
def model():
    return scripted_model(ScriptedEngine())


def post(http, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return http.post(ROUTE, content=BODY, headers=named)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": SITE, "content_type": "text/plain"},
        {"origin": "null"},
        {"origin": "file://"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://localhost:1", "sec_fetch_site": "same-site"},
        {"origin": "https://app.example/app://x"},
        {"origin": "chrome-extension://abc", "sec_fetch_site": "none"},
        {"sec_fetch_site": "cross-site"},
        {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"},
    ],
    ids=str,
)
def test_pages_of_other_sites(http, engine, headers):
    response = post(http, **headers)
    assert (response.status_code, engine.requests) == (403, [])
    assert "--cors-origin" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"content_type": "application/x-www-form-urlencoded"},  # curl -d
        {"host": "192.168.1.5:80", "origin": "http://192.168.1.5:80"},
        {"origin": SITE, "sec_fetch_site": "same-origin"},  # Our page, behind a proxy.
        {"origin": "app://obsidian.md", "sec_fetch_site": "cross-site"},
        {"origin": "vscode-webview://1a2b"},
        *({"host": host} for host in ("LOCALHOST.", "a.localhost:1", "[::1]:80", "0.0.0.0")),
        {"host": "host.docker.internal:30000"},
    ],
    ids=str,
)
def test_the_users_own_programs(http, engine, headers):
    assert post(http, **headers).status_code == 200


def test_a_link_to_the_page_works_and_embedding_does_not(http):
    def get(destination):
        headers = {"sec-fetch-site": "cross-site", "sec-fetch-dest": destination}
        return http.get("/", headers=headers).status_code

    assert [get(each) for each in ("document", "iframe", "script")] == [200, 403, 403]


def test_a_foreign_name_is_refused_on_every_route(model, http):
    rebound = {"host": "rebound.example:30000", "sec-fetch-site": "same-origin"}
    for route in create_app(model).routes:
        response = http.request(min(route.methods), route.path, headers=rebound)
        assert response.status_code == 403
        assert "--allowed-host rebound.example," in response.text


@pytest.mark.parametrize(
    "host", ["localhost.example", "127.0.0.1.example", "alocalhost", "a.local", "a:b@[::1]", ""]
)
def test_names_that_look_like_ours(http, host):
    assert post(http, host=host).status_code == 403


@pytest.mark.parametrize(
    ("access", "admitted", "refused"),
    [
        (Access(allowed_hosts=("LLM.example",)), {"host": "llm.example:8"}, {"host": "a.example"}),
        (Access(allowed_hosts=("*",)), {"host": "a.example"}, {"origin": SITE}),
        (Access(cors_origins=(SITE,)), {"origin": SITE}, {"origin": f"{SITE}:8"}),
        (Access(cors_origins=("*",)), {"origin": "null"}, {"host": "a.example"}),
        (Access(exposed=True), {"host": "container_1:30000"}, {"host": "a.example"}),
        (Access("key"), {"host": "a.example", "x_api_key": "key"}, {"origin": SITE}),
    ],
)
def test_each_flag_admits_what_it_names(model, access, admitted, refused):
    with served(model, access) as port, http_client(port) as http:
        assert post(http, **admitted).status_code == 200
        assert post(http, **refused).status_code == (401 if access.api_key else 403)
