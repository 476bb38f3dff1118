"""A good pack outlives a failed replacement, and only files that we wrote are ever deleted."""

import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest
import zstandard

import ktconvert
from ktformats import staging
from tiny_models import contents

QUICKLY = ["--to", "bf16", "--parity", "off"]
THEIRS = {"README.md": b"mine", "calibration.txt": b"Some text.", "model-a.safetensors": b"x"}


def add_their_files(folder):
    (folder / ".git").mkdir()
    for name, content in THEIRS.items():
        (folder / name).write_bytes(content)
    (folder / ".git/HEAD").write_text("main")


def take_their_files(folder):
    assert (folder / ".git/HEAD").read_text() == "main"
    shutil.rmtree(folder / ".git")
    for name, content in THEIRS.items():
        assert (folder / name).read_bytes() == content
        (folder / name).unlink()


@pytest.fixture
def ways(command, source, tiny_pack, tmp_path):
    """Each command that fills a folder, less its -o."""
    assert command("ktconvert", "archive", tiny_pack(), "-o", "a.tar.zst").status == 0
    return {
        "convert": ["ktconvert", source, *QUICKLY],
        "unpack": ["ktconvert", tmp_path / "a.tar.zst"],
        "export": ["ktconvert", "export", tiny_pack("llama", "marlin8")],
    }


def test_a_pack_that_fails_parity_does_not_replace_a_good_one(command, source, pack, short_parity):
    before, convert = contents(pack), ["ktconvert", source, "--to", "bf16", "--force", "-o"]
    assert command(*convert, "failed").status == 1
    assert command("ktconvert", "archive", "failed").status == 0
    for arguments in ["ktconvert", "failed.tar.zst", "--force", "-o"], convert:
        outcome = command(*arguments, pack)
        assert outcome.status == 1
        assert "is left as it was" in outcome.err.splitlines()[-1]
        assert {name: (pack / name).read_bytes() for name in before} == before
        assert len(list(pack.glob("*/*/parity.html"))) == 1
    assert "own perplexity" in outcome.err
    assert command("ktconvert", "verify", pack).status == 0

    assert "Resuming: 22 of 22" in command(*convert, pack, "--allow-high-perplexity").err
    assert b'"target": "bf16"' in contents(pack)["manifest.json"]
    assert "left as it was" not in command(*convert, "failed").err


@pytest.mark.parametrize("way", ["convert", "unpack", "export"])
def test_force_replaces_only_our_own_files(command, ways, tiny_pack, tmp_path, way):
    assert command(*ways[way], "-o", "fresh").status == 0
    out = tmp_path / "out"
    if way == "export":
        assert command("ktconvert", "export", tiny_pack("qwen3", "marlin8"), "-o", out).status == 0
    else:  # It has a layer more, whose file must go.
        shutil.copytree(tiny_pack("glm_moe_dsa"), out)
    add_their_files(out)
    assert command(*ways[way], "-o", out, "--force").status == 0
    take_their_files(out)
    assert contents(out) == contents(tmp_path / "fresh")


def test_their_file_under_a_name_that_we_need_is_refused(refused, source, tmp_path):
    template = (source / "chat_template.jinja").rename(tmp_path / "template")
    pack = ktconvert.convert(source, "bf16", tmp_path / "pack", parity=False)
    template.rename(source / "chat_template.jinja")
    (pack / "chat_template.jinja").write_text("mine")
    before = contents(pack)
    refused(["ktconvert", source, *QUICKLY, "-o", pack, "--force"], "chat_template.jinja is in")
    assert contents(pack) == before


def test_a_pack_with_a_broken_manifest_can_be_replaced(command, source, pack):
    os.truncate(pack / "manifest.json", 100)
    add_their_files(pack)
    assert command("ktconvert", source, *QUICKLY, "-o", pack, "--force").status == 0
    take_their_files(pack)
    assert command("ktconvert", "verify", pack).status == 0


