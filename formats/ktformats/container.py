"""Safetensors headers. The library hides the offsets that mapping and streaming need."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ktformats.errors import InputError
from ktformats.files import damaged, is_count, parse_object, refuse_lfs_pointer

PAGE_BYTES = 4096
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64"), 8),
}


@dataclass(frozen=True, slots=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Placed:
    array: Array
    offset: int  # From the start of the file.


def read_header(path: Path) -> dict[str, Placed]:
    """Every array of a file, checked to tile its data exactly."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Download or copy it again.")
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if size < 8 or length > min(size - 8, MAX_HEADER_BYTES):
            raise damaged(path, "it is truncated, or not a safetensors file")
        file.seek(8)
        header = parse_object(file.read(length), f"The header of {path}")
    header.pop("__metadata__", None)
    placed = {name: _place(path, name, entry, 8 + length) for name, entry in header.items()}

    end = 8 + length
    for name, item in sorted(placed.items(), key=lambda p: (p[1].offset, p[1].array.nbytes)):
        if item.offset != end:
            raise damaged(path, f"tensor {name!r} overlaps another or follows a gap")
        end += item.array.nbytes
    if end != size:
        state = "truncated" if size < end else "too long"
        raise damaged(path, f"it is {state}, {size:,} bytes where its header describes {end:,}")
    return placed


def plan_header(
    runs: Mapping[str, Iterable[tuple[str, Array]]], alignment: int = PAGE_BYTES, **extra: object
) -> tuple[bytes, dict[str, int], int]:
    """Lays out runs of arrays, each from a multiple of `alignment`.

    Returns the header, where each run starts in the file, and the file's size.
    """
    entries, starts, end = dict(extra), {}, 0

    def append(name: str, array: Array) -> None:
        nonlocal end
        span = [end, end + array.nbytes]
        entries[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": span}
        end += array.nbytes

    for key, run in runs.items():
        if gap := -end % alignment:  # Safetensors forbids gaps.
            append(f"__padding__.{len(entries)}", Array("U8", (gap,)))
        starts[key] = end
        for name, array in run:
            append(name, array)
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % max(alignment, 8))
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + at for key, at in starts.items()}, len(header) + end


def _place(path: Path, name: str, entry: object, data_start: int) -> Placed:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(
            shape
        ) <= 8 and all(map(is_count, [*shape, begin, end])):
            if dtype not in ITEM_BYTES:
                raise InputError(f"{path}: tensor {name!r} has the unknown type {dtype!r}.")
            array = Array(dtype, tuple(shape))
            if array.nbytes == end - begin:
                return Placed(array, data_start + begin)
    raise damaged(path, f"the shape and offsets of tensor {name!r} do not agree")
