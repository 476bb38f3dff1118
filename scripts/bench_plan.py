"""`ktconvert plan`'s estimates for some packs, beside what `ktrt bench` measures on the CPU.

Each figure is tokens a second, and is the median of rounds in which the two take turns.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
from harness import EXISTING, Benchmark, alternate, ktrt_bench, ratios, run, table, threads_option

RATES = {
    "decode": "decode_tokens_per_second",
    "prefill": "prefill_tokens_per_second",
    "decode, long context": "long_context_decode_tokens_per_second",
}


def plan(pack: Path, threads: int) -> Any:
    command = sys.executable, "-m", "ktconvert", "plan", pack, "--json", "--vram", 0
    return json.loads(run(*command, "--cores", threads).stdout)


def bench(pack: Path, threads: int, depth: int) -> Any:
    found = ktrt_bench(pack, threads, "--repeats", 3)
    if depth:
        deep = ktrt_bench(pack, threads, "--repeats", 1, "--depth", depth)
        found[RATES["decode, long context"]] = deep[RATES["decode"]]
    return found


@click.command(cls=Benchmark, help=__doc__)
@click.argument("packs", type=EXISTING, nargs=-1, required=True)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--long", is_flag=True, help="Also decode after the plan's long context. It is slow.")
@threads_option
def main(packs: list[Path], rounds: int, long: bool, threads: int) -> None:
    row = table("Pack", f"{'Rate':20}", "Estimate", "Measured", "Ratio", "Each round's ratio")
    for pack in packs:
        # The bench's reply must fit the context too.
        depth = max(1, plan(pack, threads)["long_context"] - 128) if long else 0
        contestants: dict[str, Callable[..., Any]] = {
            "plan": plan,
            "bench": partial(bench, depth=depth),
        }
        runs = alternate(contestants, [(pack, threads)] * rounds)
        for label, key in RATES.items():
            if key in runs["bench"][0]:
                estimates, measured = ([each[key] for each in runs[name]] for name in contestants)
                each_round = ", ".join(f"{ratio:.2f}" for ratio in ratios(estimates, measured))
                ours, theirs = median(estimates), median(measured)
                cells = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
                row(pack.name, label, *cells, each_round)


if __name__ == "__main__":
    main()
