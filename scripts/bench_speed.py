"""Our prefill and decode rates beside those of any llama-bench binaries, from one run.

    python scripts/bench_speed.py --pair PACK Q8_0.gguf --peer llama.cpp PATH --peer ik PATH

With --depth, a prompt of that length is timed too, and decoding follows it.

Each round runs every contestant once, so that a noisy minute falls on all of them; the medians
are printed. A peer runs with each of several sets of flags and cache types, and one that
fails shows as nan.
"""

import json
import math
import random
import subprocess
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import click
from harness import EXISTING, Benchmark, alternate, medians, ratios, run, table, threads_option
from serving import complete, serve_on_cpu

from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.commands.bench import decode_bytes, read_rate
from ktrt.defaults import kv_cache_dtype
from ktrt.models import model_of
from ktrt.settings import Settings

OURS = "ktrt serve"
PROMPT_TOKENS = 512
NEW_TOKENS = 128
Rates = dict[str, float]


def peer_help(binary: Path) -> str:
    return subprocess.run([binary, "--help"], capture_output=True, text=True).stdout


def peer_flags(binary: Path) -> list[str]:
    """The extra flags are ik_llama.cpp's: repacking, merged matrices, huge pages."""
    offered = peer_help(binary)
    sets = ["", "-rtr 1", "-rtr 1 -mqkv 1 -muge 1 -thp 1"] if "-rtr" in offered else [""]
    sets = [flags for flags in sets if all(word in offered for word in flags.split()[::2])]
    attentions = "-fa 0", "-fa 1", "-fa 1 -ctk q8_0", "-fa 1 -ctk q8_0 -ctv q8_0"
    return [f"{attention} {flags}".strip() for flags in sets for attention in attentions]


def peer_rates(binary: Path, gguf: Path, flags: str, threads: int, depth: int) -> Rates:
    common = [binary, "-m", gguf, "-t", threads, "-o", "json", *flags.split(), "-r", 1]
    tests = ["-p", depth or PROMPT_TOKENS, "-n", NEW_TOKENS]
    if depth and "--n-depth" not in peer_help(binary):
        tests = ["-p", depth, "-n", 0, "-gp", f"{depth},{NEW_TOKENS}"]
    try:
        prefill, decode = json.loads(run(*common, *tests).stdout)
    except click.ClickException as error:  # llama.cpp aborts on granite with -ctv q8_0.
        error.show()
        return {"prefill": math.nan, "decode": math.nan}
    if depth and "-gp" not in tests:
        [decode] = json.loads(run(*common, "-p", 0, "-n", NEW_TOKENS, "-d", depth).stdout)
    return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}


def served_rates(pack: Path, threads: int, depth: int) -> Rates:
    """The rates that a client sees, with sampling, detokenizing and HTTP, and with no drafts."""
    prompt, opened = partial(random.Random().choices, range(100, 20000)), Pack(pack)
    with serve_on_cpu(pack, "--threads", threads, "--speculative", "off") as (_, address):

        def short_prefill() -> float:
            return PROMPT_TOKENS / complete(address, prompt(k=PROMPT_TOKENS), 1)[1]

        short_prefill()  # This touches the buffers.
        shorts, context = [short_prefill()], prompt(k=depth or 1)
        long_prefill = len(context) / complete(address, context, 1)[1]
        shorts.append(short_prefill())
        decodes, reads = [], []
        for _ in range(3):  # The prefix cache has the context.
            first, end = complete(address, context, NEW_TOKENS + 1)
            decodes.append(NEW_TOKENS / (end - first))
            reads.append(read_rate(Device(threads), opened))
    cache = kv_cache_dtype(opened, Settings())
    read = decode_bytes(opened, model_of(opened), cache, depth + NEW_TOKENS / 2)
    return {
        "prefill": long_prefill if depth else median(shorts),
        "short prefill": median(shorts),
        "decode": median(decodes),
        "read rate": median(reads),
        "share": median(ratios(decodes, reads)) * read,
    }


@click.command(cls=Benchmark, help=__doc__)
@click.option(
    "--pair", "pairs", type=(EXISTING, EXISTING), multiple=True, required=True, metavar="PACK GGUF"
)
@click.option("--peer", "peers", type=(str, EXISTING), multiple=True, metavar="NAME LLAMA_BENCH")
@click.option("--depth", default=0, help="The long prompt's tokens.")
@click.option("--peer-flags", "chosen", multiple=True, help="Try only these sets of flags.")
@threads_option
@click.option("--rounds", default=5)
def main(
    pairs: list[tuple[Path, Path]],
    peers: list[tuple[str, Path]],
    depth: int,
    chosen: list[str],
    threads: int,
    rounds: int,
) -> None:
    for pack, gguf in pairs:
        contestants = {(OURS, ""): partial(served_rates, pack)}
        for name, binary in peers:
            for flags in chosen or peer_flags(binary):
                contestants[name, flags] = partial(peer_rates, binary, gguf, flags)
        runs = alternate(contestants, [(threads, depth)] * rounds)
        rates = {contestant: medians(each) for contestant, each in runs.items()}
        ours = rates[OURS, ""]
        print(f"\n{pack.name} against {gguf.name}, {threads} threads, depth {depth}")
        row = table("Tokens a second", "Prefill", "Ours, times it", "Decode", "Ours, times it")
        for contestant, own in rates.items():
            cells = ((f"{own[f]:.1f}", f"{ours[f] / own[f]:.2f}") for f in ("prefill", "decode"))
            row(" ".join(contestant), *chain(*cells))
        print(f"Decode is at {ours['share']:.0%} of {ours['read rate'] / 1e9:.1f} GB/s.")
        if depth:
            print(
                f"Prefill runs at {ours['prefill'] / ours['short prefill']:.2f} of its short rate."
            )


if __name__ == "__main__":
    main()
