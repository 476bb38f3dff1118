"""Starting and stopping the server."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from ktformats.errors import InputError
from ktrt.server import Access, serve
from ktrt.server.listener import announcement
from server.scripted_engine import NAME, PATIENCE, ScriptedEngine, scripted_model, wait_until
from server.serving_thread import connect

# A line on stdin ends the reply under way, or the engine.
SERVE = """
import os, sys, threading, click
from ktrt.console import run_command
from ktrt.engine.request import Failure, Token
from ktrt.server import serve
from ktrt.server.protocols.choices import ChoiceReply
from server.scripted_engine import ScriptedEngine, scripted_model

engine = ScriptedEngine()
engine.stall = True

def obey():
    if os.read(0, 99) == b"die\\n":  # input() holds a lock that Python needs to exit.
        engine.alive, engine.failure = False, "The GPU is gone."
    engine.requests[0].on_event(Failure(engine.failure) if engine.failure else Token(0, "length"))

threading.Thread(target=obey, daemon=True).start()
timeout = float(sys.argv[1])
if timeout < 1:  # A thread that never ends, and more text than a client's buffers hold.
    threading.Thread(target=threading.Event().wait).start()
    ChoiceReply.opening = lambda reply: ":" * 2**24 * (len(reply.generations) - 1)
model = scripted_model(engine)
main = click.command()(lambda: serve(model, "127.0.0.1", 0, shutdown_timeout=timeout))
run_command(main, "ktrt", [])
"""

STOP_WHEN_READY = """
import signal, sys
from ktrt.server import listener
from server.scripted_engine import ScriptedEngine, scripted_model

number = int(sys.argv[1])
signal.signal(number, signal.SIG_IGN)  # As a shell leaves SIGINT for a job in the background.
listener.notice = lambda _: signal.raise_signal(number)
listener.serve(scripted_model(ScriptedEngine()), "127.0.0.1", 0)
assert signal.getsignal(number) == signal.SIG_IGN
"""


@pytest.fixture
def streaming(request):
    """A server's process, its port, and the lines of a reply that it has begun."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SERVE, getattr(request, "param", "60")]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as process:
        try:
            ready = process.stderr.readline()
            assert ready.startswith(f"Serving {NAME} at http://127.0.0.1:")
            url = httpx.URL(f"{ready.split()[-1]}/completions")
            body = {"prompt": "private", "max_tokens": 99, "stream": True}
            with httpx.stream("POST", url, json=body, trust_env=False, timeout=PATIENCE) as reply:
                yield process, url.port, reply.iter_lines()
        finally:
            process.kill()


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drains_and_nothing_is_logged(streaming, number):
    process, port, lines = streaming
    process.send_signal(number)
    wait_until(lambda: refuses_connections(port))
    assert process.communicate("finish\n", PATIENCE) == ("", "")
    assert process.returncode == 0
    assert '"finish_reason":"length"' in "".join(lines)


def test_a_second_interrupt_cuts_the_reply_short_with_no_traceback(streaming):
    process, port, lines = streaming
    process.send_signal(signal.SIGINT)
    wait_until(lambda: refuses_connections(port))
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 0
    [logged] = process.stderr.readlines()
    assert "cause='The server is shutting down." in logged
    assert "shutting down" in "".join(lines)


@pytest.mark.parametrize("streaming", ["0.2"], indirect=True)
def test_the_shutdown_ends_whatever_clients_and_threads_do(streaming):
    process, port, lines = streaming
    route, body = "/v1/completions", {"prompt": "x", "max_tokens": 99}
    with (
        connect(port, route, body) as whole,
        connect(port, route, body, missing=1) as unfinished,
        connect(port, route, body | {"n": 2, "stream": True}) as stalled,
    ):
        assert stalled.recv(12) == b"HTTP/1.1 200"
        process.terminate()
        assert process.wait(PATIENCE) == 0
        assert whole.recv(12) == unfinished.recv(12) == b"HTTP/1.1 503"
    assert "shutting down" in "".join(lines)
    notice, *logged = process.stderr.readlines()
    assert notice == "The shutdown timeout has passed. Requests cut short: 4.\n"
    assert [line.startswith("#") for line in logged] == [True] * 4


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_the_ready_line_stops_the_server(number):
    command = [sys.executable, "-c", STOP_WHEN_READY, str(number.value)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_process_fails_with_its_engine(streaming):
    process, _, lines = streaming
    logged, last = process.communicate("die\n", PATIENCE)[1].splitlines()
    assert logged.endswith("cause='The GPU is gone.'")
    assert last == "ktrt: The GPU is gone."
    assert process.returncode == 1
    assert "The GPU is gone." in "".join(lines)


def test_a_port_in_use(port):
    with pytest.raises(InputError, match=f"port {port}.*--port"):
        serve(scripted_model(ScriptedEngine()), "127.0.0.1", port)


@pytest.mark.parametrize(
    ("host", "number", "fix"), [("not..a..name", 0, "--host"), ("127.0.0.1", 70000, "--port")]
)
def test_a_bad_address(host, number, fix):
    with pytest.raises(InputError, match=fix):
        serve(scripted_model(ScriptedEngine()), host, number)


def test_only_an_exposed_address_is_warned_about():
    assert announcement("m", "::1", 80) == "Serving m at http://[::1]:80/v1"
    assert announcement("m", "0.0.0.0", 80).startswith("Warning: 0.0.0.0")
    assert announcement("m", "0.0.0.0", 80, Access("key")).startswith("Serving")
