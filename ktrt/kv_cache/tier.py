"""Moves blocks between the backends' memory and a folder, without holding up the engine."""

import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from ktrt.kv_cache.folder import Folder, Key
from ktrt.ops import CacheKind

MOST_READERS = 8
_SPILL_BYTES = 1 << 30
_STUCK_SECONDS = 30

_log = logging.getLogger(__name__)


class Store(Protocol):
    """A backend's memory. A block is one page or slot of every state of its kind.

    Any thread may export a block that no step writes to, or import one that no step uses.
    """

    def copy_block(self, kind: CacheKind, source: int, target: int) -> None: ...

    def export_block(self, kind: CacheKind, block: int) -> Iterator[bytes]: ...

    def import_block(self, kind: CacheKind, block: int, parts: Iterator[Any]) -> None:
        """Takes as many parts as it exports, each a buffer of bytes."""


@dataclass(eq=False)
class _Write:
    key: Key
    block: int | None  # While it may be copied from there.
    used: int
    replaces: bool
    parts: list[bytes] | None = None
    copying: threading.Lock = field(default_factory=threading.Lock)


class DiskTier:
    """A block waits for the writer in its pool, where it costs nothing. Only if it is evicted first
    is it copied, up to `spill_bytes` in all. `stride` blocks are read between two steps."""

    def __init__(
        self, folder: Folder, stores: Sequence[Store], stride: int, spill_bytes: int = _SPILL_BYTES
    ) -> None:
        self._folder, self._stores, self.stride = folder, stores, stride
        self._spill_room = spill_bytes
        self._queue: OrderedDict[tuple[CacheKind, bytes], _Write] = OrderedDict()
        self._changed = threading.Condition()
        self._unreadable: set[Key] = set()
        self._warned: set[str] = set()
        self._open = True
        # The engine's thread starts the readers, and they would inherit its one CPU.
        cpus = os.sched_getaffinity(0)
        self._readers = ThreadPoolExecutor(
            min(MOST_READERS, len(cpus)), "ktrt-restore", os.sched_setaffinity, (0, cpus)
        )
        self._writer = threading.Thread(target=self._write_all, name="ktrt-save", daemon=True)
        self._writer.start()

    def __contains__(self, key: Key) -> bool:
        return bool(self._spilled(key)) or (key not in self._unreadable and key in self._folder)

    def touch(self, key: Key, used: int) -> None:
        self.save(key, None, used, replaces=False)

    def save(self, key: Key, block: int | None, used: int, replaces: bool) -> None:
        """The block must not change before `release`. Unless it `replaces` the file, one that
        exists is only marked as used."""
        with self._changed:
            write = _Write(key, block, used, replaces or key in self._unreadable)
            write = self._queue.setdefault((key.kind, key.prefix), write)
            write.used = max(write.used, used)
            self._changed.notify_all()

    def release(self, kind: CacheKind, prefix: bytes) -> None:
        """The block is about to be overwritten. This never waits for the disk's writes."""
        if not (write := self._queue.get((kind, prefix))):
            return
        with write.copying:
            if self._spill_room > 0 and (write.replaces or write.key not in self._folder):
                self._copy(write)
            write.block = None
        if not write.parts:
            self._forget(write)

    def load(self, blocks: Sequence[tuple[Key, int]]) -> list[bool]:
        """Fills the blocks. Tells which were sound; the others are no longer offered."""
        sound = list(self._readers.map(self._load, *zip(*blocks, strict=True)))
        self._unreadable |= {key for (key, _), ok in zip(blocks, sound, strict=True) if not ok}
        return sound

    def flush(self, seconds: float) -> bool:
        """Waits for the pending writes. Returns whether they are done."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, seconds)

    def close(self) -> None:
        """Waits for the pending writes for as long as they advance."""
        with self._changed:
            self._open = False
            self._changed.notify_all()
        while self._writer.is_alive():
            before = len(self._queue)
            self._writer.join(_STUCK_SECONDS)
            if len(self._queue) == before:
                break
        self._readers.shutdown(wait=False)

    def _spilled(self, key: Key) -> list[bytes] | None:
        write = self._queue.get((key.kind, key.prefix))
        return write.parts if write else None

    def _load(self, key: Key, block: int) -> bool:
        if not (parts := self._spilled(key) or self._folder.read(key)):
            self._warn("A file of the prompt cache is damaged or gone. Its tokens are computed.")
            return False
        remaining = iter(parts)
        for store in self._stores:
            store.import_block(key.kind, block, remaining)
        return True

    def _copy(self, write: _Write) -> None:
        if write.block is not None:
            kind, block, write.block = write.key.kind, write.block, None
            write.parts = [part for each in self._stores for part in each.export_block(kind, block)]
            with self._changed:
                self._spill_room -= sum(map(len, write.parts))

    def _forget(self, write: _Write) -> None:
        with write.copying, self._changed:
            if self._queue.get(name := (write.key.kind, write.key.prefix)) is write:
                del self._queue[name]
            self._spill_room += sum(map(len, write.parts or ()))
            write.block = write.parts = None
            self._changed.notify_all()

    def _write_all(self) -> None:
        try:
            self._folder.tidy()
        except Exception as error:
            self._warn_of(error)
        while write := self._next_write():
            try:
                self._write(write)
            except Exception as error:
                self._warn_of(error)
            self._forget(write)

    def _next_write(self) -> _Write | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or not self._open)
            return next(iter(self._queue.values()), None)

    def _write(self, write: _Write) -> None:
        if not write.replaces and self._folder.touch(write.key, write.used):
            return
        with write.copying:
            self._copy(write)
        if not write.parts:
            return
        if self._folder.write(write.key, write.parts, write.used):
            self._unreadable.discard(write.key)
        else:
            self._warn(
                "A prompt does not fit the prompt cache. "
                "Raise --prompt-cache-size, or free some of its disk."
            )

    def _warn_of(self, error: Exception) -> None:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        self._warn(f"{self._folder.path} cannot be written, so prompts are not saved: {cause}.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)
