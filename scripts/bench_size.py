"""Converts a synthetic slice of a large model under a memory cap, and projects the whole model.

    python scripts/bench_size.py --out FOLDER [--cgroup FOLDER] [flags of ktconvert]

Threads idle while a serial step runs or the disk is waited for, so from the wall and CPU times
follow a serial part and a parallel one. The projection takes the whole run, head included, as the
cost of every layer of the slice, and divides only the parallel part among the cores.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import click
import synthetic
from serving import anonymous_bytes

from ktrt.console import parse_size

CORES = 64


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", type=click.Choice(list(synthetic.MODELS)), default="DeepSeek-V3")
@click.option("--layers", default="3", help="Of the model, such as 3,4.")
@click.option("--experts", type=int, help="[default: all]")
@click.option("--out", type=click.Path(path_type=Path), required=True)
@click.option("--to", "target", default="amxint4")
@click.option("--max-memory", default="4G")
@click.option(
    "--cgroup", type=click.Path(exists=True, path_type=Path), help="One that enforces it."
)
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
    command += [
        "--force",
        "--allow-high-perplexity",
        "--threads",
        threads,
        "--max-memory",
        max_memory,
    ]
    command += flags
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"] if cgroup else []

    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, [*join, *command])), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.05)
    if process.returncode:
        raise click.ClickException(f"ktconvert ended with status {process.returncode}.")
    wall, cpu = time.perf_counter() - start, os.times().children_user + os.times().children_system
    serial = max(0, (threads * wall - cpu) / (threads - 1))
    print(f"{size / 1e9:.1f} GB in {wall:.0f} s: {size / wall / 1e6:.1f} MB/s on {threads} threads")
    print(
        f"Peak anonymous memory {peak / 1e9:.2f} GB, of {parse_size(max_memory) / 1e9:.2f} allowed"
    )
    print(f"CPU {cpu:.0f} s; serial or waiting {serial:.0f} s")
    if experts is None:
        config = synthetic.described(model)[0]
        times = config.get("text_config", config)["num_hidden_layers"] / len(chosen) / 3600
        print(f"The whole model: {times * wall:.1f} h here", end=", ")
        print(f"{times * (serial + max(0, cpu - serial) / CORES):.1f} h on {CORES} cores")


if __name__ == "__main__":
    main()
