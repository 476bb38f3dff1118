"""Decode and prefill of synthetic slices with each large model's real widths and vocabulary.

    python scripts/bench_families.py --out FOLDER [--model NAME]    # the packs stay in FOLDER

A slice has few layers, so its head is a far larger part of a token's bytes than the real model's
is, and a head reads at the full rate. So the layers' own share of the read rate is given too.
"""

from functools import partial
from pathlib import Path

import click
import synthetic
from harness import Benchmark, find_or_convert, ktrt_bench, out_option, table, threads_option

SLICES = {  # Layers of each kind, and enough experts to overflow any cache.
    "DeepSeek-V3.2": ([3, 4], 16),
    "Kimi-K2.5": ([1, 2], 16),
    "GLM-5.2": ([6, 7], 16),
    "GLM-4.5": ([3, 4], 16),
    "MiniMax-M2": ([0, 1, 2], 24),
    "Qwen3-235B-A22B-FP8": ([0, 1, 2], 24),
    "Qwen3-30B-A3B": (range(8), 32),
    "Qwen3-Next-80B-A3B": (range(8), 48),
    "Qwen3.5-35B-A3B": (range(8), 48),
    "Qwen3-8B": ([0, 1, 2], None),
    "Mixtral-8x7B": ([0, 1], 4),
    "gpt-oss-120b": (range(4), 16),
    "Gemma-4-26B-A4B": (range(6), 32),
    "Qwen3.8-Flash-Next": (range(8), 48),
    "DeepSeek-V4-Flash": ([2, 3, 4, 5], 16),
    "Kimi-Linear-48B-A3B": (range(1, 9), 32),
    "GLM-5.3-Flash": ([3, 4, 5, 6], 16),
    "MiniMax-M3": ([3, 4], 12),
}


@click.command(cls=Benchmark, help=__doc__)
@out_option
@click.option("--model", "models", type=click.Choice(list(SLICES)), multiple=True)
@click.option("--depth", default=0)
@threads_option
def main(out: Path, models: list[str], depth: int, threads: int) -> None:
    row = table("Model", "Read GB/s", "Decode, of that", "Layers alone", "Prefill, of the peak")
    for model in models or SLICES:
        layers, experts = SLICES[model]
        write_source = partial(synthetic.write, model, layers=list(layers), experts=experts)
        pack = find_or_convert(out / model, "amxint4", write_source)
        sizes = ["--prompt-tokens", 256, "--new-tokens", 16, "--repeats", 3, "--depth", depth]
        found = ktrt_bench(out / model, threads, "--profile", *sizes)
        stages, rate = found["seconds_per_token"]["decode"], found["read_bytes_per_second"]
        in_layers = sum(stages.values()) - stages["linear head"] - stages["outside the kernels"]
        layer_bytes = found["decode_bytes_per_token"] - pack.storage("head").nbytes
        decode, prefill = found["decode_share_of_read_rate"], found["prefill_share_of_int8_peak"]
        alone = layer_bytes / in_layers / rate
        row(model, f"{rate / 1e9:.0f}", f"{decode:.0%}", f"{alone:.0%}", f"{prefill:.0%}")


if __name__ == "__main__":
    main()
