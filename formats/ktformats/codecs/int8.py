"""int8: codes in −127…127, stored plus 128, and a scale for each row."""

from types import ModuleType

import numpy as np

from ktformats.codecs.base import ErrorModel, Parts
from ktformats.codecs.tiles import MarlinTiles
from ktformats.sizes import PANEL_OUTPUTS, panels_of


class Int8(MarlinTiles):
    encoding, bits, kernel = "int8", 8, "int8"
    settable, wider = True, "bf16"

    def encode(self, weights: np.ndarray, errors: ErrorModel | None, native: ModuleType) -> Parts:
        return self.pack(*native.quantize_rows(weights))

    def pack(self, codes: np.ndarray, scales: np.ndarray) -> Parts:
        by_panel = scales.reshape(-1, PANEL_OUTPUTS)
        return self.pack_codes(codes.view(np.uint8) ^ 0x80) | {"scales": by_panel}

    def scale_codes(self, codes: np.ndarray, panels: Parts) -> np.ndarray:
        return (codes ^ 0x80).view(np.int8) * panels["scales"].reshape(-1, 1)

    def steps(self, peaks: np.ndarray) -> np.ndarray:
        return peaks / 127

    def nearest_steps(self, parts: Parts, expert: int, rows: slice) -> np.ndarray:
        return parts["scales"][expert, panels_of(rows)].ravel()[: rows.stop - rows.start]
