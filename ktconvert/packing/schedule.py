"""Writes a pack's weights, leaving out those that the journal already has."""

import itertools
import math
from collections.abc import Callable, Sequence

from ktconvert.packing.journal import Journal
from ktconvert.packing.packer import Packer, Runner, Task, pieces
from ktconvert.planning.encodings import calibrated_weights, weights_by_file
from ktconvert.workers import Workers, torch_workers
from ktrt.console import notice, progress
from ktrt.ops import Weight


def pack_weights(
    packer: Packer,
    journal: Journal,
    calibration: Sequence[Sequence[int]],
    threads: int,
    cluster: Runner | None,
) -> None:
    with torch_workers(threads) if calibration else Workers(threads) as workers:
        _Packing(packer, journal, workers, cluster).run(calibration)


class _Packing:
    def __init__(
        self, packer: Packer, journal: Journal, workers: Workers, cluster: Runner | None
    ) -> None:
        self._packer, self._journal, self._workers = packer, journal, workers
        self._model = packer.source.model
        self._run = cluster or (lambda tasks: workers.map(self._do, tasks))

    def run(self, calibration: Sequence[Sequence[int]]) -> None:
        left = self._unfinished()
        later = set(calibrated_weights(self._model, self._packer.writer.files))
        later = later & left if calibration else set()
        for label, wanted, step in (
            ("Packing", left - later, self._pack_plainly),
            ("Calibrating", later, lambda *given: self._calibrate(calibration, *given)),
        ):
            if wanted:
                with progress(label, sum(math.prod(w.shape) for w in wanted)) as advance:
                    step(wanted, advance)

    def _do(self, task: Task) -> Task:
        task(self._packer)
        return task

    def _checksums(self, weights: Sequence[Weight]) -> dict[str, str]:
        names = [weight.name for weight in weights]
        return dict(zip(names, self._workers.map(self._packer.writer.settle, names), strict=True))

    def _unfinished(self) -> set[Weight]:
        """The journal is believed only where the files bear it out."""
        weights, claimed = self._model.weights, self._journal.checksums
        found = self._checksums([weight for weight in weights if weight.name in claimed])
        done = {name for name, checksum in found.items() if checksum == claimed[name]}
        if done:
            notice(f"Resuming: {len(done):,} of {len(weights):,} tensors are done.")
        return {weight for weight in weights if weight.name not in done}

    def _pack_plainly(self, wanted: set[Weight], advance: Callable[[int], None]) -> None:
        files = [[w for w in own if w in wanted] for own in weights_by_file(self._model).values()]
        # One stream of tasks, so that a cluster works on several layers at once.
        finished = self._run(pieces(itertools.chain(*files)))
        for weights in files:
            for _ in pieces(weights):
                advance(next(finished).size)
            self._journal.record(self._checksums(weights))

    def _calibrate(
        self, text: Sequence[Sequence[int]], wanted: set[Weight], advance: Callable[[int], None]
    ) -> None:
        from ktconvert.quantize.calibration import Calibration  # Brings in torch.

        calibration = Calibration(self._packer, text, wanted, self._workers, self._run, advance)
        layers, scratch = self._model.layers, self._journal.scratch
        hidden = calibration.walk.hidden.numpy()
        needed = [index for index, layer in enumerate(layers) if wanted & set(layer.weights)]
        mtp = self._model.mtp
        drafting = [weight for weight in mtp.weights if weight in wanted] if mtp else []
        needed += [len(layers)] if drafting or self._model.head in wanted else []
        start = self._journal.restore_hidden(needed[0], hidden)
        for index, layer in list(enumerate(layers))[start : needed[-1] + 1]:
            calibration.pass_layer(layer, scratch / f"layer-{index}")
            self._journal.record(self._checksums([w for w in layer.weights if w in wanted]))
            if not any(later.reuses_selection for later in layers[index + 1 : index + 2]):
                self._journal.save_hidden(index + 1, hidden)
        calibration.pass_head()
        self._journal.record(self._checksums([w for w in [self._model.head] if w in wanted]))
        if mtp and drafting:
            calibration.pass_mtp(mtp, scratch / "layer-mtp")
            self._journal.record(self._checksums(drafting))
