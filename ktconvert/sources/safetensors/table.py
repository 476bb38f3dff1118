"""A table that is saved as several tensors, each with a run of its rows."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor
from ktformats.errors import InputError


class ShardedTable(Tensor):
    def __init__(self, name: str, shards: Sequence[Tensor]) -> None:
        first = shards[0]
        for shard in shards:
            if len(shard.shape) != 2 or shard.shape[1] != first.shape[-1]:
                raise InputError(
                    f"{shard.path}: tensor {shard.name} is {list(shard.shape)}, which does not fit "
                    "the table's other shards. Download or export the model again."
                )
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.shape[0] for shard in shards)]
        self.name, self.path, self.kind = name, first.path, first.kind
        self.shape = (self._starts[-1], first.shape[1])
        self.nbytes = sum(shard.nbytes for shard in shards)

    def extents(self) -> list[Extent]:
        return [extent for shard in self._shards for extent in shard.extents()]

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.vstack([shard.read(*rows) for shard, rows in self._runs(start, stop)])

    def read_again(self, start: int, stop: int) -> np.ndarray | None:
        runs = [shard.read_again(*rows) for shard, rows in self._runs(start, stop)]
        found = [run for run in runs if run is not None]
        return np.vstack(found) if len(found) == len(runs) else None

    def _runs(self, start: int, stop: int) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        for index in range(
            bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            first, end = self._starts[index : index + 2]
            yield self._shards[index], (max(start, first) - first, min(stop, end) - first)
