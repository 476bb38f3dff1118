"""int4: codes in −8…7, a sub-scale in −15…16 for each 32 inputs, and a scale for each row."""

from types import ModuleType

import numpy as np

from ktformats.codecs.base import ErrorModel, Parts
from ktformats.codecs.tiles import MarlinTiles
from ktformats.container import Array
from ktformats.sizes import GROUP_INPUTS, PANEL_OUTPUTS


class Int4(MarlinTiles):
    encoding, bits, kernel = "int4", 4, "int4"
    settable, wider = True, "int8"
    uses_gptq, step_inputs = True, GROUP_INPUTS

    def scale_parts(self, experts: int, panels: int, tiles: int) -> dict[str, Array]:
        subscales = Array("I8", (experts, panels, tiles, PANEL_OUTPUTS, 2))
        return super().scale_parts(experts, panels, tiles) | {"subscales": subscales}

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        feedback, importance = (errors.feedback, errors.importance) if errors else (None, None)
        return self.pack(*native.round_int4(weights, feedback, importance))

    def pack(self, codes: np.ndarray, subscales: np.ndarray, scales: np.ndarray) -> Parts:
        scales = scales.reshape(-1, PANEL_OUTPUTS)
        by_tile = np.ascontiguousarray(subscales.reshape(*scales.shape, -1, 2).swapaxes(1, 2))
        parts = self.pack_codes((codes + 8).view(np.uint8))
        return parts | {"scales": scales, "subscales": by_tile}

    def scale_codes(self, codes: np.ndarray, panels: Parts) -> np.ndarray:
        groups = codes.view(np.int8).reshape(len(codes), -1, GROUP_INPUTS) - 8
        groups *= panels["subscales"].swapaxes(1, 2).reshape(len(codes), -1, 1)
        return groups.reshape(codes.shape) * panels["scales"].reshape(-1, 1)

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        """No sub-scale is under a sixteenth of its row's largest."""
        return np.maximum(peaks, peaks.max(axis=1, keepdims=True) / 16) / 8
