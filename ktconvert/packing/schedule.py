"""Writes a pack's weights, leaving out those that the journal already has."""

import itertools
import math
from collections.abc import Sequence

from ktconvert.packing.journal import Journal
from ktconvert.packing.packer import Packer, Runner, pieces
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
    with torch_workers(threads) if text else Workers(threads) as workers:
        packing = _Packing(packer, journal, workers, cluster)
        left = packing.unfinished()
        calibrated = calibrated_weights(packer.source.model, packer.writer.storages) if text else []
        if plain := left.difference(calibrated):
            packing.pack_plainly(plain)
        if left - plain:
            packing.calibrate(left - plain, text)


class _Packing:
    def __init__(
        self, packer: Packer, journal: Journal, workers: Workers, cluster: Runner | None
    ) -> None:
        self._packer, self._journal, self._workers = packer, journal, workers
        self._model = packer.source.model
        self._run = cluster or (lambda tasks: workers.map(lambda task: task(packer), tasks))

    def unfinished(self) -> set[Weight]:
        """The journal is believed only where the files bear it out."""
        weights, claimed = self._model.weights, self._journal.checksums
        found = self._checksums([weight for weight in weights if weight.name in claimed])
        done = {name for name, checksum in found.items() if checksum == claimed[name]}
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
                self._journal.record(self._checksums(weights))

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
                self._journal.record(self._checksums([w for w in layer.weights if w in wanted]))
                if not any(later.reuses_selection for later in layers[index + 1 : index + 2]):
                    self._journal.save_hidden(index + 1, hidden)
            if self._model.head in wanted:
                calibration.pass_head()
                self._journal.record(self._checksums([self._model.head]))
            if mtp and drafting:
                calibration.pass_mtp(mtp, scratch / "layer-mtp")
                self._journal.record(self._checksums(drafting))

    def _checksums(self, weights: Sequence[Weight]) -> dict[str, str]:
        names = [weight.name for weight in weights]
        return dict(zip(names, self._workers.map(self._packer.writer.settle, names), strict=True))
