"""What the benchmarks share: options, packs, child processes, alternating rounds and tables."""

import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import click

import ktconvert
from ktformats.reader import Pack

ROOT = Path(__file__).resolve().parents[1]
EXISTING = click.Path(exists=True, path_type=Path)
pack_argument = click.argument("pack", type=EXISTING)
threads_option = click.option("--threads", default=2)
out_option = click.option("--out", type=click.Path(path_type=Path), required=True)

Name = TypeVar("Name")
Result = TypeVar("Result")


class Benchmark(click.Command):
    """A command that describes the machine before its results."""

    def invoke(self, ctx: click.Context) -> Any:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        cpu, count = named[1] if named else platform.machine(), len(os.sched_getaffinity(0))
        print(f"{cpu}, {count} CPUs, {memory / 1e9:.0f} GB of memory", flush=True)
        return super().invoke(ctx)


def table(*header: str) -> Callable[..., None]:
    """Starts a Markdown table, and returns a function that prints a row at once."""
    widths = [40, *(max(9, len(name)) for name in header[1:])]

    def row(*cells: object) -> None:
        padded = (str(cell).ljust(width) for cell, width in zip(cells, widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)

    print()
    row(*header)
    row(*("-" * width for width in widths))
    return row


def alternate(
    contestants: Mapping[Name, Callable[..., Result]], rounds: Iterable[tuple[Any, ...]]
) -> dict[Name, list[Result]]:
    """Calls every contestant with each round's arguments, in reverse order every other round.
    The machine's drift then falls on all of them alike."""
    results: dict[Name, list[Result]] = {name: [] for name in contestants}
    for number, arguments in enumerate(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            results[name].append(contestants[name](*arguments))
    return results


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {figure: median(run[figure] for run in runs) for figure in runs[0]}


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def find_or_convert(pack: Path, target: str, write_source: Callable[[Path], Path]) -> Pack:
    """A pack for timing, so it has no calibration and no parity report."""
    if not pack.exists():
        pack.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=pack.parent) as folder:
            source = write_source(Path(folder, "source"))
            ktconvert.convert(source, target, pack, calibration="none", parity=False)
    return Pack(pack)


def from_tests(module: str) -> Any:
    if (folder := str(ROOT / "tests")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(module)


def _words(command: Iterable[object], cgroup: Path | None) -> list[str]:
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"] if cgroup else []
    return list(map(str, [*join, *command]))


def run(*command: object, cgroup: Path | None = None) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(_words(command, cgroup), capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done


def ktrt_bench(pack: Path, threads: int, *flags: object, cgroup: Path | None = None) -> Any:
    command = sys.executable, "-m", "ktrt", "bench", pack, "--json", "--threads", threads
    return json.loads(run(*command, "--device", "cpu", *flags, cgroup=cgroup).stdout)


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(*command: object, cgroup: Path | None = None) -> Usage:
    """The wall time and peak anonymous memory of a command. Its stderr shows as progress."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(_words(command, cgroup), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"{command[0]} ended with status {process.returncode}.")
    return Usage(time.perf_counter() - start, peak)


def anonymous_bytes(pid: int) -> int:
    """Resident memory that no file backs."""
    found = re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
