"""llama.cpp's own routes, and fill-in-the-middle."""

import json

import pytest
import tokenizers

from chat import sample_tokenizers as samples
from ktrt.chat import Tokenizer
from ktrt.chat.infill import Infill
from ktrt.inference.lines import LineLimits
from ktrt.inference.prompts import PromptBuilder
from real_models import GRANITE
from server.scripted_engine import (
    BYTES,
    CONTEXT,
    FILL_TOKENS,
    HELLO,
    NAME,
    REPLY,
    TEMPLATE,
    ScriptedEngine,
    scripted_model,
)
from server.serving_thread import http_client, served

pytestmark = pytest.mark.usefixtures("engine")

PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = FILL_TOKENS


@pytest.fixture(scope="module")
def filling():
    model = scripted_model(engine := ScriptedEngine(fills=True))
    with served(model) as port, http_client(port) as http:
        yield http, engine


@pytest.mark.parametrize(
    ("given", "content", "stop_type", "word"),
    [
        ({}, REPLY, "eos", ""),
        ({"n_predict": 2}, "Hi", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"stop": [", "]}, "Hi", "word", ", "),
    ],
)
def test_a_completion_whole_and_streamed(http, given, content, stop_type, word):
    whole = http.post("/completion", json={"prompt": "abc"} | given).json()
    events = http.post("/completion", json={"prompt": "abc", "stream": True} | given).text
    *pieces, last = (json.loads(line[6:]) for line in events.split("\n\n") if line)
    assert whole["content"] == "".join(p["content"] for p in [*pieces, last]) == content
    assert not any(piece["stop"] for piece in pieces)
    for result in whole, last:
        assert (result["stop"], result["stop_type"]) == (True, stop_type)
        assert (result["stopping_word"], result["model"]) == (word, NAME)
        assert result["tokens_evaluated"] == result["timings"]["prompt_n"] == 3


def test_the_temperature_comes_last_there(http, engine):
    http.post("/completion", json={"prompt": "a", "seed": 2**32 - 1})
    sampling = engine.requests[-1].sampling
    assert (sampling.samplers[-3:], sampling.seed) == (["min_p", "xtc", "temperature"], None)


def test_mixed_and_several_prompts(http, engine):
    [b] = BYTES.encode("b").ids
    asked = {"n_predict": 2, "return_tokens": True}
    one = http.post("/completion", json={"prompt": ["a", b, "c"]} | asked).json()
    assert (engine.last_prompt, one["tokens"]) == ("abc", BYTES.encode("Hi").ids)
    several = http.post("/completion", json={"prompt": ["a", [b]]} | asked).json()
    assert [(each["index"], each["content"]) for each in several] == [(0, "Hi"), (1, "Hi")]


def test_props(http):
    props = http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["top_k"]) == (CONTEXT, 20)
    assert (props["chat_template"], props["model_path"]) == (TEMPLATE, NAME)


def test_tokens_and_the_template(http):
    def tokens(**body):
        return http.post("/tokenize", json=body).json()["tokens"]

    ids = BYTES.encode("aé").ids
    assert tokens(content="aé") == ids
    assert [each["piece"] for each in tokens(content="aé", with_pieces=True)] == ["a", [195], [169]]
    assert tokens(content="") == []
    assert len(tokens(content="<eos>")) == 1
    assert len(tokens(content="<eos>", parse_special=False)) == 5
    assert http.post("/detokenize", json={"tokens": ids}).json()["content"] == "aé"
    prompt = http.post("/apply-template", json={"messages": HELLO}).json()["prompt"]
    assert prompt == "[user]Hello[assistant]"


def test_what_llama_vim_sends(filling):
    http, engine = filling
    engine.reply = "x\n    y\n  z"
    body = {
        "id_slot": 0,
        "input_prefix": "a",
        "input_suffix": "c",
        "prompt": "b",
        "input_extra": [{"filename": "f.py", "text": "t\n", "time": [1, 2]}],
        "n_indent": 4,
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/prompt_n", "no/such"],
    }
    response = http.post("/infill", json=body)
    others = f"{REPOSITORY}project\n{FILE}f.py\nt\n{FILE}file\n"
    assert engine.last_prompt == f"{others}{PREFIX}ab{SUFFIX}c{MIDDLE}"
    request = engine.requests[-1]
    assert response.json() == {"content": "x\n    y\n  ", "timings/prompt_n": len(request.prompt)}
    assert engine.tokenizer.token_to_id(FILE) in request.stop_tokens
    assert "x-ktrt-ignored-fields" not in response.headers


def test_the_oldest_files_make_room(filling):
    http, engine = filling
    extra = [{"text": letter * 400} for letter in "wxyz"]
    body = {"input_prefix": "a", "input_suffix": "", "input_extra": extra, "n_predict": 64}
    assert http.post("/infill", json=body).json()["truncated"]
    assert [letter * 400 in engine.last_prompt for letter in "wxyz"] == [False, False, True, True]


def test_a_suffix_and_code_that_spells_the_markers(filling):
    http, engine = filling
    http.post("/v1/completions", json={"prompt": SUFFIX, "suffix": MIDDLE})
    prefix, suffix, middle = map(engine.tokenizer.token_to_id, (PREFIX, SUFFIX, MIDDLE))
    spelt = [BYTES.encode(text).ids for text in (SUFFIX, MIDDLE)]
    assert engine.requests[-1].prompt == [prefix, *spelt[0], suffix, *spelt[1], middle]


def test_granites_own_tokens():
    theirs = tokenizers.Tokenizer.from_file(str(samples.hub_file(GRANITE, "tokenizer.json")))
    builder = PromptBuilder(Tokenizer(theirs.to_str(), {}), None, None, 99)
    expected = theirs.encode("<fim_prefix>def f():\n<fim_suffix>\nf()<fim_middle>").ids
    assert builder.infill_prompt(Infill("def f():\n", "\nf()"), "suffix").token_ids == expected


@pytest.mark.parametrize("size", [1, 2, 99])
@pytest.mark.parametrize(
    ("indent", "seconds", "kept"),
    [(2, None, "a\n\t b\n "), (1, None, "a\n\t b\n c\n"), (0, -1, "a"), (0, 99, "a\n\t b\n c\nd")],
)
def test_line_limits_however_the_text_is_cut(size, indent, seconds, kept):
    text, limits, passed = "a\n\t b\n c\nd", LineLimits(indent, seconds), ""
    for start in range(0, len(text), size):
        passed += "" if limits.reached else limits.push(text[start : start + size])
    assert passed == kept
