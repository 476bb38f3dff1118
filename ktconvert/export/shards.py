"""Writes an export's safetensors files and their index, a few rows at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ktconvert.export.layout import Exported, Member
from ktconvert.sources.safetensors.shards import INDEX_FILE
from ktconvert.workers import Workers
from ktformats.bfloat16 import round_to_bf16
from ktformats.codecs.marlin import Marlin
from ktformats.container import ITEM_BYTES, plan_header
from ktformats.reader import Pack
from ktformats.writer import write_at
from ktrt.console import progress

_SHARD_BYTES = 5_000_000_000
_RELEASE_BYTES = 64 << 20
_BISECTIONS = 200  # From ±1e30 to 1e-30.


class Shards:
    def __init__(self, tensors: list[Exported]) -> None:
        runs: list[list[Exported]] = [[]]
        held = 0
        for tensor in tensors:
            if runs[-1] and held + _size(tensor) > _SHARD_BYTES:
                runs.append([])
                held = 0
            runs[-1].append(tensor)
            held += _size(tensor)
        self._files = {
            f"model-{number:05}-of-{len(runs):05}.safetensors": run
            for number, run in enumerate(runs, 1)
        }
        self.nbytes = sum(map(_size, tensors))
        self.file_names = [*self._files, INDEX_FILE]

    def write(self, pack: Pack, folder: Path, threads: int) -> None:
        with progress("Exporting", self.nbytes) as advance, Workers(threads) as workers:
            for file, tensors in self._files.items():
                _write_shard(pack, folder / file, tensors, workers, advance)
        names = {n: file for file, run in self._files.items() for t in run for n in t.arrays}
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": names}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _size(tensor: Exported) -> int:
    return sum(array.nbytes for array in tensor.arrays.values())


def _write_shard(
    pack: Pack,
    path: Path,
    tensors: list[Exported],
    workers: Workers,
    advance: Callable[[int], None],
) -> None:
    # Loaders would refuse padding arrays, so wide types go first, and then all align.
    arrays = [each for tensor in tensors for each in tensor.arrays.items()]
    arrays.sort(key=lambda each: -ITEM_BYTES[each[1].dtype])
    runs = {name: [(name, array)] for name, array in arrays}
    header, starts, _ = plan_header(runs, alignment=1, __metadata__={"format": "pt"})

    def write(tensor: Exported) -> int:
        with path.open("r+b") as file:
            if tensor.scheme:
                shape = np.array(tensor.shape, "<i8").tobytes()
                write_at(file.fileno(), shape, starts[f"{tensor.name}_shape"])
            for member in tensor.members:
                for name, places, values in _contents(pack, tensor, member):
                    _scatter(file.fileno(), starts[name], places, values)
        return _size(tensor)

    with path.open("xb") as file:
        write_at(file.fileno(), header, 0)
        unreleased = 0
        for size in workers.map(write, tensors):
            advance(size)
            if (unreleased := unreleased + size) > _RELEASE_BYTES:
                pack.release()
                unreleased = 0


def _contents(
    pack: Pack, tensor: Exported, member: Member
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """An array's name, some of its rows, and their values."""
    (weight, expert, way), places = member, tensor.places(member)
    codec, parts = pack.storage(weight.name).codec, pack.parts(weight.name)
    if len(weight.shape) == 1:
        yield tensor.name, places, _before(way.adjust, parts["values"])
        return
    inputs = weight.shape[-1]
    for rows in [slice(0, weight.shape[-2])] if way.transposed else weight.row_blocks():
        if tensor.scheme:
            assert isinstance(codec, Marlin)
            codes, scales = codec.unpack(parts, expert, rows)
            codes, scales = codes[:, :inputs], scales[:, : inputs // tensor.scheme.group]
            packed = codes if codec.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
            yield f"{tensor.name}_packed", places[rows], packed
            yield f"{tensor.name}_scale", places[rows], scales
            continue
        values = codec.decode(parts, expert, rows)[: rows.stop - rows.start, :inputs]
        values = _before(way.adjust, values)
        values = round_to_bf16(values) if tensor.dtype == "BF16" else values
        if way.transposed:
            yield tensor.name, places, values.T
        else:
            yield tensor.name, places[rows], values


def _before(adjust: Callable[[np.ndarray], np.ndarray] | None, values: np.ndarray) -> np.ndarray:
    """What `adjust`, which only rises or only falls, turns into these values."""
    if adjust is None:
        return values
    low, high = np.full(values.shape, -1e30), np.full(values.shape, 1e30)
    with np.errstate(all="ignore"):
        rises = adjust(high) > adjust(low)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = (adjust(middle) < values) == rises
            low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high.astype(np.float32)


def _scatter(descriptor: int, start: int, places: np.ndarray, values: np.ndarray) -> None:
    cuts = np.flatnonzero(np.diff(places) != 1) + 1
    for first, run in zip(places[[0, *cuts]].tolist(), np.split(values, cuts), strict=True):
        content = np.ascontiguousarray(run).data.cast("B")
        write_at(descriptor, content, start + first * (len(content) // len(run)))
