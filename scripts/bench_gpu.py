"""The GPU kernels against the card's bandwidth, and hybrid inference against the CPU alone.

    python scripts/bench_gpu.py kernels|hybrid

All weights are synthetic. With no GPU it runs at a tiny size on the tests' mock device, and the
times mean nothing.
"""

import contextlib
import dataclasses
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import synthetic
import torch
from harness import Benchmark, find_or_convert, from_tests, table

from ktformats.reader import Pack
from ktformats.storage import Grouping, Storage
from ktrt.backends.gpu import kernels
from ktrt.backends.gpu.batch import PAGE_TOKENS, BatchTable
from ktrt.backends.gpu.interface import Assignment, Heads
from ktrt.backends.gpu.matrix import PART_TYPES, Matrix, device_bytes, repack
from ktrt.backends.hybrid.graphs import Recorder
from ktrt.commands.bench import Workload, run_bench
from ktrt.ops import Span
from ktrt.settings import Settings

TOP_K = 8
CENTRED = Grouping(128, "f16", "centre")


@dataclasses.dataclass(frozen=True)
class Sizes:
    dense: tuple[int, ...]
    experts: tuple[int, ...]
    beyond_cache: int  # Bytes that a timed round reads, so that none come from the card's cache.
    context: int
    prompt: int
    new_tokens: int
    repeats: int


REAL = Sizes((7168, 16384), (32, 2048, 7168), 1 << 30, 32768, 4096, 64, 5)  # DeepSeek-V3's widths.
TINY = Sizes((64, 128), (8, 64, 128), 1, 64, 6, 1, 1)


@contextlib.contextmanager
def gpu_or_mock() -> Iterator[str]:
    """Yields the device's name: `cuda` if there is a GPU, or else that of the tests' mock."""
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(0))
        yield "cuda"
        return
    print("There is no GPU: this runs on a mock device, whose times mean nothing.")
    pretend = from_tests("pretend_device")
    with pretend.PretendMachine().installed():
        yield pretend.KIND


def seconds_each(calls: list[Callable[[], Any]], device: torch.device, repeats: int) -> float:
    """Times the calls inside a graph, as decode runs them."""

    def all_calls(_: object = None) -> Any:
        return [call() for call in calls][-1]

    all_calls()
    recording, times = Recorder([device]).record(all_calls), []
    for _ in range(repeats):
        torch.accelerator.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            recording.replay()
        torch.accelerator.synchronize(device)
        times.append((time.perf_counter() - start) / repeats / len(calls))
    return statistics.median(times)


def random_matrix(storage: Storage, device: torch.device) -> Matrix:
    noise, parts = np.random.default_rng(0), {}
    for name, array in storage.parts.items():
        if name == "scales":
            values = torch.from_numpy(noise.uniform(1e-3, 2e-3, array.shape))
            parts[name] = values.to(PART_TYPES[array.dtype]).to(device)
        else:
            data = torch.from_numpy(np.frombuffer(noise.bytes(array.nbytes), np.uint8).copy())
            parts[name] = data.to(device).view(PART_TYPES[array.dtype]).view(array.shape)
    return repack(storage, parts)


