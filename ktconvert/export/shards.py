"""Writes an export's safetensors files and their index, a few rows at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ktconvert.export.layout import Exported, Member
from ktconvert.sources.safetensors.shards import INDEX_FILE
from ktconvert.workers import Workers
from ktformats import grouped, panels
from ktformats.container import Array
from ktformats.reader import Pack
from ktformats.storage import PANEL_OUTPUTS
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


def _header(arrays: dict[str, Array]) -> tuple[bytes, dict[str, int]]:
    """With no padding arrays, which loaders would refuse. Wide types go first, so all align."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: -Array(item[1].dtype, ()).nbytes):
        starts[name], end = end, end + array.nbytes
        span = [starts[name], end]
        entries[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def _write_shard(
    pack: Pack,
    path: Path,
    tensors: list[Exported],
    workers: Workers,
    advance: Callable[[int], None],
) -> None:
    header, starts = _header({name: a for tensor in tensors for name, a in tensor.arrays.items()})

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
    storage, parts = pack.storage(weight.name), pack.parts(weight.name)
    if storage.layout == "plain":
        yield tensor.name, places, _before(way.adjust, parts["values"])
        return
    inputs = weight.shape[-1]
    for rows in [slice(0, weight.shape[-2])] if way.transposed else weight.row_blocks():
        if not storage.grouped:
            span = slice(rows.start // PANEL_OUTPUTS, -(-rows.stop // PANEL_OUTPUTS))
            values = panels.unpack({"values": parts["values"][expert, span]})
        else:
            codes, scales = grouped.unpack(parts, storage, expert, rows)
            if tensor.scheme:
                codes, scales = codes[:, :inputs], scales[:, : inputs // tensor.scheme.group]
                packed = codes if storage.bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4
                yield f"{tensor.name}_packed", places[rows], packed
                yield f"{tensor.name}_scale", places[rows], scales
                continue
            values = grouped.decode(codes, scales, storage.bits)
        values = _before(way.adjust, values[: rows.stop - rows.start, :inputs])
        values = panels.round_to_bf16(values) if tensor.dtype == "BF16" else values
        yield (
            (tensor.name, places, values.T)
            if way.transposed
            else (tensor.name, places[rows], values)
        )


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
