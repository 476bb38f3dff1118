"""Our prefill and decode rates beside those of any llama-bench binaries, from one run.

    python scripts/bench_speed.py --pair PACK Q8_0.gguf --peer llama.cpp PATH --peer ik PATH

Each round runs every contestant once, so that a noisy minute falls on all of them; the medians
are printed. A peer runs with each of several sets of flags, and its best counts for each figure.
"""

import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import click
from serving import complete, run_json, serve

PROMPT_TOKENS = 512
NEW_TOKENS = 128
EXISTING = click.Path(exists=True, path_type=Path)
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
    common = [binary, "-m", gguf, "-t", threads, "-o", "json", *flags.split()]
    if not depth:
        prefill, decode = run_json(*common, "-r", 1, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS)
        return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}
    test = ["-n", NEW_TOKENS, "-d", depth]
    if "--n-depth" not in peer_help(binary):
        test = ["-n", 0, "-gp", f"{depth},{NEW_TOKENS}"]
    return {"decode": run_json(*common, "-r", 1, "-p", 0, *test)[0]["avg_ts"]}


def bench_rates(pack: Path, threads: int, depth: int) -> Rates:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--depth", depth]
    found = run_json(
        sys.executable, "-m", "ktrt", "bench", pack, "--json", "--threads", threads, *sizes
    )
    return {
        "prefill": found["prefill_tokens_per_second"],
        "decode": found["decode_tokens_per_second"],
        "read rate": found["read_bytes_per_second"],
        "bytes": found["decode_bytes_per_token"],
    }


def served_rates(pack: Path, threads: int, depth: int) -> Rates:
    """As a client sees them: with sampling, detokenizing and HTTP."""
    draw = random.Random(0)
    prefill, decode = [], []
    with serve(pack, "--threads", threads) as (_, address):
        for _ in range(4):
            prefill.append(
                complete(address, draw.choices(range(100, 20000), k=PROMPT_TOKENS), 1)[1]
            )
            first, end = complete(
                address, draw.choices(range(100, 20000), k=depth or 1), NEW_TOKENS + 1
            )
            decode.append(end - first)
    return {
        "prefill": PROMPT_TOKENS / median(prefill[1:]),
        "decode": NEW_TOKENS / median(decode[1:]),
    }


@click.command(help=__doc__)
@click.option(
    "--pair", "pairs", type=(EXISTING, EXISTING), multiple=True, required=True, metavar="PACK GGUF"
)
@click.option("--peer", "peers", type=(str, EXISTING), multiple=True, metavar="NAME LLAMA_BENCH")
@click.option("--depth", default=0, help="Measure decode alone, after this many tokens.")
@click.option("--threads", default=2)
@click.option("--rounds", default=5)
def main(
    pairs: list[tuple[Path, Path]],
    peers: list[tuple[str, Path]],
    depth: int,
    threads: int,
    rounds: int,
) -> None:
    for pack, gguf in pairs:
        runs: dict[tuple[str, str], list[Rates]] = defaultdict(list)
        for _ in range(rounds):
            runs["ktrt bench", ""].append(bench_rates(pack, threads, depth))
            runs["ktrt serve", ""].append(served_rates(pack, threads, depth))
            for name, binary in peers:
                for flags in peer_flags(binary):
                    runs[name, flags].append(peer_rates(binary, gguf, flags, threads, depth))
        rates = {
            who: {k: median(r[k] for r in each) for k in each[0]} for who, each in runs.items()
        }
        limit = rates["ktrt bench", ""]
        print(f"\n{pack.name} against {gguf.name}, {threads} threads, depth {depth}")
        print(f"The machine reads {limit['read rate'] / 1e9:.1f} GB/s.")
        for figure in ("decode",) if depth else ("prefill", "decode"):
            best = {
                name: max(
                    (found[figure], flags) for (who, flags), found in rates.items() if who == name
                )
                for name, _ in peers
            }
            for name, (rate, flags) in best.items():
                print(f"  {figure:8} {name:14} {rate:8.1f} tokens/s   {flags}")
            for way in ("ktrt bench", "ktrt serve"):
                rate = rates[way, ""][figure]
                notes = [f"{rate / theirs:.2f} × {name}" for name, (theirs, _) in best.items()]
                if figure == "decode":
                    notes.append(
                        f"{rate * limit['bytes'] / limit['read rate']:.0%} of the read rate"
                    )
                print(f"  {figure:8} {way:14} {rate:8.1f} tokens/s", *notes, sep="   ", flush=True)


if __name__ == "__main__":
    main()
