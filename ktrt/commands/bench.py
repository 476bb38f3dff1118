"""`ktrt bench`: the engine's rates, beside what the machine could do at best."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from statistics import median
from typing import Any

import numpy as np

from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt.backends.native import numa
from ktrt.backends.native.caches import PAGE_TOKENS, group_bytes
from ktrt.backends.native.device import Device
from ktrt.backends.native.runner import NativeRunner
from ktrt.engine.engine import Engine
from ktrt.engine.request import Event, Failure, Request, Sampling
from ktrt.loading import start_runner
from ktrt.models import model_of
from ktrt.models.decoder import Decoder
from ktrt.ops import RECURRENT
from ktrt.settings import Settings

_MAX_READ_BYTES = 1 << 30


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    depth: int
    batch: int
    repeats: int


def read_rate(device: Device, pack: Pack) -> float:
    """Bytes a second: the best that any number of streams in each thread reaches."""
    regions: list[np.ndarray] = []  # The mapped files, as far as it takes to leave every cache.
    for mapping in pack.mappings.values():
        room = _MAX_READ_BYTES - sum(region.nbytes for region in regions)
        regions.append(np.frombuffer(mapping, np.uint8)[:room])
    ways = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, 1024, 8192)]
    return max(device.machine.read_rate(regions, *way) for way in ways)


def run_bench(pack: Pack, settings: Settings, work: Workload, profile: bool) -> dict[str, Any]:
    model = model_of(pack)
    runner, context = start_runner(pack, settings)
    engine, device = Engine(runner, context), runner.device
    draw = random.Random(0)
    rates: dict[str, list[float]] = defaultdict(list)
    stages: dict[str, dict[str, float]] = {}

    def measure(phase: str, prompt_tokens: int, new_tokens: int) -> None:
        prompts = [
            draw.choices(range(model.vocab_size), k=prompt_tokens) for _ in range(work.batch)
        ]
        timed = _time_prefill if phase == "prefill" else _time_decode
        tokens, seconds = timed(engine, prompts, new_tokens, lambda: runner.take_profile(profile))
        rates[phase].append(tokens / seconds)
        spent = runner.take_profile(False)
        spent["outside the kernels"] = seconds - sum(spent.values())
        stages[phase] = {name: each / tokens for name, each in spent.items()}

    try:
        # This run only touches the buffers.
        measure("prefill", min(work.prompt_tokens, runner.capacity.batch_tokens), 1)
        rates["prefill"].clear()
        for _ in range(work.repeats):
            measure("prefill", work.prompt_tokens, 1)
            measure("decode", max(1, work.depth), work.new_tokens)
            # On a shared machine the limits drift, so they are measured beside each repeat.
            rates["read"].append(read_rate(device, pack))
            rates["peak"].append(device.machine.int8_peak())
    finally:
        engine.close()

    prefill, decode, read, peak = (median(rates[k]) for k in ("prefill", "decode", "read", "peak"))
    token_bytes = decode_bytes(pack, model, runner.kv_dtype, work.depth + work.new_tokens / 2)
    result = {
        **vars(work),
        "target": pack.description.target,
        "kernels": device.kernels,
        "threads": device.threads,
        "kv_cache_dtype": runner.kv_dtype,
        "prefill_tokens_per_second": prefill,
        "decode_tokens_per_second": decode,
        "read_bytes_per_second": read,
        "int8_operations_per_second": peak,
        "decode_bytes_per_token": token_bytes,
        # A batch shares some of its weights, by how it is routed, so there it has no one value.
        "decode_share_of_read_rate": decode * token_bytes / read if work.batch == 1 else None,
        "prefill_share_of_int8_peak": prefill * _operations_per_token(model) / peak,
        "pages": _placement(pack),
    }
    if not isinstance(runner, NativeRunner):  # The CPU's limits do not bound work that is shared.
        result |= dict.fromkeys(("decode_share_of_read_rate", "prefill_share_of_int8_peak"))
        result["gpu_plan"] = str(runner.plan)
    return result | ({"seconds_per_token": stages} if profile else {})


def _placement(pack: Pack) -> str:
    parts = (part for name in pack.manifest.tensors for part in pack.parts(name).values())
    try:
        return numa.describe(numa.resident_by_node(parts))
    except OSError:
        return "on nodes that the system does not name"


def describe(result: dict[str, Any]) -> str:
    share, of_peak = result["decode_share_of_read_rate"], result["prefill_share_of_int8_peak"]
    lines = [
        f"{result['target']}, {result['kernels']} kernels, {result['threads']} threads, "
        f"{result['kv_cache_dtype']} cache, "
        f"{'and the GPU, ' * ('gpu_plan' in result)}"
        f"batch {result['batch']}, median of {result['repeats']}",
        f"Machine  reads {result['read_bytes_per_second'] / 1e9:.1f} GB/s, "
        f"peaks at {result['int8_operations_per_second'] / 1e9:,.0f} int8 Gop/s",
        f"Weights  {result['pages']}",
        f"Prefill  {result['prefill_tokens_per_second']:8.1f} tokens/s "
        f"for {result['prompt_tokens']}"
        + ("" if of_peak is None else f", {of_peak:.0%} of the int8 peak"),
        f"Decode   {result['decode_tokens_per_second']:8.1f} tokens/s after {result['depth']}"
        + ("" if share is None else f", {share:.0%} of the read rate"),
    ]
    for phase, stages in result.get("seconds_per_token", {}).items():
        lines.append(f"\n{phase.capitalize()}, microseconds a token")
        total = sum(stages.values())
        for name, seconds in sorted(stages.items(), key=lambda stage: -stage[1]):
            lines.append(f"  {seconds * 1e6:9.1f} {seconds / total:6.1%}  {name}")
    return "\n".join(lines)


def submit(
    engine: Engine, prompts: list[list[int]], max_tokens: int, on_token: Callable[[int], None]
) -> None:
    """Returns when all have ended. `on_token(index of the prompt)` runs on the engine's thread."""
    ends: SimpleQueue[Event] = SimpleQueue()

    def on_event(index: int, event: Event) -> None:
        on_token(index)
        if isinstance(event, Failure) or event.finish:
            ends.put(event)

    for index, prompt in enumerate(prompts):
        engine.submit(Request(prompt, partial(on_event, index), max_tokens, Sampling(seed=index)))
    for _ in prompts:
        if isinstance(event := ends.get(), Failure):
            raise CheckError(event.message)


