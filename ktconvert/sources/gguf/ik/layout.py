"""Where the fields of an ik_llama.cpp type lie in a row, or in a group of interleaved rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Each is bytes [blocks, bytes], but for "scale", which is float32 [blocks, 1].
Fields = dict[str, np.ndarray]


class Field(NamedTuple):
    name: str
    nbytes: int  # In one block of one row.
    turn: int = 1  # Interleaved rows take turns, with this many bytes each.


F16_SCALE = Field("scale", 2, 2)


@dataclass(frozen=True)
class Layout:
    name: str
    type_id: int
    weights: int  # In one block of one row.
    fields: tuple[Field, ...]
    decode: Callable[[Fields], np.ndarray]  # Gives float32 weights in order, in any shape.
    row_scale: str | None = None  # The dtype of a scale that comes before a row's blocks.
    rows: int = 1  # How many are interleaved.
    row_padding: int = 0  # Bytes after the row's scale that decoding does not need.

    @property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def prefix_bytes(self) -> int:
        return np.dtype(self.row_scale).itemsize + self.row_padding if self.row_scale else 0

    def split(self, data: np.ndarray) -> Fields:
        """Takes the bytes [rows, row] of whole groups, and gives their blocks row by row."""
        groups = data.reshape(len(data) // self.rows, -1)
        prefix, body = np.split(groups, [self.rows * self.prefix_bytes], axis=1)
        blocks = body.reshape(len(groups), -1, self.rows * self.block_bytes)
        fields, start = {}, 0
        for field in self.fields:
            stop = start + self.rows * field.nbytes
            fields[field.name] = self._by_row(blocks[..., start:stop], field)
            start = stop
        if self.row_scale:
            scales = prefix.copy().view(self.row_scale).reshape(len(data), -1)[:, :1]
            fields["scale"] = scales.astype(np.float32).repeat(blocks.shape[1], axis=0)
        elif "scale" in fields:
            fields["scale"] = fields["scale"].view("<f2").astype(np.float32)
        return fields

    def _by_row(self, stored: np.ndarray, field: Field) -> np.ndarray:
        if self.rows > 1:
            # The blocks are joined first, since numpy is slow along a short last axis.
            turns = stored.copy().view(f"u{field.turn}").reshape(len(stored), -1, self.rows)
            stored = turns.swapaxes(1, 2)
        return stored.copy().view(np.uint8).reshape(-1, field.nbytes)
