"""The child. It answers calls until its parent closes the pipe, or is gone."""

import contextlib
import os
import pkgutil
import resource
import signal
import sys
from typing import Any

from ktrt.confined.protocol import MAX_BYTES, OUT_OF_MEMORY, receive, send

_MAX_ERROR_LENGTH = 2000


def _answer(name: str, arguments: list[Any], seconds: float) -> dict[str, Any]:
    function = pkgutil.resolve_name(f"ktrt.confined.{name}")
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process, even within C.
    try:
        return {"value": function(*arguments)}
    except MemoryError:
        raise
    except Exception as error:
        return {"error": str(error)[:_MAX_ERROR_LENGTH]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The inherited limit is lower still.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    pkgutil.resolve_name("ktrt.confined.templates")  # A child that is started ahead has the time.
    try:
        while True:
            send(sys.stdout.buffer, _answer(*receive(sys.stdin.buffer)))
    except MemoryError:
        os._exit(OUT_OF_MEMORY)


main()
