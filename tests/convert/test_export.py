"""`ktconvert export`, loaded by transformers and compressed-tensors."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file

import ktconvert
import ktrt
import llama_cpp
import tiny_models
from ktconvert.export import export
from ktconvert.export.spelling import SPELLINGS
from ktconvert.sources import open_source
from ktrt.models import FAMILIES
from tiny_models import KINDS, random_tokens, row_errors

TOKENS = random_tokens(100)
PLAINLY = {"calibration": "none", "parity": False}
UNEXPORTED = {"glm_ocr", "gpt_oss", "gemma4", "qwen4_exp", "qwen4_moe", "deepseek_v4"}
UNEXPORTED |= {"kimi_linear", "glm5_next", "minimax_m3", "minimax_m3_vl"}


def make_source(kind, folder):
    return tiny_models.save(tiny_models.build(kind, **tiny_models.in_whole_groups(kind)), folder)


def export_of(source, target, folder, **options):
    pack = ktconvert.convert(source, target, folder / "pack", **PLAINLY, **options)
    return pack, export(pack, folder / "export", None, False)


def arrays_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def scheme_of(quantization, module):
    """By vLLM's rules: ignored, or the first target that names it, or else "Linear"."""

    def names(targets):
        return any(re.match(t[3:], module) if t.startswith("re:") else t == module for t in targets)

    groups = list(quantization["config_groups"].values())
    [linear] = [group for group in groups if "Linear" in group["targets"]]
    found = next((group for group in groups if names(group["targets"])), linear)
    return None if names(quantization["ignore"]) else found


def decompressed(folder):
    """A float folder, by the compressed-tensors library, with granite's experts fused."""
    plain = shutil.copytree(
        folder, folder.with_name("plain"), ignore=lambda _, n: [f for f in n if "safetensors" in f]
    )
    config, arrays = json.loads((folder / "config.json").read_text()), arrays_of(folder)
    quantization = config.pop("quantization_config")
    for module in [key.removesuffix(".weight_packed") for key in arrays if "_packed" in key]:
        own = {
            f"weight_{p}": arrays.pop(f"{module}.weight_{p}") for p in ("packed", "scale", "shape")
        }
        scheme = QuantizationScheme(**scheme_of(quantization, module))
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        arrays[f"{module}.weight"] = compressor.decompress(own, scheme)["weight"].float()
    for layer in range(config["num_hidden_layers"] * (config["model_type"] == "granitemoe")):
        block, experts = (
            f"model.layers.{layer}.block_sparse_moe.",
            range(config["num_local_experts"]),
        )
        gate, down, up = (
            torch.stack([arrays.pop(f"{block}experts.{e}.w{w}.weight") for e in experts])
            for w in "123"
        )
        arrays[f"{block}input_linear.weight"] = torch.cat([gate, up], 1)
        arrays[f"{block}output_linear.weight"] = down
    save_file(arrays, plain / "model.safetensors", {"format": "pt"})
    (plain / "config.json").write_text(json.dumps(config))
    return plain


def assert_gives_our_logits(folder, pack):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS])).logits[0].numpy()
    with ktrt.load(pack, device="cpu", kv_cache_dtype="f16") as ours:
        # Each of about ten of our products rounds its inputs or its weights by under 0.7%.
        assert np.median(row_errors(ours.logits(TOKENS), theirs)) < 0.007 * 10**0.5


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        *((kind, "marlin") for kind in KINDS if kind not in UNEXPORTED),
        ("llama", "marlin8"),
        ("qwen3_moe", "marlin8"),
    ],
)
def test_transformers_gives_our_logits(tmp_path, kind, target):
    source = make_source(kind, tmp_path / "model")
    pack, folder = export_of(source, target, tmp_path)
    arrays = arrays_of(folder)
    floats = {
        key.split(".")[-2]
        for key, each in arrays.items()
        if each.ndim == 2 and key.endswith(".weight")
    }
    assert not floats & {"q_proj", "o_proj", "up_proj", "down_proj", "w2", "q_b_proj", "out_proj"}
    if kind != "granitemoe":  # Whose experts transformers reads only fused, and so only in float.
        names = {re.sub(r"_(packed|scale|shape)$", "", key) for key in arrays}
        assert names == set(arrays_of(source))
    assert_gives_our_logits(decompressed(folder) if kind == "granitemoe" else folder, pack)


