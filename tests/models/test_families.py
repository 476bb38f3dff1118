"""Each family's one definition, on both backends, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import ktconvert
import ktrt
import tiny_models
from forced_choices import FLOAT32, INT8_FLIPS, Recorder, decoded
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt.backends.reference import ReferenceOps
from real_models import GRANITE, SMOLLM, name_and_revision
from tiny_models import INT4_PRODUCT, INT8_ROUNDING, KINDS, edit_json, random_tokens, row_errors

TOKENS = random_tokens(300)

# The peaks that set the steps are estimates, which hold to a tenth. Floats keep bf16 weights whole.
WEIGHT_BOUNDS = {"int8": 1.1 * INT8_ROUNDING, "int4": 1.1 * INT4_PRODUCT, "bf16": 0, "f32": 0}


def float_logits(folder, *sequences):
    source = open_source(str(folder))
    return source.model(ReferenceOps(source, sequences)).numpy()


def weight_files(pack):
    return {path.name: path.read_bytes() for path in pack.glob("*.safetensors")}


@pytest.mark.parametrize("kind", KINDS)
def test_the_float_backend_matches_transformers(tiny, kind):
    model, folder = tiny(kind)
    other = random_tokens(9, seed=1)
    expected = np.vstack([tiny_models.logits(model, other), tiny_models.logits(model, TOKENS)])
    assert row_errors(float_logits(folder, other, TOKENS), expected).max() < 1e-4


@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_the_float_backend_matches_transformers_on_real_models(name):
    source = open_source(name)
    tokens = source.text.tokenizer.encode(
        "def mean(xs):\n    return sum(xs) / len(xs)  # 平均值 " * 3
    )
    repository, revision = name_and_revision(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        repository, revision=revision, dtype=torch.float32
    )
    expected = tiny_models.logits(model, tokens)
    assert row_errors(float_logits(name, tokens), expected).max() < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_a_pack_holds_the_weights_of_transformers_within_their_rounding(tiny, tiny_pack, kind):
    exact = decoded(tiny_pack(kind, "bf16"))
    assert row_errors(exact.logits(TOKENS), tiny_models.logits(tiny(kind)[0], TOKENS)).max() < 1e-4
    for path in (tiny_pack(kind, "amxint8"), tiny_pack(kind, "amxint4")):
        pack, storage = decoded(path), Pack(path).storage
        for name in (weight.name for weight in exact.model.main_weights):
            expected, bound = exact.weights(name), WEIGHT_BOUNDS[pack.entry(name)["encoding"]]
            squared_error = np.square(pack.weights(name) - expected).sum()
            # A last block that is half padding or more repeats its values, and so their errors.
            inputs, block = expected.shape[-1], storage(name).block
            if block and inputs % block and block % (inputs % block) == 0:
                bound *= (-(-inputs // block) * block / inputs) ** 0.5
            assert squared_error <= bound**2 * np.square(expected).sum(), name


@pytest.mark.parametrize("target", ["bf16", "amxint8", "amxint4"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_native_kernels_match_at_every_position(tiny_pack, monkeypatch, kind, target):
    recorder, pack = Recorder(monkeypatch), tiny_pack(kind, target)
    # The oracle's MLA is absorbed, as it is in steps of under 256 tokens.
    with ktrt.load(pack, "cpu", kv_cache_dtype="f16", chunked_prefill_size=255) as model:
        found = model.logits(TOKENS)
    assert (found.dtype, found.shape) == (np.float32, (300, 261))
    recorder.assert_close(found, pack, TOKENS, FLOAT32 if target == "bf16" else INT8_FLIPS, FLOAT32)


@pytest.mark.parametrize("target", ["amxint8", "amxint4"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_defaults_match_at_every_position(tiny_pack, monkeypatch, kind, target):
    """Attention in integers and expanded MLA round values that the oracle does not. From there
    on the two sides round independently, at every position."""
    recorder, pack = Recorder(monkeypatch), tiny_pack(kind, target)
    with ktrt.load(pack, "cpu") as model:
        found = model.logits(TOKENS)
    recorder.assert_close(found, pack, TOKENS, 3 * INT8_FLIPS, INT8_FLIPS)


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.float32}, {"max_shard_size": "40KB"}, {"save_original_format": False}],
    ids=["f32", "sharded", "new names"],
)
def test_each_way_of_saving_gives_the_same_weights(tiny, tmp_path, options):
    model, usual = tiny("granitemoe")
    other = tiny_models.save(model, tmp_path / "other", **options)
    assert np.array_equal(float_logits(other, TOKENS), float_logits(usual, TOKENS))


def test_f16_weights_are_read_exactly(tiny, tmp_path):
    model, _ = tiny("llama")
    source = open_source(str(tiny_models.save(model, tmp_path / "half", torch.float16)))
    expected = model.lm_head.weight.half().float().detach().numpy()
    assert np.array_equal(source.read(source.model.head), expected)


def test_old_config_spellings_give_the_same_pack(tiny, tiny_pack, tmp_path):
    def make_old(config):
        rope = config.pop("rope_parameters")
        config["rope_theta"] = int(rope.pop("rope_theta"))
        config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
        del config["head_dim"]

    folder = tiny_models.save(tiny("llama3")[0], tmp_path / "llama3")
    edit_json(folder / "config.json", make_old)
    old = ktconvert.convert(folder, output=tmp_path / "pack", parity=False)
    assert (old / "manifest.json").read_text() == (
        tiny_pack("llama3") / "manifest.json"
    ).read_text()
    assert weight_files(old) == weight_files(tiny_pack("llama3"))