def _time_prefill(
    engine: Engine, prompts: list[list[int]], _: int, begin: Callable[[], object]
) -> tuple[int, float]:
    begin()
    start = time.perf_counter()
    submit(engine, prompts, 1, lambda _: None)
    return sum(map(len, prompts)), time.perf_counter() - start


def _time_decode(
    engine: Engine, prompts: list[list[int]], new_tokens: int, begin: Callable[[], object]
) -> tuple[int, float]:
    """The clock starts once every prompt has given its first token."""
    prefilling, times = set(range(len(prompts))), []

    def on_token(index: int) -> None:
        if prefilling == {index}:
            begin()
        prefilling.discard(index)
        if not prefilling:
            times.append(time.perf_counter())

    submit(engine, prompts, new_tokens + 1, on_token)
    return len(times) - 1, times[-1] - times[0]


def decode_bytes(pack: Pack, model: Decoder, kv_dtype: str, cached: float) -> float:
    """What one token reads, after so many others."""
    read = [model.head, *(weight for layer in model.layers for weight in layer.weights)]
    weights = sum(pack.storage(weight.name).nbytes * model.share_used(weight) for weight in read)
    return weights + sum(
        min(cached, kind.window or cached) * size / PAGE_TOKENS
        for kind, size in group_bytes(model.states, kv_dtype).items()
        if kind != RECURRENT
    )


def _operations_per_token(model: Decoder) -> float:
    """Prefill leaves out the head and the last sublayer."""
    weights = [weight for sublayer in model.sublayers[:-1] for weight in sublayer.weights]
    return 2 * sum(math.prod(w.shape) * model.share_used(w) for w in weights if w.role != "vector")
