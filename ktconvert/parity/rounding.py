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
from ktformats.codecs import Codec
from ktformats.reader import Pack
from ktformats.sizes import GROUP_INPUTS
from ktformats.storage import Storage
from ktrt.models import model_of
from ktrt.ops import Weight

# Calibration leaves about this share of the error that plain rounding gives an output.
_CALIBRATED_SHARE = 0.75


class Rounding:
    """Simulates a pack's rounding. A `foreign` pack was made from another form of the model,
    whose rounding it has too."""

    def __init__(self, pack: Pack, foreign: bool) -> None:
        self._pack, self._foreign_bits = pack, 0
        self._calibrated: set[Weight] = set()
        if pack.description.origin.get("calibration_tokens") and not foreign:
            storages = {name: entry.storage for name, entry in pack.manifest.tensors.items()}
            self._calibrated = set(calibrated_weights(model_of(pack), storages))
        if foreign:
            kinds = str(pack.description.origin.get("kinds"))
            self._foreign_bits = int(min(["4", *re.findall(r"Q(\d)", kinds)]))

    def squared_errors(self, weight: Weight, values: np.ndarray) -> np.ndarray:
        """Returns one for each row of the source, which is rotated as it is stored.

        Rounding to the nearest step leaves an error that is uniform, with a variance of step² / 12.
        """
        storage, rows = self._pack.storage(weight.name), torch.from_numpy(values)
        errors = torch.zeros(len(rows), dtype=torch.float64)
        if (rounded := _to_floats(rows, storage.codec)) is not rows:
            errors += (rounded - rows).double().square().sum(1)
        if grid := self._grid(storage, rows):
            run, steps = grid
            errors += steps.double().square().sum(1) * run / 12
        return errors.numpy()

    def weights(self, weight: Weight, values: np.ndarray) -> Tensor:
        """Returns them rounded, and rotated as they are stored."""
        storage = self._pack.storage(weight.name)
        rows = _rotated(torch.from_numpy(values), storage)
        if grid := self._grid(storage, rows):
            run, steps = grid
            finer = storage.codec.bits < 8 and weight in self._calibrated
            rows = _to_steps(rows, run, steps * _CALIBRATED_SHARE if finer else steps)
        return _to_floats(rows, storage.codec.on_cpu)

    def inputs(self, weight: Weight, x: Tensor) -> Tensor:
        """Returns them rotated and rounded, as by the CPU's kernels."""
        codec = self._pack.storage(weight.name).codec.on_cpu
        if not codec.input_group:
            return x
        rows, run = _rotated(x, codec.storage), min(codec.input_group, codec.padded_shape[-1])
        return _to_steps(rows, run, _peaks(rows, run) / 127)

    def unrotated(self, weight: Weight, rows: Tensor) -> Tensor:
        """The rotation is its own inverse."""
        return _rotated(rows, self._pack.storage(weight.name))[..., : weight.shape[-1]]

    def _grid(self, storage: Storage, rows: Tensor) -> tuple[int, Tensor] | None:
        """How many inputs share a step, and the steps [rows, runs]. None if no code is rounded."""
        codec, width = storage.codec, rows.shape[-1]
        if self._foreign_bits and len(storage.shape) > 1 and not codec.coarse:
            run = min(GROUP_INPUTS, width)
            steps = _peaks(rows, run) / 2 ** (self._foreign_bits - 1)
            # Such a codec has one step for a row, and its error may be the larger of the two.
            return run, steps.hypot(_steps(codec, rows)[:, :1]) if codec.steps_follow_rms else steps
        return (min(codec.step_inputs, width), _steps(codec, rows)) if codec.step_inputs else None


def _rotated(rows: Tensor, storage: Storage) -> Tensor:
    return torch.from_numpy(rotated(rows.numpy(), storage)) if storage.block else rows


def _to_floats(rows: Tensor, codec: Codec) -> Tensor:
    return rows.to(getattr(torch, codec.float_type)).float()


def _runs(rows: Tensor, run: int) -> Tensor:
    short = -rows.shape[1] % run
    return (functional.pad(rows, (0, short)) if short else rows).unflatten(1, (-1, run))


def _peaks(rows: Tensor, run: int) -> Tensor:
    runs = _runs(rows, run)
    return runs.amax(2).maximum(-runs.amin(2))


def _steps(codec: Codec, rows: Tensor) -> Tensor:
    run = min(codec.step_inputs, rows.shape[-1])
    sizes = _runs(rows, run).norm(dim=2) / run**0.5 if codec.steps_follow_rms else _peaks(rows, run)
    return torch.from_numpy(codec.steps(sizes.numpy()))


def _to_steps(rows: Tensor, run: int, steps: Tensor) -> Tensor:
    steps = steps.clamp_min(1e-36)[..., None]
    return (_runs(rows, run) / steps).round_().mul_(steps).flatten(1)[:, : rows.shape[1]]
