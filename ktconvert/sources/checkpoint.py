"""What each format's reader yields: a model's definition, its text set-up and its tensors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ktconvert.sources.metadata import TextSetup
from ktformats.codecs.lookup import Lookup
from ktformats.errors import InputError
from ktformats.groups import Codes, Grouping
from ktrt.models.decoder import Decoder


@dataclass(frozen=True)
class Extent:
    """Where one array lies in a file."""

    name: str
    path: Path
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    rounded: bool  # Whether weights that are merely small may be stored as zero bytes.


class Tensor(ABC):
    """One tensor as its model means it, whatever arrays hold it. Safe to read from any thread.

    Rows are counted through all axes but the last, so a vector is one row.
    """

    name: str
    path: Path
    shape: tuple[int, ...]
    nbytes: int  # In the checkpoint, scales included.
    kind: str  # As users know it: BF16, FP8, Q4_K, AWQ.
    code_bits: float | None = None  # For each weight, if it was rounded to integer or FP4 codes.
    grouping: Grouping | None = None  # If int4-exact can hold its codes.
    lookup: type[Lookup] | None = None  # If its codes index a table, the codec that holds them.
    permuted: bool = False  # Whether those codes come with an `order`.

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """A new float32 array [stop - start, shape[-1]]."""

    def extents(self) -> list[Extent]:
        """Gives the extents of its values or codes, and of its scales."""
        return []

    def read_codes(self, start: int, stop: int) -> Codes:
        """Reads the 4-bit codes, which only a tensor with a `grouping` or a `lookup` has."""
        raise NotImplementedError

    def read_again(self, start: int, stop: int) -> np.ndarray | None:
        """The bits that `read` should give, by way of other code, if there is any."""
        return None


@dataclass(frozen=True)
class Checkpoint:
    family: str
    model: Decoder
    text: TextSetup
    tensors: dict[str, Tensor]
    files: list[Path]  # The files that a pack depends on.
    notes: tuple[str, ...] = ()  # What the user should know about how it was read.


def read_array(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Read, not mapped: a file that is cut short meanwhile gives an error and no SIGBUS."""
    array = np.empty(shape, dtype)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
            raise InputError(f"{path} became shorter while it was being read.")
    return array
