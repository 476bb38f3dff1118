"""Walks three models through a text, side by side: the float source, the pack, and the source
with the pack's rounding applied, which gives the errors to expect."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ktconvert.mixing import HELD_EXPERTS, Outputs, add_outputs, zeros_like
from ktconvert.parity.rounded_ops import RoundedBatch
from ktconvert.parity.rounding import Rounding
from ktconvert.sources import Source
from ktconvert.texts import Passage
from ktconvert.walk import Batch, FloatWalk, Routed, projection
from ktconvert.workers import Workers
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import Choices, Result, on, on_hidden, run_isolated
from ktrt.backends.native.recorder import NativeOps, Rows
from ktrt.defaults import kv_cache_dtype
from ktrt.models import model_of
from ktrt.models.decoder import Decoder
from ktrt.models.layer import Layer, Sublayer
from ktrt.models.mtp import Mtp
from ktrt.ops import Routing
from ktrt.settings import Settings

_DRIVING_TOKENS = 16
_DRIVEN_EXPERTS = 32  # At a time.
_WORST_EXPERTS = 3
_LOGIT_TOKENS = 32  # At a time: logits are wide.


def relative_error(found: np.ndarray, expected: Tensor) -> float:
    """Takes the RMS of the tokens' relative errors, so that no huge token hides the rest."""
    errors, sizes = (torch.from_numpy(found) - expected).norm(dim=1), expected.norm(dim=1)
    floor = 0.25 * float(sizes.median()) + 1e-30
    return float((errors / sizes.clamp_min(floor)).square().mean().sqrt())


def _driving_inputs(routed: Routed, expert: int) -> Tensor:
    """Picks the tokens that came closest to choosing it, whether or not any did."""
    return routed.x[routed.margins(expert).topk(min(_DRIVING_TOKENS, len(routed.x))).indices]


def _divergence(expected: Tensor, found: Tensor) -> Tensor:
    return (expected - found).mul_(expected.exp()).sum(1)


