"""The benchmarks' harness, scripts/harness.py. Nothing here depends on how long anything takes."""

import shutil
import sys

import click
import harness
import pytest
from click.testing import CliRunner


def test_rounds_alternate_and_each_result_stays_with_its_contestant():
    calls = []

    def contestant(factor):
        return lambda value: calls.append(factor) or factor * value

    results = harness.alternate({"ours": contestant(6), "peer": contestant(2)}, [(1,), (2,), (3,)])
    assert calls == [6, 2, 2, 6, 6, 2]
    assert results == {"ours": [6, 12, 18], "peer": [2, 4, 6]}
    assert harness.ratios(*results.values()) == [3, 3, 3]


def test_each_figure_has_its_own_median():
    runs = [{"a": 1, "b": 50}, {"a": 90, "b": 4}, {"a": 2, "b": 3}]
    assert harness.medians(runs) == {"a": 2, "b": 4}


def test_the_table_follows_a_line_on_the_machine():
    @click.command(cls=harness.Benchmark)
    @harness.threads_option
    def main(threads):
        harness.table("Model", "Threads")("tiny", threads)

    machine, _, header, rule, row = CliRunner().invoke(main).output.splitlines()
    assert " CPUs, " in machine
    assert header.split() == ["|", "Model", "|", "Threads", "|"]
    assert set(rule) == set("| -")
    assert row.split() == ["|", "tiny", "|", "2", "|"]


def test_the_peak_outlasts_the_memory(monkeypatch, tmp_path):
    """The child holds its memory until the harness has seen it, and ends once it has seen less."""
    size, read = 200 << 20, harness.anonymous_bytes
    held, freed = tmp_path / "held", tmp_path / "freed"

    def reading(pid):
        if (found := read(pid)) >= size:
            held.touch()
        elif held.exists():
            freed.touch()
        return found

    monkeypatch.setattr(harness, "anonymous_bytes", reading)
    wait = "any(os.path.exists(sys.argv[{}]) or time.sleep(0.01) for _ in range(6000))"
    code = f"import os, sys, time; x = b'x' * {size}; {wait.format(1)}; del x; {wait.format(2)}"
    assert size <= harness.measure(sys.executable, "-c", code, held, freed).peak_bytes < 2 * size


def test_a_command_joins_the_cgroup_as_itself(tmp_path):
    pid = harness.run("sh", "-c", "echo $$", cgroup=tmp_path).stdout
    assert (tmp_path / "cgroup.procs").read_text() == pid


@pytest.mark.parametrize(
    ("start", "message"), [(harness.run, "oops"), (harness.measure, "status 3")]
)
def test_a_command_that_fails_stops_the_benchmark(start, message):
    with pytest.raises(click.ClickException, match=message):
        start("sh", "-c", "echo oops >&2; exit 3")


def test_a_pack_is_converted_once_and_its_source_removed(tiny, tmp_path):
    pack, source = tmp_path / "out/pack", tiny("llama")[1]
    harness.find_or_convert(pack, "amxint8", lambda folder: shutil.copytree(source, folder))
    assert list(pack.parent.iterdir()) == [pack]
    harness.find_or_convert(pack, "amxint8", lambda _: pytest.fail("It was converted again."))
    flags = "--prompt-tokens", 4, "--new-tokens", 2, "--repeats", 1
    assert harness.ktrt_bench(pack, 1, *flags)["target"] == "amxint8"
