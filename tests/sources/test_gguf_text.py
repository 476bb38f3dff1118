"""A GGUF's tokenizer against the original's, and its template, end tokens and sampling."""

import io
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers

import ktconvert
import llama_cpp
import tiny_models
from gguf_files import LETTERS, TOKENS, refusal, write
from ktconvert.sources import open_source
from ktconvert.sources.gguf.header import read_header
from ktconvert.sources.gguf.text import read_text_setup
from ktconvert.sources.gguf.vocabulary import Vocabulary
from ktconvert.sources.hub.models import fetch_config
from ktconvert.sources.metadata import read_text_setup as read_original
from ktconvert.sources.pretokenizers import PRETOKENIZERS
from ktrt.chat import Detokenizer
from ktrt.models import FAMILIES
from real_models import GRANITE, SMOLLM

PIECES = [
    *("我想在apple工作1314151天～", "模型，转换。", "ひらがなカタカナ", "한국어", "नमस्ते", "Привет"),
    *("🚀", "😶‍🌫️", "👩‍👩‍👧", "🦙🦙", "e\u0301", "é", "²", "٣٤", "Ⅷ"),
    *("3", "33", "1234567", "3.14", "1,000", "0x1F"),
    *("def f(x):", "return x[1:]", "a/b//\n", "HTTPServer", "camelCase", "I'll", "DON'T", "_id"),
    *(" ", " ", "  ", "    ", " " * 19, "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000"),
]
_noise = random.Random(0)
TEXTS = ["", *PIECES, *("".join(_noise.choices(PIECES, k=8)) for _ in range(400))]
CORPUS = Path(ktconvert.__file__).parent / "texts" / "calibration.jsonl"
MESSAGES = [{"role": "system", "content": "简短 🙂"}, {"role": "user", "content": "1 +  2?"}]


def text_of(path, **changes):
    """For a GGUF with no tensors."""
    header = read_header(path)
    changed = header.metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return read_text_setup(Vocabulary(replace(header, metadata=changed)), "llama")


def setup_with(tmp_path, keys):
    return open_source(str(write(tmp_path / "model.gguf", keys))).text


def decoded(tokenizer, ids):
    return b"".join(tokenizer.token_bytes(i, not n) for n, i in enumerate(ids)).decode()


@pytest.mark.parametrize("name", [GRANITE, SMOLLM])
def test_real_models_get_their_own_text_setup(name):
    folder = fetch_config(name)
    found, original = text_of(llama_cpp.convert(folder, "--vocab-only")), read_original(folder)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    chat = original.template.render(MESSAGES)
    for text in [*TEXTS, chat, CORPUS.read_text()[:20_000]]:
        assert found.tokenizer.encode(text) == reference.encode(text).ids
    assert found.template.render(MESSAGES) == chat
    assert found.special_tokens == original.special_tokens
    assert set(found.generation["eos_token_id"]) >= set(original.generation["eos_token_id"])
    ids = range(reference.get_vocab_size() + 1)
    assert [*map(found.tokenizer.token_bytes, ids)] == [*map(original.tokenizer.token_bytes, ids)]


@pytest.mark.parametrize(
    "name",
    "llama-bpe llama-spm qwen2 qwen35 gpt-2 starcoder refact mpt deepseek-coder".split(),  # noqa: SIM905
)
def test_llama_cpps_recorded_ids(name):
    path, cases = recorded(name)
    # They were recorded before llama.cpp could normalize text.
    tokenizer = text_of(path, **{"normalizer.nfc": False}).tokenizer
    for text, ids in cases:
        assert tokenizer.encode(text, add_special_tokens=False) == ids


def recorded(name):
    path = llama_cpp.FOLDER / "models" / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("needs the models folder of llama.cpp's source")
    texts = Path(f"{path}.inp").read_bytes().decode()
    texts = texts.removesuffix(separator := "\n__ggml_vocab_test__\n").split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    return path, [(t, list(map(int, line.split()))) for t, line in zip(texts, lines, strict=True)]


