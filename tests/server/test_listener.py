"""Starting and stopping the server."""

import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from ktformats.errors import InputError
from ktrt.server import serve
from ktrt.server.listener import announcement
from server.scripted_engine import NAME, PATIENCE, ScriptedEngine, scripted_model

SERVE = """
from ktrt.server import serve
from server.scripted_engine import ScriptedEngine, scripted_model
serve(scripted_model(ScriptedEngine()), "127.0.0.1", 0)
"""


def test_serve_prints_one_line_and_stops_on_interrupt():
    with subprocess.Popen(
        [sys.executable, "-c", SERVE],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            ready = process.stderr.readline()
            assert ready.startswith(f"Serving {NAME} at http://127.0.0.1:")
            url = f"{ready.split()[-1]}/completions"
            assert httpx.post(url, json={"prompt": "private"}, trust_env=False).is_success
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE) == ("", "")
            assert process.returncode == 0
        finally:
            process.kill()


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
