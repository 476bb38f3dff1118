"""Times this machine's memory and kernels on made-up weights, in about a second."""

import itertools
import math
import mmap
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from ktformats.codecs import Codec
from ktformats.container import Placed
from ktformats.reader import Pack, view
from ktformats.sizes import round_up
from ktformats.storage import Storage
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.backends.native.topology import usable_memory
from ktrt.commands.bench import read_rate
from ktrt.ops import Span, Weight

_MB = 1 << 20
# Together the regions are several times as large as the cores' caches.
_REGIONS, _REGION_BYTES_PER_CORE, _LEAST_REGION, _LARGEST_REGION = 16, 2 * _MB, 24 * _MB, 128 * _MB
_CACHED_WEIGHTS, _REPEATS = 1 << 19, 8  # A matrix that stays in a core's cache, and its uses a run.
_MANY_ROWS = 32
_STREAMING_SECONDS, _CACHED_SECONDS = 0.08, 0.01
_LEAST_RUNS = 3
_ROW_UNIT = 64


@dataclass(frozen=True)
class Product:
    """The seconds that a product takes for each weight of one encoding."""

    first_row: float  # On one core, from its cache. Decoding the weight is most of it.
    further_row: float
    streamed: float  # One row on all the timed cores, from memory.


@dataclass(frozen=True)
class Timings:
    read_rate: float
    products: dict[type[Codec], Product]


class _MadeUpPack(Pack):
    """Each tensor is named by the number of the region that it lies in."""

    def __init__(self, device: Device) -> None:
        size = min(max(_LEAST_REGION, _REGION_BYTES_PER_CORE * device.threads), _LARGEST_REGION)
        self.region_bytes = min(size, max(1, usable_memory() // (4 * _REGIONS * _MB)) * _MB)
        memory = mmap.mmap(-1, _REGIONS * self.region_bytes, flags=mmap.MAP_PRIVATE)
        self.mappings = {"": memory}
        self.held = Storage.usual((_ROW_UNIT, _ROW_UNIT), "int8")
        # Read as floats of any width, these bytes are finite and not subnormal.
        noise = np.random.default_rng(0).integers(0x30, 0x40, _MB, np.uint8)
        pattern, pages = (
            np.tile(noise, self.region_bytes // _MB),
            self.region_bytes // mmap.PAGESIZE,
        )
        for region in np.frombuffer(memory, np.uint8).reshape(_REGIONS, -1):
            device.machine.copy_to_nodes(pattern, region, mmap.PAGESIZE, pages)

    def storage(self, name: str) -> Storage:
        return self.held

    def parts(self, name: str) -> dict[str, np.ndarray]:
        parts, at = {}, int(name) * self.region_bytes
        for part, array in self.held.parts.items():
            parts[part] = view(self.mappings[""], Placed(array, at))
            at += round_up(array.nbytes, 64)
        return parts


def measure(cores: int, samples: Iterable[Storage]) -> Timings:
    """Each sample is a matrix that the CPU's kernels read, and stands for its encoding."""
    device = Device(cores)
    pack = _MadeUpPack(device)
    matrices = {type(sample.codec): sample for sample in samples}
    rate = read_rate(device, pack)
    regions = itertools.cycle(range(_REGIONS))
    streamed = {name: _streamed(device, pack, each, regions) for name, each in matrices.items()}
    device, products = Device(1), {}
    for name, sample in matrices.items():
        first, many = (_cached(device, pack, sample, rows) for rows in (1, _MANY_ROWS))
        # Noise must not make further rows look free.
        further = max(many - first, many / 2) / (_MANY_ROWS - 1)
        products[name] = Product(first, further, streamed[name])
    return Timings(rate, products)


def _streamed(device: Device, pack: _MadeUpPack, sample: Storage, regions: Iterator[int]) -> float:
    units = pack.region_bytes // (_resized(sample, _ROW_UNIT).nbytes + 256)
    pack.held = _resized(sample, max(1, units) * _ROW_UNIT)
    programs = [_program(device, pack, [region], 1) for region in range(_REGIONS)]
    in_turn = (programs[region] for region in regions)
    return _seconds(in_turn, 1, _STREAMING_SECONDS) / math.prod(pack.held.shape)


def _cached(device: Device, pack: _MadeUpPack, sample: Storage, rows: int) -> float:
    pack.held = _resized(sample, round_up(_CACHED_WEIGHTS // sample.shape[-1], _ROW_UNIT))
    again = itertools.repeat(_program(device, pack, [0] * _REPEATS, rows))
    return _seconds(again, rows, _CACHED_SECONDS) / (_REPEATS * math.prod(pack.held.shape))


def _resized(sample: Storage, outputs: int) -> Storage:
    rotation = "none" if sample.permuted else sample.rotation  # Made-up bytes are no order.
    return replace(sample, shape=(outputs, sample.shape[-1]), rotation=rotation)


def _program(device: Device, pack: _MadeUpPack, regions: list[int], rows: int) -> NativeOps:
    ops, shape = NativeOps(device, pack, rows, 1), pack.held.shape
    x = ops.given(np.ones((rows, shape[-1]), np.float32))
    ops.linear(x, *(Weight(str(region), shape, "dense") for region in regions))
    return ops


def _seconds(programs: Iterator[NativeOps], rows: int, budget: float) -> float:
    """Gives the median run, which leaves out first touches and other processes' turns."""
    batch, runs = ([0] * rows, [Span(0, rows, 0, ())]), list[float]()
    end = time.perf_counter() + budget
    while len(runs) < _LEAST_RUNS or time.perf_counter() < end:
        program, start = next(programs), time.perf_counter()
        program.run(*batch)
        runs.append(time.perf_counter() - start)
    return median(runs)
