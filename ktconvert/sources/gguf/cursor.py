"""Reads GGUF's numbers, strings and arrays, trusting no length that the file states.

The gguf package's reader trusts them all, takes over a kilobyte for each token, and can read only
a local file.
"""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFReader, GGUFValueType

from ktformats.errors import InputError

# The largest real vocabularies take 16 MB, in 800,000 tokens and merges. Some files also embed
# their tokenizer.json as one string.
MAX_HEADER_BYTES = 64 << 20
MAX_STRING_BYTES = 32 << 20
MAX_ITEMS = 1 << 21  # This holds for one array of numbers, and for all other arrays together.
MAX_NESTING = 4

_READ_BYTES = 1 << 18
_STRING, _ARRAY = GGUFValueType.STRING, GGUFValueType.ARRAY


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is not a sound GGUF file: {cause}. Download it again.")


class Cursor:
    def __init__(self, file: BinaryIO, size: int, path: Path) -> None:
        self._file, self._size, self._path = file, size, path
        self.data, self.position = bytearray(), 0
        self._items = 0

    def take(self, count: int) -> bytearray:
        start, end = self.position, self.position + count
        if end > len(self.data):
            self._read_up_to(end)
        self.position = end
        return self.data[start:end]

    def unsigned(self, width: int = 8) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self, what: str, limit: int, width: int = 8) -> int:
        if (count := self.unsigned(width)) > limit:
            raise damaged(self._path, f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self, limit: int = MAX_STRING_BYTES, errors: str = "strict") -> str:
        try:
            return self.take(self.count("bytes in a string", limit)).decode(errors=errors)
        except UnicodeDecodeError:
            cause = f"the string that ends at byte {self.position:,} is not UTF-8"
            raise damaged(self._path, cause) from None

    def value(self, key: str) -> Any:
        """An array of numbers comes as numpy's, and any other as a list."""
        if (kind := self.unsigned(4)) == _STRING:
            # llama-quantize cuts the paths that it records, in the middle of a character too.
            return self.string(errors="strict" if key.startswith("tokenizer.") else "replace")
        if kind == _ARRAY:
            return self._array(key, 1)
        [number] = self._numbers(key, kind, 1)
        return shortest_decimal(number) if kind == GGUFValueType.FLOAT32 else number.item()

    def _array(self, key: str, depth: int) -> np.ndarray | list[Any]:
        kind, count = self.unsigned(4), self.count(f"items in {key!r}", MAX_ITEMS)
        if kind not in (_STRING, _ARRAY):
            return self._numbers(key, kind, count)
        # An empty array takes about as much memory as eight short strings.
        self._items += count if kind == _STRING else 8 * count
        if self._items > MAX_ITEMS:
            raise damaged(self._path, f"its arrays pass the limit of {MAX_ITEMS:,} items")
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if depth == MAX_NESTING:
            raise damaged(self._path, f"{key!r} nests arrays more than {MAX_NESTING} deep")
        return [self._array(key, depth + 1) for _ in range(count)]

    def _numbers(self, key: str, kind: Any, count: int) -> np.ndarray:
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise damaged(self._path, f"{key!r} has the unknown value type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _read_up_to(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            cause = f"its header passes the limit of {MAX_HEADER_BYTES >> 20} MiB"
            raise damaged(self._path, cause)
        if end <= self._size:
            self.data += self._file.read(max(end - len(self.data), _READ_BYTES))
        if end > len(self.data):
            raise damaged(self._path, f"it is truncated within its header, at {self._size:,} bytes")


def shortest_decimal(value: float | np.float32) -> float:
    """Gives the shortest decimal that rounds to this float32, as the model's config had it."""
    return float(str(np.float32(value)))
