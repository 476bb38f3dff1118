"""Slow work for requests: off the event loop, and only for as long as the client waits."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Receive

from ktrt.cancellation import run_cancellable
from ktrt.engine.request import BusyError
from ktrt.server.body import LARGE_BODY_BYTES
from ktrt.server.delivery import disconnect
from ktrt.server.errors import CLIENT_LEFT, ApiError

_R = TypeVar("_R")
_SMALL_BODY_BYTES = 2**16
_MIN_CAPACITY = 512  # A burst of quick requests passes, however short the engine's queue is.


class WorkerPool:
    """Threads for one kind of work. Requests that wait for them hold no thread."""

    def __init__(self, name: str, threads: int, capacity: int) -> None:
        self._capacity = capacity
        self._pool = ThreadPoolExecutor(threads, f"ktrt-{name}")

    async def run(self, work: Callable[[], _R]) -> _R:
        """If it is cancelled, waiting work is dropped, and running work stops at its next check."""
        if not self._capacity:
            raise BusyError("Too many requests are being prepared. Try again shortly.")
        self._capacity -= 1
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self._pool.submit(run_cancellable, cancelled, work))
        finally:
            cancelled.set()
            self._capacity += 1


class WorkerPools:
    """Cheap requests never wait for costly ones, and few costly ones take memory at once."""

    def __init__(self, max_queued: int) -> None:
        capacity = max(_MIN_CAPACITY, max_queued)
        self.images = WorkerPool("images", 1, capacity)  # A small file can decode to a gigabyte.
        self.grammars = WorkerPool("grammars", 2, capacity)
        self._small = WorkerPool("small", 4, capacity)
        self._medium = WorkerPool("medium", 2, capacity)
        self._large = WorkerPool("large", 1, capacity)

    def for_body(self, size: int) -> WorkerPool:
        if size > LARGE_BODY_BYTES:
            return self._large
        return self._medium if size > _SMALL_BODY_BYTES else self._small


async def while_connected(receive: Receive, work: Coroutine[Any, Any, _R]) -> _R:
    """Cancels the work if the client leaves. Call it once the body is read."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(disconnect(receive))
    try:
        await asyncio.wait((task, watcher), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ApiError(CLIENT_LEFT, "The client has gone.")
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()
