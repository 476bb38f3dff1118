"""--dry-run and --max-memory."""

import os
import re
import shutil

import pytest
import synthetic

from ktformats.errors import InputError
from ktrt.console import parse_size
from tiny_models import contents

CONVERT = ["ktconvert", "model", "--to", "amxint4", "--calibration-tokens", 99, "--parity", "off"]
MEASURED_SERIAL_SECONDS = 10  # Of a DeepSeek-V3 layer, by `scripts/bench_size.py --serial`.


def megabytes(label, plan):
    return float(re.search(rf"^{label} .*?([\d,.]+) MB", plan, re.MULTILINE)[1].replace(",", ""))


def test_a_dry_run_prints_the_plan_and_writes_nothing(command, source, tmp_path, monkeypatch):
    plan = command(*CONVERT, "--dry-run").out
    assert os.listdir(tmp_path) == ["model"]
    assert [line.split()[0] for line in plan.splitlines()[2:7]] == [
        "Text",
        "Pack",
        "Memory",
        "Disk",
        "Time",
    ]
    assert command(*CONVERT).status == 0
    written = sum(file.stat().st_size for file in tmp_path.glob("model-amxint4/*.safetensors"))
    assert megabytes("Pack", plan) == round(written / 1e6, 1)

    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=10**6))
    assert "1.0 MB free: too little" in command(*CONVERT, "--dry-run").out


def test_less_memory_means_fewer_threads_and_the_same_bytes(command, refused, source, tmp_path):
    needed = megabytes("Memory", command(*CONVERT, "--dry-run", "--threads", 1).out)
    refused([*CONVERT, "--max-memory", f"{needed - 1}MB"], f"needs {needed} MB", "--max-memory")
    assert os.listdir(tmp_path) == ["model"]
    assert "on 1 thread" in command(*CONVERT, "--max-memory", f"{needed + 1}MB", "-o", "low").err
    assert command(*CONVERT).status == 0
    assert contents(tmp_path / "low") == contents(tmp_path / "model-amxint4")


def test_the_time_follows_amdahls_law(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ktconvert.conversion.usable_threads", lambda wanted: wanted)
    monkeypatch.setattr("ktconvert.conversion.duration_text", "{:.3f} s".format)
    for layers in [3], [3, 4]:
        synthetic.write("DeepSeek-V3", tmp_path / str(len(layers)), layers, filled=False)

    def seconds(layers, threads):
        flags = "--to", "amxint4", "--dry-run", "--max-memory", "1T", "--threads", threads
        plan = command("ktconvert", layers, *flags).out
        found = re.search(rf"about (\S+) s on {threads} threads?; (\S+) s is serial", plan)
        return float(found[1]), float(found[2])

    (alone, serial), (shared, _) = seconds(1, 1), seconds(1, 96)
    assert shared == pytest.approx(serial + (alone - serial) / 96, abs=0.01)
    assert 0.5 < (seconds(2, 96)[1] - serial) / MEASURED_SERIAL_SECONDS < 2


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("16G", 16 << 30),
        ("1.5 GiB", 3 << 29),
        ("800mb", 800_000_000),
        (4096, 4096),
        ("2T", 2 << 40),
    ],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "lots", "0", "-1G", "1,5G", "16 Gbit", "inf"])
def test_what_is_no_size(text):
    with pytest.raises(InputError, match="16G"):
        parse_size(text)
