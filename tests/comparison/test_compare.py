"""`ktconvert compare`, against transformers in float64 and plain arithmetic."""

import copy
import json
import shutil
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import gguf_files
import ktconvert
import ktrt
import llama_cpp
import tiny_models
from gguf_files import Type
from ktconvert import comparison
from ktconvert.comparison import scores
from ktconvert.comparison.runners import FloatRunner, PackRunner
from ktconvert.texts import Passage
from local_hub import REPO

# Together they are longer than one piece of the head, and a few share each batch.
DOCUMENTS = [f"Note {n}: " + "the quick fox sleeps; ünd 世界. " * (n % 4 + 1) for n in range(9)]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.jsonl"
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS))
    return path


@pytest.fixture
def no_walk(monkeypatch):
    monkeypatch.setattr(FloatRunner, "walk", lambda *_: pytest.fail("The long work began."))


def in_float64(model):
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")
    return lambda tokens: tiny_models.logits(model, tokens)


def measured(folder, source_logits, logits):
    """Gives each document's KL for each token, the share of same top tokens, and the perplexity."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    divergences, same, losses = [], [], []
    for tokens in tokenizer(DOCUMENTS)["input_ids"]:
        pair = [torch.tensor(each(tokens)[:-1]).double() for each in (source_logits, logits)]
        p, q = (torch.distributions.Categorical(logits=each) for each in pair)
        divergences.append(torch.distributions.kl_divergence(p, q).numpy())
        same += (pair[0].argmax(1) == pair[1].argmax(1)).tolist()
        losses += q.log_prob(torch.tensor(tokens[1:])).neg().tolist()
    return divergences, np.mean(same), np.exp(np.mean(losses))


def assert_scores(entry, divergences, same, perplexity):
    mean, count = np.concatenate(divergences).mean(), len(divergences)
    assert mean > 1e-6
    assert_allclose(entry["kl_mean"], mean, rtol=2e-3)
    squares = sum((each - mean).sum() ** 2 for each in divergences) * count / (count - 1)
    assert_allclose(entry["kl_error"], squares**0.5 / sum(map(len, divergences)), rtol=1e-2)
    assert_allclose(entry["top1_agreement"], same, atol=2e-3)
    assert_allclose(entry["perplexity"], perplexity, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("granitemoe", ["amxint8", "amxint4"]),
        ("llama", ["amxint4"]),
        ("glm_moe_dsa", ["amxint4"]),
        ("qwen3_next+mtp", ["amxint8"]),
    ],
)
def test_packs_score_as_they_are_served(tiny, tiny_pack, text, kind, targets):
    folder, packs = tiny(kind)[1], [tiny_pack(kind, target) for target in targets]
    source_logits = in_float64(tiny(kind.removesuffix("+mtp"))[0])
    facts = comparison.compare(str(folder), list(map(str, packs)), text, threads=2)
    assert facts["tokens"] == sum(len(each.encode()) - 1 for each in DOCUMENTS) > scores.HEAD_TOKENS
    for entry, pack in zip(facts["candidates"], packs, strict=True):
        with ktrt.load(pack, threads=1) as served:
            assert_scores(entry, *measured(folder, source_logits, served.logits))
        assert entry["bytes"] == sum(file.stat().st_size for file in pack.iterdir())
        assert entry["kv_cache_dtype"] == {"amxint8": "f16", "amxint4": "int8"}[entry["target"]]
        first = facts["candidates"][0]
        assert_allclose(entry["kl_ratio"], entry["kl_mean"] / first["kl_mean"], rtol=1e-4)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """The model, its folder, and a GGUF that has Q4_0 for experts and F32 for the rest."""
    model = tiny_models.build("mixtral", **tiny_models.in_whole_groups("mixtral"))
    folder = tiny_models.save(model, tmp_path_factory.mktemp("mixtral") / "model")
    path = gguf_files.rounded_copy(
        llama_cpp.convert(folder),
        folder.parent / "experts-Q4_0.gguf",
        lambda name: Type.Q4_0 if "_exps" in name else None,
    )
    return model, folder, path


def test_a_gguf_scores_as_its_decoded_weights(mixtral, text):
    model, folder, path = mixtral
    rounded = copy.deepcopy(model)
    for name, weight in rounded.named_parameters():
        if ".experts." in name:
            codes = gguf.quantize(weight.data.numpy(), Type.Q4_0)
            weight.data = torch.from_numpy(gguf.dequantize(codes, Type.Q4_0))
    given = [str(path), str(llama_cpp.convert(folder))]
    coarse, exact = comparison.compare(str(folder), given, text)["candidates"]
    assert_scores(coarse, *measured(folder, in_float64(model), in_float64(rounded)))
    assert coarse["bytes"] == path.stat().st_size
    assert exact["kl_mean"] < 1e-9
    assert exact["top1_agreement"] == 1


def test_a_token_reads_its_experts_and_one_row_of_the_embedding(mixtral, text, tmp_path):
    _, folder, path = mixtral
    packs = [
        ktconvert.convert(folder, to, tmp_path / to, calibration="none", parity=False)
        for to in ("amxint8", "amxint8+marlin")
    ]
    given = [str(each) for each in (path, *packs)]
    entry, plain, doubled = comparison.compare(str(folder), given, text)["candidates"]
    width, vocabulary, expert = 192, 261, 3 * 192 * 160
    layer = 2 * width * width + 2 * 64 * width + 4 * width + 2 * width
    floats = 2 * layer + width + vocabulary * width
    assert entry["bytes_per_token"] == 4 * (floats + width) + 2 * 2 * expert * 18 // 32
    floats += vocabulary * width
    bits = (32 * floats + 4.5 * 2 * 4 * expert) / (floats + 2 * 4 * expert)
    assert_allclose(entry["bits_per_weight"], bits, rtol=1e-5)
    # The GPU's copy of a matrix is on disk, and no token reads both.
    assert doubled["bytes"] > plain["bytes"]
    assert doubled["bytes_per_token"] == plain["bytes_per_token"]


def test_a_tied_embedding_is_read_once(tiny, text):
    model, folder = tiny("granitemoe")
    [entry] = comparison.compare(str(folder), [str(llama_cpp.convert(folder))], text)["candidates"]
    unused = 2 * (6 - 2) * 3 * 72 * 100
    assert entry["bytes_per_token"] == 4 * (model.num_parameters() - unused)


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_every_familys_f32_gguf_is_its_source(tiny, tmp_path, kind):
    (short := tmp_path / "short.txt").write_text(DOCUMENTS[1])
    folder = tiny(kind)[1]
    facts = comparison.compare(str(folder), [str(llama_cpp.convert(folder))], short, threads=1)
    assert facts["candidates"][0]["kl_mean"] < 1e-8
    assert (facts["error_groups"], facts["error_unit"]) == (8, "runs of tokens")


def test_the_error_covers_tokens_that_go_together():
    """Over many texts, the means spread as widely as the error says."""
    noise, (group, _) = np.random.default_rng(0), scores.groups([Passage([0] * 101, 100)] * 12)
    texts = (noise.normal(size=12)[group] + noise.normal(size=1200) for _ in range(2000))
    means, errors = np.transpose([scores.ratio(each, np.ones(1200), group) for each in texts])
    assert_allclose(np.sqrt(np.mean(errors**2)), means.std(), rtol=0.05)


def test_the_source_runs_once(source, pack, tiny_pack, text, monkeypatch):
    walks, walk = [], FloatRunner.walk
    monkeypatch.setattr(FloatRunner, "walk", lambda *given: walks.append(1) or walk(*given))
    comparison.compare(str(source), [str(pack), str(tiny_pack(target="amxint4"))], text)
    assert len(walks) == 1


def test_the_command_prints_a_table_and_plots(command, tiny, pack, text, tmp_path):
    folder = tiny("granitemoe")[1]
    name = "<b>&\x1b.gguf"
    shutil.copy(llama_cpp.convert(folder), tmp_path / name)
    arguments = ["ktconvert", "compare", "pack", name, "--source", folder, "--text", text]
    facts = json.loads(command(*arguments, "--json").out)
    assert facts["plot"] is None
    assert not list(tmp_path.glob("*.svg"))
    for _ in range(2):  # The second replaces the first's plot.
        outcome = command(*arguments)
        assert outcome.status == 0, outcome.err
    [row] = [line for line in outcome.out.splitlines() if line.startswith("pack ")]
    assert f"{facts['candidates'][0]['top1_agreement']:.1%}" in row
    assert "flatters them slightly" in " ".join(outcome.out.split())
    assert "\x1b" not in outcome.out
    assert "<b>&\ufffd" in "".join(ElementTree.parse(tmp_path / "compare.svg").getroot().itertext())
    assert json.loads(command(*arguments, "--json", "--plot", "a.svg").out)["plot"] == "a.svg"
    assert (tmp_path / "a.svg").read_text() == (tmp_path / "compare.svg").read_text()


def test_two_tokens_give_a_score_and_no_error(command, source, pack, tmp_path):
    (tmp_path / "two.txt").write_text("ab")
    outcome = command("ktconvert", "compare", pack, "--source", source, "--text", "two.txt")
    [row] = [line for line in outcome.out.splitlines() if line.startswith("pack ")]
    assert "±" not in row
    assert (tmp_path / "compare.svg").exists()


def test_candidates_of_one_name_go_by_their_paths(source, pack, text, tmp_path):
    given = [str(pack), str(shutil.copytree(pack, tmp_path / "other/pack"))]
    assert [c["name"] for c in comparison.compare(str(source), given, text)["candidates"]] == given


def test_a_failed_pack_is_scored(command, source, text, short_parity):
    assert command("ktconvert", source, "--to", "amxint8", "-o", "bad").status == 1
    outcome = command("ktconvert", "compare", "bad", "--source", source, "--text", text)
    assert outcome.status == 0
    assert "bad fails its parity check" in outcome.out


def test_another_file_is_replaced_only_by_force(command, refused, source, pack, text, tmp_path):
    (mine := tmp_path / "compare.svg").write_text("<svg/>")
    arguments = ["ktconvert", "compare", pack, "--source", source, "--text", text]
    refused(arguments, "compare.svg", "--force")
    assert mine.read_text() == "<svg/>"
    assert command(*arguments, "--force").status == 0
    assert "KL divergence" in mine.read_text()


def test_a_plot_that_cannot_be_saved_costs_no_scores(source, pack, text, tmp_path, monkeypatch):
    plot, walk = tmp_path / "late.svg", FloatRunner.walk
    monkeypatch.setattr(FloatRunner, "walk", lambda *a: plot.write_text("mine") and walk(*a))
    facts = comparison.compare(str(source), [str(pack)], text, plot)
    assert facts["candidates"][0]["kl_mean"] > 0
    assert (facts["plot"], plot.read_text()) == (None, "mine")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "absent does not exist"),
        (["model"], "model is neither a pack nor a GGUF"),
        (["model/tokenizer.json"], "neither a pack nor a GGUF"),
        (["pack.tar.zst"], "Unpack it first"),
        (["empty.gguf"], "empty.gguf"),
        (["--text", "absent"], "absent is not a file"),
        (["--plot", "absent/a.svg"], "absent is not a folder"),
        (["--plot", "a.png"], ".svg"),
        (["--source", "pack"], "already a pack"),
    ],
)
def test_bad_input_is_refused_early(refused, source, pack, tmp_path, no_walk, arguments, words):
    for name in ("pack.tar.zst", "empty.gguf"):
        (tmp_path / name).touch()
    refused(["ktconvert", "compare", "--source", source, pack, *arguments], words)


def test_a_damaged_pack_is_refused_early(refused, source, pack, no_walk):
    content = bytearray((file := pack / "layer-001.safetensors").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = b"\x55" * 4096
    file.write_bytes(content)
    refused(["ktconvert", "compare", pack, "--source", source], file.name, "checksum")


def _other_weights(folder):
    def change(tensors):
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    tiny_models.edit_tensors(folder, change)


def _other_tokens(folder):
    def change(tokenizer):
        ids = tokenizer["model"]["vocab"]
        ids["a"], ids["e"] = ids["e"], ids["a"]

    tiny_models.edit_json(folder / "tokenizer.json", change)


def _other_setting(folder):
    tiny_models.edit_json(folder / "config.json", lambda c: c.update(num_experts_per_tok=3))


@pytest.mark.parametrize("form", ["pack", "gguf"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (_other_weights, "other weights"),
        (_other_tokens, "'a' in it and 'e' in the source"),
        (_other_setting, "num_experts_per_tok is 2 in it and 3 in the source"),
    ],
)
def test_another_model_is_refused_early(refused, tiny, source, pack, no_walk, form, change, words):
    candidate = pack if form == "pack" else llama_cpp.convert(tiny("granitemoe")[1])
    change(source)
    refused(["ktconvert", "compare", candidate, "--source", source], "was not made from", words)


def test_another_family_is_refused_early(refused, tiny, tiny_pack, source, no_walk):
    for candidate in tiny_pack("llama", "amxint4"), llama_cpp.convert(tiny("llama")[1]):
        refused(["ktconvert", "compare", candidate, "--source", source], candidate, "a llama model")


def test_a_hub_source_is_downloaded_only_for_its_own_candidates(
    command, refused, local_hub, tiny_pack, source, pack, text, tmp_path
):
    local_hub.push(tiny_models.contents(source))
    refused(["ktconvert", "compare", tiny_pack("llama", "amxint4"), "--source", REPO], "a llama")
    assert not list(tmp_path.glob("hub-cache/**/snapshots/*/*.safetensors"))
    arguments = ["ktconvert", "compare", pack, "--text", text, "--json", "--source"]
    remote, local = (json.loads(command(*arguments, each).out) for each in (REPO, source))
    assert remote["candidates"] == local["candidates"]
    assert list(tmp_path.glob("hub-cache/**/snapshots/*/*.safetensors"))


def test_a_broken_candidate_costs_no_other_its_score(command, tiny, pack, text, monkeypatch):
    monkeypatch.setattr(PackRunner, "logits", lambda _, x: torch.full((len(x), 261), torch.nan))
    folder = tiny("granitemoe")[1]
    arguments = ["compare", pack, llama_cpp.convert(folder), "--source", folder, "--text", text]
    broken, sound = json.loads(command("ktconvert", *arguments, "--json").out)["candidates"]
    assert broken["kl_mean"] is None
    assert sound["kl_mean"] < 1e-8
    out = command("ktconvert", *arguments).out
    assert "not finite" in out
    assert "The plot is in compare.svg" in out


def test_a_pack_with_a_shorter_context_than_the_text_is_refused(
    refused, tiny, source, tmp_path, no_walk
):
    tiny_models.edit_json(source / "config.json", lambda c: c.update(max_position_embeddings=64))
    short = ktconvert.convert(source, "amxint8", tmp_path / "short", parity=False)
    refused(["ktconvert", "compare", short, "--source", tiny("granitemoe")[1]], "context of 64")
