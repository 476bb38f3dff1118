"""Converts a synthetic slice of a large model, for its memory and time, or for what stays serial.

    python scripts/bench_size.py --out FOLDER [--cgroup FOLDER] [flags of ktconvert]
    python scripts/bench_size.py --out FOLDER --serial [flags of ktconvert]

--serial finds the critical path of one DeepSeek-V3 layer: the CPU time of the main thread, and of
the longest chain of tasks in each stage that it waits for. On N cores, a layer takes at most that
and an Nth of its work, if neither the GIL nor the disk holds it up. Native programs count as
parallel.

A whole layer takes too long, so two slices stand for it, and each figure is the larger of theirs.
One has all the tokens and routed experts, and so all of the main thread's work, but few heads. The
other has the real attention and shared expert, and so their longest tasks, but one batch of tokens.
In both, routed experts are 32 times narrower and the vocabulary is small. Only the experts'
checksums are scaled up; their other tasks count as they ran.
"""

import contextlib
import os
import pkgutil
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import click
import synthetic
from harness import EXISTING, Benchmark, measure, out_option, table

import ktconvert.cli
from ktconvert.texts import SEQUENCE_TOKENS
from ktconvert.workers import Workers
from ktformats.container import Array
from ktrt.backends.native.recorder import NativeOps
from ktrt.console import parse_size

CORES = 96
NARROWING = 32
VOCABULARY = 4096
FEW_EXPERTS = 16

ONCE, BESIDE = "Once: start-up, embedding, head, sealing", "Beside the next layer"
# A stage leaves out those that it calls.
STAGES = {
    "ktconvert.conversion:require_complete": "Checking the source",
    "ktconvert.packing.schedule:_Packing.pack_plainly": "Packing without calibration",
    "ktconvert.packing.schedule:_Packing.calibrate": "Checksums and the journal",
    "ktconvert.quantize.calibration:Calibration.__init__": ONCE,
    "ktconvert.quantize.calibration:Calibration.pass_layer": "Calibration: experts, their sum",
    "ktconvert.quantize.calibration:Calibration._pass": "Calibration: dense sublayers",
    "ktconvert.quantize.calibration:Calibration._plan_experts": "Calibration: experts' inputs",
    "ktconvert.quantize.calibration:Calibration._pooled": "Calibration: Hessian",
    "ktconvert.quantize.experts:ExpertInputs.save_pooled": "Calibration: Cholesky factor",
    "ktrt.probe:record": "Probe",
    "ktconvert.parity.report:measure_tensors": "Parity: tensors",
    "ktconvert.parity.layers:Walk.layer": "Parity: dense sublayers",
    "ktconvert.parity.layers:Walk._experts": "Parity: experts",
}


@dataclass
class Seconds:
    """The CPU time of a stage or a task."""

    own: float = 0
    chain: float = 0  # Of the tasks that it started, those on the critical path.
    blocked: float = 0  # The wall time in which it neither ran nor waited for tasks.


