"""What a SOURCE may be: on disk, and on a hub that is a folder of this test's own."""

import hashlib
import io
import shutil
from collections import namedtuple
from fnmatch import fnmatchcase

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.hf_api import RepoFile

import llama_cpp
import tiny_models
from gguf_files import DOWN, Type, all_weights, refusal, write
from ktconvert.sources import open_headers, open_source
from ktconvert.sources.locate import source_name
from ktformats.errors import InputError

COMMIT = "c0" * 20
REPO = "owner/Tiny-GGUF"


def test_paths_with_spaces_and_chinese(tmp_path):
    path = write(tmp_path / "我的 模型 [v2]" / "小 模型.GGUF")
    assert open_source(str(path)).location.name == "小 模型"
    assert open_source(str(path.parent)).files == [path]


def test_a_blob_is_known_by_its_magic(tmp_path):
    blob = write(tmp_path / "blobs" / f"sha256-{'ab' * 32}")
    (blob.parent / f"sha256-{'cd' * 32}").write_text("{}")
    assert open_source(str(blob)).location.name == "sha256-abababababab"
    assert open_source(str(blob.parent)).files == [blob]
    refusal(blob.parent / f"sha256-{'cd' * 32}", "not a GGUF")


def test_a_folder_with_several_models_names_them(tmp_path):
    write(tmp_path / "a-Q8_0.gguf")
    write(tmp_path / "mmproj-F16.gguf", architecture="clip")
    for name in ("._a-Q8_0.gguf", "imatrix.gguf"):
        (tmp_path / name).write_text("")
    assert open_source(str(tmp_path)).files == [tmp_path / "a-Q8_0.gguf"]
    write(tmp_path / "Q4_K_M" / "a.gguf", split_max_tensors=6)
    message = refusal(tmp_path, "a-Q8_0.gguf", "Q4_K_M/a-00001-of-00002.gguf")
    assert "mmproj" not in message
    assert "a-00002" not in message


def test_a_gguf_beside_safetensors(source):
    path = write(source / "made.gguf")
    refusal(source, "made.gguf", "config.json (for the safetensors)")
    assert open_source(str(path)).format == "gguf"
    chosen = open_source(str(source / "config.json"))
    assert (chosen.format, chosen.location.name) == ("safetensors", "model")


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    refusal("models/typo.gguf", "does not exist")
    (tmp_path / "link.gguf").symlink_to("gone")
    refusal("link.gguf", "link.gguf is missing")


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-30B-A3B"),
        ("unsloth/Qwen3-GGUF:UD-Q4_K_XL", "unsloth/Qwen3-UD-Q4_K_XL"),
        ("a/b:Q8_0/b-Q8_0-00001-of-00002.gguf", "a/b-Q8_0"),
        ("/x/granite-3.1-Q4_K_M-00002-of-00003.gguf", "granite-3.1-Q4_K_M"),
        ("/x/qwen3:30b.gguf", "qwen3-30b"),
        (f"/x/models--a--b/snapshots/{COMMIT}", "a/b"),
        (f"/x/models--a--b/blobs/{'0' * 64}", "a/b"),
    ],
)
def test_names(given, name):
    assert source_name(given) == name


def test_a_folder_named_only_by_its_quantization(tmp_path):
    write(tmp_path / "Q4_K_M" / "Tiny-Q4_K_M.gguf", split_max_tensors=6)
    assert source_name(str(tmp_path / "Q4_K_M")) == "Tiny-Q4_K_M"


