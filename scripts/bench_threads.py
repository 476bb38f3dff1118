"""Decode under load and under limits, each as a ratio to the plain case in the same round."""

import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import click
from serving import complete, run_json, serve

NEW_TOKENS = 128
EXISTING = click.Path(exists=True, path_type=Path)


def served_rate(address: str, clients: int) -> float:
    prompts = [[1000 * (client + 1)] for client in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as executor:
        list(executor.map(lambda prompt: complete(address, prompt, NEW_TOKENS), prompts))
    return clients * NEW_TOKENS / (time.perf_counter() - start)


def bench_rate(pack: Path, threads: int, cgroup: Path | None = None) -> float:
    command = [sys.executable, "-m", "ktrt", "bench", pack, "--json", "--threads", threads]
    join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"] if cgroup else []
    return run_json(*join, *command, "--prompt-tokens", 1, "--repeats", 3)[
        "decode_tokens_per_second"
    ]


@click.command(help=__doc__)
@click.argument("pack", type=EXISTING)
@click.option("--threads", default=2)
@click.option("--cgroup", type=EXISTING, help="A group that you may join, with a quota of one CPU.")
def main(pack: Path, threads: int, cgroup: Path | None) -> None:
    ratios = defaultdict(list)
    for _ in range(3):
        with serve(pack, "--threads", threads) as (_, address):
            served_rate(address, 1)
            ratios["8 requests, against 1"].append(
                served_rate(address, 8) / served_rate(address, 1)
            )
        plain = bench_rate(pack, threads)
        ratios["4 times the threads"].append(bench_rate(pack, 4 * threads) / plain)
        if cgroup:
            limited = bench_rate(pack, threads, cgroup)
            ratios["A quota of one CPU, against one thread"].append(limited / bench_rate(pack, 1))
    for name, each in ratios.items():
        print(f"{name:40} {median(each):.2f}")


if __name__ == "__main__":
    main()