class Profile(threading.local):
    """Charges each thread's time to whatever that thread is doing."""

    def __init__(self, stages: dict[str, Seconds]) -> None:
        self._stages = stages
        is_main = threading.current_thread() is threading.main_thread()
        self._current = stages[ONCE if is_main else BESIDE]
        self._cpu, self._wall = time.thread_time(), time.perf_counter()

    @contextlib.contextmanager
    def charging(self, seconds: Seconds, waits: bool = False) -> Iterator[None]:
        earlier = self._turn_to(seconds)
        try:
            yield
        finally:
            self._turn_to(earlier, waits)

    def stage(self, function: Callable[..., Any], label: str) -> Callable[..., Any]:
        return self.charging(self._stages[label])(function)

    def map(self, real: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        def timed_map(
            workers: Workers, work: Callable[[Any], Any], items: Iterable[Any]
        ) -> Iterator[Any]:
            def timed(item: object) -> Any:
                with self.charging(task := Seconds()):
                    result = work(item)
                if isinstance(item, str) and re.search(r"experts\.(gate|up|down)$", item):
                    task.own *= NARROWING
                return result, task

            caller, longest = self._current, 0.0
            results = real(workers, timed, items)
            while True:
                with self.charging(caller, waits=True):
                    result, task = next(results, (None, None))
                if task is None:
                    return
                caller.chain += max(0, task.own + task.chain - longest)
                longest = max(longest, task.own + task.chain)
                yield result

        return timed_map

    def parallel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.charging(Seconds())(function)

    def _turn_to(self, seconds: Seconds, waited: bool = False) -> Seconds:
        cpu, wall, earlier = time.thread_time(), time.perf_counter(), self._current
        earlier.own += cpu - self._cpu
        earlier.blocked += 0 if waited else max(0, wall - self._wall - (cpu - self._cpu))
        self._cpu, self._wall, self._current = cpu, wall, seconds
        return earlier


def write_narrow_layer(folder: Path, all_tokens: bool) -> None:
    config, arrays = synthetic.described("DeepSeek-V3")
    config["moe_intermediate_size"] //= NARROWING
    config["vocab_size"] = VOCABULARY
    narrowed = [r"\.experts\.\d"]
    if all_tokens:
        config["num_attention_heads"] //= NARROWING
        config["num_key_value_heads"] //= NARROWING
        narrowed += ["shared_experts", r"\.(q_b|kv_b|o)_proj"]
    else:
        config["n_shared_experts"] *= NARROWING
    for name, array in arrays.items():
        shape = list(array.shape)
        if re.search("|".join(narrowed), name):
            axis = int(bool(re.search(r"\.(down|o)_proj", name)))
            shape[axis] = -(-shape[axis] // NARROWING)
        elif re.search("embed_tokens|lm_head", name):
            shape[0] = VOCABULARY
        arrays[name] = Array(array.dtype, tuple(shape))
    layers, experts = [config["first_k_dense_replace"]], None if all_tokens else FEW_EXPERTS
    with mock.patch.object(synthetic, "described", return_value=(config, arrays)):
        synthetic.write("DeepSeek-V3", folder, layers, experts)


def profile_layer(out: Path, options: list[str]) -> dict[str, Seconds]:
    every, one = out / "DeepSeek-V3-all-tokens", out / "DeepSeek-V3-one-batch"
    for source in every, one:
        if not source.exists():
            write_narrow_layer(source, all_tokens=source == every)
    with (
        mock.patch("ktconvert.conversion.PARITY_TOKENS", SEQUENCE_TOKENS),
        mock.patch("ktconvert.parity.report.PARITY_TOKENS", SEQUENCE_TOKENS),
    ):
        first = profile_conversion([str(one), *options, f"--calibration-tokens={SEQUENCE_TOKENS}"])
    second = profile_conversion([str(every), *options])
    return {
        label: Seconds(*map(max, astuple(first[label]), astuple(second[label])))
        for label in [*first, BESIDE]
    }


def profile_conversion(arguments: list[str]) -> dict[str, Seconds]:
    stages: dict[str, Seconds] = defaultdict(Seconds)
    profile, start = Profile(stages), Workers.__init__

    def start_as_many(workers: Workers, *given: Any) -> None:
        start(workers, *given)
        workers.threads = CORES  # The work is then cut as it would be for so many.

    with contextlib.ExitStack() as patches:
        for name, label in STAGES.items():
            timed = profile.stage(pkgutil.resolve_name(name), label)
            patches.enter_context(mock.patch(name.replace(":", "."), timed))
        patches.enter_context(
            mock.patch.multiple(Workers, __init__=start_as_many, map=profile.map(Workers.map))
        )
        patches.enter_context(mock.patch.object(NativeOps, "run", profile.parallel(NativeOps.run)))
        patches.enter_context(mock.patch.object(sys, "argv", ["ktconvert", *arguments]))
        try:
            profile.stage(ktconvert.cli.main, ONCE)()
        except SystemExit as end:
            if end.code:
                raise
    return stages


def print_profile(stages: dict[str, Seconds]) -> None:
    row = table("Seconds", "Serial", "Main thread", "Longest tasks", "Main blocked")

    def total(label: str, parts: list[Seconds]) -> None:
        own, *rest = map(sum, zip(*map(astuple, parts), strict=True))
        row(label, *(f"{each:.2f}" for each in (own + rest[0], own, *rest)))

    layer = {label: each for label, each in stages.items() if label not in (ONCE, BESIDE)}
    for label, seconds in layer.items():
        total(label, [seconds])
    total("One layer", list(layer.values()))
    total(ONCE, [stages[ONCE]])
    stages[BESIDE].blocked = 0  # Its thread also sleeps between layers.
    total(BESIDE, [stages[BESIDE]])


@click.command(cls=Benchmark, help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--serial", is_flag=True, help="Find the critical path of a DeepSeek-V3 layer.")
@click.option("--model", type=click.Choice(list(synthetic.MODELS)), default="DeepSeek-V3")
@click.option("--layers", default="3", help="The layers to keep, such as 3,4.")
@click.option("--experts", type=int, help="[default: all]")
@out_option
@click.option("--to", "target", default="amxint4")
@click.option("--max-memory", default="4G")
@click.option("--cgroup", type=EXISTING, help="A group that enforces --max-memory.")
@click.option("--threads", type=click.IntRange(1), default=2)
@click.argument("flags", nargs=-1)
def main(
    serial: bool,
    model: str,
    layers: str,
    experts: int | None,
    out: Path,
    target: str,
    max_memory: str,
    cgroup: Path | None,
    threads: int,
    flags: tuple[str, ...],
) -> None:
    options = [] if "--size" in flags else ["--to", target]
    options += ["-o", str(out / "pack"), "--force", "--allow-high-perplexity"]
    options += ["--max-memory", max_memory, "--threads", str(threads), *flags]
    if serial:
        if (model, layers, experts, cgroup) != ("DeepSeek-V3", "3", None, None):
            raise click.UsageError("--serial takes no --model, --layers, --experts or --cgroup.")
        print_profile(profile_layer(out, options))
        return
    chosen = sorted(map(int, layers.split(",")))
    source = out / f"{model}-{chosen[0]}-{len(chosen)}-{experts or 'all'}"
    if not source.exists():
        synthetic.write(model, source, chosen, experts)
    size = sum(file.stat().st_size for file in source.iterdir())
    wall, peak = measure(sys.executable, "-m", "ktconvert", source, *options, cgroup=cgroup)
    row = table(f"{model}, {threads} threads", "Result")
    row("Source", f"{size / 1e9:.1f} GB")
    row("Peak anonymous memory", f"{peak / 1e9:.2f} GB, of {parse_size(max_memory) / 1e9:.2f}")
    row("Time", f"{wall:.0f} s, or {size / wall / 1e6:.1f} MB/s")
    row("CPU time", f"{os.times().children_user + os.times().children_system:.0f} s")


if __name__ == "__main__":
    main()
