"""Decode under load and under limits, each as a ratio to the plain case in the same round."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import click
import harness
from serving import complete, serve_on_cpu

NEW_TOKENS = 128
ROUNDS = 3


def served_rate(address: str, clients: int) -> float:
    prompts = [[1000 * (client + 1)] for client in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as executor:
        list(executor.map(lambda prompt: complete(address, prompt, NEW_TOKENS), prompts))
    return clients * NEW_TOKENS / (time.perf_counter() - start)


def bench_rate(pack: Path, threads: int, cgroup: Path | None = None) -> float:
    found = harness.ktrt_bench(pack, threads, "--prompt-tokens", 1, "--repeats", 3, cgroup=cgroup)
    return found["decode_tokens_per_second"]


def ratio(changed: Callable[[], float], plain: Callable[[], float]) -> str:
    rates = harness.alternate({"changed": changed, "plain": plain}, [()] * ROUNDS)
    return f"{median(harness.ratios(*rates.values())):.2f}"


@click.command(cls=harness.Benchmark, help=__doc__)
@harness.pack_argument
@harness.threads_option
@click.option("--cgroup", type=harness.EXISTING, help="A group to join, with a quota of one CPU.")
def main(pack: Path, threads: int, cgroup: Path | None) -> None:
    row, rate = harness.table("Decode", "Ratio"), partial(bench_rate, pack)
    with serve_on_cpu(pack, "--threads", threads) as (_, address):
        served = partial(served_rate, address)
        served(1)  # This warms the server up.
        row("8 requests, against 1", ratio(lambda: served(8), lambda: served(1)))
    row("4 times the threads", ratio(lambda: rate(4 * threads), lambda: rate(threads)))
    if cgroup:
        limited = ratio(lambda: rate(threads, cgroup), lambda: rate(1))
        row("A quota of one CPU, against one thread", limited)


if __name__ == "__main__":
    main()