def test_gemma_4s_vocabulary():
    path, cases = recorded("gemma-4")
    header, whole = read_header(path), "".join(text for text, _ in cases).replace(" ", "▁")
    # Only these of its half a million merges can apply, and the rest would take seconds to load.
    letters = set(whole + " ")
    merges = [*filter(letters.issuperset, header.metadata["tokenizer.ggml.merges"])]
    keys = {"merges": [m for m in merges if m.replace(" ", "") in whole], "add_bos_token": False}
    changed = header.metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    setup = read_text_setup(Vocabulary(replace(header, metadata=changed)), "llama")
    for text, ids in cases:
        assert setup.tokenizer.encode(text) == [2, *ids]
        assert "".join(map(Detokenizer(setup.tokenizer).push, ids)) == text
    assert setup.generation["eos_token_id"] == [1, 50, 106]  # As in its generation_config.json.
    assert setup.template.dialect.name == "gemma-4"


def test_a_gemma_4_folder_gets_its_bos(source):
    assert read_original(source).tokenizer.encode("!") == [0]
    tiny_models.edit_json(source / "config.json", lambda c: c.update(model_type="gemma4"))
    tiny_models.edit_json(source / "tokenizer_config.json", lambda c: c.update(bos_token="<end>"))
    assert read_original(source).tokenizer.encode("!") == [256, 0]


def test_harmonys_ends_and_an_unknown_token_that_is_an_ordinary_piece(tmp_path):
    keys = {
        "tokenizer.ggml.tokens": [*TOKENS, "<|return|>", "<|end|>", "<|call|>"],
        "tokenizer.ggml.token_type": [1] * 257 + [3] * 4,
        "tokenizer.ggml.eos_token_id": 258,
        "tokenizer.ggml.unknown_token_id": 256,
    }
    text = setup_with(tmp_path, keys)
    assert text.generation["eos_token_id"] == [258, 260]
    assert text.tokenizer.token_bytes(256) == b"ab"


