"""A real uvicorn on a loopback port, over the scripted engine."""

import threading

import httpx
import openai
import pytest

from ktrt.server.listener import create_server, listen
from server.scripted_engine import PATIENCE, ScriptedEngine, scripted_model


@pytest.fixture(scope="session")
def served_engine():
    return ScriptedEngine()


@pytest.fixture
def engine(served_engine):
    served_engine.reset()
    return served_engine


@pytest.fixture(scope="session")
def port(served_engine):
    server = create_server(scripted_model(served_engine))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join(PATIENCE)


@pytest.fixture(scope="session")
def client(port):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


@pytest.fixture(scope="session")
def http(port):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        yield client
