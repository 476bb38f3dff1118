"""Takes the float source through a text, one sublayer at a time.

Memory holds a few rows of the model's width for each token. All that is wider lives only within a
batch of sequences, or within one expert.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources import Source
from ktconvert.texts import SEQUENCE_TOKENS
from ktconvert.workers import Workers
from ktrt.backends.reference import ReferenceOps
from ktrt.models.layer import Sublayer
from ktrt.models.mtp import Mtp
from ktrt.ops import Gated, Latent, Residual, Routing, Weight


@dataclass
class Routed:
    """What a layer's routed experts are given."""

    x: Tensor
    weights: Gated
    routing: Routing[Tensor]

    def tokens_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Gives the tokens that chose the expert, and their routing weights for it."""
        tokens, slots = torch.where(self.routing.chosen == expert)
        return tokens, self.routing.weights[tokens, slots]

    def margins(self, expert: int) -> Tensor:
        """Gives how far each token's score for it is above the lowest that the token chose."""
        return self.routing.scores[:, expert] - self._lowest_chosen

    @functools.cached_property
    def _lowest_chosen(self) -> Tensor:
        return self.routing.scores.gather(1, self.routing.chosen).amin(1)


class Expanders:
    """Keeps a sublayer's matrices for MLA's heads, so that only one batch reads them.

    They are so small that reading them is mostly Python, which threads cannot share.
    """

    def __init__(self) -> None:
        self._locks: dict[object, threading.Lock] = {}
        self._kept: dict[object, tuple[Tensor, Tensor]] = {}

    def get(self, key: object, read: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._kept:
                self._kept[key] = read()
            return self._kept[key]

    def clear(self) -> None:
        self._locks.clear()
        self._kept.clear()


class _ReachedExperts(Exception):
    """Ends a sublayer early, with what its routed experts were to be given."""


class Batch(ReferenceOps):
    """Some whole sequences, which are `rows` of the text."""

    mixed: Tensor | None = None  # The routed experts' sum for the whole text, once it is known.
    selection: Tensor | None = None  # Its part of the residual state, beside the walk's `hidden`.
    watch: Callable[[slice, Tensor, Sequence[Weight]], None] | None = None
    shared: Expanders | None = None

    def __init__(
        self,
        source: Source,
        sequences: Sequence[Sequence[int]],
        first: int = 0,
        coordinates: np.ndarray | None = None,
    ) -> None:
        super().__init__(source, sequences, coordinates)
        self.sequences = sequences
        self.rows = slice(first, first + sum(map(len, sequences)))

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        if self.watch:
            self.watch(self.rows, x, weights)
        return super().linear(x, *weights)

    def expanders(self, how: Latent, heads: slice) -> tuple[Tensor, Tensor]:
        read = functools.partial(super().expanders, how, heads)
        return self.shared.get((how.keys.name, heads.start), read) if self.shared else read()

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None:
            return super().experts(x, weights, routing)
        if self.mixed is None:
            raise _ReachedExperts(x, routing)
        return self.mixed[self.rows]


Step = Callable[[Batch, Residual[Tensor]], Residual[Tensor]]


def projection(mtp: Mtp, features: Tensor) -> Step:
    return lambda batch, x: Residual(mtp.project(batch, x.hidden, features[batch.rows]))


class FloatWalk:
    def __init__(
        self,
        source: Source,
        sequences: Sequence[Sequence[int]],
        workers: Workers,
        batch: Callable[..., Batch] = Batch,
    ) -> None:
        self._source, self._workers, self.sequences = source, workers, sequences
        self._batch_type, self._expanders = batch, Expanders()
        self.batches = list(self._batches())
        self.hidden = source.model.embed(self.batch(sequences))

    def batch(self, sequences: Sequence[Sequence[int]], first: int = 0) -> Batch:
        """Makes a batch, which shares the walk's threads and what it has read."""
        batch = self._batch_type(self._source, sequences, first)
        batch.spread, batch.shared = self._workers.map, self._expanders
        return batch

    def turn_to(self, mtp: Mtp) -> Tensor:
        """Follows the last layer. Each sequence loses its first token, and `hidden` becomes the
        embeddings of the rest. Returns the model's features for the token before each."""
        ends = itertools.accumulate(map(len, self.sequences))
        followed = torch.ones(len(self.hidden), dtype=torch.bool)
        followed[[end - 1 for end in ends]] = False
        self.sequences = [sequence[1:] for sequence in self.sequences]
        self.batches = list(self._batches())
        ops = self.batch(self.sequences)
        features = self._source.model.for_mtp(ops, self.hidden[followed])
        self.hidden = mtp.embed(ops)
        return features

    def residual(self, batch: Batch) -> Residual[Tensor]:
        return Residual(self.hidden[batch.rows], batch.selection)

    def advance(self, forward: Step) -> None:
        def step(batch: Batch) -> None:
            x = forward(batch, self.residual(batch))
            self.hidden[batch.rows], batch.selection = x.hidden, x.selection

        self._workers.run(step, self.batches)
        self.forget()

    def forget(self) -> None:
        """Drops the matrices that the batches shared in a sublayer."""
        self._expanders.clear()

    def route(self, sublayer: Sublayer) -> Routed | None:
        """Runs it as far as its routed experts, if it has any, and moves nothing."""
        if not (weights := sublayer.block.routed):
            return None
        x = torch.empty(len(self.hidden), weights.gate.shape[-1])

        def route(batch: Batch) -> Routing[Tensor]:
            try:
                sublayer(batch, self.residual(batch))
            except _ReachedExperts as reached:
                x[batch.rows], routing = reached.args
            return routing

        parts = [vars(routing).values() for routing in self._workers.map(route, self.batches)]
        return Routed(x, weights, Routing(*map(torch.cat, zip(*parts, strict=True))))

    @contextlib.contextmanager
    def mixing(self, mixed: Tensor) -> Iterator[None]:
        """Makes the batches take `mixed` as the routed experts' sum."""
        for batch in self.batches:
            batch.mixed = mixed
        yield
        for batch in self.batches:
            batch.mixed = None

    def _batches(self) -> Iterator[Batch]:
        group: list[Sequence[int]] = []
        first = 0
        for sequence in self.sequences:
            if sum(map(len, group)) + len(sequence) > SEQUENCE_TOKENS:
                yield (batch := self.batch(group, first))
                group, first = [], batch.rows.stop
            group.append(sequence)
        yield self.batch(group, first)
