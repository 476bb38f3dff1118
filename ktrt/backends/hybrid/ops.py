"""`Ops` over several devices and the host."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ktrt.backends.gpu.batch import PAGE_TOKENS, Batch
from ktrt.backends.gpu.interface import Assignment
from ktrt.backends.gpu.ops import GpuOps, Piece
from ktrt.backends.hybrid.graphs import Timeline
from ktrt.backends.hybrid.placed import Placed, Split
from ktrt.backends.hybrid.plan import HOST
from ktrt.ops import Forward, Gated, Ngrams, Residual, Routing, Weight


class HybridOps(GpuOps):
    """Serves one step. One of more than `threshold` tokens streams the experts that it lacks."""

    def __init__(
        self,
        placed: Placed,
        batches: Mapping[torch.device, Batch],
        embedded: Tensor,
        timeline: Timeline,
        threshold: int,
    ) -> None:
        super().__init__(placed.kernels, placed.tensors, batches[embedded.device])
        self._placed, self._batches, self._timeline = placed, batches, timeline
        self._embedded, self._threshold = embedded, threshold

    def dispatch(
        self, name: str, forward: Forward[Tensor], x: Residual[Tensor]
    ) -> Residual[Tensor]:
        device, selection = self._placed.placement[name], x.selection
        if device == HOST:
            return self._on_host(name, forward, x)
        hidden, self._batch = self._move(x.hidden, device), self._batches[device]
        if selection is not None and name in self._placed.selection_readers:
            selection = self._move(selection, device)
        return forward(self, Residual(hidden, selection))

    def embed(self, table: Weight, scale: float) -> Tensor:
        return self._embedded * scale

    def previous_hidden(self, width: int) -> Tensor:
        raise NotImplementedError("Only the MTP layer takes these, and it runs on the CPU.")

    def embed_ngrams(self, ngrams: Ngrams) -> Tensor:
        raise NotImplementedError("A sublayer with a table runs on the CPU.")

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None:
            return self._gated(x, weights, self._whole)
        return self.start_experts(x, weights, routing)()

    def start_experts(
        self, x: Tensor, weights: Gated, routing: Routing[Tensor]
    ) -> Callable[[], Tensor]:
        split, chosen = self._placed.splits[weights.gate.name], routing.chosen.flatten()
        slots = split.slots[chosen]
        held = Assignment(slots, len(split.held), weights.gate.experts)

        def resident(weight: Weight) -> list[Piece]:
            return self._whole(weight, held) if split.held else []

        def mix(
            pieces: Callable[[Weight], Iterable[Piece]], shares: Tensor = routing.weights
        ) -> Tensor:
            each = self._gated(x, weights, pieces, chosen).unflatten(0, routing.chosen.shape)
            return each.mul_(shares[..., None]).sum(1)

        # A decode step never streams, however many sequences and drafts it has.
        lengths = self._batch.lengths
        may_be_drafts = len(self._batch.outputs) == sum(lengths)
        decode_rows = len(lengths) * (self._placed.decode_rows if may_be_drafts else 1)
        if not split.others:
            ours = mix(resident)
        elif len(x) > max(self._threshold, decode_rows):
            streamed = self._streamed(split, chosen, held.among)
            ours = mix(lambda weight: itertools.chain(resident(weight), streamed(weight)))
        else:
            theirs = chosen.masked_fill(slots >= 0, -1).view(routing.chosen.shape)
            join = self._start(weights.gate.name, x, theirs, routing.weights)
            # The host adds its own experts' biases.
            shares = routing.weights * (theirs < 0) if weights.biases else routing.weights
            ours = mix(resident, shares) if split.held else torch.zeros_like(x)
            return lambda: ours + join()[0]
        return lambda: ours

    def _start(self, name: str, *inputs: Tensor) -> Callable[[], Sequence[Tensor]]:
        sent = self._placed.sent[inputs[0].device]
        return self._placed.host.start(name, inputs, self._timeline, sent)

    def _on_host(self, name: str, _: Forward[Tensor], x: Residual[Tensor]) -> Residual[Tensor]:
        """The result comes back to the device that the step is on."""
        inputs = [x.hidden]
        if x.selection is not None and name in self._placed.selection_readers:
            inputs.append(self._move(x.selection, x.hidden.device))
        hidden, *own = self._start(name, *inputs)()
        reach = self._batch.reach * PAGE_TOKENS
        selection = own[0][:, :reach].long().contiguous() if own else x.selection
        return Residual(hidden.contiguous(), selection)

    def _streamed(
        self, split: Split, chosen: Tensor, among: int
    ) -> Callable[[Weight], Iterator[Piece]]:
        ranks, assignments = split.ranks[chosen], dict[range, Assignment]()

        def pieces(weight: Weight) -> Iterator[Piece]:
            for matrix, run in self._placed.streamers[chosen.device].runs(weight, split.others):
                if run not in assignments:
                    outside = (ranks < run.start) | (ranks >= run.stop)
                    slots = (ranks - run.start).masked_fill_(outside, -1)
                    assignments[run] = Assignment(slots, len(run), among)
                yield matrix, assignments[run]

        return pieces

    def _move(self, x: Tensor, device: torch.device) -> Tensor:
        """torch orders this copy after the work on both devices, and the host does not wait."""
        if x.device == device:
            return x
        landing = self._placed.landing(x, device)
        self._timeline.on_host(partial(landing.copy_, x, non_blocking=True), then=device)
        return landing
