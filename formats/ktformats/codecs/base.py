"""What every codec supplies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ktformats.container import Array
from ktformats.groups import Codes, Grouping
from ktformats.sizes import PANEL_OUTPUTS

if TYPE_CHECKING:
    from ktformats.storage import Storage

Parts = dict[str, np.ndarray]


@dataclass(frozen=True)
class ErrorModel:
    """What an error in each rotated input costs; native/quantize/gptq.h has the algebra."""

    feedback: np.ndarray  # [inputs, inputs]
    importance: np.ndarray  # [inputs]
    order: np.ndarray | None = None  # The codec's `input_order`, which the other two follow.


class Codec(ABC):
    """One encoding of one tensor. A slice of its rows always starts at a multiple of 64."""

    encoding: str
    bits: int  # For each weight, scales aside.
    layouts: tuple[str, ...]  # The first is the usual one.
    rotations: tuple[str, ...] = ("none",)
    ranks: tuple[int, ...] = (2, 3)
    fields: tuple[str, ...] = ()  # The optional fields of a Storage that it needs.

    settable = False  # Whether `--set` accepts it.
    wider = ""  # What to set instead when it fails the parity check.
    row_unit = PANEL_OUTPUTS  # `encode` takes a multiple of so many rows.
    strip_rows = 64  # `encode` is at its full rate from so many rows.
    uses_gptq = False  # Whether `encode` gains from an ErrorModel.
    keeps_codes = False  # Whether `keep` takes the place of `encode`.

    kernel = ""  # Its name in the native module. With none, the CPU runs what `transcode` makes.
    only_for = "the CPU"  # Empty if the GPU kernels read it.

    # The parity check derives the error that rounding explains from these, and from `steps`.
    float_type = "float32"  # Weights are rounded to this type, as torch names it.
    step_inputs = 0  # So many weights of a row share a step; 0 if none is rounded to one.
    steps_follow_rms = False  # Whether `steps` takes root mean squares in place of peaks.
    input_group = 0  # The kernel rounds so many inputs to int8 together; 0 if it takes floats.
    coarse = False  # Whether its error hides that of any rounded source.
    unrotated_input_limit = 0.0  # If its inputs' rounding is checked, the error that warns.

    def __init__(self, storage: "Storage") -> None:
        self.storage = storage

    @property
    def grouping(self) -> Grouping:
        assert self.storage.grouping
        return self.storage.grouping

    def fits(self) -> bool:
        """Whether it can hold this shape with this grouping."""
        return True

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self.storage.shape

    @property
    @abstractmethod
    def parts(self) -> dict[str, Array]:
        """The stored arrays, in the order of their checksum. A matrix's have an axis of experts."""

    def listing(self, name: str, part: str) -> Iterator[tuple[str, Array]]:
        """The arrays that a file lists for one part. They lie end to end."""
        yield f"{name}.{part}", self.parts[part]

    def runs(self, part: str, first_row: int, nbytes: int) -> Iterable[tuple[int, int]]:
        """Where the bytes of some rows go within one expert's part: offsets and sizes."""
        room = self.parts[part].nbytes // self.storage.experts
        return [(first_row and first_row * room // self.padded_shape[-2], nbytes)]

    def input_order(self, energy: np.ndarray) -> np.ndarray | None:
        """The order in which GPTQ takes the inputs, unless that is their own."""
        return None

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        """Rounds float32 rows, which are padded and rotated. `native` is `ktrt._native`."""
        raise NotImplementedError

    def keep(self, given: Codes, grouping: Grouping | None) -> Parts:
        """Stores some rows of a source's own codes, which have that grouping if any."""
        raise NotImplementedError

    @abstractmethod
    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        """Returns new float32 rows, still rotated or permuted. Both axes may be padded."""

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        """The distance between levels, given the peak of each `step_inputs`: [rows, runs]."""
        raise NotImplementedError

    def nearest_steps(self, parts: Parts, expert: int, rows: slice) -> np.ndarray | None:
        """Each row's stored step, if no weight may be off by more than half of it."""
        return None

    def fix(self, pattern: str) -> str:
        """The advice for tensors that fail the parity check."""
        if wider := "bf16" if self.keeps_codes else self.wider:
            return f"Convert again with --set '{pattern}={wider}'."
        return "No wider encoding helps. Check the source, and convert again."

    @property
    def on_cpu(self) -> "Codec":
        """The codec of what the CPU's kernels read, for each of the storage's slices."""
        return self

    def transcode(self, parts: Parts, expert: int, rows: slice) -> list[Parts]:
        """Some rows as the parts of `on_cpu`, for each slice that they cross."""
        raise NotImplementedError

    @classmethod
    def like(cls, other: "Codec", **changes: Any) -> Self:
        """This encoding, in its usual layout, of another codec's tensor."""
        return cls(replace(other.storage, encoding=cls.encoding, layout=cls.layouts[0], **changes))