def bench_kernels(device: torch.device, sizes: Sizes) -> None:
    timed = functools.partial(seconds_each, device=device, repeats=sizes.repeats)
    source = torch.randn(max(1, sizes.beyond_cache // 4)).to(device)
    card = 2 * source.nbytes / timed([functools.partial(torch.empty_like(source).copy_, source)])
    print(f"A copy on the card reads and writes {card / 1e9:,.0f} GB/s.")
    row = table("At batch 1", "µs", "GB/s", "Of the card", "µs with its input", "Prefill TFLOP/s")

    def cells(size: int, seconds: float) -> tuple[str, ...]:
        return (
            f"{seconds * 1e6:.1f}",
            f"{size / seconds / 1e9:,.0f}",
            f"{size / seconds / card:.0%}",
        )

    for kind, shape in (("dense", sizes.dense), ("experts", sizes.experts)):
        for name, storage in {
            "marlin": Storage(shape, "int4-grouped", "none", "marlin", CENTRED),
            "marlin8": Storage(shape, "int8-grouped", "none", "marlin", CENTRED),
            "rotated int4": Storage.usual(shape, "int4"),
            "rotated int8": Storage.usual(shape, "int8"),
            **{name: Storage.usual(shape, name) for name in ("trellis3", "trellis6")},
        }.items():
            size, alone, whole, prefill = time_products(storage, device, sizes)
            row(f"{kind}, {name}", *cells(size, alone), f"{whole * 1e6:.1f}", round(prefill / 1e12))

    spans = BatchTable([Span(sizes.context - 1, 1, 1, range(sizes.context // PAGE_TOKENS))])
    spans.write(integers := np.zeros(spans.size, np.int64))
    batch = spans.view(torch.from_numpy(integers).to(device))
    for name, count, heads in (
        ("grouped", 64, Heads(8, 128, values_at=1024)),
        ("latent", 128, Heads(1, 512, extra=64)),
    ):
        width = heads.values_at + heads.count * heads.dim + heads.extra
        cache = torch.randn(sizes.context, width).half().to(device)
        q = torch.randn(1, count, heads.dim + heads.extra).to(device)
        calls: list[Callable[[], Any]] = [
            functools.partial(kernels.attend, q, cache.clone(), heads, 0.05, batch, None)
            for _ in range(-(-sizes.beyond_cache // cache.nbytes))
        ]
        row(f"{name} attention, {sizes.context:,}", *cells(cache.nbytes, timed(calls)), "", "")


def time_products(
    storage: Storage, device: torch.device, sizes: Sizes
) -> tuple[int, float, float, float]:
    """A token's bytes, its seconds without and with quantizing the input, and prefill's rate."""
    matrix, used = random_matrix(storage, device), min(TOP_K, storage.experts)
    size = used * device_bytes(storage)
    copies = [
        dataclasses.replace(matrix, **{k: v.clone() for k, v in matrix.tensors.items()})  # type: ignore[arg-type]
        for _ in range(-(-sizes.beyond_cache // size))
    ]

    def seconds(rows: int, matrices: list[Matrix], rounding: bool) -> float:
        x, pairs = torch.randn(rows, matrix.inputs).to(device), None
        if storage.experts > 1:
            chosen = torch.rand(rows, storage.experts).topk(used).indices.flatten()
            pairs = Assignment(chosen.to(device), storage.experts, storage.experts)
        ready = kernels.round_inputs(x, matrix, pairs)

        def call(each: Matrix) -> torch.Tensor:
            rounded = kernels.round_inputs(x, each, pairs) if rounding else ready
            return kernels.multiply(rounded, each, pairs, None)

        calls: list[Callable[[], Any]] = [functools.partial(call, each) for each in matrices]
        return seconds_each(calls, device, sizes.repeats)

    operations = 2 * sizes.prompt * used * matrix.inputs * matrix.outputs
    prefill = operations / seconds(sizes.prompt, [matrix], True)
    return size, seconds(1, copies, False), seconds(1, copies, True), prefill


def bench_hybrid(device: str, model: str, pack: Pack, sizes: Sizes, experts: int) -> None:
    work = Workload(sizes.prompt, sizes.new_tokens, 0, 1, min(3, sizes.repeats))
    context = 2 * sizes.prompt
    usual = Settings(
        device,
        max_model_len=context,
        max_total_tokens=context,
        max_running_requests=1,
        speculative="off",
    )
    on_cpu = functools.partial(dataclasses.replace, usual, gpu_prefill_threshold=sizes.prompt)
    streamed = functools.partial(on_cpu, gpu_prefill_threshold=sizes.prompt // 2)
    row = table(f"{model}, tokens a second", "Prefill", "Decode")
    for name, settings in {
        "CPU alone": dataclasses.replace(usual, device="cpu"),
        "no experts on the GPU": on_cpu(gpu_experts=0),
        "no experts on the GPU, prefill streamed": streamed(gpu_experts=0),
        "half of the experts": on_cpu(gpu_experts=experts // 2),
        "all of the experts": on_cpu(gpu_experts=experts),
    }.items():
        result = run_bench(pack, settings, work, False)
        prefill, decode = (result[f"{phase}_tokens_per_second"] for phase in ("prefill", "decode"))
        row(name, f"{prefill:,.0f}", f"{decode:,.1f}")
        gc.collect()
        torch.accelerator.empty_cache()


@click.command(cls=Benchmark, help=__doc__)
@click.argument("part", type=click.Choice(["kernels", "hybrid"]))
def main(part: str) -> None:
    torch.manual_seed(0)
    with gpu_or_mock() as device, tempfile.TemporaryDirectory() as folder:
        convert = functools.partial(find_or_convert, Path(folder, "pack"), "amxint4+marlin")
        if part == "kernels":
            bench_kernels(torch.device(device, 0), REAL if device == "cuda" else TINY)
        elif device == "cuda":
            pack = convert(lambda source: synthetic.write("Qwen3-30B-A3B", source, range(4)))
            bench_hybrid(device, "Qwen3-30B-A3B, 4 layers", pack, REAL, 128)
        else:
            tiny = from_tests("tiny_models")
            pack = convert(
                functools.partial(tiny.save, tiny.build("qwen3_moe", num_hidden_layers=1))
            )
            bench_hybrid(device, "A tiny model", pack, TINY, 6)


if __name__ == "__main__":
    main()
