"""Packs of one model beside each other, by `ktrt bench`: rates, and their ratios to the first's.

Each figure is the median of rounds in which the packs take turns.
"""

from functools import partial
from pathlib import Path
from statistics import median

import click
from harness import EXISTING, Benchmark, alternate, ktrt_bench, ratios, table, threads_option


@click.command(cls=Benchmark, help=__doc__)
@click.argument("packs", type=EXISTING, nargs=-1, required=True)
@click.option("--rounds", type=click.IntRange(1), default=5)
@threads_option
def main(packs: list[Path], rounds: int, threads: int) -> None:
    contestants = {pack: partial(ktrt_bench, pack, threads, "--repeats", 2) for pack in packs}
    runs = alternate(contestants, [()] * rounds)
    row = table("Tokens a second", "Prefill", "× the first", "Decode", "× the first")
    for pack, own in runs.items():
        cells = []
        for key in "prefill_tokens_per_second", "decode_tokens_per_second":
            ours, first = ([run[key] for run in each] for each in (own, runs[packs[0]]))
            cells += [f"{median(ours):.1f}", f"{median(ratios(ours, first)):.2f}"]
        row(pack.name, *cells)


if __name__ == "__main__":
    main()
