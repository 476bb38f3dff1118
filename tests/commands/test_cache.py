"""`ktrt run MODEL` runs what MODEL holds now, converts it once, and leaves no pack behind."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import ktconvert
import llama_cpp
from ktformats.staging import Staging
from ktrt.commands import cache
from local_hub import REPO
from real_models import SMOLLM
from tiny_models import contents, edit_json, edit_tensors

ASK = ["--raw", "--prompt", "Hello", "--max-tokens", 12, "--temperature", 0]


@pytest.fixture
def run(command, quick_cache, tmp_path):
    def run(model, *flags, status=0):
        run.outcome = command("ktrt", "run", model, "--cache-dir", "cache", *ASK, *flags)
        assert run.outcome.status == status, run.outcome.err
        return run.outcome.out

    def directly(model):
        ktconvert.convert(model, "auto", tmp_path / "direct", parity=False, force=True)
        return run("direct")

    run.cache = quick_cache
    run.directly = directly
    run.packs = lambda: [p for p in (tmp_path / "cache").iterdir() if p.name != "sources"]
    return run


def retrain(folder):
    """The file keeps its name, inode, size and time."""
    weights = next(folder.rglob("*.safetensors"))
    before = weights.stat()
    edit_tensors(copy := shutil.copytree(weights.parent, folder.parent / "new"), turn_around)
    weights.write_bytes((copy / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.rmtree(copy)


def turn_around(tensors):
    tensors["model.norm.weight"].neg_()


@pytest.mark.parametrize("named", ["folder", "config.json", "shards below", "link"])
def test_new_weights_are_served_and_the_old_pack_goes(run, source, tmp_path, named):
    model = {"config.json": source / "config.json", "link": tmp_path / "link"}.get(named, source)
    (tmp_path / "link").symlink_to(source)
    if named == "shards below":
        names = []
        edit_tensors(source, names.extend)
        (source / "below").mkdir()
        (source / "model.safetensors").rename(source / "below/model.safetensors")
        (index := source / "model.safetensors.index.json").write_text("{}")
        files = dict.fromkeys(names, "below/model.safetensors")
        edit_json(index, lambda content: content.update(weight_map=files))
    old = run(model)
    retrain(source)
    assert old != run(model) == run.directly(source)
    assert len(run.packs()) == 1


def test_a_new_file_of_settings_counts(run, source):
    (source / "generation_config.json").unlink()
    assert run(source).strip()
    (source / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(261))}}}')
    assert not run(source).strip()


def test_a_gguf_counts(run, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama")[1], tmp_path / "model")
    gguf = shutil.copy(llama_cpp.convert(tiny("llama")[1]), tmp_path / "a.gguf")
    old = run(gguf)
    retrain(folder)
    shutil.copy(llama_cpp.convert(folder), gguf)
    assert old != run(gguf) == run.directly(gguf)
    assert len(run.packs()) == 1


def test_what_changes_no_weights_converts_nothing(run, source, tmp_path):
    (log := source / "nohup.out").write_text("one\n")
    reply = run(source)
    log.write_text("one\ntwo\n")
    assert (run(source), run.cache.looks) == (reply, 1)
    (source / "notes.txt").touch()
    (source / "model.safetensors").touch()
    assert run(source) == run(shutil.copytree(source, tmp_path / "copy")) == reply
    assert (run.cache.conversions, len(run.packs())) == (1, 1)
    assert cache.look_up(str(tmp_path / "copy"), tmp_path / "cache", None, {})()[1] == "copy"

    retrain(source)  # The copy still needs the first pack.
    assert run(source) != run("copy") == reply
    assert (run.cache.conversions, len(run.packs())) == (2, 2)


def test_each_target_keeps_its_own_pack(run, source):
    for target in "bf16", "amxint8", "BF16":
        run(source, "--to", target)
    assert (run.cache.conversions, len(run.packs())) == (2, 2)


def test_a_hub_id_follows_its_branch(run, local_hub, source, tmp_path, monkeypatch):
    first = local_hub.push(contents(source))
    old = run(REPO)
    shutil.rmtree(tmp_path / "hub-cache")  # To free the disk.
    assert (run(REPO), run.cache.looks) == (old, 1)
    local_hub.push(contents(source) | {"README.md": b"New words."})
    assert (run(REPO), run.cache.conversions) == (old, 1)
    assert local_hub.downloaded.count("model.safetensors") == 1

    retrain(source)
    local_hub.push(contents(source))
    local_hub.busy = [True]
    assert old != (new := run(REPO)) == run.directly(source)
    assert len(run.packs()) == 1
    assert run(REPO, "--revision", first) == old

    local_hub.busy = [True] * 100
    assert run(REPO) == new
    assert "did not say whether" in run.outcome.err
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert run(REPO) == new
    assert "did not say whether" in run.outcome.err


def test_a_good_pack_stays_until_a_new_one_passes(run, source, short_parity):
    old = run(source)
    [good] = run.packs()
    (good / "notes.txt").write_text("mine")
    retrain(source)
    run.cache.parity = True
    for _ in range(2):
        run(source, status=1)
    assert run(source, "--skip-checks") != run(good) == old
    assert run.cache.conversions == 2

    edit_json(source / "config.json", lambda config: config.update(logits_scaling=3.0))
    run.cache.parity = False
    run(source)
    assert len(run.packs()) == 2
    assert os.listdir(good) == ["notes.txt"]


def test_an_unfinished_conversion_of_older_weights_is_removed(run, source, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "publish", interrupt)
        run(source, status=130)
    assert [path.suffix for path in run.packs()] == [".partial"]
    retrain(source)
    run(source)
    assert [path.suffix for path in run.packs()] == [""]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_conversion_stops_with_the_server(tmp_path, number):
    serve = [sys.executable, "-m", "ktrt", "serve", SMOLLM, "--to", "amxint4"]
    serve += ["--port", "0", "--cache-dir", tmp_path]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        while not list(tmp_path.glob("*.partial/scratch-*")):
            assert server.poll() is None
            time.sleep(0.05)
        server.send_signal(number)
        # The pipe ends only when the child has gone too.
        assert "Traceback" not in server.communicate(timeout=20)[1]
    [partial] = tmp_path.glob("*.partial")
    with Staging(partial.with_suffix("")):
        assert not partial.with_suffix("").exists()
