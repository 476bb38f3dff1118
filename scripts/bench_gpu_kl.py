"""KL divergence from the source model, on the CPU and with some experts on the GPU.

    python scripts/bench_gpu_kl.py MODEL PACK

With no GPU it uses the tests' mock device and the kernels' PyTorch fallbacks, which round inputs,
weights and caches as the kernels do. Scoring and references are those of bench_kl.py.
"""

import contextlib
from functools import partial
from pathlib import Path
from unittest import mock

import bench_kl as kl
import click
from bench_gpu import gpu_or_mock
from harness import Benchmark, pack_argument, table, threads_option

from ktformats.reader import Pack
from ktrt.backends.gpu import fallbacks
from ktrt.models import model_of

ALLOWED = 1.1


@click.command(cls=Benchmark, help=__doc__)
@click.argument("source")
@pack_argument
@kl.prose_option
@click.option("--chunks", type=click.IntRange(1, kl.REFERENCE_CHUNKS), default=4)
@click.option("--share", "shares", type=float, multiple=True, default=(0, 0.5, 1))
@threads_option
@kl.cache_option
def main(
    source: str,
    pack: Path,
    prose: Path,
    chunks: int,
    shares: tuple[float, ...],
    threads: int,
    cache: Path,
) -> None:
    text = prose.read_text()
    reference = kl.find_or_write_reference(source, "prose", text, kl.REFERENCE_CHUNKS, cache)
    score = partial(kl.score_pack, pack, reference, chunks, threads=threads, max_model_len=kl.CHUNK)
    experts = max(weight.experts for weight in model_of(Pack(pack)).weights)
    use_fallbacks = mock.patch(
        "ktrt.backends.hybrid.devices.choose_kernels", return_value=fallbacks
    )
    with gpu_or_mock() as device, contextlib.nullcontext() if device == "cuda" else use_fallbacks:
        title = f"{chunks * kl.scored(kl.CHUNK):,} scored tokens"
        row = table(title, "KL ± standard error", "× the CPU's")
        base, error = score(device="cpu")
        row("CPU alone", f"{base:.5f} ± {error:.5f}", "")
        worst = 0.0
        for count in (round(share * experts) for share in shares):
            mean, error = score(device=device, gpu_experts=count)
            worst = max(worst, mean / base)
            name = f"{count} of {experts} experts on {device}"
            row(name, f"{mean:.5f} ± {error:.5f}", f"{mean / base:.2f}")
    if worst > ALLOWED:
        raise click.ClickException(f"The KL is over {ALLOWED} × the CPU's.")


if __name__ == "__main__":
    main()
