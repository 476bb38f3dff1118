"""`ktrt bench --simulate-cores`: what a machine with many cores would make of the real tasks.

native/runtime/simulation.h defines the times. Each core is taken to be as fast as this one.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktformats.errors import InputError
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native import residency
from ktrt.backends.native.caches import PAGE_TOKENS, pages_for
from ktrt.backends.native.device import Device
from ktrt.backends.native.runner import NativeRunner
from ktrt.backends.native.topology import Cpu, Topology, usable_memory
from ktrt.commands.bench import Workload, submit
from ktrt.defaults import kv_cache_dtype, step_tokens
from ktrt.engine.engine import Engine
from ktrt.kv_cache.group import CachedSequence
from ktrt.kv_cache.manager import CacheManager
from ktrt.models import model_of
from ktrt.ops import FULL, RECURRENT, Span
from ktrt.settings import Settings

OUTSIDE = "outside the kernels"
_TIMES = "ideal", "predicted", "serial"
_REAL_PAGES = 8  # With fewer, so many of the indexer's scores tie that its selection slows down.


@dataclass(frozen=True)
class Simulated:
    cores: int
    nodes: int
    core_bytes_per_second: float

    def __post_init__(self) -> None:
        if self.nodes > self.cores:
            raise InputError("--simulate-nodes cannot be more than --simulate-cores.")


class SimulatedDevice(Device):
    def __init__(self, machine: Simulated) -> None:
        self.simulation = _native.Simulation(machine.core_bytes_per_second)
        cpus = (Cpu(n, n * machine.nodes // machine.cores, 0) for n in range(machine.cores))
        super().__init__(machine.cores, Topology(tuple(cpus)))

    def pin_calling_thread(self) -> None:
        """Its CPUs do not exist."""


class _Runner(NativeRunner):
    """While `skipping`, it fills a context with copies of its first pages. Computing a long one on
    a single core would take hours, and a step's time hardly depends on what the pages hold."""

    skipping = False

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> np.ndarray:
        if not self.skipping:
            return super().run(tokens, spans)
        [span] = spans
        real = min(span.length, _REAL_PAGES * PAGE_TOKENS if span.start == 0 else 1)
        short = span._replace(start=0, length=real)
        logits = super().run(tokens[:real], [short]) if span.start == 0 or span.outputs else None
        for kind in (kind for kind in self.kinds if kind != RECURRENT):
            table = span.table(kind)
            for page in range(span.start // PAGE_TOKENS, pages_for(span.start + span.length)):
                self.copy_block(kind, table[page % _REAL_PAGES], table[page])
        return np.empty((0, self.vocab_size), np.float32) if logits is None else logits


class _Cache(CacheManager):
    """Once `frozen`, it keeps no more, so that a prompt can be computed again and again."""

    frozen = False

    def publish(self, sequence: CachedSequence, start: int) -> None:
        if not self.frozen:
            super().publish(sequence, start)


def run_simulation(
    pack: Pack, settings: Settings, machine: Simulated, work: Workload
) -> dict[str, Any]:
    """Times a prompt after `depth` cached tokens, and the decoding that follows it."""
    if work.batch > 1 or settings.device not in ("auto", "cpu"):
        raise InputError("--simulate-cores runs one request on the CPU. Drop --batch and --device.")
    model, device = model_of(pack), SimulatedDevice(machine)
    simulation, draw = device.simulation, random.Random(0)
    assert simulation
    residency.read_ahead(pack, 1, False, lambda _: None)
    depth = work.depth - work.depth % PAGE_TOKENS
    turn, new_tokens = work.prompt_tokens, work.new_tokens
    context = depth + turn + new_tokens + 2
    pages, dtype = pages_for(context) + 1, kv_cache_dtype(pack, settings)
    step = step_tokens(pack, model, usable_memory(), device.kernels, settings)
    runner = _Runner(device, pack, model, step, pages, dtype, slots=4)
    keep = dict.fromkeys([FULL, *runner.kinds], pages)
    cache = _Cache(runner.kinds, runner.capacity, keep, [runner])
    engine = Engine(runner, context, cache)

    def generate(prompt: list[int], tokens: int, on_token: Callable[[], None]) -> None:
        simulation.start_step()
        submit(engine, [prompt], tokens, lambda _: on_token())

    def on_decoded() -> None:
        simulation.end_step()
        if not phases:
            phases["prefill"] = _per_token(simulation.take(), turn)
            simulation.start_step()

    phases: dict[str, dict[str, dict[str, float]]] = {}
    prompt = draw.choices(range(model.vocab_size), k=depth + turn)
    try:
        runner.skipping = True
        generate([*prompt[:depth], 0], 1, lambda: None)
        runner.skipping, cache.frozen = False, True
        generate(prompt[depth:], 1, lambda: None)  # This touches most buffers.
        for _ in range(work.repeats - 1):
            generate(prompt, 1, simulation.end_step)
        generate(prompt, new_tokens + 1, on_decoded)
        phases["decode"] = _per_token(simulation.take(), 1)
        scratch_bytes = _native.resident_scratch_bytes()
    finally:
        engine.close()

    found: dict[str, Any] = {**vars(machine), "scratch_bytes": scratch_bytes}
    for phase, stages in phases.items():
        total = sum(map(Counter, stages.values()), Counter[str]())
        found[f"{phase}_efficiency"] = total["ideal"] / total["predicted"]
        found[f"{phase}_tokens_per_second"] = 1 / total["predicted"]
    return {
        "target": pack.description.target,
        "kernels": device.kernels,
        "kv_cache_dtype": dtype,
        "depth": depth,
        "prompt_tokens": turn,
        "new_tokens": new_tokens,
        "simulated": found | {"seconds_per_token": phases},
    }


def _per_token(stages: dict[str, list[float]], tokens: int) -> dict[str, dict[str, float]]:
    return {
        name or OUTSIDE: {key: each / tokens for key, each in zip(_TIMES, seconds, strict=True)}
        for name, seconds in stages.items()
    }


def describe(result: dict[str, Any], profile: bool) -> str:
    found = result["simulated"]
    lines = [
        f"{result['target']}, {result['kernels']} kernels, {result['kv_cache_dtype']} cache. "
        f"Simulated: {found['cores']} cores on {found['nodes']} NUMA nodes, "
        f"each core reading {found['core_bytes_per_second'] / 1e9:g} GB/s",
        f"Prefill  {found['prefill_tokens_per_second']:8.1f} tokens/s for "
        f"{result['prompt_tokens']} after {result['depth']}, "
        f"efficiency {found['prefill_efficiency']:.2f}",
        f"Decode   {found['decode_tokens_per_second']:8.1f} tokens/s, "
        f"efficiency {found['decode_efficiency']:.2f}",
        f"Scratch  {found['scratch_bytes'] / 1e6:8.0f} MB",
    ]
    for phase, stages in found["seconds_per_token"].items() if profile else ():
        lines.append(f"\n{phase.capitalize()}, microseconds a token: ideal, predicted, serial")
        for name, times in sorted(stages.items(), key=lambda s: s[1]["ideal"] - s[1]["predicted"]):
            lines.append("".join(f"{each * 1e6:10.1f}" for each in times.values()) + f"  {name}")
    return "\n".join(lines)