@pytest.fixture(scope="module")
def uncut():
    """A vocabulary trained with no cuts, so that a wrong cut changes the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=LETTERS, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    keys = {
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.merges": list(map(" ".join, model["merges"])),
        "tokenizer.ggml.token_type": None,
        "tokenizer.ggml.eos_token_id": None,
    }
    return keys, model["vocab"], list(map(tuple, model["merges"]))


@pytest.mark.parametrize(
    ("pre", "original"),
    [("gpt-2", "GPT2"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5"), ("command-r", "Cohere")],
)
def test_pretokenizers_that_transformers_defines(tmp_path, uncut, pre, original):
    keys, vocab, merges = uncut
    reference = getattr(transformers, f"{original}Tokenizer")(vocab=vocab, merges=merges)
    tokenizer = setup_with(tmp_path, keys | {"tokenizer.ggml.pre": pre}).tokenizer
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text, add_special_tokens=False)


# Worked out from the patterns that llama.cpp's source quotes for each model.
CUTS = {
    "llama-bpe": "I|'ll| HTTPServerX模型| |123|45| a|/b|;\n|/",
    "glm4": "I|'ll| HTTPServerX模型| |123|45| a|/b|;\n|/",
    "deepseek-v3": "I|'ll| HTTPServerX|模型| |123|45| a|/b|;\n|/",
    "joyai-llm": "I|'ll| HTTPServerX|模型| |123|45| a|/b|;\n|/",
    "gpt-4o": "I'll| HTTPServer|X模型| |123|45| a|/b|;\n/",
    "kimi-k2": "I'll| HTTPServer|X|模型| |123|45| a|/b|;\n|/",
    "minimax-m2": "I'll| HTTPServer|X模型| |123|45| a|/b|;\n/",
    "tekken": "I|'ll| HTTPServer|X模型| |1|2|3|4|5| a|/b|;\n/",
}


@pytest.mark.parametrize("pre", CUTS)
def test_where_text_is_cut(tmp_path, pre):
    definition = setup_with(tmp_path, {"tokenizer.ggml.pre": pre}).tokenizer_json
    tokenizer, pieces = tokenizers.Tokenizer.from_str(definition), CUTS[pre].split("|")
    found = tokenizer.pre_tokenizer.pre_tokenize_str("".join(pieces))
    assert [tokenizer.decoder.decode([piece]) for piece, _ in found] == pieces


@pytest.mark.parametrize("pre", PRETOKENIZERS)
def test_no_pretokenizer_loses_text(tmp_path, pre):
    keys = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.normalizer.nfc": False}
    tokenizer, text = setup_with(tmp_path, keys).tokenizer, "".join(PIECES)
    assert decoded(tokenizer, tokenizer.encode(text)) == text


def test_sentencepiece_with_byte_fallback(tiny, tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:200]),
        model_writer=trained,
        vocab_size=600,
        minloglevel=2,
        # As Llama 2 was trained.
        model_type="bpe",
        byte_fallback=True,
        character_coverage=0.98,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    )
    folder = shutil.copytree(
        tiny("llama")[1], tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    ids = {"vocab_size": 600, "bos_token_id": 1, "eos_token_id": 2}
    tiny_models.edit_json(folder / "config.json", lambda config: config.update(ids))
    path = llama_cpp.convert(folder, "--vocab-only")
    tokenizer = text_of(path).tokenizer
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
        assert decoded(tokenizer, reference.encode(text)) == text

    # Mixtral's newer tokenizer puts no space after a special token.
    newer = text_of(path, **{"metaspace.prepend_scheme": "first"}).tokenizer
    bare = text_of(path, add_space_prefix=False, add_bos_token=False).tokenizer
    assert newer.encode("3</s>3") == [1, *reference.encode("3"), 2, *bare.encode("3")]
    assert bare.encode("3") == [reference.piece_to_id("3")]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [256]),
        ({"pre": "llama-bpe"}, [0, 256]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [256]),
        ({"add_bos_token": True, "add_eos_token": True}, [0, 256, 257]),
    ],
)
def test_tokens_around_a_plain_prompt(tmp_path, keys, expected):
    keys = {f"tokenizer.ggml.{key}": value for key, value in {"bos_token_id": 0, **keys}.items()}
    tokenizer = setup_with(tmp_path, keys).tokenizer
    assert tokenizer.encode("ab") == expected
    assert tokenizer.encode("ab", add_special_tokens=False) == [256]


def test_end_tokens_and_sampling(tmp_path):
    keys = {
        "tokenizer.ggml.tokens": [*TOKENS, "[PAD258]", "<turn>", "<|im_end|>", "<think>", "</s>"],
        "tokenizer.ggml.token_type": [1] * 257 + [3, 5, 3, 3, 4, 1],
        "tokenizer.ggml.eot_token_id": 259,
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 0.95,
    }
    text = setup_with(tmp_path, keys)
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert text.generation == sampling | {"eos_token_id": [257, 259, 260]}
    assert text.tokenizer.encode("<turn>ab<think>") == [259, 256, 261]
    assert [text.tokenizer.token_bytes(i) for i in (258, 259, 261)] == [None, None, b"<think>"]
    assert text.template.render(MESSAGES) == "简短 🙂<end>"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": "brand-new"}, ["'brand-new'", "--config"]),
        ({"pre": None}, ["tokenizer.ggml.pre", "--config"]),
        ({"model": "bert"}, ["'bert'", "--config"]),
        ({"model": "llama", "scores": [-1000.0] * 258}, ["order of merges", "--config"]),
        ({"tokens": None, "token_type": None}, ["no tokenizer", "--config"]),
        ({"merges": None}, ["lacks tokenizer.ggml.merges", "--config"]),
        ({"merges": ["a c"]}, ["'a c'"]),
        ({"tokens": [*LETTERS, "a", "<end>"]}, ["'a' twice"]),
        ({"normalizer.lowercase": True}, ["normalizer.lowercase", "--config"]),
        ({"token_type": [1, 1]}, ["2 items for 258 tokens"]),
        ({"eos_token_id": 300}, ["eos_token_id is 300"]),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt(tmp_path, keys, words):
    path = write(tmp_path / "model.gguf", {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    refusal(path, path, *words)


def test_config_supplies_an_unknown_pretokenizer(tiny, tmp_path):
    folder, path = tiny("llama")[1], tmp_path / "model.gguf"
    path.write_bytes(llama_cpp.convert(folder).read_bytes().replace(b"gpt-2", b"gpt-9"))
    refusal(path, "'gpt-9'")
    assert open_source(str(path), folder).text.tokenizer.encode("!<end>") == [0, 256]


def test_a_family_supplies_the_template_that_a_gguf_lacks(tmp_path, monkeypatch):
    assert setup_with(tmp_path, {"tokenizer.chat_template": None}).template is None
    (own := tmp_path / "family.jinja").write_text("the family's")
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], chat_template=own))
    assert setup_with(tmp_path, {"tokenizer.chat_template": None}).template_source == "the family's"
    assert setup_with(tmp_path, {"tokenizer.chat_template": "its own"}).template_source == "its own"
