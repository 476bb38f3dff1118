"""int4-exact: a source's own 4-bit codes, and a record of its scales for each group of inputs."""

import numpy as np

from ktformats.codecs.base import Parts
from ktformats.codecs.tiles import MarlinTiles
from ktformats.container import Array
from ktformats.groups import Codes, Grouping
from ktformats.sizes import GROUP_INPUTS, PANEL_OUTPUTS, TILE_INPUTS, round_up


class Int4Exact(MarlinTiles):
    encoding, bits, kernel = "int4-exact", 4, "int4_exact"
    rotations, fields = ("none", "permutation"), ("grouping",)
    keeps_codes, step_inputs, input_group = True, 0, GROUP_INPUTS

    def scale_parts(self, experts: int, panels: int, tiles: int) -> dict[str, Array]:
        groups = -(-tiles * TILE_INPUTS // self.grouping.inputs)
        parts = {"groups": Array("U8", (experts, panels, groups, self.grouping.record.itemsize))}
        if self.storage.permuted:
            parts["order"] = Array("I32", (experts, self.storage.shape[-1]))
        return parts

    def keep(self, given: Codes, grouping: Grouping) -> Parts:
        (rows, inputs), groups = given.codes.shape, self.parts["groups"].shape[2]
        height = round_up(rows, PANEL_OUTPUTS)
        records = np.zeros((height // PANEL_OUTPUTS, groups), grouping.record)
        for name, values in given.fields.items():
            whole = np.zeros((height, groups, *values.shape[2:]), values.dtype)
            whole[:rows, : values.shape[1]] = values
            records[name] = np.moveaxis(whole.reshape(-1, PANEL_OUTPUTS, *whole.shape[1:]), 1, -1)
        codes = np.pad(given.codes, ((0, height - rows), (0, self.padded_shape[-1] - inputs)))
        parts = self.pack_codes(codes) | {"groups": records.view(np.uint8)}
        if self.storage.permuted:
            parts["order"] = np.asarray(given.order, np.int32)
        return parts

    def scale_codes(self, codes: np.ndarray, panels: Parts) -> np.ndarray:
        records = panels["groups"].view(self.grouping.record)[..., 0]
        fields = {
            name: np.moveaxis(records[name], -1, 1).reshape(len(codes), *records[name].shape[1:-1])
            for name in self.grouping.record.names or ()
        }
        return Codes(codes, fields).decode(self.grouping)
