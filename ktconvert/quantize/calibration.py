"""Runs the float source on the calibration text, and rounds each int4 matrix as its inputs pass.

Inputs always come from the float source, so experts are rounded independently, a few at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ktconvert.packer import Packer, pieces
from ktconvert.quantize.encode import ErrorModel
from ktconvert.quantize.hessian import error_model, second_moments, shrink
from ktconvert.workers import Workers
from ktrt.backends.reference import ReferenceOps, routing_margins
from ktrt.models.decoder import Layer
from ktrt.ops import Gated, Routing, Weight

# An expert that few tokens reach also learns from those that came closest to choosing it.
_MIN_SAMPLES = 256
_NEAR_MISS_SHARE = 0.25  # Of the token's smallest routing weight.
# A token's error grows with its routing weight squared; a little less keeps more samples in play.
_SHARE_POWER = 1.5
# With fewer samples for each input than this, gate and up take the layer's own factorization.
_OWN_HESSIAN_FROM = 0.125


class Calibration(ReferenceOps):
    def __init__(
        self, packer: Packer, sequences: Sequence[Sequence[int]], workers: Workers
    ) -> None:
        super().__init__(packer.source, sequences, workers.map)
        self._workers = workers
        self._packer = packer
        self._model = packer.source.model
        self._hidden = self._model.embed(self)

    def covers(self, weight: Weight) -> bool:
        """An untied embedding is looked up, never multiplied."""
        looked_up = weight is self._model.embedding and weight is not self._model.head
        return self._packer.writer.storage(weight.name).encoding == "int4" and not looked_up

    def pass_layer(self, layer: Layer) -> None:
        self._hidden = layer(self, self._hidden)

    def pass_head(self) -> None:
        self._round_dense(self._model.norm(self, self._hidden), [self._model.head])

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        self._round_dense(x, weights)
        return super().linear(x, *weights)

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if not any(map(self.covers, weights)):
            return super().experts(x, weights, routing)
        if routing is None:
            gate, up = self.linear(x, weights.gate, weights.up)
            gated = torch.nn.functional.silu(gate, inplace=True).mul_(up)
            return self.linear(gated, weights.down)[0]

        gate_up = [weight for weight in weights[:2] if self.covers(weight)]
        pooled = shrink(*second_moments(x, torch.ones(len(x))))
        shared = self._error_model(pooled, gate_up[0]) if gate_up else None
        margins = routing_margins(routing)
        near_share = _NEAR_MISS_SHARE * routing.weights.amin(1)

        def calibrate(expert: int) -> tuple[Tensor, Tensor]:
            routed, slots = torch.where(routing.chosen == expert)
            wanted = max(0, min(_MIN_SAMPLES, len(x)) - len(routed))
            near = margins[:, expert].index_fill(0, routed, -torch.inf).topk(wanted).indices
            routed_share = routing.weights[routed, slots]
            shares = torch.cat([routed_share, near_share[near]]) ** _SHARE_POWER
            inputs = x.index_select(0, torch.cat([routed, near]))
            gated = self.gated(inputs, weights, expert)

            errors = shared
            if gate_up and len(routed) >= _OWN_HESSIAN_FROM * x.shape[1]:
                errors = self._error_model(
                    shrink(*second_moments(inputs, shares), pooled), gate_up[0]
                )
            for piece in pieces(gate_up, [expert]):
                self._packer.pack(piece, errors)
            if self.covers(weights.down):
                errors = self._error_model(shrink(*second_moments(gated, shares)), weights.down)
                for piece in pieces([weights.down], [expert]):
                    self._packer.pack(piece, errors)
            result = self.multiply(gated, weights.down, expert)[: len(routed)]
            return routed, result.mul_(routed_share[:, None])

        out = torch.zeros_like(x)
        for routed, result in self._workers.map(calibrate, range(weights.gate.experts)):
            out.index_add_(0, routed, result)
        return out

    def _round_dense(self, x: Tensor, weights: Sequence[Weight]) -> None:
        if covered := [weight for weight in weights if self.covers(weight)]:
            errors = self._error_model(shrink(*second_moments(x, torch.ones(len(x)))), covered[0])
            self._workers.run(lambda piece: self._packer.pack(piece, errors), pieces(covered))

    def _error_model(self, hessian: Tensor, weight: Weight) -> ErrorModel:
        return error_model(hessian, self._packer.writer.storage(weight.name))
