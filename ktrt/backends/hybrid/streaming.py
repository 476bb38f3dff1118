"""Brings the CPU's experts to a device for one long step, a run at a time.

Two lanes take turns. While the device multiplies one run, the next crosses the bus, and the host
copies the one after that from the mapping into pinned memory.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ktformats.reader import Pack
from ktformats.storage import round_up
from ktrt.backends.gpu.matrix import PART_TYPES, Matrix, needed_parts, repack, runs_of, sent_bytes
from ktrt.backends.hybrid.devices import pinned
from ktrt.ops import Weight

_ALIGNMENT = 256
_MOST_PARTS = 4
_PIECE_BYTES = 1 << 22  # For one thread.


class _Lane:
    def __init__(self, size: int, device: torch.device) -> None:
        self.staging = pinned(size, torch.uint8)
        self.landing = torch.empty(size, dtype=torch.uint8, device=device)
        self.landed, self.used = torch.Event(device), torch.Event(device)
        # The allocator may have handed out memory that work in flight still uses.
        self.used.record(torch.accelerator.current_stream(device))


class Streamer:
    def __init__(self, pack: Pack, device: torch.device, run_bytes: int, threads: int) -> None:
        self._pack, self._device, self._stream = pack, device, torch.Stream(device)
        size = run_bytes + _MOST_PARTS * _ALIGNMENT
        self._lanes = itertools.cycle([_Lane(size, device), _Lane(size, device)])
        # These threads would inherit the one core that the engine's is pinned to.
        anywhere = (0, os.sched_getaffinity(0))
        self._copiers = ThreadPoolExecutor(threads, "ktrt-stream", os.sched_setaffinity, anywhere)

    def runs(self, weight: Weight, experts: Sequence[int]) -> Iterator[tuple[Matrix, range]]:
        """Yields each run, and its places among `experts`. It is valid until the next."""
        storage, compute = (
            self._pack.storage(weight.name),
            torch.accelerator.current_stream(self._device),
        )
        first = 0
        for run in runs_of(experts, sent_bytes(storage)):
            lane = next(self._lanes)
            lane.landed.synchronize()
            places = self._stage(weight, run, lane.staging.numpy())
            end = max(place.stop for place in places.values())
            self._stream.wait_event(lane.used)
            with self._stream:
                lane.landing[:end].copy_(lane.staging[:end], non_blocking=True)
            lane.landed.record(self._stream)
            compute.wait_event(lane.landed)
            parts = {}
            for name, place in places.items():
                array = storage.parts[name]
                typed = lane.landing[place].view(PART_TYPES[array.dtype])
                parts[name] = typed.view(len(run), *array.shape[1:])
            yield repack(storage, parts), range(first, first + len(run))
            lane.used.record(compute)
            first += len(run)

    def _stage(self, weight: Weight, run: Sequence[int], staging: np.ndarray) -> dict[str, slice]:
        places, targets, sources, at = {}, [], [], 0
        for name in needed_parts(self._pack.storage(weight.name)):
            start = at = round_up(at, _ALIGNMENT)
            for expert in run:
                data = self._pack.parts(weight.name)[name][expert].reshape(-1).view(np.uint8)
                for first in range(0, len(data), _PIECE_BYTES):
                    sources.append(data[first : first + _PIECE_BYTES])
                    targets.append(staging[at : at + len(sources[-1])])
                    at += len(sources[-1])
            places[name] = slice(start, at)
        list(self._copiers.map(np.copyto, targets, sources))
        return places
