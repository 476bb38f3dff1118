"""Closes the connections of clients that neither send nor read, which uvicorn keeps for ever."""

import asyncio
import resource
import select
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
IDLE_SECONDS = 75  # Longer than clients keep theirs, so that none sends into a closing one.
STALLED_SECONDS = 60


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is meant for programs that use select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._answered_at = self._read_at = time.monotonic()
        self._unsent = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.connections) > min(MAX_CONNECTIONS, files // 2):
            self._close_longest_waiting()

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def close_if_stuck(self) -> None:
        """Call it about once a second. Closing it cancels its request."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._read_at = now
        self._unsent = unsent
        if unsent:
            stuck = now - self._read_at > STALLED_SECONDS
        elif self._answering:
            stuck = self._left_unnoticed()
        else:
            stuck = now - self._answered_at > IDLE_SECONDS
        if stuck:
            self.transport.abort()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _left_unnoticed(self) -> bool:
        """uvicorn stops reading at a pipelined request, and so misses the end of the stream."""
        if not self.flow.read_paused or self.cycle.more_body:
            return False
        hang_up = select.poll()
        hang_up.register(self.transport.get_extra_info("socket"), select.POLLRDHUP)
        return bool(hang_up.poll(0))

    def _close_longest_waiting(self) -> None:
        """Closes the oldest connection with no whole request under way, even the new one."""
        waiting = (
            each
            for each in self.connections
            if isinstance(each, Connection) and (not each._answering or each.cycle.more_body)
        )
        oldest = min(waiting, key=lambda each: each._answered_at)
        self.connections.discard(oldest)
        oldest.transport.abort()
