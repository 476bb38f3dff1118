"""Brings a mapped pack into memory."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ktformats.errors import InputError
from ktformats.reader import Pack
from ktrt import _native

_MIN_READERS = 4  # A disk wants several requests in flight, however few cores there are.


def read_ahead(
    pack: Pack,
    threads: int,
    verify: bool,
    advance: Callable[[int], None],
    names: Collection[str] = (),
    then: Callable[[str], None] | None = None,
) -> None:
    """Reads these tensors, or all, in parallel, checking each if asked. `advance` gets bytes, and
    `then` gets each name."""

    def read(name: str) -> None:
        if verify:
            pack.verify_tensor(name)
        else:
            for part in pack.parts(name).values():
                part.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].max()
        if then:
            then(name)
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


def lock(pack: Pack, names: Collection[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    for part in (part for name in names for part in pack.parts(name).values()):
        if libc.mlock(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.nbytes)):
            raise InputError(
                f"{pack.path} could not be locked in memory ({os.strerror(ctypes.get_errno())}). "
                f"Raise `ulimit -l` to {pack.nbytes // 1024 + 4096}, or leave out --mlock."
            )
