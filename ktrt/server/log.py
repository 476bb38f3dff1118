"""The server's log, on stderr."""

import contextlib
import logging
import os
import queue
import threading
import time

_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 0.5
_STDERR = 2


class _Writer(logging.Handler):
    """Writes on a thread of its own, so that a pipe which nobody reads cannot stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MAX_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="ktrt-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"{self._dropped} lines were dropped: stderr was not read.\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            # Stuck in sys.stderr, it would hold a lock that Python needs to exit.
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(_STDERR, data) :]
            self._lines.task_done()


def log_to_stderr(level: str) -> None:
    writer = _Writer()
    writer.setFormatter(logging.Formatter("{asctime} {levelname} {message}", "%F %T", "{"))
    logging.getLogger().addHandler(writer)
    logging.getLogger("ktrt").setLevel(level.upper())
    logging.getLogger().setLevel(max(logging.WARNING, logging.getLogger("ktrt").level))
