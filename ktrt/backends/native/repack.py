"""Copies matrices that no CPU kernel reads into an encoding that one does."""

import os
from concurrent.futures import ThreadPoolExecutor

from ktformats.codecs.base import Parts
from ktformats.errors import InputError
from ktformats.reader import Pack, empty_part
from ktformats.sizes import PANEL_OUTPUTS, round_up
from ktformats.storage import Storage
from ktrt.backends.native.topology import usable_memory
from ktrt.console import size_text

_RUN_WEIGHTS = 1 << 20  # Stays in a core's cache.


def copied_bytes(storage: Storage) -> int:
    """The memory that running a matrix takes, beside its mapping."""
    return 0 if storage.codec.kernel else storage.codec.on_cpu.storage.nbytes * storage.slices


def native_parts(pack: Pack, name: str, node: int = 0) -> tuple[Storage, Parts]:
    """The mapping itself where the kernels can read it; otherwise a copy, which the pack keeps."""
    storage = pack.storage(name)
    if storage.codec.kernel:
        return storage, pack.parts(name)
    if name not in pack.copies:
        _require_memory(pack, name)
        pack.copies[name] = _repack(storage, pack.parts(name))
    return storage.codec.on_cpu.storage, pack.copies[name][node]


def _require_memory(pack: Pack, name: str) -> None:
    """Unlike a mapping, a copy cannot be paged from disk."""
    held = sum(part.nbytes for own in [*pack.copies.values()] for c in own for part in c.values())
    if held + copied_bytes(pack.storage(name)) > 0.9 * (limit := usable_memory()):
        raise InputError(
            f"The CPU runs a {pack.description.target} pack from a copy, and that of {pack.path} "
            f"does not fit in {size_text(limit)}. Convert with --to amxint4+marlin or "
            "amxint8+marlin, which it reads in place."
        )


def _repack(storage: Storage, parts: Parts) -> list[Parts]:
    wanted = storage.codec.on_cpu.storage
    copies = [
        {part: empty_part(array) for part, array in wanted.parts.items()}
        for _ in range(storage.slices)
    ]
    (outputs, inputs), height = storage.shape[-2:], wanted.shape[-2]
    step = round_up(max(1, _RUN_WEIGHTS // inputs), 64)

    def copy(expert: int, rows: slice) -> None:
        for group, made in enumerate(storage.codec.transcode(parts, expert, rows)):
            node, first = group + rows.start // height, rows.start % height // PANEL_OUTPUTS
            for part, values in made.items():
                place = copies[node][part][expert, first : first + len(values)]
                place[:] = values.reshape(place.shape)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        tasks = [
            executor.submit(copy, expert, slice(first, min(first + step, top + height)))
            for expert in range(storage.experts)
            for top in range(0, outputs, height)
            for first in range(top, top + height, step)
        ]
        for task in tasks:
            task.result()
    return copies
