"""One expert layer at the widths of real models, on random weights, against the machine's limits.

Experts are fewer than in the model where memory demands, but always far beyond the cache. Each
step routes afresh, uniformly, so a token count means more rows for each expert than in the model.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import click
import numpy as np
from harness import Benchmark, table, threads_option

from ktformats.codecs.lookup import LOOKUPS
from ktformats.errors import InputError
from ktformats.manifest import Description
from ktformats.reader import Pack
from ktformats.storage import Storage
from ktformats.writer import PackWriter
from ktrt.backends.native import residency
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.commands.bench import read_rate
from ktrt.ops import SILU, Gated, Routing, Span, Weight

TOP_K = 8
SHAPES = {  # hidden, expert width, experts
    "Qwen3-30B-A3B": (2048, 768, 128),
    "Qwen3-235B": (4096, 1536, 128),
    "DeepSeek-V3": (7168, 2048, 256),
    "gpt-oss-120b": (2880, 2880, 128),
}
TOKENS = (1, 2, 8, 32, 128, 512, 2048)
ENCODINGS = ["int8", "int4", *(f"trellis{bits}" for bits in range(2, 7))]
ENCODINGS += [codec.encoding for codec in LOOKUPS]
SECONDS_EACH = 0.5
rng = np.random.default_rng(0)


def write_layer(folder: Path, gated: Gated, encoding: str) -> Pack:
    tensors = {weight.name: Storage.usual(weight.shape, encoding) for weight in gated.matrices}
    writer = PackWriter(folder, {"layer.safetensors": tensors})
    writer.allocate()
    for name, storage in tensors.items():
        shapes = {part: array.shape[1:] for part, array in storage.parts.items()}
        parts = {
            "codes": rng.integers(1, 256, shapes["codes"], np.uint8),
            "scales": np.full(shapes.get("scales", 0), 2e-4, np.float32),
            "subscales": rng.integers(-15, 17, shapes.get("subscales", 0), np.int8),
            # These bytes make a normal float of every type of scale.
            "groups": rng.integers(100, 104, shapes.get("groups", 0), np.uint8),
        }
        for expert in range(storage.experts):
            writer.write(name, parts, expert)
    description = Description("synthetic", encoding, {}, {}, {}, {})
    return Pack(folder, writer.manifest(description, {n: writer.settle(n) for n in tensors}))


def measure(device: Device, pack: Pack, gated: Gated, tokens: int) -> tuple[float, float]:
    """Seconds for a step, and the bytes of weights that it reads in a second."""
    experts, _, hidden = gated.gate.shape
    ops = NativeOps(device, pack, tokens, 1)
    chosen, weights = (ops.given(np.full((tokens, TOP_K), 1 / TOP_K)) for _ in range(2))
    inputs = ops.given(rng.standard_normal((tokens, hidden)))
    ops.experts(inputs, gated, Routing(weights, chosen, weights))
    batch = [0] * tokens, [Span(0, tokens, 0, ())]
    order, seconds, rates = rng.permutation(experts), list[float](), []
    while len(seconds) < 4 or sum(seconds) < SECONDS_EACH:
        routes = np.argsort(rng.random((tokens, experts)))[:, :TOP_K]
        if tokens * TOP_K * 4 <= experts:  # Round-robin leaves no expert in the cache.
            order = np.roll(order, -tokens * TOP_K)
            routes = order[: tokens * TOP_K].reshape(tokens, TOP_K)
        chosen.array()[:] = routes
        start = time.perf_counter()
        ops.run(*batch)
        seconds.append(time.perf_counter() - start)
        rates.append(len(np.unique(routes)) / experts * pack.nbytes / seconds[-1])
    return median(seconds[1:]), median(rates[1:])


@click.command(cls=Benchmark, help=__doc__)
@click.option("--model", "models", type=click.Choice(list(SHAPES)), multiple=True)
@click.option("--encoding", "encodings", type=click.Choice(ENCODINGS), multiple=True)
@click.option("--tokens", "counts", type=int, multiple=True)
@click.option("--gigabytes", default=2.9, help="The most that a layer may take in int8.")
@threads_option
def main(
    models: list[str], encodings: list[str], counts: list[int], gigabytes: float, threads: int
) -> None:
    device = Device(threads)
    device.pin_calling_thread()
    row = table(
        f"Layer, {device.kernels} kernels", "Tokens", "ms", "Of the read rate", "Of the int8 peak"
    )
    for model in models or SHAPES:
        hidden, width, experts = SHAPES[model]
        experts = min(experts, int(gigabytes * 1e9) // (3 * hidden * width))
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        gate, up, down = (Weight(name, (experts, *each), "expert") for name, each in shapes.items())
        gated = Gated(gate, up, down, SILU)
        for encoding in encodings or ENCODINGS:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    pack = write_layer(Path(folder) / "pack", gated, encoding)
                except InputError:  # Its blocks do not divide these widths.
                    continue
                residency.read_ahead(pack, threads, False, lambda _: None)
                name = f"{model}, {encoding}, {experts} experts"
                for tokens in counts or TOKENS:
                    seconds, rate = measure(device, pack, gated, tokens)
                    # On a shared machine the limits drift, so they are measured each time.
                    reads, peak = read_rate(device, pack), device.machine.int8_peak()
                    operations = 6 * hidden * width * TOP_K * tokens / seconds
                    of_reads = f"{rate / reads:.0%} of {reads / 1e9:.0f} GB/s"
                    of_peak = f"{operations / peak:.0%} of {peak / 1e9:,.0f} Gop/s"
                    row(name, tokens, f"{seconds * 1e3:.2f}", of_reads, of_peak)


if __name__ == "__main__":
    main()
