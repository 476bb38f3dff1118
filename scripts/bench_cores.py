"""Simulated efficiency on many cores, for slices with each large model's real widths.

    python scripts/bench_cores.py --out FOLDER [--model NAME] [--depth N]    # as bench_families.py
    python scripts/bench_cores.py --check PACK    # the simulation beside real runs

A slice has few layers. So the layers' stages are counted as often as the whole model has them, and
the embedding, the head and Python once.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import synthetic
from bench_families import SLICES
from harness import EXISTING, Benchmark, alternate, find_or_convert, ktrt_bench, medians, table

from ktrt.commands.simulate import OUTSIDE

TURN_TOKENS = 100
ONCE = OUTSIDE, "embed", "keep outputs", "linear head", "watch"  # How such stages' names begin.


def whole_model(stages: dict[str, dict[str, float]], repeats: float) -> tuple[float, float]:
    """Gives the efficiency, and tokens a second."""
    ideal, predicted = (
        sum(
            times[key] * (1 if name.startswith(ONCE) else repeats) for name, times in stages.items()
        )
        for key in ("ideal", "predicted")
    )
    return ideal / predicted, 1 / predicted


def check(pack: Path) -> None:
    sizes = "--prompt-tokens", TURN_TOKENS, "--new-tokens", 24, "--repeats", 3

    def real(threads: int) -> dict[str, float]:
        found = ktrt_bench(pack, threads, *sizes)
        return rates(found) | {"read": found["read_bytes_per_second"] / threads / 1e9}

    def simulated(threads: int, read: float) -> dict[str, float]:
        flags = "--simulate-cores", threads, "--simulate-read-rate", read
        return rates(ktrt_bench(pack, 1, *sizes, *flags)["simulated"])

    def rates(found: dict[str, Any]) -> dict[str, float]:
        return {phase: found[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode")}

    row = table("Cores", "Read GB/s", "Prefill: real", "simulated", "Decode: real", "simulated")
    most = len(os.sched_getaffinity(0))
    for threads in sorted({most, *(1 << power for power in range(most.bit_length()))}):
        read = real(threads)["read"]
        predicted = partial(simulated, read=read)
        both: dict[str, Callable[[int], dict[str, float]]] = {"real": real, "simulated": predicted}
        runs = [medians(each) for each in alternate(both, [(threads,)] * 3).values()]
        cells = (f"{run[phase]:.1f}" for phase in ("prefill", "decode") for run in runs)
        row(threads, f"{read * threads:.0f}", *cells)


@click.command(cls=Benchmark, help=__doc__)
@click.option("--out", type=click.Path(path_type=Path))
@click.option("--check", "checked", type=EXISTING)
@click.option("--model", "models", type=click.Choice(list(SLICES)), multiple=True)
@click.option("--depth", "depths", multiple=True, default=[4096, 32768, 131072])
@click.option("--cores", default=96)
@click.option("--nodes", default=2)
def main(
    out: Path | None,
    checked: Path | None,
    models: list[str],
    depths: list[int],
    cores: int,
    nodes: int,
) -> None:
    if checked:
        check(checked)
        return
    if not out:
        raise click.UsageError("Give --out or --check.")
    row = table("Model", "Depth", "Decode", "Tokens/s", "A turn", "Tokens/s", "Scratch MB")
    for model in models or SLICES:
        layers, experts = SLICES[model]
        write_source = partial(synthetic.write, model, layers=list(layers), experts=experts)
        find_or_convert(out / model, "amxint4", write_source)
        config = synthetic.described(model)[0]
        repeats = config.get("text_config", config)["num_hidden_layers"] / len(layers)
        for depth in depths:
            flags = "--simulate-cores", cores, "--simulate-nodes", nodes, "--depth", depth
            sizes = "--prompt-tokens", TURN_TOKENS, "--new-tokens", 9, "--repeats", 3
            found = ktrt_bench(out / model, 1, *flags, *sizes)["simulated"]
            cells = []
            for phase in ("decode", "prefill"):
                efficiency, rate = whole_model(found["seconds_per_token"][phase], repeats)
                cells += [f"{efficiency:.2f}", f"{rate:.1f}"]
            row(model, depth, *cells, f"{found['scratch_bytes'] / 1e6:.0f}")


if __name__ == "__main__":
    main()
