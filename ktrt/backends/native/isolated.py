"""Runs one part of a model by itself, on given inputs, to compare it with something else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktformats.reader import Pack
from ktrt.backends.native.caches import pages_for
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps, Rows
from ktrt.ops import SCORED_POSITIONS, Blocks, Forward, Residual, Router, Routing, RowState, Span


@dataclass(frozen=True)
class Choices:
    """The choices that a small error can flip. Each is None where a part makes no such choice."""

    experts: np.ndarray | None = None  # [tokens, top_k]
    tokens: np.ndarray | None = None  # [tokens, positions]: those that each attends to.


@dataclass(frozen=True)
class Result:
    output: np.ndarray
    scores: np.ndarray | None  # The router's.
    index_scores: np.ndarray | None  # The indexer's: [tokens, SCORED_POSITIONS].
    choices: Choices


class IsolatedOps(NativeOps):
    forced = Choices()
    routing: Routing[Rows] | None = None
    selection: Rows | None = None  # The forced one, or else the latest.

    def route(self, x: Rows, router: Router) -> Routing[Rows]:
        self.routing = super().route(x, router)
        return self.routing

    def choose(self, scores: Rows, router: Router) -> Rows:
        forced = self.forced.experts
        return super().choose(scores, router) if forced is None else self.given(forced)

    def select_tokens(
        self, q: Rows, k: Rows, head_weights: Rows | None, keys: RowState, top_k: int
    ) -> Rows:
        self.index_scores = self.blank(SCORED_POSITIONS)
        own = super().select_tokens(q, k, head_weights, keys, top_k)
        self.selection = self.selection or own
        return self.selection

    def select_blocks(self, q: Rows, k: Rows, keys: RowState, top_k: int, blocks: Blocks) -> Rows:
        self.index_scores = self.blank(SCORED_POSITIONS)
        own = super().select_blocks(q, k, keys, top_k, blocks)
        self.selection = self.selection or own
        return self.selection


def run_isolated(
    device: Device,
    pack: Pack,
    sequences: Sequence[Sequence[int]],
    part: Callable[[IsolatedOps], Rows],
    forced: Choices | None = None,
    coordinates: np.ndarray | None = None,
    kv_dtype: str = "f16",
) -> Result:
    """Runs `part` on whole sequences. `forced` replaces its own choices, and `coordinates` are
    those of a lone sequence."""
    spans, pages = [], 0
    for slot, sequence in enumerate(sequences):
        own = range(pages, pages + pages_for(len(sequence)))
        spans.append(Span(0, len(sequence), len(sequence), list(own), slot, (), coordinates))
        pages = own.stop
    tokens = [token for sequence in sequences for token in sequence]
    ops = IsolatedOps(device, pack, len(tokens), pages, kv_dtype, len(sequences))
    ops.forced = forced or Choices()
    ops.selection = None if ops.forced.tokens is None else ops.given(ops.forced.tokens)
    output = part(ops)
    ops.run(tokens, spans)
    scores, experts, selected = None, None, None
    if ops.routing:
        scores, experts = ops.routing.scores.array(), ops.routing.chosen.array().astype(np.int32)
    if ops.selection:
        selected = ops.selection.array()[:, : max(map(len, sequences))].astype(np.int32)
    index_scores = ops.index_scores.array() if ops.index_scores else None
    return Result(output.array(), scores, index_scores, Choices(experts, selected))


def on(block: Callable[[NativeOps, Rows], Rows], hidden: np.ndarray) -> Callable[[NativeOps], Rows]:
    """Makes the part that applies a block to given rows."""
    return lambda ops: block(ops, ops.given(hidden))


def on_hidden(forward: Forward[Any]) -> Callable[[Any, Any], Any]:
    """Makes a block of a layer or sublayer, which gets any forced selection as an earlier one."""
    return lambda ops, hidden: forward(ops, Residual(hidden, ops.selection)).hidden
