"""Calibrates one routed expert. What it needs and gives passes through files, so that any machine
can do it, in memory that does not depend on how many tokens chose it."""

import math
import uuid
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ktconvert.mixing import Outputs
from ktconvert.packing.packer import Packer, pieces
from ktconvert.quantize.encode import OWN_HESSIAN_UP_TO, ErrorModel
from ktconvert.quantize.hessian import error_model, second_moments, shrink
from ktconvert.sources.checkpoint import read_array
from ktconvert.workers import Spread
from ktformats.storage import Storage
from ktrt.backends.reference import ReferenceOps
from ktrt.ops import Gated, Weight

_TOKEN_BLOCK = 1024

# A token's error grows with its routing weight squared; a little less keeps more samples in play.
_WEIGHT_POWER = 1.5
# With fewer samples for each input than this, gate and up take the layer's own factorization.
_OWN_HESSIAN_FROM = 0.125


def takes_own_hessian(width: int, samples: int) -> bool:
    """Whether an expert's gate and up are rounded by its own tokens' Hessian."""
    return width <= OWN_HESSIAN_UP_TO and samples >= _OWN_HESSIAN_FROM * width


@dataclass(frozen=True)
class ExpertInputs:
    """The files of one layer: float32, in rows."""

    folder: Path

    def save_pooled(self, hessian: Tensor, storage: Storage, spread: Spread) -> None:
        if len(hessian) <= OWN_HESSIAN_UP_TO:
            self.save("pooled", [hessian.numpy()])
        errors = error_model(hessian, storage, spread)
        order = [] if errors.order is None else [errors.order.astype(np.float32)]
        self.save("errors", [errors.feedback, errors.importance, *order])

    def pooled_errors(self, storage: Storage) -> ErrorModel:
        rows = self.mapped("errors", storage.padded_shape[-1])
        feedback, (importance, *order) = np.split(rows, [rows.shape[1]])
        return ErrorModel(feedback, importance, order[0].astype(int) if order else None)

    def save(self, name: str, blocks: Iterable[np.ndarray]) -> None:
        """Whole or not at all: a task may run twice at once, if its worker was thought lost."""
        partial = self.folder / uuid.uuid4().hex
        with partial.open("wb") as file:
            file.writelines(np.ascontiguousarray(block).data for block in blocks)
        partial.replace(self.folder / name)

    def mapped(self, name: str, width: int) -> np.ndarray:
        return np.memmap(self.folder / name, np.float32, "c").reshape(-1, width)


@dataclass(frozen=True)
class RoundExpert:
    """Rounds the `wanted` matrices, and saves the float expert's weighted outputs."""

    inputs: ExpertInputs
    weights: Gated
    wanted: tuple[Weight, ...]
    expert: int
    samples: np.ndarray  # Token numbers; the first `routed` chose this expert.
    routing_weights: np.ndarray
    routed: int

    @property
    def size(self) -> int:
        return sum(math.prod(weight.shape[1:]) for weight in self.weights.matrices)

    def __call__(self, packer: Packer) -> None:
        torch.set_num_threads(1)  # So that no result depends on the worker.
        ops, (gate, up, down) = ReferenceOps(packer.source, []), self.weights.matrices
        ops.spread = spread = packer.spread
        x = self.inputs.mapped("tokens", gate.shape[-1])
        gated = torch.empty(len(self.samples), down.shape[-1])
        for at in _blocks(len(self.samples)):
            gated[at] = ops.gated(torch.from_numpy(x[self.samples[at]]), self.weights, self.expert)
        self.inputs.save(
            f"outputs-{self.expert}",
            (
                ops.stage(gated[at], self.weights, 2, self.expert).numpy()
                * self.routing_weights[at, None]
                for at in _blocks(self.routed)
            ),
        )

        routing_weights = torch.from_numpy(self.routing_weights**_WEIGHT_POWER)
        if down in self.wanted:
            hessian = shrink(*second_moments(gated.numpy(), routing_weights, spread=spread))
            self._round(packer, [down], error_model(hessian, packer.coarsest([down]), spread))
        if gate_up := [weight for weight in (gate, up) if weight in self.wanted]:
            storage, width = packer.coarsest(gate_up), x.shape[1]
            if takes_own_hessian(width, self.routed):
                pooled = torch.from_numpy(self.inputs.mapped("pooled", width))
                hessian = shrink(*second_moments(x, routing_weights, self.samples, spread), pooled)
                self._round(packer, gate_up, error_model(hessian, storage, spread))
            else:
                self._round(packer, gate_up, self.inputs.pooled_errors(storage))

    def outputs(self) -> Outputs:
        """The task must have finished."""
        path, width = self.inputs.folder / f"outputs-{self.expert}", self.weights.down.shape[-2]

        def read(run: slice) -> Tensor:
            shape = run.stop - run.start, width
            return torch.from_numpy(read_array(path, 4 * width * run.start, shape, "f4"))

        return Outputs(self.samples[: self.routed], read)

    def _round(self, packer: Packer, weights: list[Weight], errors: ErrorModel) -> None:
        own = pieces(weights, [self.expert])
        deque(packer.spread(lambda piece: packer.pack(piece, errors), own), 0)


def _blocks(count: int) -> list[slice]:
    return [slice(at, min(at + _TOKEN_BLOCK, count)) for at in range(0, count, _TOKEN_BLOCK)]
