"""Brings a mapped pack into memory, and onto the NUMA nodes that will read it."""

import contextlib
import ctypes
import mmap
import os
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ktformats.errors import InputError
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.device import Device
from ktrt.backends.native.matrix import mapped_matrix

_MIN_READERS = 4  # A disk wants several requests in flight, however few cores there are.


def read_ahead(
    pack: Pack,
    threads: int,
    verify: bool,
    advance: Callable[[int], None],
    names: Collection[str] = (),
) -> None:
    """Reads these tensors, or all, in parallel, checking each if asked. `advance` gets bytes."""

    def read(name: str) -> None:
        if verify:
            pack.verify_tensor(name)
        else:
            for part in pack.parts(name).values():
                part.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()
        advance(pack.storage(name).nbytes)

    executor = ThreadPoolExecutor(max(threads, _MIN_READERS))
    try:
        list(executor.map(read, names or pack.manifest.tensors))
    finally:
        executor.shutdown(cancel_futures=True)


def guard(pack: Pack) -> dict[str, _native.MappingGuard]:
    """For as long as these live, a file that shrinks reads as zeros and raises no SIGBUS."""
    return {
        file: _native.MappingGuard(np.frombuffer(mapping, np.uint8))
        for file, mapping in pack.mappings.items()
    }


def ask_for_huge_pages(pack: Pack) -> None:
    """Applies to pages that are not yet cached, on file systems that have large folios."""
    for mapping in pack.mappings.values():
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def lock(pack: Pack) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    for mapping in pack.mappings.values():
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        if libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping))):
            raise InputError(
                f"{pack.path} could not be locked in memory ({os.strerror(ctypes.get_errno())}). "
                f"Raise `ulimit -l` to {pack.nbytes // 1024 + 4096}, or leave out --mlock."
            )


@dataclass(frozen=True)
class Placement:
    """Counts of pages by (the node that multiplies them, the node that holds them or -1)."""

    pages: Counter[tuple[int, int]]

    def __str__(self) -> str:
        total = self.pages.total()
        held: Counter[int] = Counter()
        for (_, node), count in self.pages.items():
            held[node] += count
        local = sum(count for (wanted, node), count in self.pages.items() if wanted == node)
        shares = ", ".join(
            f"{count / total:.0%} {'unknown or not in memory' if node < 0 else f'on node {node}'}"
            for node, count in sorted(held.items())
        )
        return f"{shares}; {local / total:.0%} on the node that reads them"


def place(pack: Pack, device: Device, move: bool) -> Placement:
    """Finds where the weights are, after moving each slice to its node if asked."""
    names = [name for name in pack.manifest.tensors if len(pack.storage(name).shape) > 1]

    def place_one(name: str) -> Counter[tuple[int, int]]:
        return Counter(device.machine.place(mapped_matrix(pack, name), device.nodes, move))

    with ThreadPoolExecutor(device.threads) as executor:
        return Placement(sum(executor.map(place_one, names), Counter()))
