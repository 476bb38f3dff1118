"""`ktrt serve`'s defaults for requests, by flag and from `--config`."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ktrt.cli
from ktrt.inference.options import ChatDefaults
from server.scripted_engine import DEFAULTS, ScriptedEngine, scripted_model


@pytest.fixture
def start(command, monkeypatch, tmp_path):
    """Runs `ktrt serve` up to the serving, and returns all that it would serve with."""
    seen = SimpleNamespace()

    def loader(**options):
        seen.options = options
        return lambda: scripted_model(ScriptedEngine())

    def serve(model, host, port, access, timeout):
        seen.sampling, seen.defaults = model._pipeline.sampling, model._pipeline.chat_defaults
        seen.access = access

    monkeypatch.setattr(ktrt.cli, "_loader", loader)
    monkeypatch.setattr("ktrt.server.serve", serve)
    monkeypatch.setattr("ktrt.server.log_to_stderr", lambda level: vars(seen).update(level=level))
    monkeypatch.delenv("KTRT_API_KEY", raising=False)

    def run(config, *flags):
        (tmp_path / "serve.yaml").write_text(config)
        seen.outcome = command("ktrt", "serve", "--config", "serve.yaml", "--port=0", *flags)
        return seen

    return run


def test_a_file_stands_for_the_flags_and_they_win(start):
    seen = start(
        """
        model: ~/pack
        max_model_len: 4096
        api-key: 0123
        speculative: off
        mlock: true
        skip-checks: false
        threads:
        cors-origin: https://a.example
        allowed-host: [a, b]
        log-level: WARNING
        temp: 0.1
        top-k: 5
        repeat-penalty: 1.1
        max-tokens: 99
        reasoning-budget: 7
        chat-template-kwargs:
          enable_thinking: false
        """,
        "--top-k=6",
    )
    assert (seen.outcome.status, seen.level) == (0, "warning")
    expected = {"model": os.path.expanduser("~/pack"), "max_model_len": 4096, "speculative": "off"}
    expected |= {"mlock": True, "skip_checks": False, "threads": None}
    assert {name: seen.options[name] for name in expected} == expected
    access = seen.access
    assert (access.api_key, access.allowed_hosts) == ("0123", ("a", "b"))
    assert access.cors_origins == ("https://a.example",)
    penalty = {"repetition_penalty": 1.1, "penalty_last_n": 64}
    assert seen.sampling == replace(
        DEFAULTS, temperature=0.1, top_k=6, max_new_tokens=99, **penalty
    )
    assert seen.defaults == ChatDefaults({"enable_thinking": False}, 7)


def test_json_is_a_file_too_and_an_empty_one_sets_nothing(start):
    seen = start(json.dumps({"model": "a", "min-p": 0.5}), "b", '--chat-template-kwargs={"x": 1}')
    assert (seen.options["model"], seen.sampling.min_p) == ("b", 0.5)
    assert seen.defaults.variables == {"x": 1}
    seen = start("# Nothing yet.\n", "b")
    assert (seen.sampling, seen.defaults, seen.level) == (DEFAULTS, ChatDefaults(), "info")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max-model-length: 1", "Did you mean max-model-len?"),
        ("port: many", "serve.yaml has a bad port"),
        ("port: [1]", "a single value"),
        ("host: {a: 1}", "a single value"),
        ("prefix-cache-size: much", "is not a size"),
        ("api-key: secret: x", "not valid YAML, at line 1"),
        ("api-key:", "--api-key must be"),
        ("port = 1", "must be YAML"),
        ("- port", "must be YAML"),
        ("port: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("config: other.yaml", "unknown key"),
        ("top-p: 2", "--top-p must be from 0 to 1"),
        ("temperature: nan", "--temperature must be"),
        ("repeat-penalty: 0", "--repeat-penalty must be"),
        ("chat-template-kwargs: '[1]'", "a JSON object"),
        ("chat-template-kwargs: {messages: 1}", "--chat-template-kwargs cannot set messages"),
    ],
)
def test_a_bad_file_names_the_cause(start, config, words):
    outcome = start(config, "pack").outcome
    assert outcome.status == 2
    assert words in outcome.err
    assert "secret" not in outcome.err


def test_a_missing_file(refused):
    refused(["ktrt", "serve", "pack", "--config", "nowhere.yaml"], "nowhere.yaml")
