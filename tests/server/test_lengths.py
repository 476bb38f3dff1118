"""Long texts get the tokenizer's own ids, or a refusal before most of them is tokenized."""

import base64
import json
import random
from functools import cache

import pytest
import tokenizers

from chat import sample_tokenizers as samples
from ktformats.errors import InputError
from ktrt.chat import Tokenizer
from ktrt.chat.errors import TooLongError
from ktrt.inference import lengths
from ktrt.inference.lengths import encode_start, encode_within
from real_models import GRANITE, SMOLLM
from server.scripted_engine import CONTEXT, ScriptedEngine, scripted_model

WORDS = [" ", "\n", "  ", "\r\n", "a", "ab", "b", " it's", "1234", "世界。", "é", "e\u0301", "🙂"]
WORDS += [".", "//", "<s>", "<|im_start|>", "<|end_of_text|>", " " * 700, "7" * 700, "a" * 700]
# Llama 3's and Qwen's rules for splitting, with digits in threes.
SPLIT = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KINDS = [GRANITE, SMOLLM, "split", "llama2", "metaspace"]
BIG = 8_000_000


@cache
def pair(kind):
    """The library's tokenizer, and ours."""
    if kind in ("llama2", "metaspace"):
        theirs = getattr(samples, f"{kind}_tokenizer")()
    else:
        file = samples.hub_file(SMOLLM if kind == "split" else kind, "tokenizer.json")
        theirs = tokenizers.Tokenizer.from_file(str(file))
    if kind == "split":
        cuts = tokenizers.pre_tokenizers
        theirs.normalizer = tokenizers.normalizers.NFC()
        theirs.pre_tokenizer = cuts.Sequence(
            [
                cuts.Split(tokenizers.Regex(SPLIT), "isolated"),
                cuts.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    return theirs, Tokenizer(theirs.to_str(), {})


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    sizes, encode = [], Tokenizer.encode

    def counting(tokenizer, text, *others, **named):
        sizes.append(len(text))
        return encode(tokenizer, text, *others, **named)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    return sizes


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_ids_of_the_whole_and_what_fits_is_never_refused(kind, monkeypatch):
    monkeypatch.setattr(lengths, "_PIECE", 600)
    theirs, ours = pair(kind)
    for seed in range(8):
        dice, special = random.Random(seed), bool(seed % 2)
        weights = [dice.random() ** 3 / len(word) ** 0.5 for word in WORDS]
        text = "".join(dice.choices(WORDS, weights, k=1500))
        expected = theirs.encode(text, add_special_tokens=special).ids
        assert encode_within(ours, text, special, len(expected) + 1) == expected
        count = dice.randrange(1, len(expected))
        assert encode_start(ours, text, count) == theirs.encode(text).ids[:count]


def test_many_characters_in_few_tokens_fit():
    theirs, ours = pair(SMOLLM)
    expected = theirs.encode(text := " " * 300_000).ids
    assert encode_within(ours, text, True, len(expected) + 1) == expected


@pytest.mark.parametrize("unit", ["word ", "a", " ", "1", "世", "<|im_start|>"])
def test_a_real_tokenizer_sees_little_of_a_long_prompt(unit, tokenized):
    with pytest.raises(TooLongError):
        encode_within(pair(SMOLLM)[1], unit * (BIG // len(unit)), True, 8192)
    assert sum(tokenized) < BIG / 8


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": ["x", "TEXT"]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "TEXT"}]}),
        ("/v1/responses", {"input": "TEXT"}),
        ("/v1/embeddings", {"input": "TEXT"}),
    ],
)
def test_each_route_refuses_early_in_the_words_that_agents_know(http, tokenized, route, body):
    disguised = ";base64," + base64.b64encode(random.Random(0).randbytes(7_400_000)).decode()
    error = http.post(route, content=json.dumps(body).replace("TEXT", disguised)).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert f"tokens > {CONTEXT - 1} maximum" in error["message"]
    assert sum(tokenized) < 200_000


def test_a_batch_ends_at_its_first_long_prompt(http, tokenized):
    assert http.post("/v1/completions", json={"prompt": ["x" * 5000] * 128}).status_code == 400
    assert tokenized == [5000]


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": "x"}] * (CONTEXT + 1)},
        {"messages": [], "chat_template_kwargs": {"data": ";base64," + "A" * 11_000_000}},
    ],
    ids=["messages", "characters"],
)
def test_what_cannot_fit_is_not_even_rendered(http, monkeypatch, body):
    monkeypatch.delattr("ktrt.chat.sandbox.SandboxedTemplate.render")
    error = http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_the_python_api(tokenized):
    model = scripted_model(ScriptedEngine())
    for prompt in "a " * (BIG // 2), [{"role": "user", "content": "a " * (BIG // 2)}]:
        with pytest.raises(InputError, match="prompt is too long"):
            model.generate(prompt)
    assert sum(tokenized) < 400_000


def test_any_length_is_counted_in_pieces(http, tokenized):
    text = "a " * 200_000
    assert http.post("/tokenize", json={"prompt": text}).json()["count"] == len(text)
    asked = {"messages": [{"role": "user", "content": text}]}
    assert http.post("/v1/messages/count_tokens", json=asked).json()["input_tokens"] > len(text)
    assert "in a row" in http.post("/tokenize", json={"prompt": "a" * BIG}).text
    assert max(tokenized) < 70_000


def test_a_truncated_input_is_tokenized_only_as_far_as_needed(tokenized):
    assert len(encode_start(pair(SMOLLM)[1], "a" * BIG, 8192)) == 8192
    assert sum(tokenized) < BIG / 8
