"""The CPU's part of a step, on the native kernels: the embedding, and the experts that it keeps."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ktformats.reader import Pack
from ktrt.backends.hybrid.devices import pinned
from ktrt.backends.hybrid.plan import Network
from ktrt.backends.native.device import Device
from ktrt.backends.native.matrix import mapped_matrix
from ktrt.backends.native.recorder import NativeOps, pages_for
from ktrt.ops import Span, Weight


class Host:
    """One pair of pinned buffers serves every layer: the device takes a layer's answers before it
    asks the next, and the host has read the questions before it answers."""

    def __init__(self, cpu: Device, pack: Pack, model: Network, capacity: int) -> None:
        self._cpu, self._pack, self._capacity = cpu, pack, capacity
        self._widths = model.hidden_size, model.top_k, model.top_k
        self._lookup = NativeOps(cpu, pack, capacity, 0)
        self._embedded = self._lookup.embed(model.embedding, 1.0).array()
        self._programs: dict[str, NativeOps] = {}
        # Layers share these too, since a long step would touch them in each.
        self._rows = [
            self._lookup.given(np.zeros((0, width))) for width in (*self._widths, model.hidden_size)
        ]
        self._arrays = [rows.array() for rows in self._rows]
        self._questions = pinned(capacity * sum(self._widths), torch.float32).view(capacity, -1)
        self._answers = pinned(capacity * model.hidden_size, torch.float32).view(capacity, -1)
        self._asked = np.split(self._questions.numpy(), np.cumsum(self._widths[:-1]), axis=1)
        self._answered = self._answers.numpy()
        self._tokens = 0

    def add_experts(self, stacks: Sequence[Weight]) -> None:
        """Of gate, up and down."""
        ops = self._programs[stacks[0].name] = NativeOps(self._cpu, self._pack, self._capacity, 0)
        x, chosen, shares, out = (rows.tensor for rows in self._rows)
        gate, up, down = (mapped_matrix(self._pack, weight.name) for weight in stacks)
        ops.program.experts(x, chosen, shares, gate, up, down, out)

    def begin(self, tokens: Sequence[int], spans: Sequence[Span] = ()) -> np.ndarray:
        """Starts a step, and returns its tokens' embeddings. Any rows after them are padding."""
        self._tokens = len(tokens)
        own = [span.embedded for span in spans if span.embedded is not None]
        _run(self._lookup, tokens, np.vstack(own) if own else None)
        return self._embedded[: len(tokens)]

    def ask(self, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        """A chosen expert of -1 is skipped."""
        self._questions[: len(x)].copy_(
            torch.cat([x, chosen.float(), shares], 1), non_blocking=True
        )

    def answer(self, gate: Weight, rows: int, asked: torch.Event) -> None:
        asked.synchronize()
        live = min(rows, self._tokens)
        for array, part in zip(self._arrays, self._asked, strict=False):
            array[:live] = part[:live]
        _run(self._programs[gate.name], [0] * live)
        self._answered[:live] = self._arrays[-1][:live]
        self._answered[live:rows] = 0

    def fetch(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).copy_(self._answers[: len(like)], non_blocking=True)

    def take_profile(self, keep_timing: bool) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for ops in (self._lookup, *self._programs.values()):
            for stage, each in ops.program.take_profile(keep_timing).items():
                seconds[stage] = seconds.get(stage, 0) + each
        return seconds


def _run(ops: NativeOps, tokens: Sequence[int], embedded: np.ndarray | None = None) -> None:
    ops.run(tokens, [Span(0, len(tokens), 0, [0] * pages_for(len(tokens)), embedded=embedded)])
