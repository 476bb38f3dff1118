"""How often each cache type finds facts that were placed early in a long prompt.

    python scripts/bench_recall.py PACK [--tokens N]

Each fact is a room's four-digit code, among the first eighth of a text. Each question is a request
of its own after the whole text, and the prefix cache spares computing that again.
"""

import random
from pathlib import Path

import click
from bench_kl import prose_option
from harness import Benchmark, pack_argument, table, threads_option
from serving import chat, serve_on_cpu

ROOMS = (
    "amber birch cedar delta ember fjord garnet harbor indigo juniper kestrel lagoon maple nickel "
    "onyx pebble quartz raven saffron tundra umber violet walnut zephyr"
)
CHARACTERS_PER_TOKEN = 3.4


@click.command(cls=Benchmark, help=__doc__)
@pack_argument
@prose_option
@click.option("--tokens", default=8192, help="Roughly.")
@threads_option
def main(pack: Path, prose: Path, tokens: int, threads: int) -> None:
    draw = random.Random(0)
    codes = {room: str(draw.randrange(1000, 10000)) for room in ROOMS.split()}
    sentences = prose.read_text()[: int(tokens * CHARACTERS_PER_TOKEN)].split(" . ")
    for room, code in codes.items():
        sentences.insert(draw.randrange(len(sentences) // 8), f"The {room} room's code is {code}")
    text = " . ".join(sentences)
    row = table("Cache", "Prompt tokens", f"Found, of {len(codes)}")
    for dtype in ("f16", "int8"):
        found, usage = 0, {}
        with serve_on_cpu(pack, "--threads", threads, "--kv-cache-dtype", dtype) as (_, address):
            for room, code in codes.items():
                question = f"{text}\n\nWhat is the {room} room's code? Give only the number."
                options = {"stream_options": {"include_usage": True}, "temperature": 0}
                pieces, usages = zip(
                    *chat(address, question, max_tokens=16, **options), strict=True
                )
                found, usage = found + (code in "".join(pieces)), usages[-1]
        row(dtype, usage["prompt_tokens"], found)


if __name__ == "__main__":
    main()
