"""Runs independent pieces of a conversion on threads, a bounded number at a time."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Spread = Callable[..., Iterator[Any]]  # A `map`, which may use threads.


class Workers:
    def __init__(self, threads: int, initializer: Callable[[], None] | None = None) -> None:
        self.threads = threads
        self._local = local = threading.local()

        def start() -> None:
            local.is_worker = True
            if initializer:
                initializer()

        self._executor = ThreadPoolExecutor(threads, initializer=start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields results in order. Unlike Executor.map, it never runs far ahead of its caller.

        A task may call it too, and idle threads then help that task.
        """
        if hasattr(self._local, "is_worker"):
            yield from self._share(work, list(items))
            return
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._executor.submit(work, item))
            if len(pending) > 2 * self.threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def run(self, work: Callable[[Item], object], items: Iterable[Item]) -> None:
        for _ in self.map(work, items):
            pass

    def _share(self, work: Callable[[Item], Result], items: list[Item]) -> list[Result]:
        """The caller does each item that no thread has begun, so it never waits for the queue."""
        results: dict[int, Result] = {}

        def do(index: int) -> None:
            results[index] = work(items[index])

        # A cancelled item stays in the queue for a while, and must not keep the task's arrays.
        held = [do]
        offers = [self._executor.submit(lambda at: held[0](at), at) for at in range(1, len(items))]
        try:
            if items:
                do(0)
            for index, offer in enumerate(offers, 1):
                if offer.cancel():
                    do(index)
        finally:
            wait(taken := [offer for offer in offers if not offer.cancel()])
            held.clear()
        for offer in taken:
            offer.result()
        return [results[index] for index in range(len(items))]


@contextlib.contextmanager
def torch_workers(threads: int) -> Iterator[Workers]:
    """Each worker's torch runs alone, so its results do not depend on how many there are."""
    import torch  # Slow to import, and a plain conversion does without.

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with Workers(threads, lambda: torch.set_num_threads(1)) as workers:
            yield workers
    finally:
        torch.set_num_threads(before)
