"""Runs the float source on the calibration text, and rounds each int4 matrix as its inputs pass.

Inputs always come from the float source, so experts are rounded independently, on any worker.
"""

import contextlib
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ktconvert.mixing import add_outputs, zeros_like
from ktconvert.packing.packer import Packer, Piece, Runner, pieces
from ktconvert.quantize.experts import ExpertInputs, RoundExpert
from ktconvert.quantize.hessian import error_model, second_moments, shrink
from ktconvert.walk import FloatWalk, Routed, Step, projection
from ktconvert.workers import Workers
from ktrt.models.layer import Layer
from ktrt.models.mtp import Mtp
from ktrt.ops import Weight

# An expert that few tokens reach also learns from those that came closest to choosing it.
_MIN_SAMPLES = 256
_NEAR_MISS_SHARE = 0.25  # Of the token's smallest routing weight.


class Calibration:
    """Rounds the `wanted` weights. `advance` takes a count of weights."""

    def __init__(
        self,
        packer: Packer,
        sequences: Sequence[Sequence[int]],
        wanted: Collection[Weight],
        workers: Workers,
        run: Runner,
        advance: Callable[[int], None],
    ) -> None:
        self._packer, self._wanted, self._workers = packer, set(wanted), workers
        self._run, self._advance = run, advance
        self.walk = FloatWalk(packer.source, sequences, workers)

    def pass_layer(self, layer: Layer, scratch: Path) -> None:
        """`scratch` is a folder to make and remove, which workers can see."""
        for sublayer in layer.sublayers:
            if not (routed := self.walk.route(sublayer)):
                self._pass(sublayer)
                continue
            tasks = self._plan_experts(routed, scratch)
            mixed = zeros_like(routed.x)
            del routed  # Its rows are in a file now.
            for task, _ in zip(tasks, self._run(tasks), strict=True):
                self._advance(sum(piece.size for piece in pieces(task.wanted, [task.expert])))
            add_outputs(mixed, [task.outputs() for task in tasks], self._workers)
            self._workers.run(_remove, list(scratch.iterdir()))
            shutil.rmtree(scratch, ignore_errors=True)
            with self.walk.mixing(mixed):
                self._pass(sublayer)

    def pass_head(self) -> None:
        model = self._packer.source.model
        self._round_dense(model.features(self.walk.batches[0], self.walk.hidden), [model.head])

    def pass_mtp(self, mtp: Mtp, scratch: Path) -> None:
        """Must come last, since it replaces the walk's text and hidden state."""
        self._pass(projection(mtp, self.walk.turn_to(mtp)))
        self.pass_layer(mtp.layer, scratch)

    def _pass(self, forward: Step) -> None:
        hidden = self.walk.hidden
        seen: dict[tuple[Weight, ...], Tensor] = {}

        def watch(rows: slice, x: Tensor, weights: Sequence[Weight]) -> None:
            if wanted := tuple(weight for weight in weights if weight in self._wanted):
                seen.setdefault(wanted, torch.empty(len(hidden), x.shape[1]))[rows] = x

        for batch in self.walk.batches:
            batch.watch = watch
        self.walk.advance(forward)
        for batch in self.walk.batches:
            batch.watch = None
        while seen:
            weights, x = seen.popitem()
            self._round_dense(x, weights)

    def _pooled(self, x: Tensor) -> Tensor:
        return shrink(*second_moments(x.numpy(), spread=self._workers.map))

    def _round_dense(self, x: Tensor, weights: Sequence[Weight]) -> None:
        errors = error_model(self._pooled(x), self._packer.coarsest(weights), self._workers.map)
        # A dense matrix has all the threads to itself, so it is cut finely.
        steps = {w: self._packer.writer.storages[w.name].codec.strip_rows for w in weights}
        strips = [
            Piece(weight, 0, slice(first, min(first + step, weight.shape[-2])))
            for weight, step in steps.items()
            for first in range(0, weight.shape[-2], step)
        ]
        self._workers.run(lambda strip: self._packer.pack(strip, errors), strips)
        self._advance(sum(strip.size for strip in strips))

    def _plan_experts(self, routed: Routed, scratch: Path) -> list[RoundExpert]:
        wanted = tuple(weight for weight in routed.weights.matrices if weight in self._wanted)
        scratch.mkdir(exist_ok=True)
        inputs = ExpertInputs(scratch)
        inputs.save("tokens", [routed.x.numpy()])
        if gate_up := [weight for weight in wanted if weight != routed.weights.down]:
            storage = self._packer.coarsest(gate_up)
            inputs.save_pooled(self._pooled(routed.x), storage, self._workers.map)
        near_weights = _NEAR_MISS_SHARE * routed.routing.weights.amin(1)

        def task(expert: int) -> RoundExpert:
            tokens, routing_weights = routed.tokens_of(expert)
            lacking = max(0, min(_MIN_SAMPLES, len(routed.x)) - len(tokens))
            near = routed.margins(expert).index_fill(0, tokens, -torch.inf).topk(lacking).indices
            samples = torch.cat([tokens, near]).numpy()
            shares = torch.cat([routing_weights, near_weights[near]]).numpy()
            return RoundExpert(inputs, routed.weights, wanted, expert, samples, shares, len(tokens))

        return list(map(task, range(routed.weights.gate.experts)))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # A worker that was thought lost may still be renaming it.
        path.unlink()
