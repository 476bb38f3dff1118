"""Each gets one message that names the file or tensor, and exit 2; and nothing is lost."""

import errno
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_models
from ktconvert.packing.packer import Packer
from tiny_models import contents, edit_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 99\n"
CONVERT = ["ktconvert", "model", "--to", "amxint8", "--parity", "off"]
RUN = ["ktrt", "run", "pack", "--prompt", "hi", "--max-tokens", "1"]
EXPERTS = "model.layers.1.block_sparse_moe.input_linear.weight"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def test_a_missing_folder(refused):
    refused(CONVERT, "model does not exist")
    refused(["ktconvert", "inspect", "./no/such/place"], "no/such/place does not exist")
    refused(["ktrt", "bench", "pack"], "pack is not a folder")


@pytest.mark.parametrize(
    ("line", "hints"),
    [
        ("ktrt serve -m x.gguf --ctx-size=8", ["-m, use MODEL", "--ctx-size, use --max-model-len"]),
        ("ktrt convert model", ["convert, use the command ktconvert"]),
        ("ktconvert serve pack", ["serve, use the command ktrt serve"]),
        ("ktconvert --input-path x --quant-method int4", ["use SOURCE", "use --to amxint4"]),
        ("ktrt serve --nonsense", []),
    ],
)
def test_another_programs_words_get_ours(command, line, hints):
    outcome = command(*line.split())
    assert (outcome.status, outcome.err.count("In place of")) == (2, len(hints))
    assert all(hint in outcome.err for hint in hints)


def test_a_hub_id_that_cannot_be_fetched(refused, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("No route to the hub.\nA long explanation")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    refused(
        ["ktconvert", "models/typo", "--to", "amxint8"], "models/typo is not a folder", "No route"
    )


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_shard(refused, tiny, tmp_path, keep):
    folder = tiny_models.save(tiny("granitemoe")[0], tmp_path / "model", max_shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:keep])
    refused(CONVERT, shard.name, "truncated")
    shard.unlink()
    refused(CONVERT, shard.name, "is missing")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer(refused, source, name):
    (source / name).write_text(LFS_POINTER)
    refused(CONVERT, name, "git lfs pull")


def test_pickled_weights_are_never_opened(refused, source):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    refused(CONVERT, "no .safetensors", "never opened")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mamba"}, ["config.json", "'mamba'", "granitemoe"]),
        ({"hidden_act": "gelu"}, ["config.json", "hidden_act", "'gelu'"]),
        ({"sliding_window": 128}, ["config.json", "sliding_window"]),
        ({"rope_parameters": {"rope_type": "dynamic"}}, ["config.json", "'dynamic'"]),
        ({"hidden_size": "big"}, ["config.json", "hidden_size"]),
        ({"num_experts_per_tok": 7}, ["config.json", "num_experts_per_tok"]),
        ({"num_hidden_layers": 10**9}, ["config.json", "num_hidden_layers"]),
        ({"num_hidden_layers": 3}, ["lacks the tensor model.layers.2."]),
        ({"num_hidden_layers": 1}, ["holds model.layers.1.", "does not use"]),
        ({"intermediate_size": 64}, ["input_linear", "[6, 200, 72]", "[6, 128, 72]"]),
        ({"tie_word_embeddings": False}, ["lacks the tensor lm_head.weight"]),
    ],
)
def test_a_config_that_we_cannot_honour(refused, source, change, words):
    edit_json(source / "config.json", lambda config: config.update(change))
    refused(CONVERT, *words)


def test_a_tied_head_may_be_saved_twice_if_both_agree(refused, command, source):
    edit_tensors(source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    assert command(*CONVERT, "-o", "twice").status == 0
    edit_tensors(source, lambda t: t.update({"lm_head.weight": -t["lm_head.weight"]}))
    refused(CONVERT, "lm_head.weight differs", "tie_word_embeddings")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_source_tensor_that_is_not_finite(refused, source, tmp_path, value):
    edit_tensors(source, lambda tensors: tensors[EXPERTS][4, 150, 3:4].fill_(value))
    before = contents(source)
    refused(CONVERT, EXPERTS, f"holds {value} at [4, 150, 3]")
    assert os.listdir(tmp_path) == ["model"]
    assert contents(source) == before


def test_too_little_disk_is_refused_before_any_work(refused, source, tmp_path, monkeypatch):
    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=10**6))
    refused(CONVERT, "model-amxint8 needs", "1 MB free")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("call", ["posix_fallocate", "pwrite", "fsync"])
