"""Runs a model through a text with one layer's weights at a time: in float, or by the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ktconvert.mixing import zeros_like
from ktconvert.sources import Source
from ktconvert.texts import SEQUENCE_TOKENS
from ktconvert.walk import Batch, FloatWalk, Routed
from ktconvert.workers import Workers
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import Choices, on, on_hidden, run_isolated
from ktrt.defaults import kv_cache_dtype
from ktrt.models import model_of
from ktrt.models.decoder import Decoder
from ktrt.settings import Settings

Sequences = Sequence[Sequence[int]]
Advance = Callable[[int], None]


class Runner(ABC):
    model: Decoder

    @abstractmethod
    def embed(self, tokens: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def walk(self, sequences: Sequences, advance: Advance) -> Tensor:
        """Gives the state after the last layer, and advances by one for each layer."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...


class FloatRunner(Runner):
    def __init__(self, source: Source, workers: Workers) -> None:
        self.model, self._source, self._workers = source.model, source, workers

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.model.embed(self._ops(tokens))

    def walk(self, sequences: Sequences, advance: Advance) -> Tensor:
        walk = FloatWalk(self._source, sequences, self._workers)
        for layer in self.model.layers:
            for sublayer in layer.sublayers:
                if routed := walk.route(sublayer):
                    with walk.mixing(self._mix(walk.batches[0], routed)):
                        walk.advance(sublayer)
                else:
                    walk.advance(sublayer)
            advance(1)
        return walk.hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(self._ops([0] * len(hidden)), hidden)

    def _ops(self, tokens: Sequence[int]) -> Batch:
        ops = Batch(self._source, [tokens])
        ops.spread = self._workers.map
        return ops

    def _mix(self, ops: Batch, routed: Routed) -> Tensor:
        """Each expert takes all of its tokens at once, so that its weights are read only once."""

        def run(expert: int) -> tuple[Tensor, Tensor]:
            tokens, shares = routed.tokens_of(expert)
            outputs = ops.expert(routed.x[tokens], routed.weights, expert)
            return tokens, outputs.mul_(shares[:, None])

        total = zeros_like(routed.x)
        for tokens, outputs in self._workers.map(run, routed.routing.chosen.unique().tolist()):
            total.index_add_(0, tokens, outputs)
        return total


class PackRunner(Runner):
    """It has the pack's default KV cache, so that its logits are those that a server gives."""

    def __init__(self, pack: Pack, device: Device) -> None:
        self.model, self._pack = model_of(pack), pack
        self._run = partial(run_isolated, device, pack, kv_dtype=kv_cache_dtype(pack, Settings()))

    def embed(self, tokens: Sequence[int]) -> Tensor:
        rows = self._run([tokens], self.model.embed).output.copy()
        self._pack.release()
        return torch.from_numpy(rows)

    def walk(self, sequences: Sequences, advance: Advance) -> Tensor:
        batches = _batches(sequences)
        states = [self._run(batch, self.model.embed).output.copy() for batch in batches]
        selections: list[np.ndarray | None] = [None] * len(batches)
        for layer in self.model.layers:
            for index, (batch, state) in enumerate(zip(batches, states, strict=True)):
                earlier = Choices(tokens=selections[index] if layer.reuses_selection else None)
                result = self._run(batch, on(on_hidden(layer), state), earlier)
                state[:], selections[index] = result.output, result.choices.tokens
            self._pack.release()
            advance(1)
        return torch.from_numpy(np.vstack(states))

    def logits(self, hidden: Tensor) -> Tensor:
        result = self._run([[0] * len(hidden)], on(self.model.logits, hidden.numpy()))
        self._pack.release()
        return torch.from_numpy(result.output)


def _batches(sequences: Sequences) -> list[list[Sequence[int]]]:
    """Short sequences share a step, since each step reads the layer's weights."""
    batches: list[list[Sequence[int]]] = []
    for sequence in sequences:
        if not batches or sum(map(len, batches[-1])) + len(sequence) > SEQUENCE_TOKENS:
            batches.append([])
        batches[-1].append(sequence)
    return batches
