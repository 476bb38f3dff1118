"""A model that predicts text only as its own reply passes the check of the source's perplexity."""

import json
import shutil

import pytest
import torch

import tiny_models
from chat.real_templates import source as template_source
from ktconvert import texts
from ktconvert.sources import open_source

TEXT = "abcdefgh" * 2
REQUEST = "Write some prose or code, on any subject, in any language."
# What each model's guide puts before an answer that has no reasoning.
PROMPTS = {
    "google-gemma-4-31B-it": f"<|turn>user\n{REQUEST}<turn|>\n<|turn>model\n"
    "<|channel>thought\n<channel|>",
    "Qwen-Qwen3-0.6B": f"<|im_start|>user\n{REQUEST}<|im_end|>\n<|im_start|>assistant\n"
    "<think>\n\n</think>\n\n",
}
GEMMA, QWEN = PROMPTS


def loss(model, prompt, targets):
    tokens = torch.tensor([prompt + targets["given"]])
    logits = model(tokens).logits[0, max(0, len(prompt) - 1) : -1]
    wanted = targets["given"] if prompt else targets["plain"]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(wanted))


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """It expects the text after either prompt, and something else where there is none."""
    encode = open_source(str(tiny("llama")[1])).text.tokenizer.encode
    targets = {"given": encode(TEXT), "plain": [0] * (len(TEXT) - 1)}
    model = tiny_models.build("llama")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with torch.enable_grad():
        for _ in range(40):
            optimizer.zero_grad()
            sum(loss(model, encode(p), targets) for p in ("", *PROMPTS.values())).backward()
            optimizer.step()
    perplexities = {n: loss(model, encode(p), targets).exp().item() for n, p in PROMPTS.items()}
    return model, tiny_models.save(model, tmp_path_factory.mktemp("chat") / "model"), perplexities


@pytest.fixture
def convert(command, monkeypatch, tmp_path):
    (text := tmp_path / "text.jsonl").write_text(json.dumps({"text": TEXT}))
    monkeypatch.setattr(texts, "PARITY", text)

    def run(folder, name):
        own = shutil.copytree(folder, tmp_path / "own")
        (own / "chat_template.jinja").write_text(template_source(name))
        outcome = command("ktconvert", own, "--to", "amxint8", "-o", tmp_path / "pack")
        return outcome, json.loads((tmp_path / "pack/parity.json").read_text())

    return run


def test_a_known_chat_only_model_is_measured_on_its_replies(trained, convert, command):
    _, folder, perplexities = trained
    outcome, report = convert(folder, GEMMA)
    assert outcome.status == 0
    assert "perplexity" not in outcome.err
    assert report["logits"]["perplexity_source"] == pytest.approx(perplexities[GEMMA], rel=1e-3)
    compared = command("ktconvert", "compare", "pack", "--source", "own", "--json")
    assert json.loads(compared.out)["tokens"] == len(TEXT)


def test_any_other_model_gets_a_second_measurement(trained, convert):
    _, folder, perplexities = trained
    outcome, report = convert(folder, QWEN)
    assert (outcome.status, report["verdict"]) == (0, "warn")
    assert report["logits"]["perplexity_source"] > 100
    assert report["other_perplexity"] == pytest.approx(perplexities[QWEN], rel=1e-3)


@pytest.mark.parametrize("name", PROMPTS)
def test_a_scrambled_source_fails_in_both_forms(trained, convert, tmp_path, name):
    model = tiny_models.build("llama")
    model.load_state_dict(trained[0].state_dict())
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    outcome, report = convert(tiny_models.save(model, tmp_path / "scrambled"), name)
    assert outcome.status == 1
    assert "source's own perplexity" in outcome.err.splitlines()[-1]
    assert report["other_perplexity"] > 100


def test_each_piece_of_a_long_text_is_a_final_answer_in_harmony(source, tmp_path, monkeypatch):
    (source / "chat_template.jinja").write_text(template_source("openai-gpt-oss-120b"))
    tiny_models.edit_json(source / "config.json", lambda c: c.update(max_position_embeddings=1024))
    opened = open_source(str(source))
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    (path := tmp_path / "texts.json").write_text(
        json.dumps([{"text": "0" * 300}, {"messages": chat}])
    )
    monkeypatch.setattr(texts, "SEQUENCE_TOKENS", 680)  # The prompt is long, at a token a byte.
    passages = texts.load_passages(path, opened, 10_000)
    pieces = [b"".join(map(opened.text.tokenizer.token_bytes, each.tokens)) for each in passages]
    replies = [
        piece.partition(b"<|start|>assistant<|channel|>final<|message|>")[2] for piece in pieces
    ]
    assert len(replies) > 2
    assert b"".join(replies) == b"0" * 300 + b"Hello."
    assert [each.scored for each in passages] == list(map(len, replies))
    assert b"<|start|>user<|message|>Hi<|end|>" in pieces[-1]
