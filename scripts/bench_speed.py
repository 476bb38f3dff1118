"""Our prefill and decode rates beside those of any llama-bench binaries, from one run.

    python scripts/bench_speed.py --pair PACK Q8_0.gguf --peer llama.cpp PATH --peer ik PATH

Each round runs every contestant once, so that a noisy minute falls on all of them; the medians
are printed. A peer runs with each of several sets of flags, and its best counts for each figure.
"""

import json
import random
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

import click
from harness import EXISTING, Benchmark, alternate, ktrt_bench, medians, run, table, threads_option
from serving import complete, serve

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
    return [f"-fa {attention} {flags}".strip() for flags in sets for attention in (0, 1)]


def peer_rates(binary: Path, gguf: Path, flags: str, threads: int, depth: int) -> Rates:
    common = [binary, "-m", gguf, "-t", threads, "-o", "json", *flags.split(), "-r", 1]
    if not depth:
        prefill, decode = json.loads(run(*common, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS).stdout)
        return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}
    test = ["-n", NEW_TOKENS, "-d", depth]
    if "--n-depth" not in peer_help(binary):
        test = ["-n", 0, "-gp", f"{depth},{NEW_TOKENS}"]
    return {"decode": json.loads(run(*common, "-p", 0, *test).stdout)[0]["avg_ts"]}


def bench_rates(pack: Path, threads: int, depth: int) -> Rates:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--depth", depth]
    found = ktrt_bench(pack, threads, *sizes)
    return {
        "prefill": found["prefill_tokens_per_second"],
        "decode": found["decode_tokens_per_second"],
        "read rate": found["read_bytes_per_second"],
        "bytes": found["decode_bytes_per_token"],
    }


def served_rates(pack: Path, threads: int, depth: int) -> Rates:
    """The rates that a client sees, with sampling, detokenizing and HTTP."""
    prompt = partial(random.Random(0).choices, range(100, 20000))
    prefill, decode = [], []
    with serve(pack, "--threads", threads) as (_, address):
        for _ in range(4):
            prefill.append(complete(address, prompt(k=PROMPT_TOKENS), 1)[1])
            first, end = complete(address, prompt(k=depth or 1), NEW_TOKENS + 1)
            decode.append(end - first)
    return {
        "prefill": PROMPT_TOKENS / median(prefill[1:]),
        "decode": NEW_TOKENS / median(decode[1:]),
    }


@click.command(cls=Benchmark, help=__doc__)
@click.option(
    "--pair", "pairs", type=(EXISTING, EXISTING), multiple=True, required=True, metavar="PACK GGUF"
)
@click.option("--peer", "peers", type=(str, EXISTING), multiple=True, metavar="NAME LLAMA_BENCH")
@click.option("--depth", default=0, help="Measure decode alone, after this many tokens.")
@threads_option
@click.option("--rounds", default=5)
def main(
    pairs: list[tuple[Path, Path]],
    peers: list[tuple[str, Path]],
    depth: int,
    threads: int,
    rounds: int,
) -> None:
    for pack, gguf in pairs:
        contestants = {
            ("ktrt bench", ""): partial(bench_rates, pack),
            ("ktrt serve", ""): partial(served_rates, pack),
        }
        for name, binary in peers:
            for flags in peer_flags(binary):
                contestants[name, flags] = partial(peer_rates, binary, gguf, flags)
        runs = alternate(contestants, [(threads, depth)] * rounds)
        rates = {contestant: medians(each) for contestant, each in runs.items()}
        limit = rates["ktrt bench", ""]
        print(f"\n{pack.name} against {gguf.name}, {threads} threads, depth {depth}")
        print(f"The machine reads {limit['read rate'] / 1e9:.1f} GB/s.")
        for figure in ("decode",) if depth else ("prefill", "decode"):
            best = {
                name: max((rates[who, flags][figure], flags) for who, flags in rates if who == name)
                for name, _ in rates
            }
            row = table(figure, "Tokens/s", *(f"× {name}" for name, _ in peers), "Of the read rate")
            for name, (rate, flags) in best.items():
                ratios = (f"{rate / best[peer][0]:.2f}" for peer, _ in peers)
                share = f"{rate * limit['bytes'] / limit['read rate']:.0%}"
                applies = figure == "decode" and name not in dict(peers)
                row(f"{name} {flags}", f"{rate:.1f}", *ratios, share if applies else "")


if __name__ == "__main__":
    main()
