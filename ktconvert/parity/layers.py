"""Walks the float source and the packed model through a text, side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ktconvert.sources import Source
from ktconvert.workers import Workers
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import Result, on, run_isolated
from ktrt.backends.native.recorder import NativeOps, Rows
from ktrt.backends.reference import ReferenceOps, routing_margins
from ktrt.models.decoder import Layer
from ktrt.ops import Gated, Routing

_DRIVING_TOKENS = 16
_WORST_EXPERTS = 3
_LOGIT_TOKENS = 192  # At a time: logits are wide.


class _WatchedOps(ReferenceOps):
    routed: tuple[Tensor, Gated, Routing[Tensor]] | None = None

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        self.routed = (x, weights, routing) if routing else self.routed
        return super().experts(x, weights, routing)


def _error(found: np.ndarray, expected: Tensor) -> float:
    """The RMS over tokens of each one's relative error, so that no huge token hides the rest."""
    errors, sizes = (torch.from_numpy(found) - expected).norm(dim=1), expected.norm(dim=1)
    floor = 0.25 * float(sizes.median()) + 1e-30
    return float((errors / sizes.clamp_min(floor)).square().mean().sqrt())


class Walk:
    def __init__(
        self,
        source: Source,
        pack: Pack,
        device: Device,
        sequences: Sequence[Sequence[int]],
        workers: Workers,
    ) -> None:
        self._model, self._pack, self._device = source.model, pack, device
        self._sequences, self._workers = sequences, workers
        self._ops = _WatchedOps(source, sequences, workers.map)
        self._float = self._model.embed(self._ops)
        self._packed = self._native(self._model.embed).output

    def layer(self, layer: Layer) -> dict[str, Any]:
        """Each half gets the source's own input and routing; drift is the pack's own way here."""
        ops, entry = self._ops, dict[str, Any]()
        for key, half in (("attention_error", layer.attention), ("experts_error", layer.mlp)):
            ops.routed = None
            change = half.change(ops, self._float)
            chosen = ops.routed[2].chosen.numpy() if ops.routed else None
            found = self._native(on(half.change, self._float.numpy()), chosen)
            entry[key] = _error(found.output, change)
            self._float = ops.add(self._float, change, half.scale)
        own_way = self._native(on(layer, self._packed))
        self._packed = own_way.output
        entry["drift"] = _error(self._packed, self._float)

        errors, counts, agreement = list[float](), list[int](), None
        if ops.routed and own_way.chosen is not None and chosen is not None:
            errors = self._drive_every_expert(*ops.routed)
            counts = np.bincount(chosen.ravel(), minlength=len(errors)).tolist()
            agreement = float((own_way.chosen[:, :, None] == chosen[:, None]).any(axis=2).mean())
        worst = np.argsort(np.nan_to_num(errors, nan=np.inf))[::-1][:_WORST_EXPERTS].tolist()
        return entry | {
            "routing_agreement": agreement,
            "expert_errors": errors,
            "expert_tokens": counts,
            "worst_experts": [{"expert": expert, "error": errors[expert]} for expert in worst],
        }

    def logits(self) -> dict[str, float]:
        """Over every token that has a next one."""
        following = np.concatenate([[*sequence[1:], -1] for sequence in self._sequences])
        scored = np.flatnonzero(following >= 0)
        columns = []
        for start in range(0, len(scored), _LOGIT_TOKENS):
            rows = scored[start : start + _LOGIT_TOKENS]
            expected = self._model.logits(self._ops, self._float[rows]).log_softmax(1)
            packed = self._apart(on(self._model.logits, self._packed[rows]), len(rows))
            found = torch.from_numpy(packed).log_softmax(1)
            truth = torch.arange(len(rows)), torch.from_numpy(following[rows])
            divergence = (expected - found).mul_(expected.exp()).sum(1)
            same = (expected.argmax(1) == found.argmax(1)).float()
            columns.append(torch.stack([divergence, same, expected[truth], found[truth]]))
        divergence, same, source_logs, pack_logs = torch.cat(columns, dim=1).double()
        return {
            "kl_mean": float(divergence.mean()),
            "kl_p99": float(divergence.quantile(0.99)),
            "kl_max": float(divergence.max()),
            "top1_agreement": float(same.mean()),
            "perplexity_source": float(source_logs.mean().neg().exp()),
            "perplexity_pack": float(pack_logs.mean().neg().exp()),
        }

    def _drive_every_expert(
        self, x: Tensor, weights: Gated, routing: Routing[Tensor]
    ) -> list[float]:
        """Each gets the tokens that came closest to choosing it, whether or not any did."""
        margins = routing_margins(routing)
        inputs = x[margins.T.topk(min(_DRIVING_TOKENS, len(x))).indices]  # [experts, tokens, width]
        count, tokens, _ = inputs.shape

        def part(ops: NativeOps) -> Rows:
            chosen = np.repeat(np.arange(count), tokens)[:, None]
            ones = ops.given(np.ones_like(chosen))
            given = ops.given(inputs.flatten(0, 1).numpy())
            return ops.experts(given, weights, Routing(ones, ops.given(chosen), ones))

        found = np.split(self._apart(part, count * tokens), count)

        def error(expert: int) -> float:
            return _error(found[expert], self._ops.expert(inputs[expert], weights, expert))

        return list(self._workers.map(error, range(count)))

    def _native(
        self, part: Callable[[NativeOps], Rows], forced: np.ndarray | None = None
    ) -> Result:
        return run_isolated(self._device, self._pack, self._sequences, part, forced)

    def _apart(self, part: Callable[[NativeOps], Rows], rows: int) -> np.ndarray:
        """For a part that treats each of its rows alone."""
        return run_isolated(self._device, self._pack, [[0] * rows], part).output
