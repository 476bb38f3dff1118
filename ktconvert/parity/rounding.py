"""What a pack's encodings explain: the float source, with only their rounding applied.

Nothing here reads the pack's weights, or uses the code that rounded them.
"""

import re

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktconvert.planning.encodings import calibrated_weights
from ktconvert.quantize.encode import rotated
from ktformats.reader import Pack
from ktformats.storage import GROUP_INPUTS, Storage
from ktrt.backends.native.repack import native_storage
from ktrt.models import model_of
from ktrt.ops import Weight

_F16_SMALLEST, _F16_PRECISION = 2.0**-24, 2.0**-10
_SUBSCALES = 16
# Calibration leaves about this share of the error that plain rounding to 4 bits gives an output.
_CALIBRATED_SHARE = 0.75


class Rounding:
    """If the pack was made from another, `foreign` form of the model, that rounded it too."""

    def __init__(self, pack: Pack, foreign: bool) -> None:
        self._pack, self._foreign_bits = pack, 0
        self._calibrated: set[Weight] = set()
        if pack.description.origin.get("calibration_tokens") and not foreign:
            files: dict[str, dict[str, Storage]] = {}
            for name, entry in pack.manifest.tensors.items():
                files.setdefault(entry.file, {})[name] = entry.storage
            self._calibrated = set(calibrated_weights(model_of(pack), files))
        if foreign:
            kinds = str(pack.description.origin.get("kinds"))
            self._foreign_bits = int(min(["4", *re.findall(r"Q(\d)", kinds)]))

    def storage(self, weight: Weight) -> Storage:
        return self._pack.storage(weight.name)

    def has_unrotated_inputs(self, weight: Weight) -> bool:
        """KTransformers rounds inputs to int8 as they are, so outliers cost it more."""
        return self.storage(weight).layout == "kt"

    def squared_errors(self, weight: Weight, values: np.ndarray) -> np.ndarray:
        """For each row of the source, which is rotated as it is stored.

        Rounding to the nearest step leaves an error that is uniform, with a variance of step² / 12.
        """
        storage, rows = self.storage(weight), torch.from_numpy(values)
        errors = torch.zeros(len(rows), dtype=torch.float64)
        if storage.encoding == "bf16":
            errors += (_to_floats(rows, storage) - rows).double().square().sum(1)
        if grid := self._grid(storage, rows):
            run, steps = grid
            errors += steps.double().square().sum(1) * min(run, rows.shape[1]) / 12
        return errors.numpy()

    def weights(self, weight: Weight, values: np.ndarray) -> Tensor:
        """Rotated as they are stored."""
        storage = self.storage(weight)
        rows = _rotated(torch.from_numpy(values), storage)
        if grid := self._grid(storage, rows):
            run, steps = grid
            finer = storage.bits == 4 and weight in self._calibrated
            rows = _to_steps(rows, run, steps * _CALIBRATED_SHARE if finer else steps)
        return _to_floats(rows, native_storage(storage))

    def inputs(self, weight: Weight, x: Tensor) -> Tensor:
        """Rotated and rounded, as by the CPU's kernels."""
        storage = native_storage(self.storage(weight))
        if not storage.tiled:
            return x
        rows = _rotated(x, storage)
        run = GROUP_INPUTS if storage.grouping else storage.padded_shape[-1]
        return _to_steps(rows, run, _peaks(rows, run) / 127)

    def unrotated(self, weight: Weight, rows: Tensor) -> Tensor:
        """The rotation is its own inverse."""
        return _rotated(rows, self.storage(weight))[..., : weight.shape[-1]]

    def _grid(self, storage: Storage, rows: Tensor) -> tuple[int, Tensor] | None:
        """How many inputs share a step, and the steps [rows, runs]. None if no code is rounded."""
        if storage.layout == "plain":
            return None
        coarser_than_any_source = storage.layout == "kt" and storage.bits == 4
        if self._foreign_bits and not coarser_than_any_source:
            return GROUP_INPUTS, _peaks(rows, GROUP_INPUTS) / 2 ** (self._foreign_bits - 1)
        if storage.layout == "panel" or storage.encoding == "int4-exact":
            return None
        run = GROUP_INPUTS if storage.bits == 4 else rows.shape[1]
        run = storage.grouping.inputs if storage.grouping else run
        peaks = _peaks(rows, run)
        if storage.source_codes:  # Only the scales are rounded, to float16.
            return run, (peaks * _F16_PRECISION).clamp_min(8 * _F16_SMALLEST)
        # Only KTransformers' 4 bits leave the lowest code unused.
        steps = peaks / (127 if storage.bits == 8 else 7 if storage.layout == "kt" else 8)
        if storage.encoding == "int4":
            return run, steps.maximum(steps.amax(1, keepdim=True) / _SUBSCALES)
        return run, steps.clamp_min(_F16_SMALLEST) if storage.layout == "marlin" else steps


def _rotated(rows: Tensor, storage: Storage) -> Tensor:
    return torch.from_numpy(rotated(rows.numpy(), storage)) if storage.block else rows


def _to_floats(rows: Tensor, storage: Storage) -> Tensor:
    return rows.bfloat16().float() if storage.encoding == "bf16" else rows


def _runs(rows: Tensor, run: int) -> Tensor:
    short = -rows.shape[1] % run
    return (functional.pad(rows, (0, short)) if short else rows).unflatten(1, (-1, run))


def _peaks(rows: Tensor, run: int) -> Tensor:
    runs = _runs(rows, run)
    return runs.amax(2).maximum(-runs.amin(2))


def _to_steps(rows: Tensor, run: int, steps: Tensor) -> Tensor:
    steps = steps.clamp_min(1e-36)[..., None]
    return (_runs(rows, run) / steps).round_().mul_(steps).flatten(1)[:, : rows.shape[1]]
