"""The CPU's part of a step, on the native kernels: the embedding, experts and whole sublayers."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ktformats.reader import Pack
from ktrt.backends.hybrid.devices import pinned
from ktrt.backends.hybrid.graphs import Timeline
from ktrt.backends.hybrid.plan import Network, Sublayer
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps, Rows
from ktrt.ops import Gated, Residual, Routing, Span


class Program(NamedTuple):
    ops: NativeOps
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Host:
    """One pair of pinned buffers serves every hand-over: a device takes the outputs of one before
    it starts the next, and the host has read the inputs before it writes the outputs."""

    def __init__(self, cpu: Device, pack: Pack, model: Network, capacity: int) -> None:
        self.cpu, self.pack, self._capacity = cpu, pack, capacity
        self.programs: dict[str, Program] = {}
        self._lookup = NativeOps(cpu, pack, capacity, 0)
        self._embedded = self._lookup.embed(model.embedding, 1.0).array()
        self._width = model.residual_width
        self._selects = max(sublayer.block.selects for sublayer in model.sublayers)
        # Layers share these, and the buffers of `_lookup`, since a long step touches them in each.
        self._x, self._chosen, self._weights = (
            self._lookup.blank(width) for width in (model.hidden_size, model.top_k, model.top_k)
        )
        size = capacity * (self._width + max(2 * model.top_k, self._selects))
        self._sent, self._returned = pinned(size, torch.float32), pinned(size, torch.float32)
        self._sent_floats, self._returned_floats = self._sent.numpy(), self._returned.numpy()
        self._tokens: Sequence[int] = ()
        self._spans: Sequence[Span] = ()

    def add_experts(self, gated: Gated) -> None:
        ops = NativeOps(self.cpu, self.pack, self._capacity, 0, buffers_of=self._lookup)
        out = ops.experts(self._x, gated, Routing(self._x, self._chosen, self._weights))
        self._add(gated.gate.name, ops, [self._x, self._chosen, self._weights], [out])

    def add_sublayer(self, sublayer: Sublayer, pages: int, slots: int) -> None:
        ops = NativeOps(self.cpu, self.pack, self._capacity, pages, "f16", slots, self._lookup)
        block = sublayer.block
        x = Residual(
            ops.blank(self._width), ops.blank(self._selects) if block.reuses_selection else None
        )
        out = sublayer(ops, x)
        outputs = [out.hidden, out.selection if block.selects else None]
        self._add(sublayer.name, ops, [x.hidden, x.selection], outputs)

    def begin(self, tokens: Sequence[int], spans: Sequence[Span]) -> np.ndarray:
        """Starts a step, and returns its tokens' embeddings. Any rows after them are padding."""
        self._tokens, self._spans = tokens, spans
        self._lookup.run(tokens, spans)
        return self._embedded[: len(tokens)]

    def start(
        self, name: str, inputs: Sequence[Tensor], timeline: Timeline, sent: torch.Event
    ) -> Callable[[], Sequence[Tensor]]:
        """Sends a program its inputs, and returns the join. The host computes within the join, so
        whatever was launched before then runs beside it."""
        program, rows, device = self.programs[name], len(inputs[0]), inputs[0].device
        joined = torch.cat([each.float() for each in inputs], 1)
        self._sent[: joined.numel()].view(joined.shape).copy_(joined, non_blocking=True)
        timeline.on_host(lambda: sent.record(torch.accelerator.current_stream(device)))
        shape, widths = joined.shape, [each.shape[1] for each in program.outputs]

        def join() -> Sequence[Tensor]:
            timeline.on_host(partial(self.compute, program, shape, sent))
            returned = self._returned[: rows * sum(widths)].view(rows, -1)
            out = torch.empty_like(returned, device=device).copy_(returned, non_blocking=True)
            return out.split(widths, 1)

        return join

    def compute(self, program: Program, shape: torch.Size, sent: torch.Event) -> None:
        sent.synchronize()
        rows, live = shape[0], min(shape[0], len(self._tokens))
        given = self._sent_floats[: shape.numel()].reshape(shape)[:live]
        for array in program.inputs:
            # A selection may be narrower on the GPU, where a batch has few pages.
            part, given = given[:, : array.shape[1]], given[:, array.shape[1] :]
            array[:live, : part.shape[1]] = part
        # The last sublayer gets only the rows that want logits, and has no cache.
        spans, tokens = self._spans, self._tokens
        if not program.ops.caches.made:
            if rows < len(tokens):
                ends = zip(spans, itertools.accumulate(span.length for span in spans), strict=True)
                tokens = [t for span, end in ends for t in tokens[end - span.outputs : end]] or [0]
            spans = [Span(0, live, 0, ())]
        program.ops.run(tokens[:live], spans)
        width = sum(array.shape[1] for array in program.outputs)
        returned = self._returned_floats[: rows * width].reshape(rows, width)
        np.concatenate([array[:live] for array in program.outputs], 1, out=returned[:live])
        returned[live:] = 0

    def take_profile(self, keep_timing: bool) -> dict[str, float]:
        seconds = Counter[str]()
        for ops in (self._lookup, *(program.ops for program in self.programs.values())):
            seconds.update(ops.program.take_profile(keep_timing))
        return dict(seconds)

    def _add(self, name: str, ops: NativeOps, *rows: Sequence[Rows | None]) -> None:
        inputs, outputs = ([each.array() for each in own if each] for own in rows)
        self.programs[name] = Program(ops, inputs, outputs)
