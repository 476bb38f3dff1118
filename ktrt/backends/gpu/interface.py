"""What the Triton kernels and their plain-torch fallbacks both provide.

None waits for the device, and no shape depends on a value there, so all can be captured.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ktrt.backends.gpu.batch import Batch
from ktrt.backends.gpu.matrix import Matrix
from ktrt.ops import TOKENS, Blocks, DeltaState

# A row's largest input is scaled to this. Rotation can multiply it by √128, which fits float16.
ROUNDED_PEAK = 2048.0


class Rounded(NamedTuple):
    """Inputs that are ready for a matrix: ordered, padded, rotated, and scaled into float16."""

    values: Tensor  # [rows, K′]
    scales: Tensor  # [rows]


def block_rows(rows_each: float) -> int:
    """Gives how many rows go through the tensor cores together."""
    return 16 if rows_each <= 16 else 64 if rows_each <= 128 else 128


@dataclass(frozen=True)
class Assignment:
    """Which of a stack's `count` matrices multiplies each row; -1 is none.

    With fewer inputs than rows, each input serves an equal run of rows.
    """

    slots: Tensor
    count: int
    among: int  # The rows are spread over this many matrices, the stack's and others.

    @property
    def rows_each(self) -> float:
        return len(self.slots) / self.among

    @cached_property
    def blocks(self) -> tuple[Tensor, Tensor]:
        """Gives the rows by slot, and for each block its slot, first row and slot's end.

        There are as many blocks as could be needed. Those left over start at or past the end.
        """
        size, rows, device = block_rows(self.rows_each), len(self.slots), self.slots.device
        slots, order = self.slots.sort(stable=True)
        edges = torch.searchsorted(slots, torch.arange(self.count + 1, device=device))
        counts = (edges[1:] - edges[:-1] + size - 1) // size
        ends = counts.cumsum(0)
        blocks = torch.arange(min(rows, rows // size + self.count), device=device)
        own = torch.searchsorted(ends, blocks, right=True).clamp_(max=self.count - 1)
        firsts = edges[own] + (blocks - (ends - counts)[own]) * size
        return order, torch.stack([own, firsts, edges[own + 1]], dim=1)


@dataclass(frozen=True)
class Heads:
    """Where a row of a cache has the keys and values of its `count` heads.

    Head g's key is `dim` wide from g × dim, and its value from `values_at` + g × dim. A single
    head's key may go on for `extra` more.
    """

    count: int
    dim: int
    values_at: int = 0
    extra: int = 0
    window: int = 0  # If not 0, a row sees only so many of the latest positions.
    stride: int = 1  # Only the last of each so many tokens has a row.
    blocks: Blocks = TOKENS  # What a selection's numbers stand for, among those rows.


class Kernels(Protocol):
    def round_inputs(self, x: Tensor, matrix: Matrix, assignment: Assignment | None) -> Rounded:
        """For a matrix with an `order` there is a row for each assigned one."""

    def multiply(
        self, x: Rounded, matrix: Matrix, assignment: Assignment | None, out: Tensor | None
    ) -> Tensor:
        """Gives [rows, outputs]. Rows with no slot are 0, or as in `out`, whose others are 0."""

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        heads: Heads,
        scale: float,
        batch: Batch,
        selected: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Takes [rows, query heads, dim + extra], and gives [rows, query heads, dim]. With that
        comes the logarithm of each softmax's sum, [rows, query heads, 1].

        A row with n candidates counts only the first n that it has `selected`.
        """

    def index_scores(
        self,
        q: Tensor,
        head_weights: Tensor | None,
        cache: Tensor,
        stride: int,
        batch: Batch,
        rows: slice,
    ) -> Tensor:
        """Gives [rows, keys in reach] for some rows, with -inf past a row's own. With no
        `head_weights` there is one head, and no ReLU."""

    def sinkhorn(self, logits: Tensor, rounds: int, eps: float) -> Tensor: ...

    def conv_silu(self, x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """`weight` is [kernel size, channels], and `states` [slots, kernel size - 1, channels]."""

    def delta_rule(
        self,
        mixed: Tensor,
        decays: Tensor,
        beta: Tensor,
        states: Tensor,
        shape: DeltaState,
        batch: Batch,
    ) -> Tensor:
        """`decays` and `beta` are factors, and the first is [rows, heads, 1 or key_dim].

        `states` is [slots, heads, key_dim, value_dim]."""
