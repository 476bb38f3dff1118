"""The arrays of a safetensors file, and the two ways to read them: ours and the library's."""

import functools
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ktconvert.sources.checkpoint import Extent, Tensor, read_array
from ktformats.bfloat16 import widen_bf16
from ktformats.container import ITEM_BYTES, Array
from ktformats.errors import InputError
from ktformats.files import Stamp, stamp
from ktformats.minifloats import E8M0

if TYPE_CHECKING:
    import torch

FLOAT_TYPES = ("BF16", "F16", "F32")
INDEX_TYPES = ("I32", "I64")
EXPONENT_TYPES = ("U8", "F8_E8M0")

# The others travel as their bits.
_NUMPY_TYPES = {"F16": "<f2", "F32": "<f4", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_BAND_BYTES = 4 << 20

_opening = threading.Lock()


@functools.lru_cache(maxsize=16)
def _library_file(path: Path, version: Stamp) -> Any:
    """It stays open, since the library holds the GIL while it parses a header."""
    return safe_open(path, "pt")


def close_library_files() -> None:
    """Unmaps the files that `by_library` has read."""
    _library_file.cache_clear()


@dataclass(frozen=True, slots=True)
class FileArray(Array):
    """Rows are counted through all axes but the last."""

    name: str
    path: Path
    offset: int

    @property
    def extent(self) -> Extent:
        return Extent(
            self.name, self.path, self.offset, self.nbytes, self.shape, self.dtype == "I8"
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {list(self.shape)})"

    def flat(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        size = ITEM_BYTES[self.dtype]
        count = (math.prod(self.shape) if stop is None else stop) - start
        dtype = _NUMPY_TYPES.get(self.dtype, f"<u{size}")
        return read_array(self.path, self.offset + start * size, (count,), dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        width = self.shape[-1]
        return self.flat(start * width, stop * width).reshape(-1, width)

    def columns(self, start: int, stop: int) -> np.ndarray:
        """Returns columns as rows, [stop - start, shape[0]], and never holds the whole matrix."""
        height = self.shape[0]
        step = max(1, _BAND_BYTES * height // self.nbytes)
        bands = [
            self.rows(top, min(top + step, height))[:, start:stop].T.copy()
            for top in range(0, height, step)
        ]
        return np.concatenate(bands, axis=1)

    def to_floats(self, raw: np.ndarray) -> np.ndarray:
        """Widens what was read from an array of FLOAT_TYPES, INDEX_TYPES or EXPONENT_TYPES."""
        if self.dtype in EXPONENT_TYPES:
            return E8M0[raw]
        return widen_bf16(raw) if self.dtype == "BF16" else raw.astype(np.float32, copy=False)

    def is_zero(self) -> bool:
        raw = self.flat()
        return not (self.to_floats(raw) if self.dtype in FLOAT_TYPES else raw).any()

    def by_library(self, *index: slice) -> "torch.Tensor":
        """Gives a view of the mapped file, which must not be changed."""
        try:
            version = stamp(self.path)
            with _opening:
                file = _library_file(self.path, version)
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)
        except SafetensorError as error:
            raise InputError(
                f"The safetensors library cannot read {self.path}: {error}. Download it again."
            ) from None

    def rows_by_library(self, start: int, stop: int) -> "torch.Tensor":
        if len(self.shape) == 1:
            return self.by_library()[None]
        inner = math.prod(self.shape[1:-1])
        slabs = self.by_library(slice(start // inner, -(-stop // inner)))
        return slabs.reshape(-1, self.shape[-1])[start % inner :][: stop - start]


Parts = dict[str, FileArray]  # The arrays of one tensor, by role.


def main_array(parts: Parts) -> FileArray:
    return parts.get("values") or parts.get("codes") or next(iter(parts.values()))


class ArrayTensor(Tensor):
    """Reads one array of BF16, F16 or F32. Its subclasses read the quantized formats."""

    def __init__(self, parts: Parts) -> None:
        main = main_array(parts)
        self.name, self.path, self.shape, self.kind = main.name, main.path, main.shape, main.dtype
        self._parts, self._main = parts, main
        self.nbytes = sum(part.nbytes for part in parts.values())

    def extents(self) -> list[Extent]:
        return [part.extent for part in (self._main, self._parts.get("scales")) if part]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._main.to_floats(self._main.rows(start, stop))

    def read_again(self, start: int, stop: int) -> np.ndarray:
        import torch

        return self._main.rows_by_library(start, stop).to(torch.float32, copy=True).numpy()
