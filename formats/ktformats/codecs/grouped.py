"""What int4-grouped and int8-grouped have in common, whichever layout holds them.

A weight is (code − 2^(bits − 1)) × the scale of its group of inputs.
"""

from abc import abstractmethod
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from ktformats.codecs.base import Codec, ErrorModel, Parts

if TYPE_CHECKING:
    from ktformats.storage import Storage

Rounded = tuple[np.ndarray, np.ndarray]  # uint8 codes [outputs, inputs], scales [outputs, groups]


class Grouped(Codec):
    fields: tuple[str, ...] = ("grouping",)
    row_unit, uses_gptq = 1, True
    lowest_code: int
    half_scales = False  # Whether each scale must be exact in f16, and in bf16.
    smaller_groups: tuple[int, ...] = ()  # Other matrices with the same input may have these.
    # The scales that a group tries, as the code on which each puts its largest weight. Only the
    # output error can tell when clipping that weight is safe, so the second kind needs calibration.
    peak_codes: tuple[float, ...] = (127.0,)
    clipping_codes: tuple[float, ...] = ()

    def __init__(self, storage: "Storage") -> None:
        super().__init__(storage)
        self.step_inputs, self.keeps_codes = self.grouping.inputs, storage.source_codes
        self.middle = 1 << self.bits - 1

    @abstractmethod
    def pack(self, codes: np.ndarray, scales: np.ndarray) -> Parts: ...

    @abstractmethod
    def unpack(self, parts: Parts, expert: int, rows: slice) -> Rounded:
        """The inputs stay padded."""

    def round_to_nearest(self, weights: np.ndarray, native: ModuleType) -> Rounded:
        return self.gptq(weights, None, native)

    def input_order(self, energy: np.ndarray) -> np.ndarray:
        """The strongest inputs go first, so that the most are left to make up for their errors.
        Groups stay whole, so the order leaves no trace in the pack."""
        run, places, keys = self.grouping.inputs, np.arange(len(energy)), []
        for size in (1, *sorted(size for size in self.smaller_groups if size < run), run):
            keys += [places // size, -energy.reshape(-1, size).max(axis=1).repeat(size)]
        return np.lexsort(keys)

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        if errors is None or (order := errors.order) is None:
            return self.pack(*self.round_to_nearest(weights, native))
        codes, scales = self.gptq(weights.take(order, axis=1), errors, native)
        groups = np.argsort(order[:: self.grouping.inputs])
        return self.pack(codes.take(np.argsort(order), axis=1), scales.take(groups, axis=1))

    def gptq(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Rounded:
        """Rounds by GPTQ, or with no `errors` only searches for each group's scale."""
        model = (errors.feedback, errors.importance) if errors else (None, None)
        peak_codes = self.peak_codes + (self.clipping_codes if errors else ())
        grid = self.lowest_code, self.middle - 1, self.grouping.inputs, self.half_scales, peak_codes
        codes, scales = native.round_groups(weights, *model, *grid)
        return codes.view(np.uint8) + np.uint8(self.middle), scales

    def decode(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        codes, scales = self.unpack(parts, expert, rows)
        values = codes.reshape(*scales.shape, -1).astype(np.float32)
        values -= self.middle
        values *= scales.astype(np.float32)[..., None]
        return values.reshape(codes.shape)
