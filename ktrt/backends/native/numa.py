"""Copies a pack's matrices onto the NUMA nodes that multiply them.

Pages of the page cache cannot be placed: a default container refuses move_pages, and a large folio
moves whole. Memory of our own lands on the node that first touches it, which needs no privilege.
"""

import mmap
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from ktformats.reader import Pack
from ktformats.sizes import PANEL_OUTPUTS, round_up
from ktformats.storage import Storage
from ktrt.backends.native.device import Device
from ktrt.backends.native.repack import native_parts

_LEAST_PLACED = 0.95
_MAP_NORESERVE = 0x4000
_SLICED_PARTS = {"codes", "values", "scales", "subscales", "groups"}


class NodeCopies:
    """The copies keep the pack's layout, so that a GPU can stream from them too."""

    def __init__(self, pack: Pack, device: Device, names: Collection[str]) -> None:
        self._pack, self._device = pack, device
        self._offsets: dict[str, int] = {}
        self.nbytes = 0
        for name in names:
            self._offsets[name] = self.nbytes
            storage = pack.storage(name)
            arrays = _on_cpu(storage).parts
            sizes = (_padded(arrays[part].nbytes) for part in _SLICED_PARTS & arrays.keys())
            self.nbytes += storage.slices * sum(sizes)
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        self._memory = np.frombuffer(mmap.mmap(-1, self.nbytes, flags=flags), np.uint8)
        self._lock = threading.Lock()
        self.wanted = Counter[int]()  # Bytes, by node.

    def copy(self, name: str) -> None:
        """The pack then gives the copy, and what it was made from leaves memory."""
        if name not in self._offsets:
            return
        pack, free = self._pack, self._memory[self._offsets[name] :]
        for index in range(pack.storage(name).slices):
            (storage, parts), copies = native_parts(pack, name, index), {}
            for part in _SLICED_PARTS & parts.keys():
                copies[part] = self._place(storage, parts[part], free[: parts[part].nbytes])
                free = free[_padded(parts[part].nbytes) :]
            if name in pack.copies:
                parts.update(copies)
                pack.uncache(name)
            else:
                pack.replace_parts(name, copies)

    def _place(self, storage: Storage, values: np.ndarray, memory: np.ndarray) -> np.ndarray:
        panels = -(-storage.shape[-2] // PANEL_OUTPUTS)
        panel_bytes = values.nbytes // (storage.experts * panels)
        owned = self._device.machine.copy_to_nodes(values, memory, panel_bytes, panels)
        with self._lock:
            self.wanted.update(dict(zip(self._device.nodes, owned, strict=True)))
        memory.flags.writeable = False
        return memory.view(values.dtype).reshape(values.shape)

    def report(self, proc: Path = Path("/proc/self")) -> str:
        try:
            found = resident_by_node([self._memory], proc)
        except OSError as error:
            return f"NUMA placement could not be checked: {error.filename}: {error.strerror}."
        placed = (found & self.wanted).total() / self.wanted.total()
        if placed >= _LEAST_PLACED:
            return f"Weights: {describe(found)}."
        return (
            f"NUMA placement failed for at least {1 - placed:.0%} of the weights, so decoding will "
            f"be slower. They are {describe(found)}. Let this process use every node's memory (no "
            "numactl --membind or --interleave, no --cpuset-mems), and free some on each: "
            "echo 1 > /proc/sys/vm/drop_caches."
        )


def _on_cpu(storage: Storage) -> Storage:
    return storage if storage.codec.kernel else storage.codec.on_cpu.storage


def _padded(size: int) -> int:
    return round_up(size, mmap.PAGESIZE)


def resident_by_node(arrays: Iterable[np.ndarray], proc: Path = Path("/proc/self")) -> Counter[int]:
    """Gives the bytes of the mappings that hold these arrays."""
    spans = [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]
    starts = set()
    for line in (proc / "maps").read_bytes().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split(b"-"))
        if any(start < last and first < end for first, last in spans):
            starts.add(start)
    found = Counter[int]()
    for line in (proc / "numa_maps").read_bytes().splitlines():
        if int(line.split()[0], 16) in starts:
            for node, pages in re.findall(rb" N(\d+)=(\d+)", line):
                found[int(node)] += int(pages) * mmap.PAGESIZE
    return found


def describe(found: Counter[int]) -> str:
    shares = (f"{size / found.total():.0%} on node {node}" for node, size in sorted(found.items()))
    return ", ".join(shares) or "not in memory"
