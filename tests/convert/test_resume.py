"""However a conversion is stopped, the same command ends with the bytes of one that never was."""

import errno
import itertools
import os
import signal
import subprocess
import sys

import pytest

import ktconvert
from ktformats.writer import PackWriter
from tiny_models import contents

FLAGS = ["--to", "amxint4", "--calibration-tokens", 700, "--parity", "off"]
CONVERT = ["ktconvert", "model", *FLAGS, "-o", "pack"]


def stop_at(monkeypatch, tensor, error):
    """At the first write to a tensor. Returns the names of all that are written."""
    write, written = PackWriter.write, set()

    def write_or_stop(self, name, *rest):
        if name == tensor and name not in written:
            written.add(name)
            raise error
        written.add(name)
        write(self, name, *rest)

    monkeypatch.setattr(PackWriter, "write", write_or_stop)
    return written


@pytest.fixture
def unbroken(command, tmp_path):
    def convert(source="model", *flags):
        assert command("ktconvert", source, *FLAGS, *flags, "-o", "whole", "--force").status == 0
        return contents(tmp_path / "whole")

    return convert


@pytest.mark.parametrize(
    ("kind", "tensor", "kept"),
    [
        ("granitemoe", "layers.1.attention.k", "layers.0.attention.k"),
        ("granitemoe", "layers.1.experts.down", "layers.0.experts.down"),
        ("llama", "layers.1.mlp.down", "layers.0.mlp.down"),
        # Layer 1 needs what layer 0's indexer selected, which no saved hidden state holds.
        ("glm_moe_dsa", "layers.1.experts.up", "head"),
        ("glm_moe_dsa", "layers.2.experts.up", "layers.1.experts.up"),
        ("deepseek_v32+mtp", "mtp.experts.down", "layers.1.experts.down"),
    ],
)
def test_ctrl_c(command, unbroken, tiny, monkeypatch, tmp_path, kind, tensor, kept):
    arguments = ["ktconvert", tiny(kind)[1], *FLAGS, "-o", "pack"]
    expected = unbroken(tiny(kind)[1])
    written = stop_at(monkeypatch, tensor, KeyboardInterrupt())
    stopped = command(*arguments)
    assert stopped.status == 130
    assert "The same command resumes" in stopped.err
    assert not (tmp_path / "pack").exists()

    written.intersection_update({tensor})
    assert "Resuming" in command(*arguments, "--threads", 1).err
    assert kept not in written
    assert contents(tmp_path / "pack") == expected
    assert sorted(os.listdir(tmp_path)) == ["pack", "whole"]


@pytest.mark.parametrize("where", ["writer.PackWriter.add_file", "staging.Staging.publish"])
def test_kill_9(command, refused, unbroken, source, tmp_path, where):
    script = (
        "import os, ktconvert.cli; from ktformats import staging, writer;"
        f"{where} = lambda *_: os.kill(os.getpid(), 9); ktconvert.cli.main()"
    )
    killed = subprocess.run([sys.executable, "-c", script, *map(str, CONVERT[1:])], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    refused(["ktrt", "bench", "pack"], "not a folder")
    refused(["ktrt", "bench", "pack.partial"], "did not finish")
    assert "Resuming: 22 of 22" in command(*CONVERT).err
    assert contents(tmp_path / "pack") == unbroken()


def test_a_disk_that_fills_at_any_moment(command, unbroken, source, monkeypatch, tmp_path):
    expected, fsync, stops = unbroken(), os.fsync, 0
    for allowed in range(3, 200, 4):
        calls = itertools.count()

        def filling(descriptor, allowed=allowed, calls=calls):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", filling)
        if (outcome := command(*CONVERT)).status == 0:
            break
        assert outcome.status == 2
        assert "No space left" in outcome.err.splitlines()[-1]
        stops += 1
    assert stops > 3
    assert contents(tmp_path / "pack") == expected


@pytest.fixture
def stopped(command, source, monkeypatch, tmp_path):
    stop_at(monkeypatch, "layers.1.experts.down", KeyboardInterrupt())
    assert command(*CONVERT).status == 130
    return tmp_path / "pack.partial"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--set", "head=bf16"], "encodings"), (["--calibration-tokens", 99], "calibration text")],
)
def test_changed_options_start_again(command, stopped, unbroken, tmp_path, flags, cause):
    assert f"{cause} changed" in command(*CONVERT, *flags).err
    assert contents(tmp_path / "pack") == unbroken("model", *flags)


def test_a_changed_source_starts_again_even_with_its_old_size_and_time(
    command, stopped, unbroken, source, tmp_path
):
    path = source / "model.safetensors"
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-150_000] ^= 0x40
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the source changed" in command(*CONVERT).err
    assert contents(tmp_path / "pack") == unbroken()


def test_a_source_that_changes_meanwhile_gives_no_pack(refused, source, monkeypatch, tmp_path):
    settle = PackWriter.settle

    def touch_and_settle(self, name):
        os.utime(source / "model.safetensors", (1, 1))
        return settle(self, name)

    monkeypatch.setattr(PackWriter, "settle", touch_and_settle)
    refused(CONVERT, "The source changed")
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("damaged", ["*/layer-000.safetensors", "journal.json", "*/hidden-1"])
@pytest.mark.parametrize(
    "damage",
    [lambda was: was[:-9] + b"damaged!!", lambda was: was[:-4], lambda was: was + was],
    ids=["changed", "truncated", "too long"],
)
def test_damaged_work_is_done_again(command, stopped, unbroken, tmp_path, damaged, damage):
    [path] = stopped.glob(damaged)
    path.write_bytes(damage(path.read_bytes()))
    assert command(*CONVERT).status == 0
    assert contents(tmp_path / "pack") == unbroken()


def test_a_report_from_the_stopped_run_is_not_kept(source, monkeypatch, tmp_path, short_parity):
    with monkeypatch.context() as patch:
        patch.setattr("ktformats.staging.Staging.publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ktconvert.convert(source, output=tmp_path / "pack", allow_high_perplexity=True)
    pack = ktconvert.convert(source, output=tmp_path / "pack", parity=False)
    assert not (pack / "parity.json").exists()
