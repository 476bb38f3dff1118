"""A server's start-up time and anonymous memory, and how both grow with the prompt."""

import os
import random
import time
from pathlib import Path

import click
from harness import Benchmark, anonymous_bytes, pack_argument, table, threads_option
from serving import complete, serve_on_cpu

PROMPT_TOKENS = (512, 2048, 8192, 16384)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@click.command(cls=Benchmark, help=__doc__)
@pack_argument
@threads_option
def main(pack: Path, threads: int) -> None:
    row = table("To the first token", "Seconds", "Anonymous MB")
    for _ in range(4):  # The first start warms the page cache.
        start = time.perf_counter()
        with serve_on_cpu(pack, "--threads", threads) as (pid, address):
            complete(address, list(range(100, 132)), 1)
            seconds, memory = time.perf_counter() - start, anonymous_bytes(pid)
        row("From the start of the process", f"{seconds:.2f}", f"{memory / 1e6:.0f}")

    with serve_on_cpu(pack, "--threads", threads, "--prefix-cache-size", 0) as (pid, address):
        for tokens in PROMPT_TOKENS:
            seconds, _ = complete(address, random.Random(0).choices(range(100, 20000), k=tokens), 1)
            row(f"A prompt of {tokens:,}", f"{seconds:.2f}", f"{anonymous_bytes(pid) / 1e6:.0f}")
        time.sleep(1)
        before = cpu_seconds(pid)
        time.sleep(5)
        print(f"\nIdle: {(cpu_seconds(pid) - before) / 5:.1%} of a CPU")


if __name__ == "__main__":
    main()
