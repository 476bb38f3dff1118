"""Lets slow work on a worker thread find out that nobody waits for it any more."""

import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

_R = TypeVar("_R")
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """It is no Exception, so that no handler takes it for a fault in the input."""


def run_cancellable(cancelled: threading.Event, work: Callable[[], _R]) -> _R:
    context = copy_context()
    context.run(_cancelled.set, cancelled)
    return context.run(work)


def check_cancelled() -> None:
    """Call it between the steps of anything that a request can make long."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise Cancelled
