"""The targets marlin, marlin8 and those with both layouts."""

import json

import numpy as np
import pytest
import torch

import ktconvert
import ktrt
import spec_reader
import tiny_models
from ktconvert.quantize.encode import encode
from ktconvert.quantize.hessian import error_model
from ktconvert.sources import open_source
from ktconvert.sources.metadata import read_model
from ktformats import marlin
from ktformats.reader import Pack
from ktformats.storage import Grouping, Storage
from ktrt.backends.reference import ReferenceOps
from quantized_models import FORMATS, Words, edit_arrays, matrix, projections, rewrite
from tiny_models import random_tokens, row_errors

PLAINLY = {"calibration": "none", "parity": False}
TOKENS = random_tokens(40)


class SpecWeights:
    """A pack's weights by the specification, for the float backend."""

    def __init__(self, pack):
        self.pack = pack

    def read(self, weight, expert=0, rows=slice(None)):
        values = spec_reader.weights(self.pack, weight.name).astype(np.float32)
        return (values[expert] if values.ndim == 3 else values)[rows]


def entries(pack):
    return json.loads((pack / "manifest.json").read_text())["tensors"]


def files(pack):
    return {path.name: path.read_bytes() for path in pack.glob("*.safetensors")}


@pytest.mark.parametrize("kind", ["granitemoe", "deepseek_v3"])
@pytest.mark.parametrize("target", ["marlin", "marlin8"])
def test_weights_are_near_the_source_and_padded_with_zeros(tiny, tiny_pack, kind, target):
    source, pack = open_source(str(tiny(kind)[1])), tiny_pack(kind, target)
    assert {entry["rotation"] for entry in entries(pack).values()} == {"none"}
    for weight in source.model.weights:
        if (entry := entries(pack)[weight.name])["layout"] != "marlin":
            assert len(weight.shape) != 2 or weight.role == "float" or weight.name == "embedding"
            continue
        narrow = target == "marlin" and weight.role == "expert"
        assert entry["encoding"] == ("int4-grouped" if narrow else "int8-grouped")
        stored, (outputs, inputs) = spec_reader.stored_weights(pack, weight.name), weight.shape[-2:]
        assert (stored.shape[1] % 64, stored.shape[2] % 128) == (0, 0)
        expected = np.zeros_like(stored)
        expected[:, :outputs, :inputs] = [source.read(weight, e) for e in range(weight.experts)]
        assert not stored[:, outputs:].any()
        assert not stored[:, :, inputs:].any()
        # Uniform rounding is off by step / √12, and a group peaks within 3 sigma.
        limit = 3 / (7 if narrow else 127) / 12**0.5
        assert np.linalg.norm(stored - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["granitemoe", "llama", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize("target", ["marlin", "marlin8"])
def test_the_cpu_runs_the_packs_own_weights(tiny, tiny_pack, kind, target):
    pack = tiny_pack(kind, target)
    expected = read_model(tiny(kind)[1])[1](ReferenceOps(SpecWeights(pack), [TOKENS])).numpy()
    with ktrt.load(pack, device="cpu", kv_cache_dtype="f16") as model:
        # Each of about ten products rounds its inputs or its weights by under 0.7%.
        assert np.median(row_errors(model.logits(TOKENS), expected)) < 0.007 * 10**0.5


@pytest.mark.parametrize("target", ["marlin", "amxint4+marlin"])
def test_the_bytes_do_not_depend_on_how_rows_are_cut(
    tiny, tiny_pack, tmp_path, monkeypatch, target
):
    whole = tiny_pack("llama", target)
    monkeypatch.setattr("ktrt.ops._BLOCK_ELEMENTS", 1)
    cut = ktconvert.convert(tiny("llama")[1], target, tmp_path / "cut", **PLAINLY)
    assert files(cut) == files(whole)


@pytest.mark.parametrize("plain", ["amxint8", "amxint4"])
@pytest.mark.parametrize("form", [None, "gptq-reordered"])
def test_dense_matrices_have_the_same_codes_in_both_layouts(tiny, tmp_path, plain, form):
    folder = tiny("granitemoe")[1]
    if form:
        rewrite(folder, folder := tmp_path / "model", FORMATS[form])
    options = PLAINLY | {"overrides": ["layers.1.attention.o=int4"]}
    one, both = (
        ktconvert.convert(folder, t, tmp_path / t, **options) for t in (plain, f"{plain}+marlin")
    )
    for name, entry in entries(both).items():
        assert np.array_equal(spec_reader.weights(both, name), spec_reader.weights(one, name))
        dense = len(entry["shape"]) == 2 and entry["encoding"].startswith("int")
        assert (entry["layout"] == "tile+marlin") == dense
        if dense:
            parts, (n, k) = Pack(both).parts(name), np.indices(entry["padded_shape"])
            bits = int(entry["encoding"][3])
            if bits == 8:
                expected = parts["codes"][:, n // 16, k // 64, k % 64 // 4, n % 16, k % 4]
            else:
                expected = spec_reader.nibbles(parts.get, n, k)
            assert np.array_equal(spec_reader.marlin_codes(parts["words"], bits, n, k), expected)


@pytest.mark.parametrize(
    ("form", "kept"),
    [
        (FORMATS["int4"], True),
        (Words("gptq", 64), True),
        (Words(group=-1), True),
        (FORMATS["awq"], False),
        (FORMATS["gptq-reordered"], False),
    ],
)
def test_symmetric_codes_are_kept(tiny, tmp_path, form, kept):
    weights = rewrite(tiny("granitemoe")[1], tmp_path / "model", form)
    pack = ktconvert.convert(tmp_path / "model", "marlin", tmp_path / "pack", **PLAINLY)
    for weight in projections(read_model(tmp_path / "model")[1]):
        expected = np.stack([matrix(weights, weight, e) for e in range(weight.experts)])
        found = spec_reader.weights(pack, weight.name).reshape(expected.shape)
        assert np.array_equal(found, expected) == kept


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (8, 128)])
def test_calibration_lowers_the_output_error(bits, group):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((100, 250), np.float32)
    basis = np.linalg.qr(rng.standard_normal((250, 250)))[0]
    mixing = np.geomspace(1, 0.1, 250)[:, None] * basis * rng.lognormal(0, 0.5, 250)
    hessian = mixing.T @ mixing
    grouping = Grouping(group, "f16", "centre")
    storage = Storage(weights.shape, f"int{bits}-grouped", "none", "marlin", grouping)

    def output_error(errors):
        parts, (n, k) = encode(weights, storage, errors), np.indices(weights.shape)
        scales = torch.from_numpy(parts["scales"])
        assert torch.equal(scales.bfloat16().half(), scales)  # So vLLM's cast changes nothing.
        codes = spec_reader.marlin_codes(parts["words"], bits, n, k) - 2 ** (bits - 1)
        found = codes * spec_reader.marlin_scales(parts["scales"], n, k // group)
        return np.linalg.norm((found - weights) @ mixing.T)

    errors = error_model(torch.tensor(hessian / hessian.diagonal().mean()).float(), storage)
    # At best, feedback turns the arithmetic mean of the spectrum into the geometric one.
    spectrum = np.linalg.eigvalsh(hessian)
    best = np.sqrt(np.exp(np.log(spectrum).mean()) / spectrum.mean())
    # Damping gives up part of that gain, but under half.
    assert output_error(errors) < (1 + best) / 2 * output_error(None)


@pytest.mark.parametrize("target", ["marlin", "marlin8", "amxint4+marlin"])
def test_the_commands(command, tiny, tmp_path, target):
    folder = tiny("granitemoe")[1]
    arguments = [folder, "--to", target.upper(), "-o", "pack", "--set", "layers.0.*.q=bf16"]
    assert target in command("ktconvert", *arguments, "--dry-run").out
    options = ["--allow-high-perplexity", "--calibration-tokens", 600]
    assert command("ktconvert", *arguments, *options).status == 0
    facts = json.loads(command("ktconvert", "inspect", "pack", "--json").out)
    assert {t["name"]: t["encoding"] for t in facts["tensors"]}["layers.0.attention.q"] == "bf16"
    pack = Pack(tmp_path / "pack")
    assert pack.description.origin["calibration_tokens"] > 0
    assert [finding["tensor"] for finding in pack.report()["findings"]] == [None]  # Perplexity.
    counts = pack.routing_counts()
    assert {i: sum(each) for i, each in counts.items()} == dict.fromkeys(
        (0, 1), 2 * pack.report()["tokens"]
    )
    assert command("ktconvert", "archive", "pack").status == 0
    assert command("ktconvert", "pack.tar.zst", "-o", "copy").status == 0
    assert command("ktconvert", "verify", "copy").status == 0


def test_matrices_with_one_input_may_differ_in_their_groups(command, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4}
    folder = tiny_models.save(tiny_models.build("mixtral", **sizes), tmp_path / "model")
    options = ["--set", "*.q=int4", "--set", "*.up=int8", "--calibration-tokens", 600]
    command("ktconvert", folder, "--to", "marlin", "-o", "pack", "--parity", "off", *options)
    source = open_source(str(folder))
    for weight in source.model.layers[0].weights[1:]:
        found, expected = SpecWeights(tmp_path / "pack").read(weight), source.read(weight)
        # Feedback trades weight error for output error, but does not double it.
        narrow = weight.name.endswith((".q", ".gate", ".down"))
        limit = 2 * 3 / (7 if narrow else 127) / 12**0.5
        assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected), weight.name


def test_routing_counts_are_empty_without_a_sound_report(pack):
    assert Pack(pack).routing_counts() == {}
    layers = [{"expert_tokens": [1, 2]}, {"expert_tokens": list("abcdef")}, 3]
    (pack / "parity.json").write_text(json.dumps({"layers": layers}))
    assert Pack(pack).routing_counts() == {}


def test_parity_notices_words_that_differ_from_the_tiles(tiny, tmp_path, monkeypatch):
    sound = marlin.pack_words
    monkeypatch.setattr(marlin, "pack_words", lambda *given: sound(*given) ^ 1)
    with pytest.raises(ktrt.CheckError, match=r"attention\.q"):
        ktconvert.convert(
            tiny("llama")[1], "amxint8+marlin", tmp_path / "pack", allow_high_perplexity=True
        )


def test_an_interrupted_conversion_resumes_to_the_same_bytes(command, tiny, tmp_path, monkeypatch):
    arguments = [tiny("granitemoe")[1], "--to", "marlin", "--parity", "off"]
    arguments += ["--calibration-tokens", 600]
    command("ktconvert", *arguments, "-o", "whole", "--threads", 1)
    sound = marlin.pack_words
    calls = iter(range(1000))

    def interrupted(*given):
        if next(calls) == 30:  # A layer has 22 matrices.
            raise KeyboardInterrupt
        return sound(*given)

    monkeypatch.setattr(marlin, "pack_words", interrupted)
    assert command("ktconvert", *arguments, "-o", "resumed").status != 0
    assert "Resuming" in command("ktconvert", *arguments, "-o", "resumed").err
    assert files(tmp_path / "resumed") == files(tmp_path / "whole")


def test_a_copy_that_cannot_fit_in_memory_is_refused(tiny_pack, refused, monkeypatch):
    pack = tiny_pack(target="marlin8")
    monkeypatch.setattr("ktrt.backends.native.repack.usable_memory", lambda: 200_000)
    refused(["ktrt", "run", pack, "--prompt", "a", "--device", "cpu"], "amxint8+marlin")


def test_weights_beyond_float16_scales_are_refused(source, refused):
    name = "model.layers.0.self_attn.k_proj.weight"
    edit_arrays(source, lambda arrays: arrays[name].mul_(1e9))
    arguments = ["ktconvert", source, "--to", "marlin", "--calibration", "none"]
    refused(arguments, "layers.0.attention.k=bf16")