def test_a_disk_that_fills_leaves_the_old_pack(refused, source, pack, tmp_path, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(pack)
    monkeypatch.setattr(os, call, full)
    refused([*CONVERT, "-o", "pack", "--force"], "layer-000.safetensors", "No space left")
    assert sorted(os.listdir(tmp_path)) == ["model", "pack"]
    assert contents(pack) == before


def test_only_a_pack_is_replaced_and_only_with_force(refused, command, source, pack):
    before = contents(source)
    refused([*CONVERT, "-o", "pack"], "pack already holds a pack", "--force")
    refused([*CONVERT, "-o", "model", "--force"], "model exists and is not a pack")
    refused([*CONVERT, "-o", ".", "--force"], "is not a pack")
    other = shutil.copytree(source, source.parent / "other")
    (other / "config.json").rename(other / "manifest.json")
    refused([*CONVERT, "-o", "other", "--force"], "other exists and is not a pack")
    refused(["ktconvert", "pack", "--to", "amxint8"], "already a pack")
    assert (
        command("ktconvert", "model", "--to", "BF16", "--parity=off", "-o", pack, "--force").status
        == 0
    )
    assert '"target": "bf16"' in (pack / "manifest.json").read_text()
    assert contents(source) == before


def test_two_conversions_never_share_a_folder(refused, command, source, monkeypatch, tmp_path):
    real_pack, second = Packer.pack, []

    def pack_and_intrude(self, piece):
        if piece.weight.name == "head":
            arguments = [sys.executable, "-m", *CONVERT]
            second.append(subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path))
        real_pack(self, piece)

    monkeypatch.setattr(Packer, "pack", pack_and_intrude)
    assert command(*CONVERT).status == 0
    assert second[0].returncode == 2
    assert "Another conversion" in second[0].stderr
    assert command("ktconvert", "verify", "model-amxint8").status == 0


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "word"),
    [
        ("layer-001.safetensors", flip_last_byte, "layers.1.experts.down"),
        ("layer-001.safetensors", lambda path: os.truncate(path, 5000), "truncated"),
        ("layer-001.safetensors", os.unlink, "missing"),
        ("outer.safetensors", lambda path: path.write_text(LFS_POINTER), "Git LFS"),
        ("tokenizer.json", flip_last_byte, "checksum"),
        ("probe.safetensors.zst", flip_last_byte, "checksum"),
        ("manifest.json", lambda path: os.truncate(path, 500), "not valid JSON"),
        ("manifest.json", os.unlink, "not a pack"),
        (
            "manifest.json",
            lambda path: edit_json(path, lambda m: m.update(version=99)),
            "Upgrade ktrt",
        ),
    ],
)
def test_a_damaged_or_newer_pack(refused, pack, name, damage, word):
    damage(pack / name)
    refused(RUN, name, word)


@pytest.mark.parametrize("kind", ["encoding", "rotation", "layout"])
def test_an_unknown_storage_is_refused_by_name(refused, pack, kind):
    edit_json(pack / "manifest.json", lambda m: m["tensors"]["head"].update({kind: "future"}))
    refused(RUN, "'head'", f"{kind} 'future'")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["--to", "int3"], "amxint4"),
        (["--set", "layers.0.*"], "PATTERN=ENCODING"),
        (["--set", "layers.9.*=int8"], "matches no tensor"),
        (["--set", "*router=int8"], "matches no tensor"),
        (["--to", "amxint4", "--calibration", "absent.txt"], "absent.txt is not a file"),
    ],
)
def test_bad_conversion_options(refused, source, arguments, word):
    refused([*CONVERT, *arguments], word)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["--device", "gpu"], "auto, cpu, cuda"),
        (["--max-model-len", "5000"], "context of 1024"),
        (["--max-model-len", "500", "--max-total-tokens", "64"], "holds 64 tokens"),
        (["--temperature", "-1"], "temperature"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
    ],
)
def test_bad_run_options(refused, pack, arguments, word):
    refused([*RUN, *arguments], word)
