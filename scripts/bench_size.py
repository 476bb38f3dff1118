"""Converts a synthetic slice of a large model under a memory cap, and projects the whole model.

    python scripts/bench_size.py --out FOLDER [--cgroup FOLDER] [flags of ktconvert]

Threads idle while a serial step runs or the disk is waited for, so from the wall and CPU times
follow a serial part and a parallel one. The projection takes the whole run, head included, as the
cost of every layer of the slice, and divides only the parallel part among the cores.
"""

import os
import sys
from pathlib import Path

import click
import synthetic
from harness import EXISTING, Benchmark, measure, out_option, table

from ktrt.console import parse_size

CORES = 64


@click.command(cls=Benchmark, help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", type=click.Choice(list(synthetic.MODELS)), default="DeepSeek-V3")
@click.option("--layers", default="3", help="The layers to keep, such as 3,4.")
@click.option("--experts", type=int, help="[default: all]")
@out_option
@click.option("--to", "target", default="amxint4")
@click.option("--max-memory", default="4G")
@click.option("--cgroup", type=EXISTING, help="A group that enforces --max-memory.")
@click.option("--threads", type=click.IntRange(2), default=2)
@click.argument("flags", nargs=-1)
def main(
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
    chosen = sorted(map(int, layers.split(",")))
    source = out / f"{model}-{chosen[0]}-{len(chosen)}-{experts or 'all'}"
    if not source.exists():
        synthetic.write(model, source, chosen, experts)
    size = sum(file.stat().st_size for file in source.iterdir())
    command = [sys.executable, "-m", "ktconvert", source, "--to", target, "-o", out / "pack"]
    command += ["--force", "--allow-high-perplexity", "--max-memory", max_memory]
    wall, peak = measure(*command, "--threads", threads, *flags, cgroup=cgroup)
    cpu = os.times().children_user + os.times().children_system
    serial = max(0, (threads * wall - cpu) / (threads - 1))
    row = table(f"{model}, {threads} threads", "Result")
    row("Source", f"{size / 1e9:.1f} GB")
    row("Peak anonymous memory", f"{peak / 1e9:.2f} GB, of {parse_size(max_memory) / 1e9:.2f}")
    row("Time", f"{wall:.0f} s, or {size / wall / 1e6:.1f} MB/s")
    row("CPU time; serial or waiting", f"{cpu:.0f} s; {serial:.0f} s")
    if experts is None:
        config = synthetic.described(model)[0]
        times = config.get("text_config", config)["num_hidden_layers"] / len(chosen) / 3600
        row("All layers, here", f"{times * wall:.1f} h")
        row(f"On {CORES} cores", f"{times * (serial + max(0, cpu - serial) / CORES):.1f} h")


if __name__ == "__main__":
    main()