def test_their_file_in_the_work_folder_stays(command, source, tmp_path):
    with staging.Staging(tmp_path / "pack") as held:
        held.keep = True
        (held.folder / "notes.txt").write_text("mine")
    assert command("ktconvert", source, *QUICKLY, "-o", "pack").status == 0
    assert (held.folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("holds", ["photos", "a pack and more"])
def test_only_an_archive_that_we_wrote_is_replaced(command, refused, pack, tmp_path, holds):
    (notes := tmp_path / "notes.txt").write_text("mine")
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for path in [notes] if holds == "photos" else [pack / "manifest.json", notes]:
            tar.add(path, path.name)
    (theirs := tmp_path / "theirs.tar.zst").write_bytes(
        before := zstandard.compress(buffer.getvalue())
    )
    refused(["ktconvert", "archive", pack, "-o", theirs, "--force"], "did not write it")
    assert theirs.read_bytes() == before
    for _ in range(2):
        assert command("ktconvert", "archive", pack, "--force").status == 0


def test_a_report_replaces_no_page(refused, source, pack, tmp_path):
    (tmp_path / "parity.html").write_text("mine")
    refused(["ktconvert", "verify", pack, "--source", source, "--report", "."], "parity.html")


@pytest.mark.parametrize("way", ["convert", "unpack", "export"])
def test_an_empty_folder_is_filled_in_place(command, ways, monkeypatch, tmp_path, way):
    """As with a mount point, it cannot be renamed, and nothing can be renamed into it."""
    (out := tmp_path / "out").mkdir(0o700)
    (out / "lost+found").mkdir()
    before, rename = out.stat(), os.rename

    def within_the_mount(old, new):
        assert out in old.parents
        assert out in new.parents
        rename(old, new)

    assert command(*ways[way], "-o", "fresh").status == 0
    beside = os.listdir(tmp_path)
    monkeypatch.setattr(os, "rename", within_the_mount)
    assert command(*ways[way], "-o", out).status == 0
    assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
    assert os.listdir(tmp_path) == beside
    (out / "lost+found").rmdir()
    assert contents(out) == contents(tmp_path / "fresh")


def test_the_current_folder_is_filled(source, monkeypatch, tmp_path):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    ktconvert.convert(source, output=".", parity=False)
    assert "manifest.json" in os.listdir()


def test_a_replacement_that_fails_at_any_move_leaves_the_old_pack(command, ways, pack, monkeypatch):
    before, move = contents(pack), shutil.move
    for allowed in itertools.count():
        calls = itertools.count()

        def failing(*paths, allowed=allowed, calls=calls):
            if next(calls) == allowed:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            move(*paths)

        monkeypatch.setattr(shutil, "move", failing)
        if command(*ways["convert"], "-o", pack, "--force").status == 0:
            break
        assert {name: (pack / name).read_bytes() for name in before} == before
    assert allowed == 2 * len(before)


@pytest.mark.parametrize("moves", [3, 10])
def test_after_a_kill_the_next_command_puts_the_old_pack_back(refused, source, pack, moves):
    before, convert = contents(pack), ["ktconvert", str(source), *QUICKLY, "-o", str(pack)]
    script = (
        f"import os, shutil, ktconvert.cli; left = iter(range({moves}, -1, -1));"
        "shutil.move = lambda *p: os.rename(*p) if next(left) else os.kill(os.getpid(), 9);"
        "ktconvert.cli.main()"
    )
    killed = subprocess.run([sys.executable, "-c", script, *convert[1:], "--force"])
    assert killed.returncode == -signal.SIGKILL
    refused(["ktrt", "bench", pack], "did not finish")
    refused(convert, "already holds a pack")
    assert {name: (pack / name).read_bytes() for name in before} == before


@pytest.mark.parametrize("way", ["convert", "unpack", "export", "archive"])
def test_each_file_and_its_name_reach_the_disk(command, ways, pack, monkeypatch, tmp_path, way):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    out = tmp_path / "out"
    assert command(*ways.get(way, ["ktconvert", "archive", pack]), "-o", out).status == 0
    assert {path.stat().st_ino for path in (tmp_path, out, *out.glob("*"))} <= synced