class Walk:
    def __init__(
        self,
        source: Source,
        pack: Pack,
        rounding: Rounding,
        device: Device,
        passages: Sequence[Passage],
        workers: Workers,
    ) -> None:
        self._passages, sequences = passages, [passage.tokens for passage in passages]
        self._model, self._pack, self._device = model_of(pack), pack, device
        self._workers, self._kv_dtype = workers, kv_cache_dtype(pack, Settings())
        self._float = FloatWalk(source, sequences, workers)
        self._rounded = FloatWalk(
            source, sequences, workers, functools.partial(RoundedBatch, rounding)
        )
        self._packed = np.vstack([self._native(b, self._model.embed).output for b in self._batches])
        self._own_choices = [Choices()] * len(self._batches)

    @property
    def _batches(self) -> list[Batch]:
        return self._float.batches

    def layer(self, layer: Layer) -> dict[str, Any]:
        """Each sublayer gets the source's input and choices; for drift, the pack runs freely."""
        self._run_freely(layer)
        entry: dict[str, Any] = {}
        routed_entry: dict[str, Any] = {"expert_errors": [], "expert_expected": []}
        routed_entry |= {"expert_tokens": [], "routing_agreement": None}
        for sublayer in layer.sublayers:
            routed, own = self._float.route(sublayer), self._rounded.route(sublayer)
            if routed and own:
                (exact, rounded, drifted), routed_entry = self._experts(routed, own)
                with self._float.mixing(exact), self._rounded.mixing(drifted):
                    entry |= self._sublayer(sublayer, routed.routing.chosen.numpy(), rounded)
            else:
                entry |= self._sublayer(sublayer)
        errors = routed_entry["expert_errors"]
        worst = np.argsort(np.nan_to_num(errors, nan=np.inf))[::-1][:_WORST_EXPERTS].tolist()
        entry["drift"] = relative_error(self._packed, self._float.hidden)
        entry["worst_experts"] = [{"expert": expert, "error": errors[expert]} for expert in worst]
        return entry | routed_entry

    def mtp(self, mtp: Mtp) -> dict[str, Any]:
        """Measures the MTP layer, which must come last. The source and the pack both start from
        the source's features, so that the entry shows only what this layer adds."""
        entry = self._project(mtp) | self.layer(mtp.layer)
        return entry | {"logits": self.logits(mtp)}

    def logits(self, owner: Decoder | Mtp) -> dict[str, float]:
        dropped = int(isinstance(owner, Mtp))
        following = np.concatenate([passage.targets(dropped) for passage in self._passages])
        # Made at once: small arrays that outlive the wide ones would keep their memory from reuse.
        results = torch.empty(5, len(following))
        for batch, twin in zip(self._batches, self._rounded.batches, strict=True):
            source_logits = owner.logits(batch, self._float.hidden[batch.rows])
            rounded_logits = owner.logits(twin, self._rounded.hidden[batch.rows])
            scored = np.flatnonzero(following[batch.rows] >= 0)
            for first in range(0, len(scored), _LOGIT_TOKENS):
                rows = scored[first : first + _LOGIT_TOKENS]
                expected = source_logits[rows].log_softmax(1)
                explained = _divergence(expected, rounded_logits[rows].log_softmax(1))
                rows = rows + batch.rows.start
                packed = self._apart(on(owner.logits, self._packed[rows]), len(rows))
                found = torch.from_numpy(packed).log_softmax(1)
                truth = torch.arange(len(rows)), torch.from_numpy(following[rows])
                same = (expected.argmax(1) == found.argmax(1)).float()
                results[:, rows] = torch.stack(
                    [_divergence(expected, found), explained, same, expected[truth], found[truth]]
                )
            del source_logits, rounded_logits
        divergence, explained, same, source_logs, pack_logs = results[
            :, torch.from_numpy(following >= 0)
        ].double()
        return {
            "kl_mean": float(divergence.mean()),
            "kl_expected": float(explained.mean()),
            "kl_p99": float(divergence.quantile(0.99)),
            "kl_max": float(divergence.max()),
            "top1_agreement": float(same.mean()),
            "perplexity_source": float(source_logs.mean().neg().exp()),
            "perplexity_pack": float(pack_logs.mean().neg().exp()),
        }

    def _project(self, mtp: Mtp) -> dict[str, float]:
        features = self._float.turn_to(mtp)
        self._rounded.turn_to(mtp)
        for walk in self._float, self._rounded:
            walk.advance(projection(mtp, features))
        parts = ((b, on(mtp.enter, features[b.rows].numpy())) for b in self._batches)
        self._packed = np.vstack([self._native(*each).output for each in parts])
        self._own_choices = [Choices()] * len(self._batches)
        return {
            "projection_error": relative_error(self._packed, self._float.hidden),
            "projection_expected": relative_error(self._rounded.hidden.numpy(), self._float.hidden),
        }

    def _sublayer(
        self, sublayer: Sublayer, chosen: np.ndarray | None = None, mixed: Tensor | None = None
    ) -> dict[str, Any]:
        """Moves the float walks past it, and returns the pack's error there, and that to expect.

        `mixed` is the sum of the rounded routed experts.
        """
        shape = len(self._packed), self._model.hidden_size * sublayer.block.streams
        exact, rounded, found = torch.empty(shape), torch.empty(shape), np.empty(shape, np.float32)

        def run_floats(batch: Batch) -> Tensor | None:
            update = sublayer.update(batch, x := self._float.residual(batch))
            exact[batch.rows], batch.selection = update.hidden, update.selection
            # This one takes the source's own inputs and choices.
            twin = self._rounded.batch(batch.sequences, batch.rows.start)
            assert isinstance(twin, RoundedBatch)
            twin.forced_selection, twin.mixed = update.selection, mixed
            rounded[batch.rows] = sublayer.update(twin, x).hidden
            return twin.index_scores

        rounded_scores, index_errors = list(self._workers.map(run_floats, self._batches)), []
        for batch, scores in zip(self._batches, rounded_scores, strict=True):
            selection = None if batch.selection is None else batch.selection.numpy()
            forced = Choices(None if chosen is None else chosen[batch.rows], selection)
            part = on(on_hidden(sublayer.update), self._float.hidden[batch.rows].numpy())
            result = self._native(batch, part, forced)
            found[batch.rows] = result.output
            if not (result.index_scores is None or batch.index_scores is None or scores is None):
                both = result.index_scores, scores.numpy()
                index_errors.append([relative_error(each, batch.index_scores) for each in both])
        self._float.advance(
            lambda batch, x: replace(x, hidden=sublayer.write(batch, x.hidden, exact[batch.rows]))
        )
        self._rounded.advance(sublayer)
        entry = {
            f"{sublayer.kind}_error": relative_error(found, exact),
            f"{sublayer.kind}_expected": relative_error(rounded.numpy(), exact),
        }
        if index_errors:
            entry["indexer_error"], entry["indexer_expected"] = np.mean(index_errors, 0).tolist()
        return entry

    def _run_freely(self, layer: Layer) -> None:
        """This has the default cache, so that the logits are those that a server gives."""
        for index, batch in enumerate(self._batches):
            earlier = self._own_choices[index].tokens if layer.reuses_selection else None
            part = on(on_hidden(layer), self._packed[batch.rows])
            given = batch.sequences, part, Choices(tokens=earlier)
            result = run_isolated(self._device, self._pack, *given, kv_dtype=self._kv_dtype)
            self._packed[batch.rows], self._own_choices[index] = result.output, result.choices

    def _experts(self, routed: Routed, own: Routed) -> tuple[list[Tensor], dict[str, Any]]:
        """Gives three sums of the routed experts: exact, rounded, and rounded on the rounded walk's
        `own` tokens. With them come the report's figures for each expert."""
        exact_ops, rounded_ops = self._batches[0], self._rounded.batches[0]
        count, width = routed.weights.gate.experts, routed.x.shape[1]
        # Made at once: small arrays that outlive the wide ones would keep their memory from reuse.
        driven = torch.empty(count, min(_DRIVING_TOKENS, len(routed.x)), width)

        def run(expert: int) -> tuple[list[Outputs], float]:
            """Runs all of an expert's tokens at once, since reading its weights takes longest."""
            ours, theirs = routed.tokens_of(expert), own.tokens_of(expert)
            inputs = [_driving_inputs(routed, expert), routed.x[ours[0]], own.x[theirs[0]]]
            sizes = list(map(len, inputs))
            exact = exact_ops.expert(torch.cat(inputs[:2]), routed.weights, expert).split(sizes[:2])
            rounded = rounded_ops.expert(torch.cat(inputs), routed.weights, expert).split(sizes)
            outputs = zip((ours, ours, theirs), (exact[1], *rounded[1:]), strict=True)
            weighted = [
                Outputs(tokens.numpy(), y.mul_(weights[:, None]).__getitem__)
                for (tokens, weights), y in outputs
            ]
            driven[expert] = exact[0]
            return weighted, relative_error(rounded[0].numpy(), exact[0])

        sums, expected = [zeros_like(routed.x) for _ in range(3)], list[float]()

        def add(experts: range) -> None:
            weighted, errors = zip(*self._workers.map(run, experts), strict=True)
            for total, outputs in zip(sums, zip(*weighted, strict=True), strict=True):
                add_outputs(total, outputs, self._workers)
            expected.extend(errors)

        held = HELD_EXPERTS * self._workers.threads
        for first in range(0, count, held):
            add(range(count)[first:][:held])
        errors = [
            relative_error(found, driven[expert])
            for first in range(0, count, _DRIVEN_EXPERTS)
            for expert, found in self._drive(routed, range(count)[first:][:_DRIVEN_EXPERTS])
        ]
        chosen = routed.routing.chosen.numpy()
        packs = np.vstack([c.experts for c in self._own_choices if c.experts is not None])
        entry = {
            "expert_errors": errors,
            "expert_expected": expected,
            "expert_tokens": np.bincount(chosen.ravel(), minlength=count).tolist(),
            "routing_agreement": float((packs[:, :, None] == chosen[:, None]).any(axis=2).mean()),
        }
        if self._pack.storage(routed.weights.gate.name).codec.unrotated_input_limit:
            rounding = functools.partial(self._input_rounding_error, routed)
            entry["input_rounding_errors"] = list(self._workers.map(rounding, range(count)))
        return sums, entry

    def _drive(self, routed: Routed, experts: range) -> Iterator[tuple[int, np.ndarray]]:
        inputs = [_driving_inputs(routed, expert) for expert in experts]
        tokens = len(inputs[0])

        def part(ops: NativeOps) -> Rows:
            chosen = np.repeat(experts, tokens)[:, None]
            ones = ops.given(np.ones_like(chosen))
            given = ops.given(torch.cat(inputs).numpy())
            return ops.experts(given, routed.weights, Routing(ones, ops.given(chosen), ones))

        found = np.split(self._apart(part, len(experts) * tokens), len(experts))
        return zip(experts, found, strict=True)

    def _input_rounding_error(self, routed: Routed, expert: int) -> float:
        """Gives what the source's own weights lose to KTransformers' int8 inputs."""
        x = _driving_inputs(routed, expert)
        steps = (x.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
        both = torch.cat([(x / steps).round() * steps, x])
        rounded, exact = self._batches[0].expert(both, routed.weights, expert).split(len(x))
        return relative_error(rounded.numpy(), exact)

    def _native(
        self, batch: Batch, part: Callable[[NativeOps], Rows], forced: Choices | None = None
    ) -> Result:
        return run_isolated(self._device, self._pack, batch.sequences, part, forced)

    def _apart(self, part: Callable[[NativeOps], Rows], rows: int) -> np.ndarray:
        """Runs a part that treats each of its rows alone."""
        return run_isolated(self._device, self._pack, [[0] * rows], part).output