class Hub:
    """Serves the folders under `root`, and keeps a cache laid out as the real one."""

    def __init__(self, folder):
        self.root, self.cache = folder / "hub", folder / "cache"
        self.online, self.commit = True, COMMIT
        self.downloaded, self.bars = [], []

    def files(self, repo):
        paths = sorted(path for path in (self.root / repo).rglob("*") if path.is_file())
        return {path.relative_to(self.root / repo).as_posix(): path.read_bytes() for path in paths}

    def list_repo_tree(self, repo, revision, recursive):
        if not self.online:
            raise ConnectionError("No route to the hub")
        for name, content in self.files(repo).items():
            yield RepoFile(path=name, size=len(content), oid=hashlib.sha1(content).hexdigest())

    def snapshot_download(self, repo, allow_patterns, revision=None):
        home = self.cache / f"models--{repo.replace('/', '--')}"
        snapshot = home / "snapshots" / self.commit
        self.bars.append(not huggingface_hub.utils.are_progress_bars_disabled())
        for name, content in self.files(repo).items():
            if any(fnmatchcase(name, pattern) for pattern in allow_patterns):
                blob = home / "blobs" / hashlib.sha1(content).hexdigest()
                for folder in (blob.parent, (snapshot / name).parent):
                    folder.mkdir(parents=True, exist_ok=True)
                if not blob.exists():
                    blob.write_bytes(content)
                    self.downloaded.append(name)
                (snapshot / name).symlink_to(blob)
        return str(snapshot)

    def model_info(self, repo, revision, timeout):
        if not self.online:
            raise ConnectionError("No route to the hub")
        return huggingface_hub.ModelInfo(id=repo, sha=self.commit)

    def open(self, path, mode, revision, block_size):
        return io.BytesIO((self.root / path).read_bytes())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", hub.list_repo_tree)
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: hub)
    return hub


SPLITS = [f"Q4_K_M/Tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture
def quantizations(hub):
    folder = hub.root / REPO
    write(folder / "Q4_K_M" / "Tiny-Q4_K_M.gguf", split_max_tensors=6)
    for name in (
        "Tiny-Q4_K",
        "Tiny-UD-Q4_K_XL",
        "Tiny.Q2_K",
        "Tiny-UD-Q2_K",
        "BF16/[all]",
        "mmproj-BF16",
    ):
        write(folder / f"{name}.gguf", {"general.name": name})
    return folder


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", SPLITS),
        ("q4_k", ["Tiny-Q4_K.gguf"]),
        ("UD-Q4_K_XL", ["Tiny-UD-Q4_K_XL.gguf"]),
        ("Q4_K_XL", ["Tiny-UD-Q4_K_XL.gguf"]),
        ("Q2_K", ["Tiny.Q2_K.gguf"]),
        ("BF16", ["BF16/[all].gguf"]),
        (SPLITS[1], SPLITS),
    ],
)
def test_a_tag_fetches_just_that_quantization(hub, quantizations, tag, files):
    source = open_source(f"{REPO}:{tag}")
    assert hub.downloaded == files
    assert (source.location.revision, source.location.download_bytes) == (COMMIT, 0)
    assert all_weights(source) == all_weights(open_source(str(quantizations / files[0])))


def test_the_quantizations_are_listed(hub, quantizations):
    tags = "BF16, Q4_K_M, Q4_K, UD-Q2_K, UD-Q4_K_XL, Q2_K"
    refusal(REPO, "several", tags, f"{REPO}:Q4_K_M")
    refusal(f"{REPO}:Q5_K_M", "no Q5_K_M", tags)
    write(quantizations / "Other-Q4_K.gguf")
    refusal(f"{REPO}:Q4_K", "Other-Q4_K, Tiny-Q4_K")
    (quantizations / SPLITS[1]).unlink()
    refusal(f"{REPO}:Q4_K_M", f"lacks {SPLITS[1]}")
    assert hub.downloaded == []


def test_the_only_gguf_needs_no_tag(hub):
    write(hub.root / REPO / "tiny.gguf")
    assert open_source(REPO).location.name == REPO


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"architecture": "mamba"}, "'mamba' is not supported"),
        ({"keys": {"tokenizer.ggml.pre": "new"}}, "--config"),
        ({"arrays": {DOWN: (np.zeros(8, "u1"), Type.F32, (16, 512))}}, "truncated"),
    ],
)
def test_what_the_header_rules_out_is_not_downloaded(hub, options, word):
    write(hub.root / REPO / "tiny.gguf", **options)
    assert refusal(REPO, word).startswith(f"{REPO}/tiny.gguf")
    assert hub.downloaded == []


