"""One layer's MLA in a prefill, for a step of tokens after a long context.

    python scripts/bench_latent.py PACK [--depth N] [--tokens N] [--kv-cache-dtype f16]

It times all from the queries and latents to each head's output. The context is copies of one page.
"""

import time
from pathlib import Path

import click
import numpy as np
from harness import Benchmark, pack_argument, table, threads_option

from ktformats.reader import Pack
from ktrt.backends.native.caches import PAGE_TOKENS, pages_for
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.models import model_of
from ktrt.models.blocks.latent import LatentAttention
from ktrt.ops import FULL, Span


@click.command(cls=Benchmark, help=__doc__)
@pack_argument
@click.option("--depth", default=32768, help="The context of the step's middle token.")
@click.option("--tokens", type=click.IntRange(PAGE_TOKENS), default=2048)
@click.option("--kv-cache-dtype", default="int8")
@threads_option
def main(pack: Path, depth: int, tokens: int, kv_cache_dtype: str, threads: int) -> None:
    opened, device, start = Pack(pack), Device(threads), depth - tokens // 2
    block, pages = model_of(opened).layers[0].sublayers[0].block, range(pages_for(start + tokens))
    if not isinstance(block, LatentAttention):
        raise click.UsageError("The pack's first layer has no MLA.")
    heads, rank, nope = block.latent.keys.shape
    noise = np.random.default_rng(0)
    ops = NativeOps(device, opened, tokens, len(pages), kv_cache_dtype)
    widths = heads * nope, heads * block.rope_dim, rank, block.rope_dim
    q, q_rope, latent, k_rope = (
        ops.given(noise.standard_normal((tokens, n), np.float32)) for n in widths
    )
    ops.latent_attention(q, q_rope, latent, k_rope, block.latent, None)
    ops.run([0] * PAGE_TOKENS, [Span(0, PAGE_TOKENS, 0, pages)])
    for page in pages[1:]:
        ops.caches.views(FULL, page)[0][:] = ops.caches.views(FULL, 0)[0]

    device.pin_calling_thread()
    began = time.perf_counter()
    ops.run([0] * tokens, [Span(start, tokens, 0, pages)])
    seconds = time.perf_counter() - began
    row = table(f"{heads} heads, {device.kernels} kernels", "Seconds", "ms a token")
    name = f"{tokens} tokens at {depth}, {kv_cache_dtype}"
    row(name, f"{seconds:.1f}", f"{seconds / tokens * 1e3:.1f}")


if __name__ == "__main__":
    main()
