"""int4-exact: a source's own 4-bit integers, with the scales and offsets of a Grouping."""

from typing import TYPE_CHECKING

import numpy as np

from ktformats.codecs.exact import Exact
from ktformats.groups import Codes

if TYPE_CHECKING:
    from ktformats.storage import Storage


class Int4Exact(Exact):
    encoding, kernel, fields = "int4-exact", "int4_exact", ("grouping",)

    def __init__(self, storage: "Storage") -> None:
        super().__init__(storage)
        self.record, self.record_inputs = self.grouping.record, self.grouping.inputs

    def weights(self, given: Codes) -> np.ndarray:
        return given.decode(self.grouping)
