"""Measures what rounding each matrix would do to the model's output, in one backward pass.

To second order, noise in a matrix's outputs adds ½ Σ gradient² × variance to the KL divergence,
where the gradient at the logits is drawn with the Fisher information as its covariance. The forward
pass leaves each sublayer's input in a file, so memory holds one sublayer of a few sequences.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ktconvert.mixing import HELD_EXPERTS, Outputs, add_outputs, zeros_like
from ktconvert.quantize.cholesky import tiles
from ktconvert.quantize.encode import rotated
from ktconvert.quantize.experts import takes_own_hessian
from ktconvert.quantize.gradients import GradientBatch
from ktconvert.quantize.hessian import error_model, second_moments, shrink
from ktconvert.sources import Source
from ktconvert.targets import BACKWARD_BATCHES
from ktconvert.walk import FloatWalk, Routed
from ktconvert.workers import Workers, torch_workers
from ktformats.codecs.trellis import Trellis4
from ktformats.errors import CheckError
from ktformats.storage import Storage
from ktrt.console import progress
from ktrt.models.layer import Sublayer
from ktrt.ops import Residual, Weight

_PROBES = 64  # Random inputs, which show how far GPTQ moves the weights themselves.


def measure_sensitivity(
    source: Source, sequences: Sequence[Sequence[int]], threads: int, scratch: Path
) -> dict[str, float]:
    """Gives each matrix's mean KL divergence for a squared error as large as its weights.

    `scratch` is a folder to make and remove. Matrices that no gradient reaches are left out.
    """
    sublayers = source.model.sublayers
    scratch.mkdir(exist_ok=True)
    try:
        with (
            torch_workers(threads) as workers,
            progress("Measuring", 4 * len(sublayers)) as advance,
        ):
            passes = _Passes(source, sequences, workers, scratch)
            for sublayer in sublayers:
                passes.forward(sublayer)
                advance(1)
            passes.turn_at_head()
            for sublayer in reversed(sublayers):
                passes.backward(sublayer)
                advance(3)
            passes.reach_embedding()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if not np.isfinite(list(passes.sums.values())).all():
        raise CheckError("The source's own gradients are not finite on the calibration text.")
    return {name: total / 2 / sum(map(len, sequences)) for name, total in passes.sums.items()}


class _Passes:
    def __init__(
        self, source: Source, sequences: Sequence[Sequence[int]], workers: Workers, scratch: Path
    ) -> None:
        self._model, self._workers, self._scratch = source.model, workers, scratch
        self._walk = FloatWalk(source, sequences, workers, GradientBatch)
        self._gradient = torch.empty_like(self._walk.hidden)
        self._table_noise = 1.0
        self.sums = defaultdict[str, float](float)

    def forward(self, sublayer: Sublayer) -> None:
        walk = self._walk
        np.save(self._file(sublayer, "hidden"), walk.hidden.numpy())
        if not (routed := walk.route(sublayer)):
            return walk.advance(sublayer)

        def run(expert: int, tokens: Tensor, weights: Tensor) -> Tensor:
            out = walk.batches[0].expert(routed.x[tokens], routed.weights, expert)
            return out.mul_(weights[:, None])

        np.save(self._file(sublayer, "mixed"), (mixed := self._over_experts(routed, run)).numpy())
        with walk.mixing(mixed):
            return walk.advance(sublayer)

    def turn_at_head(self) -> None:
        def run(batch: GradientBatch, x: Tensor) -> None:
            logits = self._model.logits(batch, x)
            roots = logits.detach().softmax(1).sqrt_()
            seeded = torch.Generator().manual_seed(batch.rows.start)
            drawn = torch.empty_like(roots).bernoulli_(0.5, generator=seeded).mul_(2).sub_(1)
            drawn *= roots
            logits.backward(drawn.addcmul_(roots.square_(), drawn.sum(1, keepdim=True), value=-1))

        self._through_batches(run)

    def backward(self, sublayer: Sublayer) -> None:
        walk = self._walk
        walk.hidden = self._take(sublayer, "hidden")

        def run(batch: GradientBatch, x: Tensor) -> None:
            sublayer(batch, Residual(x)).hidden.backward(self._gradient[batch.rows])

        if not (weights := sublayer.block.routed):
            return self._through_batches(run)
        # An expert is read once for the whole text. Its sum enters the graph as a leaf.
        batch, x = self._fresh(walk.sequences, 0), walk.hidden.requires_grad_()
        batch.mixed = self._take(sublayer, "mixed").requires_grad_()
        sublayer(batch, Residual(x)).hidden.backward(self._gradient, retain_graph=True)
        self._add_dense([batch])
        assert batch.routed
        assert batch.mixed.grad is not None
        inputs, routing = batch.routed
        plain = type(routing)(*(each.detach() for each in vars(routing).values()))
        gradients = self._experts_backward(
            Routed(inputs.detach(), weights, plain), batch.mixed.grad
        )
        torch.autograd.backward([inputs, routing.weights], gradients)
        assert x.grad is not None
        self._gradient = x.grad
        return None

    def reach_embedding(self) -> None:
        exposure = self._gradient.square().sum(1) @ self._walk.hidden.detach().square().mean(1)
        self.sums[self._model.embedding.name] += self._table_noise * float(exposure)

    def _through_batches(self, run: Callable[[GradientBatch, Tensor], None]) -> None:
        def step(batch: GradientBatch) -> None:
            run(batch, x := self._walk.hidden[batch.rows].detach().requires_grad_())
            assert x.grad is not None
            self._gradient[batch.rows] = x.grad

        batches = [self._fresh(each.sequences, each.rows.start) for each in self._walk.batches]
        for first in range(0, len(batches), BACKWARD_BATCHES):
            self._workers.run(step, batches[first : first + BACKWARD_BATCHES])
        self._walk.forget()
        self._add_dense(batches)

    def _experts_backward(self, routed: Routed, gradient: Tensor) -> list[Tensor]:
        """Gives the gradients of the experts' input and of the routing weights."""
        gate, up, down = routed.weights.matrices
        pooled, chosen = self._hessian(routed.x), routed.routing.chosen
        energies = self._energies(routed.x, gate, pooled)
        of_weights, sums = torch.zeros(chosen.shape), np.zeros((gate.experts, 3))

        def run(expert: int, tokens: Tensor, weights: Tensor) -> Tensor:
            ops, x, own = self._fresh([], 0), routed.x[tokens].requires_grad_(), gradient[tokens]
            out = ops.expert(x, routed.weights, expert)
            of_weights[torch.where(chosen == expert)] = (out.detach() * own).sum(1)
            out.backward(own * weights[:, None])
            outer, gated = energies[tokens], ops.seen[down].detach()
            if takes_own_hessian(x.shape[1], len(x)):
                outer = self._energies(x.detach(), gate, self._hessian(x.detach(), pooled))
            inner = self._energies(gated, down, self._hessian(gated))
            pairs = (gate, outer), (up, outer), (down, inner)
            sums[expert] = [float(ops.exposures[weight] @ energy) for weight, energy in pairs]
            assert x.grad is not None
            return x.grad

        of_inputs = self._over_experts(routed, run)
        self.sums.update(dict(zip((gate.name, up.name, down.name), sums.sum(0), strict=True)))
        return [of_inputs, of_weights]

    def _over_experts(self, routed: Routed, run: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
        """Adds up, for each token, the rows that `run` gives for its experts."""

        def outputs(expert: int) -> Outputs:
            tokens, weights = routed.tokens_of(expert)
            return Outputs(tokens.numpy(), run(expert, tokens, weights).__getitem__)

        total, used = zeros_like(routed.x), routed.routing.chosen.unique().tolist()
        held = HELD_EXPERTS * self._workers.threads
        for first in range(0, len(used), held):
            some = list(self._workers.map(outputs, used[first : first + held]))
            add_outputs(total, some, self._workers)
        return total

    def _add_dense(self, batches: Sequence[GradientBatch]) -> None:
        sharing: dict[int, list[Weight]] = {}
        for weight in batches[0].exposures:
            if weight.role != "float":
                sharing.setdefault(id(batches[0].seen[weight]), []).append(weight)
        for weights in sharing.values():
            x = torch.cat([batch.seen[weights[0]].detach() for batch in batches])
            energies = self._energies(x, weights[0], self._hessian(x))
            for weight in weights:
                exposures = torch.cat([batch.exposures[weight] for batch in batches])
                self.sums[weight.name] += float(exposures @ energies)

    def _hessian(self, x: Tensor, prior: Tensor | None = None) -> Tensor:
        return shrink(*second_moments(x.numpy(), spread=self._workers.map), prior)

    def _energies(self, x: Tensor, weight: Weight, hessian: Tensor) -> Tensor:
        """Each row's squared size, less the part whose errors GPTQ will make up for."""
        storage, spread = Storage.usual(weight.shape, Trellis4.encoding), self._workers.map
        feedback = torch.from_numpy(error_model(hessian, storage, spread).feedback)

        def solved(rows: Tensor) -> Tensor:
            rows = torch.from_numpy(rotated(rows.numpy(), storage))
            options = {"upper": False, "left": False, "unitriangular": True}
            return torch.linalg.solve_triangular(feedback, rows, **options).square_().sum(1)

        if weight is self._model.embedding:  # A table that is also the head gains nothing as one.
            probes = torch.randn(_PROBES, x.shape[1], generator=torch.Generator().manual_seed(0))
            self._table_noise = float(solved(probes).mean()) / x.shape[1]
        return torch.cat(list(spread(lambda rows: solved(x[rows]), tiles(len(x)))))

    def _fresh(self, sequences: Sequence[Sequence[int]], first: int) -> GradientBatch:
        batch = self._walk.batch(sequences, first)
        assert isinstance(batch, GradientBatch)
        return batch

    def _file(self, sublayer: Sublayer, kind: str) -> Path:
        return self._scratch / f"{sublayer.name}.{kind}.npy"

    def _take(self, sublayer: Sublayer, kind: str) -> Tensor:
        rows = np.load(path := self._file(sublayer, kind))
        path.unlink()
        return torch.from_numpy(rows)
