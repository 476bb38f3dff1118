"""What the operator sees of each request: the log, `timings` and the metrics."""

import json
import logging
import re
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ktrt.server import Access
from server.scripted_engine import (
    GENERATING,
    HELLO,
    PATIENCE,
    PREFILL_SECONDS,
    REPLY,
    TOKEN_SECONDS,
    ScriptedEngine,
    scripted_model,
    wait_until,
)
from server.serving_thread import connect, http_client, served

CHAT = "/v1/chat/completions"
NEW = len(REPLY.encode()) + 1
SINGLE = {route: body | {"n": 1} for route, body in GENERATING.items()}
SINGLE["/v1/completions"] = SINGLE["/completion"] = {"prompt": "Hello, you", "max_tokens": 99}

FLOOD = """
import logging
from ktrt.server.log import log_to_stderr

log_to_stderr("info")
for number in range(20_000):
    logging.getLogger("ktrt").info("Line %d %s", number, "x" * 100)
print("Done")
"""


@pytest.fixture
def logged(caplog, engine):
    """Waits for so many requests' lines, which follow their replies, and returns them."""
    caplog.set_level(logging.DEBUG, "ktrt")

    def lines(count=1, holding="status="):
        def found():
            return [(r.levelname, r.message) for r in caplog.records if holding in r.message]

        wait_until(lambda: len(found()) >= count)
        return found()

    return lines


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", SINGLE)
def test_a_request_has_one_line_and_its_timings(http, engine, logged, route, stream):
    engine.cached_tokens = 4
    text = http.post(route, json=SINGLE[route] | {"stream": stream}).text
    prompt = len(engine.requests[0].prompt)
    rate = (prompt - 4) / PREFILL_SECONDS
    [(level, line)] = logged(holding="finish=stop")
    assert level == "INFO"
    assert f"POST {route} status=200" in line
    assert f"prompt={prompt} cached=4 new={NEW} prefill={rate:.1f} tok/s decode=10.0 tok/s" in line
    assert not re.search("Hello|Bye", line)
    timings = json.loads(re.findall(r'"timings":(\{.*?\})', text)[-1])
    assert timings == pytest.approx(
        {
            "cache_n": 4,
            "prompt_n": prompt - 4,
            "prompt_ms": PREFILL_SECONDS * 1000,
            "prompt_per_token_ms": 1000 / rate,
            "prompt_per_second": rate,
            "predicted_n": NEW,
            "predicted_ms": (NEW - 1) * TOKEN_SECONDS * 1000,
            "predicted_per_token_ms": TOKEN_SECONDS * 1000,
            "predicted_per_second": 1 / TOKEN_SECONDS,
        }
    )


def test_timings_for_each_token(client, engine):
    asked = {"extra_body": {"timings_per_token": True}, "stream": True, "max_tokens": 2}
    chunks = client.chat.completions.create(model="any", messages=HELLO, **asked)
    assert [chunk.timings["predicted_n"] for chunk in chunks] == [0, 1, 2, 2]


def test_the_metrics_add_up_both_times():
    model = scripted_model(ScriptedEngine())
    with served(model) as port, http_client(port) as http:
        for _ in range(2):
            http.post(CHAT, json={"messages": HELLO})
        families = text_string_to_metric_families(http.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["ktrt_prefill_seconds_sum"] == pytest.approx(2 * PREFILL_SECONDS)
    assert samples["ktrt_decode_seconds_sum"] == pytest.approx(2 * (NEW - 1) * TOKEN_SECONDS)


def test_refusals_have_their_cause_and_no_text(logged, caplog):
    model = scripted_model(ScriptedEngine(), "{{ raise_exception(messages[0].content) }}")
    secret = [{"role": "user", "content": "secret"}]
    with served(model, Access("right")) as port, http_client(port) as http:
        http.post(f"{CHAT}?key=secret", json={}, headers={"x-api-key": "secret"})
        http.headers["x-api-key"] = "right"
        assert "secret" in http.post(CHAT, json={"messages": secret}).text
        assert "secret" in http.post("/completion", json={"prompt": "x", "grammar": "secret"}).text
        http.post(CHAT, json={"messages": secret, "temperature": "secret"})
        http.get("/a%0Aforged%1B")
        lines = logged(5, "cause=")
    assert {level for level, _ in lines} == {"WARNING"}
    causes = "key is missing", "template rejected", "grammar cannot", "temperature", "Not Found"
    for (_, line), cause in zip(lines, causes, strict=True):
        assert cause in line.partition("cause=")[2]
        assert line.isprintable()
        assert "secret" not in line


def test_a_stream_that_fails_or_is_left(http, port, engine, logged):
    engine.fault = "Layer 3 gave NaN."
    http.post(CHAT, json={"messages": HELLO, "stream": True})
    [(level, line)] = logged(holding="cause=")
    assert (level, line.endswith("cause='Layer 3 gave NaN.'")) == ("ERROR", True)
    engine.reset()
    engine.stall = True
    with connect(port, CHAT, {"messages": HELLO, "stream": True}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert logged(2, "finish=unfinished")[1][0] == "INFO"


def test_an_unknown_field_is_logged_once_and_a_poll_only_for_debugging(http, logged):
    for names in ["only_here"], ["only_here", "nowhere_else"], ["nowhere_else"]:
        http.post(CHAT, json={"messages": HELLO} | dict.fromkeys(names, "secret"))
    http.get("/health")
    assert logged(holding="/health")[0][0] == "DEBUG"
    told = [line.rpartition(": ")[2] for _, line in logged(2, "ignored")]
    assert told == ["only_here", "nowhere_else"]


def test_a_pipe_that_nobody_reads_stops_nothing():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD], text=True, **pipes) as process:
        assert process.wait(3 * PATIENCE) == 0
        assert process.stdout.read() == "Done\n"
        assert re.fullmatch(r"[-\d]{10} [:\d]{8} INFO Line 0 x+\n", process.stderr.readline())
