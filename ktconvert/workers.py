"""Runs independent pieces of a conversion on threads, a bounded number at a time."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    def __init__(self, threads: int, initializer: Callable[[], None] | None = None) -> None:
        self.threads = threads
        self._executor = ThreadPoolExecutor(threads, initializer=initializer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields results in order. Unlike Executor.map, it never runs far ahead of its caller."""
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
