"""The parent's side. Each call takes an idle child, or starts one."""

import atexit
import contextlib
import os
import select
import signal
import subprocess
import sys
from typing import Any

from ktrt.cancellation import check_cancelled
from ktrt.confined.protocol import MAX_BYTES, OUT_OF_MEMORY, receive, send

_POLL_MILLISECONDS = 50
_MAX_IDLE = 4


class ConfinedError(Exception):
    """The function raised an exception with this message."""


class LimitError(ConfinedError):
    """The function was stopped."""


class _Child:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ktrt.confined"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent, which may go on.
        )

    def ask(self, request: object) -> dict[str, Any]:
        assert self.process.stdin
        assert self.process.stdout
        send(self.process.stdin, request)
        answer = select.poll()
        answer.register(self.process.stdout, select.POLLIN)
        while not answer.poll(_POLL_MILLISECONDS):
            check_cancelled()
        return receive(self.process.stdout)

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()
        self.process.wait()


_idle: list[_Child] = []
os.register_at_fork(after_in_child=_idle.clear)


def start_ahead() -> None:
    """Spares the first call the wait for a new interpreter."""
    if not _idle:
        _idle.append(_Child())


def call(name: str, *arguments: object, seconds: float) -> Any:
    """`name` is "module:function" in this package. Its arguments and its result are JSON.

    The `seconds` are of the child's own CPU time, so that a busy machine fails no request.
    """
    check_cancelled()
    child = _take()
    try:
        answer = child.ask([name, arguments, seconds])
    except (BrokenPipeError, EOFError):
        status = child.process.wait()
        child.close()
        raise LimitError(_cause_of_death(status, seconds)) from None
    except BaseException:
        child.close()
        raise
    if len(_idle) < _MAX_IDLE:
        _idle.append(child)
    else:
        child.close()
    if "error" in answer:
        raise ConfinedError(answer["error"])
    return answer["value"]


def _take() -> _Child:
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:
            child.close()
        return child
    return _Child()


def _cause_of_death(status: int, seconds: float) -> str:
    if status == -signal.SIGPROF:
        return f"it ran for more than the limit of {seconds:g} seconds"
    if status in (OUT_OF_MEMORY, -signal.SIGABRT):  # Rust aborts when it gets no memory.
        return f"it took more than the limit of {MAX_BYTES // 2**20} MiB of memory"
    return f"its process ended with the status {status}"


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
