"""The hub's hiccups and revisions, and downloads that did not finish."""

import hashlib
import json
import os
import shutil
import time
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

import llama_cpp
import tiny_models
from gguf_files import rounded_copy
from ktconvert.sources import open_source
from ktconvert.sources.completeness import require_complete
from ktformats.errors import InputError
from local_hub import REPO
from quantized_models import EXPERTS, FORMATS, rewrite
from real_models import SMOLLM
from tiny_models import contents, edit_tensors

QUICKLY = ["--to", "bf16", "--parity", "off"]
FUSED = "model.layers.1.block_sparse_moe.input_linear.weight"


def zero(path, start, count):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(count))


def spans(path):
    """Each array's first byte and the one after its last, from the header alone."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:start])
    entries.pop("__metadata__", None)
    return {name: [start + at for at in e["data_offsets"]] for name, e in entries.items()}


def check(source):
    require_complete(open_source(str(source)), 1, False)


def revision_of(folder):
    return json.loads((folder / "manifest.json").read_text())["origin"]["revision"]


def test_one_503_anywhere_changes_nothing(command, local_hub, source, tmp_path):
    files, convert = contents(source), ["ktconvert", REPO, *QUICKLY, "-o", "pack", "--force"]
    small = {name: files[name] for name in ("config.json", "tokenizer.json", "model.safetensors")}
    local_hub.push(small)
    assert command(*convert).status == 0
    local_hub.requests.clear()
    local_hub.push(small)
    assert command(*convert).status == 0
    for place in range(len(local_hub.requests)):
        latest = local_hub.push(small)  # The cache has an older commit to fall back on.
        local_hub.busy = [False] * place + [True]
        assert command(*convert).status == 0
        assert revision_of(tmp_path / "pack") == latest


def test_a_hub_that_stays_busy_is_not_blamed_on_the_login(command, local_hub):
    local_hub.busy = [True] * 100
    outcome = command("ktconvert", REPO, *QUICKLY)
    assert (outcome.status, "503" in outcome.err, "login" in outcome.err) == (2, True, False)


def test_a_revision_can_be_named(command, refused, local_hub, source, tiny, tmp_path):
    old = local_hub.push(contents(source), "v1")
    local_hub.push(contents(tiny("llama")[1]))
    for named in [REPO, "--revision", "v1"], [f"{REPO}@v1"], [f"{REPO}@{old}"]:
        assert command("ktconvert", *named, *QUICKLY, "--force").out == "model-bf16\n"
        assert revision_of(tmp_path / "model-bf16") == old
        assert "granitemoe" in command("ktconvert", "inspect", *named).out
    refused(["ktconvert", f"{REPO}@v9", *QUICKLY, "-o", "x"], "no such revision")
    refused(["ktconvert", source, "--revision", "v1", *QUICKLY], "--revision is for")
    refused(["ktconvert", f"{REPO}@v1", "--revision", "v2", *QUICKLY], "one revision")


def test_the_hubs_hash_catches_one_wrong_byte(refused, local_hub, source, tmp_path):
    local_hub.push(contents(source))
    local_hub.spoil = lambda name, was: was[:-2] + b"12" if name.endswith("tensors") else was
    refused(["ktconvert", REPO, *QUICKLY], "model.safetensors", "SHA-256")
    [snapshot] = tmp_path.glob("hub-cache/*/snapshots/*")
    refused(["ktconvert", snapshot, *QUICKLY], "model.safetensors", "SHA-256")
    zero(snapshot / "model.safetensors", spans(source / "model.safetensors")[FUSED][0] + 70, 9000)
    refused(["ktconvert", snapshot, *QUICKLY], "model.safetensors", FUSED)


def test_zeros_that_the_hub_vouches_for_are_the_models_own(command, local_hub, source):
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].zero_())
    local_hub.push(contents(source))
    assert command("ktconvert", REPO, *QUICKLY).status == 0


def test_the_note_of_a_download_into_a_folder_counts_until_the_file_is_saved_again(source):
    weights = source / "model.safetensors"
    note = source / ".cache/huggingface/download/model.safetensors.metadata"
    note.parent.mkdir(parents=True)
    sha256 = hashlib.sha256(weights.read_bytes()).hexdigest()
    edit_tensors(source, lambda tensors: tensors[FUSED].neg_())
    note.write_text(f"{'c' * 40}\n{sha256}\n{time.time()}\n")
    with pytest.raises(InputError, match="SHA-256"):
        check(source)
    os.utime(weights, (time.time() + 5,) * 2)
    check(source)


def test_six_megabytes_of_zeros_in_a_real_model(command, refused, tmp_path):
    folder = open_source(SMOLLM).location.path
    weights = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    check(weights.parent)
    zero(weights, 150 << 20, 6 << 20)
    hit = [n for n, (a, b) in spans(weights).items() if a < 156 << 20 and b > 150 << 20]
    outcome = command("ktconvert", "model", "--to", "amxint8")
    assert outcome.status == 2
    assert any(f"model.safetensors: tensor {name} " in outcome.err for name in hit)
    assert os.listdir(tmp_path) == ["model"]


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """For each form of one model: what to convert, its file, and where that has matrices."""
    work, sizes = tmp_path_factory.mktemp("forms"), {"hidden_size": 384, "num_hidden_layers": 1}
    model = tiny_models.build("qwen3_moe", moe_intermediate_size=128, head_dim=32, **sizes)
    folders = [plain := tiny_models.save(model, work / "plain")]
    for form in "fp8", "gptq":
        rewrite(plain, work / form, next(FORMATS[f] for f in FORMATS if form in f), EXPERTS)
        folders.append(work / form)
    found = []
    for folder in folders:
        [file] = folder.glob("*.safetensors")
        found.append((folder, file, [(a, b) for a, b in spans(file).values() if b - a > 20_000]))
    q8 = GGMLQuantizationType.Q8_0
    gguf = rounded_copy(
        llama_cpp.convert(plain), work / "a.gguf", lambda n: q8 if "exps" in n else None
    )
    large = [each for each in GGUFReader(gguf).tensors if each.n_bytes > 20_000]
    return [*found, (gguf, gguf, [(t.data_offset, t.data_offset + t.n_bytes) for t in large])]


@settings(max_examples=40)
@given(st.data())
def test_a_hole_is_found_wherever_it_lies(forms, data):
    source, file, matrices = data.draw(st.sampled_from(forms))
    start, stop = data.draw(st.sampled_from(matrices))
    first = data.draw(st.integers(start, stop - 16384)) // 4096 * 4096 + 4096
    whole = file.read_bytes()
    zero(
        file, first, min(data.draw(st.sampled_from([12288, 1 << 16, 1 << 18])), len(whole) - first)
    )
    try:
        with pytest.raises(InputError, match=rf"{file.name}: tensor \S+ .*unfinished"):
            check(source)
    finally:
        file.write_bytes(whole)


def test_each_form_is_whole_as_it_was_saved(forms):
    for source, _, _ in forms:
        check(source)


@pytest.mark.parametrize(
    ("kind", "pattern", "index", "sound"),
    [
        ("granitemoe", "layers.1.block_sparse_moe.*put_linear", 3, True),
        ("granitemoe", "layers.1.block_sparse_moe.input", np.s_[2, 10:90], True),
        ("qwen3_moe", "layers.0.mlp.experts.4.", np.s_[:], True),
        ("llama", "layers.0.mlp.up_proj", np.s_[40:52], True),
        ("llama", "embed_tokens", np.s_[230:], True),
        ("llama3", "bias", np.s_[:], True),
        ("qwen3_next", "input_layernorm", np.s_[:], True),  # It holds the gain less one.
        ("granitemoe", "layers.1.block_sparse_moe.input", np.s_[1:5], False),
        ("granitemoe", "layers.1.block_sparse_moe.router", np.s_[:], False),
        ("qwen3_moe", "layers.0.mlp.experts.*up_proj", np.s_[:], False),
        ("llama", "layers.0.mlp.up_proj", np.s_[10:70], False),
        ("llama", "layers.1.self_attn.k_proj", np.s_[:], False),
        ("llama", "layers.1.input_layernorm", np.s_[:], False),
    ],
)
def test_a_models_own_zeros_are_told_from_damage(
    command, tiny, tmp_path, kind, pattern, index, sound
):
    def change(tensors):
        hit.extend(name for name in tensors if fnmatchcase(name, f"*{pattern}*"))
        for name in hit:
            tensors[name][index] = torch.tensor(0)

    hit, convert = [], ["ktconvert", "model", *QUICKLY]
    edit_tensors(shutil.copytree(tiny(kind)[1], tmp_path / "model"), change)
    assert hit
    outcome = command(*convert)
    assert outcome.status == (0 if sound else 2)
    if not sound:
        assert any(f"model.safetensors: tensor {name} " in outcome.err for name in hit)
        assert command(*convert, "--allow-zeros").status == 0


def test_a_download_managers_own_mark(refused, source):
    (source / "model.safetensors.aria2").touch()
    refused(["ktconvert", source, *QUICKLY], "model.safetensors.aria2", "unfinished")
