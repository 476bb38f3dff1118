"""Runs batches through a placed model: decode as graphs, and anything else eagerly."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt.backends.gpu.batch import PAGE_TOKENS, Batch, BatchTable, pages_for
from ktrt.backends.gpu.interface import Kernels
from ktrt.backends.hybrid.devices import failures_explained, first_line, pinned
from ktrt.backends.hybrid.graphs import Recorder, Recording, Timeline
from ktrt.backends.hybrid.isolated import IsolatedOps
from ktrt.backends.hybrid.ops import HybridOps
from ktrt.backends.hybrid.outcome import Outcome
from ktrt.backends.hybrid.placed import Placed
from ktrt.backends.hybrid.plan import Network, Plan
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import Choices, Result
from ktrt.console import notice
from ktrt.kv_cache.kinds import block_count
from ktrt.ops import ALL_FEATURES, FINAL_NORM, FULL, MTP_INPUT, RECURRENT, CacheKind, Span

_BUCKETS = (1, 2, 4, 8, 16, 32, 64)
# A replay runs the same kernels on the same numbers, so this allows only for a library's whims.
_REPLAY_TOLERANCE = 1e-3


class _Shape(NamedTuple):
    """The size of a decode step."""

    sequences: int
    rows: int  # Each has its token, and any drafts.


class HybridRunner:
    """A step ends by waiting for its logits, so the next may write to the pinned buffers."""

    kv_dtype = "f16"

    def __init__(
        self, cpu: Device, pack: Pack, model: Network, plan: Plan, kernels: Kernels
    ) -> None:
        self.device, self.plan, self.sample = cpu, plan, cpu.machine.sample
        self.capacity, self.vocab_size = plan.capacity, model.vocab_size
        blocks = [sublayer.block for sublayer in model.sublayers]
        self.kinds = list(dict.fromkeys(state.kind for block in blocks for state in block.states))
        self._paged = [kind for kind in dict.fromkeys([FULL, *self.kinds]) if kind != RECURRENT]
        spare = {kind: [block_count(kind, self.capacity)] for kind in self._paged}
        self._padding = Span(0, 1, 1, spare, self.capacity.slots)
        self._model, self._devices = model, [part.device for part in plan.parts]
        self._reach = min(self.capacity.pages, pages_for(plan.options.context))
        self._recordings: dict[_Shape, Recording[Outcome]] = {}  # Ascending.
        self._streaming_proven = False
        self._latest: Outcome | None = None
        self._spans: Sequence[Span] = ()
        capacity = max(self.capacity.batch_tokens, PAGE_TOKENS)  # The probe fits too.
        self._placed = Placed(cpu, pack, model, plan, kernels, capacity)
        size = BatchTable.most(capacity, self.capacity.slots, self._reach, len(self._paged))
        self._table = pinned(size, torch.int64)
        self._tables = {d: torch.empty_like(self._table, device=d) for d in self._devices}
        self._rows = pinned(capacity * model.hidden_size, torch.float32).view(capacity, -1)
        self._inputs = torch.empty_like(self._rows, device=self._devices[0])
        self._sums = pinned(2 * capacity, torch.float32).view(2, -1)

    @property
    def layout(self) -> list[str]:
        """Gives what decides the order and the form of a block's parts."""
        return [torch.__version__, *(f"{name} {at}" for name, at in self.plan.placement.items())]

    def enter_thread(self) -> None:
        self.device.pin_calling_thread()

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> np.ndarray:
        """Gives logits [outputs, vocabulary]."""
        self._latest, self._spans = None, spans  # The last logits may be large.
        outputs = sum(span.outputs for span in spans)
        shape = self._recorded_shape(spans)
        with torch.accelerator.device_index(self._devices[0].index):
            if shape:
                padding = [self._padding] * (shape.sequences - len(spans))
                self._send(tokens, spans, self._reach, padding)
                outcome = self._recordings[shape].replay()
            else:
                outcome = self._step(self._send(tokens, spans), Timeline())
            self._latest = outcome
            for row, sums in zip(self._sums, outcome.last_sums, strict=True):
                # Waiting for the logits covers only the work of their own device.
                row[: len(sums)].copy_(sums, non_blocking=sums.device == outcome.logits.device)
            return outcome.logits[: max(1, outputs)].cpu().numpy()[:outputs]

    def features(self, for_mtp: bool = False) -> np.ndarray:
        assert self._latest
        count = sum(span.outputs for span in self._spans)
        place = MTP_INPUT if for_mtp and MTP_INPUT in self._latest.features else FINAL_NORM
        return self._latest.features[place][:count].cpu().numpy()

    def all_features(self) -> np.ndarray:
        assert self._latest
        count = sum(span.length for span in self._spans)
        return self._latest.features[ALL_FEATURES][:count].cpu().numpy()

    def faults(self) -> dict[int, str]:
        assert self._latest
        rows = zip(self._sums.numpy(), self._latest.last_sums, strict=True)
        sound = all(np.isfinite(row[: len(sums)]).all() for row, sums in rows)
        return {} if sound else self._latest.faults(self._spans)

    def copy_block(self, kind: CacheKind, source: int, target: int) -> None:
        for to, of in zip(self._views(kind, target), self._views(kind, source), strict=True):
            to.copy_(of)

    def export_block(self, kind: CacheKind, block: int) -> Iterator[bytes]:
        return (view.cpu().numpy().tobytes() for view in self._views(kind, block))

    def import_block(self, kind: CacheKind, block: int, parts: Iterator[bytes]) -> None:
        for view in self._views(kind, block):
            view.copy_(torch.frombuffer(bytearray(next(parts)), dtype=torch.uint8))

    def capture(self) -> None:
        """Records decode for each batch size, and for a lone sequence with each length of draft,
        while the caches are free to be written."""
        pages, slots, batch_tokens, _ = self.capacity
        most = min(slots, batch_tokens, pages, self.plan.options.max_running)
        shapes = {_Shape(min(size, most), 1) for size in _BUCKETS}
        longest = min(self._placed.decode_rows, batch_tokens, PAGE_TOKENS // 2)
        longest = min(longest, slots) if RECURRENT in self.kinds else longest
        shapes |= {_Shape(1, rows) for rows in range(2, longest + 1)}
        try:
            with torch.accelerator.device_index(self._devices[0].index):
                recorder = Recorder(self._devices)
                # The largest first, so that the others fit in the memory that it leaves.
                ordered = sorted(shapes, key=lambda shape: -shape.sequences * shape.rows)
                recordings = {shape: self._checked_recording(recorder, shape) for shape in ordered}
            self._recordings = dict(reversed(recordings.items()))
        except Exception as error:  # Each backend has errors of its own.
            notice(
                f"Warning: decode could not be captured as graphs ({first_line(error)}). "
                "It runs eagerly, which is slower."
            )

    @failures_explained()  # The probe would take some for signs of a damaged pack.
    def run_isolated(
        self,
        tokens: Sequence[int],
        block: Callable[[Any, Any], Any],
        hidden: np.ndarray | None,
        forced: Choices,
    ) -> Result:
        """Runs a block on one short sequence, with no `hidden` for the embedding.

        The first block that has experts on the host is run with them streamed, if steps may be.
        """
        spans, proving = [Span(0, len(tokens), len(tokens), [0])], not self._streaming_proven
        with torch.accelerator.device_index(self._devices[0].index):
            batches, x = self._send(tokens, spans), self._inputs[: len(tokens)]
            if hidden is not None:
                x = torch.from_numpy(hidden.copy()).to(x.device)
            streams = proving and bool(self._placed.streamers) and forced.experts is not None
            ops = IsolatedOps(self._placed, batches, x, Timeline(), 0 if streams else len(tokens))
            self._streaming_proven |= streams
            ops.force(forced)
            result = ops.result(block(ops, x))
        for device in self._devices:  # One that had no work may still be reading the table.
            torch.accelerator.synchronize(device)
        return result

    def take_profile(self, keep_timing: bool) -> dict[str, float]:
        """Gives the seconds in each stage on the CPU since the last call."""
        return self._placed.host.take_profile(keep_timing)

    def _views(self, kind: CacheKind, block: int) -> list[torch.Tensor]:
        views = [blocks[block] for blocks in self._placed.tensors.blocks.get(kind, ())]
        for program in self._placed.host.programs.values():
            views += map(torch.from_numpy, program.ops.caches.views(kind, block))
        return views

    def _recorded_shape(self, spans: Sequence[Span]) -> _Shape | None:
        rows = spans[0].length
        drafts = rows - 1 if RECURRENT in self.kinds else 0
        if any((s.length, s.outputs, len(s.draft_slots)) != (rows, rows, drafts) for s in spans):
            return None
        fitting = (s for s in self._recordings if s.rows == rows and s.sequences >= len(spans))
        return next(fitting, None)

    def _send(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        reach: int = 0,
        padding: Sequence[Span] = (),
    ) -> dict[torch.device, Batch]:
        hidden = self._placed.host.begin(tokens, spans)
        table = BatchTable([*spans, *padding], reach, self._paged, tokens)
        count = len(tokens) + len(padding)
        table.write(self._table.numpy())
        rows = self._rows.numpy()
        rows[: len(hidden)], rows[len(hidden) : count] = hidden, 0
        self._inputs[:count].copy_(self._rows[:count], non_blocking=True)
        for integers in self._tables.values():
            integers[: table.size].copy_(self._table[: table.size], non_blocking=True)
        return {device: table.view(integers) for device, integers in self._tables.items()}

    def _step(self, batches: dict[torch.device, Batch], timeline: Timeline) -> Outcome:
        torch.accelerator.set_device_index(self._devices[0])
        embedded = self._inputs[: sum(batches[self._devices[0]].lengths)]
        threshold = self.plan.options.threshold
        return Outcome(self._model, HybridOps(self._placed, batches, embedded, timeline, threshold))

    def _checked_recording(self, recorder: Recorder, shape: _Shape) -> Recording[Outcome]:
        """It checks two steps, so that whatever a graph took for a constant has changed."""
        size, rows = shape
        tokens = np.random.default_rng(size).integers(self.vocab_size, size=(2, size * rows))
        slots = range(1, rows if RECURRENT in self.kinds else 0)

        def send(step: int) -> dict[torch.device, Batch]:
            spans = [Span(step * rows, rows, rows, [each], each, slots) for each in range(size)]
            return self._send(tokens[step].tolist(), spans, self._reach)

        expected = []
        for step in (0, 1):
            batches = send(step)
            expected.append(self._step(batches, Timeline()).logits.cpu().numpy())
        recording = recorder.record(lambda timeline: self._step(batches, timeline))
        for step, eager in enumerate(expected):
            send(step)
            error = np.linalg.norm(recording.replay().logits.cpu().numpy() - eager)
            if not error <= _REPLAY_TOLERANCE * np.linalg.norm(eager):
                raise CheckError(f"the replay of a batch of {size} differs from the eager result")
        return recording
