"""Runs one part of a model by itself, on given inputs, to compare it with something else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps, Rows, pages_for
from ktrt.ops import Routing, Span, Weight


@dataclass(frozen=True)
class Result:
    output: np.ndarray
    # None for a part with no router.
    scores: np.ndarray | None
    chosen: np.ndarray | None


class _WatchedOps(NativeOps):
    forced: np.ndarray | None = None
    routing: Routing[Rows] | None = None

    def route(self, x: Rows, router: Weight, top_k: int) -> Routing[Rows]:
        self.routing = super().route(x, router, top_k)
        return self.routing

    def choose(self, scores: Rows, top_k: int) -> Rows:
        return super().choose(scores, top_k) if self.forced is None else self.given(self.forced)


def run_isolated(
    device: Device,
    pack: Pack,
    sequences: Sequence[Sequence[int]],
    part: Callable[[NativeOps], Rows],
    forced: np.ndarray | None = None,
) -> Result:
    """Runs `part` on whole sequences. `forced` [tokens, top_k] replaces its router's choices."""
    spans, pages = [], 0
    for sequence in sequences:
        own = range(pages, pages + pages_for(len(sequence)))
        spans.append(Span(0, len(sequence), len(sequence), list(own)))
        pages = own.stop
    tokens = [token for sequence in sequences for token in sequence]
    ops = _WatchedOps(device, pack, len(tokens), pages)
    ops.forced = forced
    output = part(ops)
    ops.run(tokens, spans)
    if ops.routing is None:
        return Result(output.array(), None, None)
    chosen = ops.routing.chosen.array().astype(np.int32)
    return Result(output.array(), ops.routing.scores.array(), chosen)


def on(block: Callable[[NativeOps, Rows], Rows], hidden: np.ndarray) -> Callable[[NativeOps], Rows]:
    """The part that applies a block to given rows."""
    return lambda ops: block(ops, ops.given(hidden))
