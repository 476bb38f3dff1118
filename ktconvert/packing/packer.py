"""Moves weights from a source into a pack, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from ktconvert.quantize.encode import ErrorModel, encode
from ktconvert.sources import Source
from ktconvert.workers import Spread
from ktformats.codecs.base import Parts
from ktformats.errors import InputError
from ktformats.storage import Storage
from ktformats.writer import PackWriter
from ktrt.ops import Weight


class Packer:
    spread: Spread = map  # A task shares its work through this.

    def __init__(self, source: Source, writer: PackWriter) -> None:
        self.source, self.writer = source, writer

    def pack(self, piece: "Piece", errors: ErrorModel | None = None) -> None:
        name = piece.weight.name
        storage = self.writer.storages[name]
        try:
            parts = self._encode(piece, storage, errors)
        except OverflowError as error:
            raise InputError(
                f"Tensor {name} cannot be packed: {error}. Pass --set '{name}=bf16'."
            ) from None
        self.writer.write(name, parts, piece.expert, piece.rows.start)

    def coarsest(self, weights: Iterable[Weight]) -> Storage:
        """The storage whose error model suits all these matrices, which have one input."""
        storages = (self.writer.storages[weight.name] for weight in weights)
        return max(storages, key=lambda each: each.grouping.inputs if each.grouping else 0)

    def _encode(self, piece: "Piece", storage: Storage, errors: ErrorModel | None) -> Parts:
        where = piece.weight, piece.expert, piece.rows
        if storage.codec.keeps_codes:
            exact = self.source.exact_storage(piece.weight)
            assert exact
            return storage.codec.keep(self.source.read_codes(*where), exact.grouping)
        return encode(self.source.read(*where), storage, errors)


class Task(Protocol):
    """Work that any thread or machine may do, and do again, with the same bytes as its result."""

    @property
    def size(self) -> int:
        """The count of weights that it reads."""

    def __call__(self, packer: Packer) -> None: ...


# Does tasks, here or on a cluster, and yields once for each when it is done, in their order.
Runner = Callable[[Iterable[Task]], Iterator[object]]


@dataclass(frozen=True)
class Piece:
    """Some rows of one matrix, or a vector. As a task, it is packed with no calibration."""

    weight: Weight
    expert: int
    rows: slice

    @property
    def size(self) -> int:
        width = self.weight.shape[-1] if len(self.weight.shape) > 1 else 1
        return (self.rows.stop - self.rows.start) * width

    def __call__(self, packer: Packer) -> None:
        packer.pack(self)


def pieces(weights: Iterable[Weight], experts: Iterable[int] | None = None) -> Iterator[Piece]:
    return (
        Piece(weight, expert, rows)
        for weight in weights
        for expert in experts or range(weight.experts)
        for rows in (weight.row_blocks() if len(weight.shape) > 1 else [slice(0, weight.shape[0])])
    )
