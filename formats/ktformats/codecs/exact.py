"""What the encodings of a source's own 4-bit codes share: a record of scales for each group."""

from abc import abstractmethod

import numpy as np

from ktformats.codecs.base import Parts
from ktformats.codecs.tiles import MarlinTiles
from ktformats.container import Array
from ktformats.groups import Codes, Grouping
from ktformats.sizes import GROUP_INPUTS, PANEL_OUTPUTS, TILE_INPUTS, round_up


class Exact(MarlinTiles):
    bits, rotations = 4, ("none", "permutation")
    keeps_codes, step_inputs, input_group = True, 0, GROUP_INPUTS

    record: np.dtype  # What one panel stores for one group of `record_inputs`.
    record_inputs: int

    @abstractmethod
    def weights(self, given: Codes) -> np.ndarray:
        """Returns float32 [rows, inputs], in the order of the codes."""

    def scale_parts(self, experts: int, panels: int, tiles: int) -> dict[str, Array]:
        groups = -(-tiles * TILE_INPUTS // self.record_inputs)
        parts = {"groups": Array("U8", (experts, panels, groups, self.record.itemsize))}
        if self.storage.permuted:
            parts["order"] = Array("I32", (experts, self.storage.shape[-1]))
        return parts

    def keep(self, given: Codes, grouping: Grouping | None) -> Parts:
        (rows, inputs), groups = given.codes.shape, self.parts["groups"].shape[2]
        height = round_up(rows, PANEL_OUTPUTS)
        records = np.zeros((height // PANEL_OUTPUTS, groups), self.record)
        for name in self.record.names or ():
            values = given.fields[name]
            whole = np.zeros((height, groups, *values.shape[2:]), values.dtype)
            whole[:rows, : values.shape[1]] = values
            records[name] = np.moveaxis(whole.reshape(-1, PANEL_OUTPUTS, *whole.shape[1:]), 1, -1)
        codes = np.pad(given.codes, ((0, height - rows), (0, self.padded_shape[-1] - inputs)))
        parts = self.pack_codes(codes) | {"groups": records.view(np.uint8)}
        if "scales" in self.parts:
            factors = np.pad(given.fields["factor"], (0, height - rows))
            parts["scales"] = factors.reshape(-1, PANEL_OUTPUTS)
        if self.storage.permuted:
            parts["order"] = np.asarray(given.order, np.int32)
        return parts

    def scale_codes(self, codes: np.ndarray, panels: Parts) -> np.ndarray:
        records = panels["groups"].view(self.record)[..., 0]
        fields = {
            name: np.moveaxis(records[name], -1, 1).reshape(len(codes), *records[name].shape[1:-1])
            for name in self.record.names or ()
        }
        if "scales" in panels:
            fields["factor"] = panels["scales"].ravel()
        return self.weights(Codes(codes, fields))
