"""Takes the float source's vision tower and the packed one through the built-in image."""

from typing import Any

import numpy as np
import torch

from ktconvert.parity import picture
from ktconvert.parity.layers import relative_error
from ktconvert.parity.rounded_ops import RoundedBatch
from ktconvert.parity.rounding import Rounding
from ktconvert.sources import Source
from ktconvert.workers import Workers
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import on, run_isolated
from ktrt.backends.reference import ReferenceOps
from ktrt.models.vision import Stage, Tower


def measure_tower(
    source: Source, pack: Pack, rounding: Rounding, device: Device, tower: Tower, workers: Workers
) -> dict[str, Any]:
    """Each stage gets the source's own input; for drift, the pack runs on its own outputs."""
    coordinates = tower.coordinates(*picture.PARITY_GRID)

    def native(stage: Stage, x: np.ndarray) -> np.ndarray:
        part, places = on(stage.block, x), coordinates if stage.whole else None
        return run_isolated(device, pack, [[0] * len(x)], part, coordinates=places).output

    def rounded(stage: Stage, x: np.ndarray) -> np.ndarray:
        ops = RoundedBatch(rounding, source, [[0] * len(x)], 0, coordinates)
        ops.spread = workers.map
        return stage.block(ops, torch.from_numpy(x)).numpy()

    hidden = packed = drifted = picture.patches(tower, *picture.PARITY_GRID)
    stages = []
    for stage in tower.stages:
        given = stage.inputs(hidden)
        ops = ReferenceOps(source, [[0] * len(given)], coordinates)
        ops.spread = workers.map
        expected = stage.block(ops, torch.from_numpy(given))
        found, packed = native(stage, given), native(stage, stage.inputs(packed))
        kept = given if stage.residual else np.zeros_like(found)
        change, drifted = expected - torch.from_numpy(kept), rounded(stage, stage.inputs(drifted))
        stages.append(
            {
                "name": stage.name,
                "error": relative_error(found - kept, change),
                "expected": relative_error(rounded(stage, given) - kept, change),
                "drift": relative_error(packed, expected),
            }
        )
        hidden = expected.numpy()
    return {
        "patches": len(coordinates),
        "stages": stages,
        "output_error": stages[-1]["drift"],
        "output_expected": relative_error(drifted, torch.from_numpy(hidden)),
    }