def test_each_family_has_a_spelling_or_is_refused_whatever_its_target(refused, tiny_pack):
    assert SPELLINGS.keys() == FAMILIES.keys() - UNEXPORTED
    refused(["ktconvert", "export", tiny_pack("gpt_oss")], "gpt_oss", "cannot be exported")


def test_a_ggufs_pack_in_many_shards_with_its_text_files(tmp_path, monkeypatch):
    monkeypatch.setattr("ktconvert.export.shards._SHARD_BYTES", 100_000)
    monkeypatch.setattr("ktrt.ops._BLOCK_ELEMENTS", 1)
    source = make_source("deepseek_v3", tmp_path / "model")
    pack, folder = export_of(llama_cpp.convert(source), "marlin", tmp_path)
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_gives_our_logits(folder, pack)
    config = json.loads((folder / "config.json").read_text())
    published = json.loads((source / "config.json").read_text())
    for key in ("architectures", "n_routed_experts", "first_k_dense_replace", "scoring_func"):
        assert config[key] == published[key]
    chat = [{"role": "user", "content": "你好 1+1"}]
    found, expected = (
        transformers.AutoTokenizer.from_pretrained(each).apply_chat_template(chat)["input_ids"]
        for each in (folder, source)
    )
    assert found == expected
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [256]
    assert open_source(str(folder)).family == "deepseek_v3"


def test_vllm_finds_the_scheme_of_each_fused_module(tmp_path):
    overrides = [
        "layers.1.attention.[qkv]=int4",
        "layers.0.attention.k=int4",
        "layers.0.*.down=int8",
    ]
    source = make_source("glm4_moe", tmp_path / "model")
    pack, folder = export_of(source, "marlin", tmp_path, overrides=overrides)
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    for module, bits in {
        "0.self_attn.qkv_proj": None,  # Its parts differ, so it is in float.
        "0.self_attn.o_proj": 8,
        "0.mlp.gate_up_proj": 8,
        "1.self_attn.qkv_proj": 4,
        "1.mlp.shared_experts.gate_up_proj": 8,
        "1.mlp.experts.0.down_proj": 4,
        "1.mlp.gate": None,
    }.items():
        scheme = scheme_of(quantization, f"model.layers.{module}")
        assert (scheme and scheme["weights"]["num_bits"]) == bits, module
    assert_gives_our_logits(folder, pack)


def test_widths_that_are_not_whole_groups_are_written_in_float(command, tiny_pack, tmp_path):
    pack = tiny_pack("qwen3_moe", "marlin")
    outcome = command("ktconvert", "export", pack, "--format", "compressed-tensors", "-o", "out")
    assert (outcome.status, outcome.out) == (0, "out\n")
    assert "not whole groups" in outcome.err
    assert_gives_our_logits(tmp_path / "out", pack)


def test_only_a_whole_export_replaces_only_an_export(
    command, refused, tiny_pack, source, tmp_path, monkeypatch
):
    pack = shutil.copytree(tiny_pack(target="marlin"), tmp_path / "pack")
    refused(["ktconvert", "export", tiny_pack()], "--to marlin")
    refused(["ktconvert", "export", pack, "-o", source, "--force"], "not an export")
    refused(["ktconvert", "export", pack, "-o", pack, "--force"], "the pack itself")
    arguments = ["ktconvert", "export", pack, "-o", "out"]
    assert command(*arguments).status == 0
    refused(arguments, "--force")
    assert command(*arguments, "--force").status == 0
    before = sorted(tmp_path.rglob("*"))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("ktconvert.export.shards.write_at", full_disk)
    refused([*arguments, "--force"], "No space")
    assert sorted(tmp_path.rglob("*")) == before
