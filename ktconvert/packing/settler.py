"""Makes finished work durable while the next is being done."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from ktconvert.packing.journal import Journal
from ktconvert.workers import Workers
from ktformats.writer import PackWriter
from ktrt.ops import Weight

# A checksum cannot be split, and a layer has three large tensors.
_MOST_THREADS = 4


class Settler:
    """Syncs tensors, takes their checksums and records them, one layer at a time.

    Its threads are its own, since they mostly wait for the disk.
    """

    def __init__(self, writer: PackWriter, journal: Journal, threads: int) -> None:
        self._writer, self._journal, self._threads = writer, journal, min(threads, _MOST_THREADS)
        self._executor = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type | None, *rest: object) -> None:
        self._executor.shutdown()  # After a failure too, so that a finished layer is kept.
        if failure is None:
            self.wait()

    def wait(self) -> None:
        """Raises whatever the latest `settle` met."""
        if self._pending:
            self._pending.result()

    def settle(
        self, weights: Sequence[Weight], state: tuple[int, np.ndarray] | None = None
    ) -> None:
        """`state` is a layer and the hidden state before it, which must not change until `wait`."""
        self.wait()
        self._pending = self._executor.submit(self._settle, [w.name for w in weights], state)

    def _settle(self, names: list[str], state: tuple[int, np.ndarray] | None) -> None:
        with Workers(self._threads) as workers:
            checksums = dict(zip(names, workers.map(self._writer.settle, names), strict=True))
        self._journal.record(checksums)
        if state:
            self._journal.save_hidden(*state)