def test_too_little_disk_is_refused_first(hub, quantizations, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    refusal(f"{REPO}:Q4_K_M", "needs 0.1 MB", hub.cache, "HF_HUB_CACHE")
    assert hub.downloaded == []


def test_the_cache_is_quiet_and_works_offline_and_by_path(hub, quantizations):
    first = open_source(f"{REPO}:Q4_K_M")
    assert hub.bars == [False, True]
    hub.commit, hub.bars = "d1" * 20, []  # A new commit that changes no weights.
    with open_headers(f"{REPO}:Q4_K_M") as source:
        assert all_weights(source) == all_weights(first)
    hub.online = False
    assert all_weights(open_source(f"{REPO}:Q4_K_M")) == all_weights(first)
    refusal(f"{REPO}:Q2_K", "cannot be reached")
    assert (hub.downloaded, any(hub.bars)) == (SPLITS, False)
    assert all(path.is_symlink() for path in first.files)
    assert open_source(str(first.files[0].parents[1])).files == first.files


def test_config_by_id_fetches_only_the_small_files(hub, tiny):
    for repo, kind in (("owner/right", "llama"), ("owner/wrong", "llama3")):
        shutil.copytree(tiny(kind)[1], hub.root / repo)
    shutil.copytree(llama_cpp.convert(tiny("llama")[1]).parent, hub.root / REPO)
    refusal(REPO, "hidden_size is 192", config="owner/wrong")
    assert "model.gguf" not in hub.downloaded
    assert open_source(REPO, "owner/right").family == "llama"
    refusal("owner/right", "--config is for a GGUF", config="owner/right")
    refusal("owner/right:Q8_0", "holds no GGUF")
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize("form", ["gguf", "safetensors"])
def test_headers_alone_describe_a_model(hub, tiny, form):
    model, folder = tiny("llama3")
    served = hub.root / "owner/model"
    if form == "gguf":
        shutil.copytree(llama_cpp.convert(folder, "--split-max-tensors", "20").parent, served)
    else:
        tiny_models.save(model, served, max_shard_size="100KB")
    local, weights = open_source(str(served)), list(served.glob(f"*.{form}"))
    with open_headers("owner/model") as source:
        assert source.location.download_bytes == sum(path.stat().st_size for path in weights)
        assert (source.model.config.used, source.nbytes) == (local.model.config.used, local.nbytes)
        assert not source.read(source.model.head).any()
    assert not source.location.path.exists()
    assert not {path.name for path in weights} & set(hub.downloaded)
    assert all_weights(open_source("owner/model")) == all_weights(local)


def test_safetensors_of_an_unknown_architecture_are_not_downloaded(hub, tiny):
    served = shutil.copytree(tiny("llama")[1], hub.root / "owner/model")
    tiny_models.edit_json(served / "config.json", lambda config: config.update(model_type="new"))
    refusal("owner/model", "'new' is not supported")
    assert "model.safetensors" not in hub.downloaded


def test_a_damaged_shard_is_named_by_its_repository(hub, tiny):
    served = shutil.copytree(tiny("llama")[1], hub.root / "owner/model")
    (served / "model.safetensors").write_bytes(b"\xff" * 100)
    with (
        pytest.raises(InputError, match=r"^owner/model/model.safetensors"),
        open_headers("owner/model"),
    ):
        pass


@pytest.mark.parametrize(
    ("weights", "beside"),
    [
        ("model.safetensors", "consolidated.safetensors"),
        ("model.safetensors", "model-Q8_0.gguf"),
        ("model.safetensors", "model.safetensors.index.json"),
        ("gptq_model-4bit.safetensors", "onnx/model.safetensors"),
    ],
)
def test_only_the_weights_that_are_read_are_downloaded(hub, tiny, weights, beside):
    served = shutil.copytree(tiny("llama")[1], hub.root / "owner/model")
    (served / "model.safetensors").rename(served / weights)
    (served / beside).parent.mkdir(exist_ok=True)
    (served / beside).write_text('{"weight_map": {"lm_head.weight": "merged.safetensors"}}')
    assert open_source("owner/model").format == "safetensors"
    assert [name for name in hub.downloaded if name.endswith(("tensors", "gguf"))] == [weights]
