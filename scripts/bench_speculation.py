"""Decode through `ktrt serve` with its default speculation, against `--speculative off`.

Both servers stay up and answer each request in turn, so that the machine's drift cancels.
"""

import ast
import inspect
import math
import re
import statistics
import textwrap
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
from harness import Benchmark, alternate, pack_argument, ratios, table
from serving import chat, get, serve_on_cpu

_FORMS = ("Write a short story about", "Write an essay on", "Explain to a child")
_TOPICS = (
    "a lighthouse",
    "how rivers shape cities",
    "the first telescope",
    "baking bread",
    "a night train",
    "why leaves fall",
    "an old map",
    "learning to swim",
)
_PROSE_TOKENS = 200


def edits() -> Iterator[tuple[str, int, float]]:
    """Prompts with their max_tokens and temperature. The code is from Python's own library."""
    for function, old, new in (
        (textwrap.indent, "prefix", "margin"),
        (ast.copy_location, "old_node", "original"),
        (statistics.median, "data", "values"),
        (inspect.cleandoc, "lines", "rows"),
    ):
        asked = f"Repeat this file exactly, but rename `{old}` to `{new}`. Give only the code."
        yield f"{asked}\n\n```python\n{inspect.getsource(function)}```", 600, 0


def prose(temperature: float) -> Iterator[tuple[str, int, float]]:
    for form in _FORMS:
        for topic in _TOPICS:
            yield f"{form} {topic}.", _PROSE_TOKENS, temperature


def decode(address: str, prompt: str, limit: int, temperature: float) -> tuple[str, int, float]:
    """The reply, and the tokens and seconds after its first piece of text."""
    options = {"max_tokens": limit, "temperature": temperature, "seed": 0}
    text, first, tokens = "", 0.0, 0
    for piece, usage in chat(address, prompt, stream_options={"include_usage": True}, **options):
        text += piece
        first = first or (time.perf_counter() if text else 0)
        tokens = usage["completion_tokens"] if usage else tokens
    return text, tokens - 1, time.perf_counter() - first


def draft_counts(address: str) -> list[float]:
    metrics = get(f"{address}/metrics")
    patterns = (rf"^\S*{name}_tokens_total (\S+)" for name in ("accepted", "drafted"))
    return [float(re.findall(pattern, metrics, re.MULTILINE)[0]) for pattern in patterns]


def compare(requests: list[tuple[str, int, float]], plain: str, drafting: str) -> list[str]:
    before = draft_counts(drafting)
    runs = alternate({server: partial(decode, server) for server in (plain, drafting)}, requests)
    for request, without, drafts in zip(requests, *runs.values(), strict=True):
        if without[0] != drafts[0]:
            raise click.ClickException(f"The replies to {request[0]!r} differ.")
    tokens = sum(count for _, count, _ in runs[plain])
    seconds = [[spent for *_, spent in each] for each in runs.values()]
    logs = list(map(math.log, ratios(*seconds)))
    ratio, error = math.exp(statistics.mean(logs)), statistics.stdev(logs) / len(logs) ** 0.5
    accepted, drafted = (b - a for a, b in zip(before, draft_counts(drafting), strict=True))
    return [
        f"{tokens:,}",
        ", ".join(f"{tokens / sum(each):.1f}" for each in seconds),
        f"{ratio:.3f} ± {ratio * error:.3f}",
        f"{accepted:,.0f} of {drafted:,.0f}",
    ]


@click.command(cls=Benchmark, help=__doc__)
@pack_argument
@click.option("--speculative", type=click.Choice(["ngram", "mtp"]), help="In place of the default.")
@click.option("--rounds", default=2, help="How often the prose requests are sent.")
def main(pack: Path, speculative: str | None, rounds: int) -> None:
    flags = ["--speculative", speculative] if speculative else []
    with (
        serve_on_cpu(pack, "--speculative=off") as (_, plain),
        serve_on_cpu(pack, *flags) as (_, drafting),
    ):
        row = table("Request", "Tokens", "Tokens/s: without, with", "Ratio", "Drafts accepted")
        row("Prose, sampled", *compare(rounds * list(prose(0.7)), plain, drafting))
        row("Prose, greedy", *compare(rounds * list(prose(0)), plain, drafting))
        row("A file with a small edit", *compare(2 * list(edits()), plain, drafting))


if __name__ == "__main__":
    main()
