"""Takes the float source through a text, half a layer at a time.

Memory holds a few rows of the model's width for each token. All that is wider lives only within a
batch of sequences, or within one expert.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources import Source
from ktconvert.texts import SEQUENCE_TOKENS
from ktconvert.workers import Workers
from ktrt.backends.reference import ReferenceOps
from ktrt.models.layer import Layer
from ktrt.models.mtp import Mtp
from ktrt.ops import Gated, Routing, Weight


@dataclass
class Routed:
    """What a layer's routed experts are given."""

    x: Tensor
    weights: Gated
    routing: Routing[Tensor]

    def tokens_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """And the weight that each gives the expert."""
        tokens, slots = torch.where(self.routing.chosen == expert)
        return tokens, self.routing.weights[tokens, slots]

    def margins(self, expert: int) -> Tensor:
        """How far each token's score for it is above the lowest that the token chose."""
        scores = self.routing.scores
        return scores[:, expert] - scores.gather(1, self.routing.chosen).amin(1)


class Batch(ReferenceOps):
    """Some whole sequences, which are `rows` of the text."""

    mixed: Tensor | None = None  # The routed experts' sum for the whole text.
    watch: Callable[[slice, Tensor, Sequence[Weight]], None] | None = None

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

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None or self.mixed is None:
            return super().experts(x, weights, routing)
        return self.mixed[self.rows]


class FloatWalk:
    def __init__(
        self,
        source: Source,
        sequences: Sequence[Sequence[int]],
        workers: Workers,
        batch: Callable[..., Batch] = Batch,
    ) -> None:
        self._source, self._workers, self.sequences = source, workers, sequences
        self._batch = functools.partial(batch, source)
        self.batches = list(self._batches())
        self.hidden = source.model.embed(self._batch(sequences))

    def turn_to(self, mtp: Mtp) -> Tensor:
        """After the last layer. Each sequence loses its first token, and `hidden` becomes the
        embeddings of the rest. Returns the model's features for the token before each."""
        ends = itertools.accumulate(map(len, self.sequences))
        followed = torch.ones(len(self.hidden), dtype=torch.bool)
        followed[[end - 1 for end in ends]] = False
        self.sequences = [sequence[1:] for sequence in self.sequences]
        self.batches = list(self._batches())
        ops = self._batch(self.sequences)
        features = self._source.model.norm(ops, self.hidden[followed])
        self.hidden = mtp.embed(ops)
        return features

    def each(self, step: Callable[[Batch], object]) -> None:
        self._workers.run(step, self.batches)

    def route(self, layer: Layer) -> Routed | None:
        """Call it between the layer's halves."""
        if not (moe := layer.moe):
            return None
        x = torch.empty_like(self.hidden)

        def route(batch: Batch) -> Routing[Tensor]:
            x[batch.rows] = layer.mlp.norm(batch, self.hidden[batch.rows])
            return batch.route(x[batch.rows], moe.router)

        parts = [vars(routing).values() for routing in self._workers.map(route, self.batches)]
        return Routed(x, moe.gated, Routing(*map(torch.cat, zip(*parts, strict=True))))

    @contextlib.contextmanager
    def mixing(self, mixed: Tensor) -> Iterator[None]:
        """Within it, the routed experts' sum is this."""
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
                yield (batch := self._batch(group, first))
                group, first = [], batch.rows.stop
            group.append(sequence)
        yield self._batch(group, first)
