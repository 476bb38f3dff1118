"""Runs batches through a model that was recorded once."""

from collections.abc import Callable, Sequence

import numpy as np

from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.faults import faults_by_span
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import PAGE_TOKENS, NativeOps, Rows
from ktrt.ops import ALL_FEATURES, FINAL_NORM, Span, Watch


class NativeRunner:
    page_tokens = PAGE_TOKENS

    def __init__(
        self,
        device: Device,
        pack: Pack,
        forward: Callable[[NativeOps, Watch[Rows]], Rows],
        batch_tokens: int,
        pages: int,
        kv_dtype: str = "f16",
        slots: int = 1,
    ) -> None:
        self.device = device
        self.batch_tokens = batch_tokens
        self.pages, self.slots = pages, slots
        self.sample = device.machine.sample
        self._ops = NativeOps(device, pack, batch_tokens, pages, kv_dtype, slots)
        self._places: list[str] = []
        self._kept: dict[str, Rows] = {}
        # For each token, and for each output: the number of its first place that was not finite.
        self._faults = [_native.Tensor(batch_tokens, 1, only) for only in (False, True)]
        self._fault_rows = [tensor.array()[:, 0] for tensor in self._faults]
        self._logits = forward(self._ops, self._watch).array()
        self.recurrent = bool(self._ops.slot_states)
        self.vocab_size = self._logits.shape[1]

    def enter_thread(self) -> None:
        self.device.pin_calling_thread()

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> np.ndarray:
        """Logits [outputs, vocabulary], valid until the next run."""
        self._spans = spans
        self._counts = len(tokens), sum(span.outputs for span in spans)
        for rows, count in zip(self._fault_rows, self._counts, strict=True):
            rows[:count] = 0
        self._ops.run(tokens, spans)
        return self._logits[: self._counts[1]]

    def features(self) -> np.ndarray:
        return self._kept[FINAL_NORM].array()[: self._counts[1]]

    def all_features(self) -> np.ndarray:
        return self._kept[ALL_FEATURES].array()[: self._counts[0]]

    def faults(self) -> dict[int, str]:
        tokens, outputs = (rows[:n] for rows, n in zip(self._fault_rows, self._counts, strict=True))
        if not (tokens.any() or outputs.any()):
            return {}
        return faults_by_span(self._spans, tokens, outputs, self._places)

    def copy_slot(self, source: int, target: int) -> None:
        for states in self._ops.slot_states:
            states.copy(source, target)

    def take_profile(self, keep_timing: bool) -> dict[str, float]:
        """Seconds in each stage since the last call."""
        return self._ops.program.take_profile(keep_timing)

    def _watch(self, place: str, rows: Rows) -> None:
        self._places.append(place)
        self._ops.program.watch(
            rows.tensor, place, len(self._places), self._faults[rows.outputs_only]
        )
        if place in (FINAL_NORM, ALL_FEATURES):
            self._kept[place] = rows
