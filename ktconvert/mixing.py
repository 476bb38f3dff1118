"""Adds routed experts' weighted outputs to their tokens' rows, on many threads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ktconvert.workers import Workers

HELD_EXPERTS = 2  # For each thread, the outputs of so many wait to be added.
# Each task visits every expert, so more tasks would only spend longer in Python.
_TASKS = 16
_MOST_TOKENS = 1024  # For one task.


class Outputs(NamedTuple):
    """What one expert gives."""

    tokens: np.ndarray  # Ascending.
    read: Callable[[slice], Tensor]  # Gives the rows for a run of `tokens`.


def add_outputs(total: Tensor, experts: Sequence[Outputs], workers: Workers) -> None:
    """Each token's sum is in the order of `experts`, whatever the threads."""
    step = min(_MOST_TOKENS, -(-len(total) // _TASKS))
    edges = range(0, len(total) + step, step)
    cuts = [np.searchsorted(expert.tokens, edges).tolist() for expert in experts]

    def add(block: int) -> None:
        for expert, own in zip(experts, cuts, strict=True):
            if own[block] < own[block + 1]:
                run = slice(own[block], own[block + 1])
                total.index_add_(0, torch.from_numpy(expert.tokens[run]), expert.read(run))

    workers.run(add, range(len(edges) - 1))


def zeros_like(x: Tensor) -> Tensor:
    """numpy leaves the zeroing to the kernel, and so to whichever thread first uses each page."""
    return torch.from_numpy(np.zeros(x.shape, np.float32))
