"""A source's own 4-bit codes, with its own scales for groups of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ktformats.bfloat16 import widen_bf16
from ktformats.errors import InputError, require_known
from ktformats.sizes import GROUP_INPUTS, MAX_INPUTS, PANEL_OUTPUTS

SCALE_TYPES = {"f16": "<f2", "bf16": "<u2", "f32": "<f4"}
OFFSETS = ("centre", "zero", "minimum", "two-level")
TWO_LEVEL_INPUTS = 256


@dataclass(frozen=True)
class Grouping:
    """How a matrix scales each run of `inputs` codes. By `offset`, a weight is

    centre      scale × (code − 8), or − 128 with 8 bits
    zero        scale × (code − zero)
    minimum     scale × code + minimum
    two-level   scale × subscale × code − minimum × subminimum, with the last of each for every 32
    """

    inputs: int
    scale: str
    offset: str

    def __post_init__(self) -> None:
        require_known("type of scale", self.scale, SCALE_TYPES)
        require_known("kind of offset", self.offset, OFFSETS)
        fixed = self.offset == "two-level" and self.inputs != TWO_LEVEL_INPUTS
        if fixed or self.inputs % GROUP_INPUTS or not 0 < self.inputs <= MAX_INPUTS:
            raise InputError(f"a group of {self.inputs} inputs cannot be stored")

    @property
    def record(self) -> np.dtype:
        """What one panel stores for one group."""
        each, scale = (PANEL_OUTPUTS,), SCALE_TYPES[self.scale]
        levels = (self.inputs // GROUP_INPUTS, PANEL_OUTPUTS)
        first = ("scale", scale, each)
        offsets: dict[str, list[tuple[str, str, tuple[int, ...]]]] = {
            "centre": [],
            "zero": [("zero", "u1", each)],
            "minimum": [("minimum", "<f2", each)],
            "two-level": [
                ("minimum", "<f2", each),
                ("subscales", "u1", levels),
                ("subminimums", "u1", levels),
            ],
        }
        return np.dtype([first, *offsets[self.offset]])


@dataclass(frozen=True)
class Codes:
    """Some rows of one matrix."""

    codes: np.ndarray  # uint8 in 0..15, [rows, inputs]
    # Each field of the encoding's record, of its type: [rows, groups], or [rows, groups, 8].
    # NVFP4 also has a float32 "factor" for each row.
    fields: Mapping[str, np.ndarray]
    # With the rotation "permutation", column j of the codes meets input order[j].
    order: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Codes":
        return Codes(self.codes[rows], {k: v[rows] for k, v in self.fields.items()}, self.order)

    def is_within(self, limit: float, grouping: Grouping) -> bool:
        """Whether every weight is surely smaller, judged by the scales alone."""
        factors = self.scale(grouping), self._minimum()
        return all((np.abs(each) < limit / 0x10000).all() for each in factors)

    def decode(self, grouping: Grouping) -> np.ndarray:
        """Returns float32 [rows, inputs], in the order of the codes."""
        inputs = self.codes.shape[1]
        scale, minimum, run = self.scale(grouping), self._minimum(), grouping.inputs
        if grouping.offset == "two-level":
            run = GROUP_INPUTS
            scale = scale[..., None] * self.fields["subscales"]
            minimum = -minimum[..., None] * self.fields["subminimums"]

        def spread(each: np.ndarray) -> np.ndarray:
            return each.reshape(len(each), -1).repeat(run, axis=1)[:, :inputs]

        values = self.codes.astype(np.float32)
        if grouping.offset in ("centre", "zero"):
            values -= spread(self.fields["zero"]) if grouping.offset == "zero" else 8
        values *= spread(scale)
        if minimum.size:
            values += spread(minimum)
        return values

    def scale(self, grouping: Grouping) -> np.ndarray:
        scale = self.fields["scale"]
        return widen_bf16(scale) if grouping.scale == "bf16" else scale.astype(np.float32)

    def _minimum(self) -> np.ndarray:
        return self.fields.get("minimum", np.zeros(0)).astype(np.float32)
