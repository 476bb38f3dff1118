"""Writes a pack's weights, leaving out those that the journal already has."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ktconvert.packing.journal import Journal
from ktconvert.packing.packer import Packer, Runner, pieces
from ktconvert.packing.settler import Settler
from ktconvert.planning.encodings import calibrated_weights, weights_by_file
from ktconvert.workers import Workers, torch_workers
from ktrt.console import notice, progress
from ktrt.ops import Weight


def pack_weights(
    packer: Packer,
    journal: Journal,
    text: Sequence[Sequence[int]],
    threads: int,
    cluster: Runner | None,
) -> None:
    """`text` is the calibration text, which may be empty."""
    with (
        Settler(packer.writer, journal, threads) as settler,
        torch_workers(threads) if text else Workers(threads) as workers,
    ):
        packer.spread = workers.map
        packing = _Packing(packer, journal, settler, workers, cluster)
        left = packing.unfinished()
        calibrated = calibrated_weights(packer.source.model, packer.writer.storages) if text else []
        if plain := left.difference(calibrated):
            packing.pack_plainly(plain)
        if left - plain:
            packing.calibrate(left - plain, text)


class _Packing:
    def __init__(
        self,
        packer: Packer,
        journal: Journal,
        settler: Settler,
        workers: Workers,
        cluster: Runner | None,
    ) -> None:
        self._packer, self._journal, self._workers = packer, journal, workers
        self._model, self._settler = packer.source.model, settler
        self._run = cluster or (lambda tasks: workers.map(lambda task: task(packer), tasks))

    def unfinished(self) -> set[Weight]:
        """The journal is believed only where the files bear it out."""
        weights, claimed = self._model.weights, self._journal.checksums
        names = [weight.name for weight in weights if weight.name in claimed]
        found = zip(names, self._workers.map(self._packer.writer.settle, names), strict=True)
        done = {name for name, checksum in found if checksum == claimed[name]}
        if done:
            notice(f"Resuming: {len(done):,} of {len(weights):,} tensors are done.")
        return {weight for weight in weights if weight.name not in done}

    def pack_plainly(self, wanted: set[Weight]) -> None:
        files = [[w for w in own if w in wanted] for own in weights_by_file(self._model).values()]
        # One stream of tasks, so that a cluster works on several layers at once.
        finished = self._run(pieces(itertools.chain(*files)))
        with progress("Packing", sum(math.prod(w.shape) for w in wanted)) as advance:
            for weights in files:
                for piece in pieces(weights):
                    next(finished)
                    advance(piece.size)
                self._settler.settle(weights)

    def calibrate(self, wanted: set[Weight], text: Sequence[Sequence[int]]) -> None:
        from ktconvert.quantize.calibration import Calibration  # Brings in torch.

        layers, mtp, scratch = self._model.layers, self._model.mtp, self._journal.scratch
        needed = [index for index, layer in enumerate(layers) if wanted & set(layer.weights)]
        drafting = [weight for weight in mtp.weights if weight in wanted] if mtp else []
        needed += [len(layers)] if drafting or self._model.head in wanted else []
        with progress("Calibrating", sum(math.prod(w.shape) for w in wanted)) as advance:
            calibration = Calibration(self._packer, text, wanted, self._workers, self._run, advance)
            hidden = calibration.walk.hidden.numpy()
            start = self._journal.restore_hidden(needed[0], hidden)
            for index, layer in list(enumerate(layers))[start : needed[-1] + 1]:
                calibration.pass_layer(layer, scratch / f"layer-{index}")
                resumable = not any(each.reuses_selection for each in layers[index + 1 : index + 2])
                self._settler.wait()  # So that only one copy of the state is held.
                self._settler.settle(
                    [weight for weight in layer.weights if weight in wanted],
                    (index + 1, self._copy(hidden)) if resumable else None,
                )
            if self._model.head in wanted:
                calibration.pass_head()
                self._settler.settle([self._model.head])
            if mtp and drafting:
                calibration.pass_mtp(mtp, scratch / "layer-mtp")
                self._settler.settle(drafting)

    def _copy(self, rows: np.ndarray) -> np.ndarray:
        copy = np.empty_like(rows)
        parts = (np.array_split(each, self._workers.threads) for each in (copy, rows))
        self._workers.run(lambda pair: np.copyto(*pair), zip(*parts, strict=True))
        return copy
