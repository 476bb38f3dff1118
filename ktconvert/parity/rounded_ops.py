"""The float operations, with the rounding of a pack's weights, inputs and cache applied."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ktconvert.parity.rounding import Rounding
from ktconvert.sources import Source
from ktconvert.walk import Batch
from ktrt.ops import Blocks, Latent, RowState, Weight


class RoundedBatch(Batch):
    forced_selection: Tensor | None = None  # Replaces that of its own indexer.

    def __init__(
        self,
        rounding: Rounding,
        source: Source,
        sequences: Sequence[Sequence[int]],
        first: int = 0,
        coordinates: np.ndarray | None = None,
    ) -> None:
        super().__init__(source, sequences, first, coordinates)
        self._rounding = rounding

    def read(self, weight: Weight, expert: int = 0, rows: slice = slice(None)) -> Tensor:
        return self._rounding.unrotated(weight, self.factor(weight, expert, rows))

    def factor(self, weight: Weight, expert: int, rows: slice) -> Tensor:
        return self._rounding.weights(weight, self._weights.read(weight, expert, rows))

    def inputs(self, x: Tensor, weight: Weight) -> Tensor:
        return self._rounding.inputs(weight, x)

    def look_up(self, table: Weight, rows: Sequence[int]) -> Tensor:
        rounded = self._rounding.weights(table, self._rows_of(table, rows))
        return self._rounding.unrotated(table, rounded)

    def cached(self, x: Tensor) -> Tensor:
        return x.half().float()

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        heads = q.reshape(-1, how.keys.shape[-1])  # The kernels multiply these by the keys' matrix.
        heads = self._rounding.unrotated(how.keys, self._rounding.inputs(how.keys, heads))
        q = heads.reshape(q.shape)
        return super().latent_attention(q, q_rope, latent, k_rope, how, selection)

    def select_tokens(
        self, q: Tensor, k: Tensor, head_weights: Tensor | None, keys: RowState, top_k: int
    ) -> Tensor:
        own = super().select_tokens(q, k, head_weights, keys, top_k)
        return own if self.forced_selection is None else self.forced_selection

    def select_blocks(
        self, q: Tensor, k: Tensor, keys: RowState, top_k: int, blocks: Blocks
    ) -> Tensor:
        own = super().select_blocks(q, k, keys, top_k, blocks)
        return own if self.forced_selection is None else self.forced_selection
