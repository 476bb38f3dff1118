"""Restoring a prompt from `--prompt-cache-dir` after a restart, against computing it.

Each time runs from the request to its one token, through `ktrt serve`. So a restore includes the
computing of the prompt's last token.
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

import click
from harness import Benchmark, medians, pack_argument, table, threads_option
from serving import post, serve_on_cpu

from ktformats.files import sync
from ktformats.reader import Pack
from ktrt.backends.native.caches import PAGE_TOKENS
from ktrt.models import model_of


def first_token(address: str, prompt: list[int]) -> tuple[float, int, object]:
    """The seconds, the cached tokens, and the reply with its logprobs."""
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 3}
    start = time.perf_counter()
    with post(f"{address}/completions", body) as response:
        reply = json.load(response)
    return time.perf_counter() - start, reply["timings"]["cache_n"], reply["choices"]


def drop_from_memory(file: Path) -> None:
    sync(file)
    with file.open("rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(pack: Path, folder: Path, prompt: list[int], *flags: object) -> dict[str, float]:
    def timed(*own: object) -> tuple[float, int, object]:
        with serve_on_cpu(pack, *flags, *own) as (_, address):
            first_token(address, prompt[:8])  # A server's first request also loads modules.
            return first_token(address, prompt)

    seconds, _, expected = timed()
    figures = {"Computed": seconds, "Computed and saved": timed("--prompt-cache-dir", folder)[0]}
    files = list(folder.glob("*/*"))
    for name in "Restored from the page cache", "Restored from the disk":
        figures[name], cached, reply = timed("--prompt-cache-dir", folder)
        if cached != len(prompt) - 1 or reply != expected:
            raise click.ClickException(f"{cached} tokens were restored, or the replies differ.")
        for file in files:
            drop_from_memory(file)
    return figures | {"bytes": sum(file.stat().st_size for file in files)}


@click.command(cls=Benchmark, help=__doc__, context_settings={"ignore_unknown_options": True})
@pack_argument
@threads_option
@click.option("--tokens", type=click.IntRange(PAGE_TOKENS), default=8192, help="To be restored.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--disk", type=click.Path(exists=True), help="Where to write.  [default: by PACK]")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def main(
    pack: Path, threads: int, tokens: int, rounds: int, disk: str | None, flags: tuple[str, ...]
) -> None:
    vocabulary, runs = range(model_of(Pack(pack)).vocab_size), []
    tokens -= tokens % PAGE_TOKENS
    for seed in range(rounds):
        prompt = random.Random(seed).choices(vocabulary, k=tokens + 1)
        with tempfile.TemporaryDirectory(dir=disk or pack.parent) as folder:
            runs.append(one_round(pack, Path(folder), prompt, "--threads", threads, *flags))
    figures = medians(runs)
    row = table(f"{tokens:,} tokens, {figures.pop('bytes') / 1e6:,.1f} MB", "Seconds", "Share")
    for name, seconds in figures.items():
        row(name, f"{seconds:.3f}", f"{seconds / figures['Computed']:.1%}")


if __name__ == "__main__":
    main()
