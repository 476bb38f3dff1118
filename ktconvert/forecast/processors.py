"""How long a machine's CPU and GPU take for a product, and for attention."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from ktconvert.forecast import timing
from ktconvert.planning.fit import Serving
from ktformats.codecs import F32, Codec, Int8
from ktformats.codecs.trellis import Trellis
from ktformats.storage import Storage
from ktrt.backends.native.device import usable_threads

# For cores that cannot be timed here. The first is `ktrt bench --simulate-read-rate`'s default.
CORE_BANDWIDTH, MOST_BANDWIDTH = 5e9, 500e9
_READ_SHARE = 0.8  # The kernels reach so much of the read rate, where they were not timed.
_ROW_SHARE = 0.85  # Products are so much of the work on many rows. The rest is row by row.
_MOST_PRODUCTS = 150e9  # For a core in a second. With AMX, that rest bounds a whole model.
_ATTENTION_SHARE = 0.6  # Attention multiplies at so much of the rate of a matrix's kernel.

# A 24 GB card such as the RTX 3090 or 4090. docs/hybrid.md has the shares, from an H100.
GPU_BANDWIDTH, GPU_OPERATIONS = 900e9, 60e12
_GPU_READ_SHARE, _GPU_ATTENTION_SHARE = 0.7, 0.2
_GPU_TRELLIS_WEIGHTS = 0.8e12  # In a second. Decoding bounds them, and not memory.


@dataclass(frozen=True)
class Cpu:
    cores: int
    bandwidth: float
    origin: str  # Of the bandwidth: "measured", "given" or "assumed".
    products: Mapping[type[Codec], timing.Product]

    def multiply(self, storage: Storage, matrices: float, rows: float) -> float:
        """Gives the seconds for so many matrices of a stack, each with so many rows."""
        own = _on_cpu(storage)
        product, weights = self.products[type(own.codec)], matrices * math.prod(storage.shape[-2:])
        reading = weights * product.streamed
        if self.origin != "measured":
            reading = matrices * _matrix_bytes(storage) / (_READ_SHARE * self.bandwidth)
        further = max(product.further_row / _ROW_SHARE, 1 / _MOST_PRODUCTS)
        each = product.first_row + (rows - 1) * further
        return max(reading, weights * each / self.cores)

    def attend(self, nbytes: float, operations: float, integer: bool) -> float:
        each = self.products[Int8 if integer else F32].further_row / 2
        multiplying = operations * each / (_ATTENTION_SHARE * self.cores)
        return max(nbytes / (_READ_SHARE * self.bandwidth), multiplying)


class Gpu:
    def multiply(self, storage: Storage, matrices: float, rows: float) -> float:
        reading = _matrix_bytes(storage) / (_GPU_READ_SHARE * GPU_BANDWIDTH)
        weights = math.prod(storage.shape[-2:])
        if isinstance(storage.codec, Trellis):
            reading = max(reading, weights / _GPU_TRELLIS_WEIGHTS)
        return matrices * max(reading, 2 * rows * weights / GPU_OPERATIONS)

    def attend(self, nbytes: float, operations: float, integer: bool) -> float:
        reading = nbytes / (_GPU_READ_SHARE * GPU_BANDWIDTH)
        return max(reading, operations / (_GPU_ATTENTION_SHARE * GPU_OPERATIONS))


def cpu_for(servings: Iterable[Serving], cores: int, bandwidth: int | None) -> Cpu:
    """Times the encodings of these packs on as many of the cores as there are here."""
    timed = min(cores, usable_threads(None))
    found = timing.measure(timed, _samples(servings))
    if bandwidth:
        return Cpu(cores, bandwidth, "given", found.products)
    if timed == cores:
        return Cpu(cores, found.read_rate, "measured", found.products)
    assumed = max(min(cores * CORE_BANDWIDTH, MOST_BANDWIDTH), found.read_rate)
    return Cpu(cores, assumed, "assumed", found.products)


def _samples(servings: Iterable[Serving]) -> list[Storage]:
    """Gives, for each encoding, the shape of matrix that a token reads most of."""
    # Attention's rates come from these two, even if no weight has them.
    read = {Storage.usual((64, 1024), codec.encoding): 0.0 for codec in (Int8, F32)}
    for serving in servings:
        model = serving.model
        for weight in (each for each in model.main_weights if len(each.shape) > 1):
            own = _on_cpu(serving.pack.storage(weight.name))
            read[own] = read.get(own, 0) + math.prod(weight.shape) * model.share_used(weight)
    return list({each.encoding: each for each in sorted(read, key=read.__getitem__)}.values())


@cache
def _on_cpu(storage: Storage) -> Storage:
    """Gives what the CPU's kernels read of it, which leaves out any second layout."""
    codec = storage.codec if storage.codec.kernel else storage.codec.on_cpu
    return replace(codec.storage, layout=codec.layouts[0])


@cache
def _matrix_bytes(storage: Storage) -> float:
    return _on_cpu(storage).nbytes * storage.slices / storage.experts
