"""Opening the port and running the application on it."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import replace

import uvicorn

from ktformats.errors import CheckError, InputError
from ktrt.console import notice
from ktrt.inference import Model
from ktrt.server.access import OPEN, Access
from ktrt.server.app import create_app
from ktrt.server.connections import IDLE_SECONDS, Connection, allow_many_connections
from ktrt.server.shutdown import exit_within

SHUTDOWN_SECONDS = 20  # Kubernetes waits 30 before it kills, and systemd 90.
_FAILED_DRAIN_SECONDS = 5
_CANCEL_SECONDS = 1  # For the errors of the replies that are cut short.
_EXIT_SECONDS = 2

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, model: Model, shutdown_timeout: float) -> None:
        super().__init__(config)
        self._engine = model._pipeline.engine
        self._shutdown_timeout = shutdown_timeout

    async def on_tick(self, counter: int) -> bool:
        if self._engine.failure:
            # Every reply has its error by now, and a stalled client must not delay a restart.
            self._shutdown_timeout = min(self._shutdown_timeout, _FAILED_DRAIN_SECONDS)
            return True
        if counter % 10 == 0:
            for connection in self._connections():
                connection.close_if_stuck()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own timeout would drop the replies without a word to their clients."""
        drained = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + self._shutdown_timeout
        while not (drained.done() or self.force_exit or time.monotonic() > deadline):
            await asyncio.wait([drained], timeout=0.1)
        if requests := list(self.server_state.tasks):
            if not self.force_exit:
                _log.warning(
                    "The shutdown timeout has passed. Requests cut short: %d.", len(requests)
                )
            for request in requests:
                request.cancel()
            await asyncio.wait(requests, timeout=_CANCEL_SECONDS)
        for connection in self._connections():
            connection.transport.abort()
        await drained

    def _connections(self) -> list[Connection]:
        return [each for each in self.server_state.connections if isinstance(each, Connection)]


@contextlib.contextmanager
def _stopped_by_signals(server: uvicorn.Server) -> Iterator[None]:
    """uvicorn hears signals only after the ready line, and raises them again after draining."""

    def stop(*_: object) -> None:
        server.should_exit = True

    with contextlib.ExitStack() as restore:
        for number in signal.SIGINT, signal.SIGTERM:
            restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def serve(
    model: Model,
    host: str,
    port: int,
    access: Access = OPEN,
    shutdown_timeout: float = SHUTDOWN_SECONDS,
) -> None:
    """Serve until SIGINT or SIGTERM, then finish the replies under way. Port 0 picks a free one.

    Raises CheckError if the engine dies. Call it on the main thread, as the process's last work:
    the process is ended soon afterwards.
    """
    engine = model._pipeline.engine

    async def run() -> None:
        await server.serve([listener])
        deadline = time.monotonic() + shutdown_timeout
        while not (engine.flush(0.1) or server.force_exit or time.monotonic() > deadline):
            await asyncio.sleep(0)
        # The loop waits for threads too.
        exit_within(_EXIT_SECONDS, int(bool(engine.failure or engine.damage)))

    allow_many_connections()
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        exposed = not ipaddress.ip_address(address).is_loopback
        access = replace(access, own_name=host, exposed=exposed)
        server = create_server(model, access, shutdown_timeout)
        with _stopped_by_signals(server):
            notice(announcement(model.name, address, port, access))
            asyncio.run(run())
    if cause := engine.failure or engine.damage:
        raise CheckError(cause)


def create_server(
    model: Model, access: Access = OPEN, shutdown_timeout: float = SHUTDOWN_SECONDS
) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(model, access),
        http=Connection,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=IDLE_SECONDS,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
    return _Server(config, model, shutdown_timeout)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn would log a reply that is cut short as a crash. Its own line has the cause."""
    cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not cancelled and "without completing response" not in str(record.msg)


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"There is no port {port}. Give --port a number from 0 to 65535.", "port")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # IPv4 first, so that "localhost" answers at 127.0.0.1.
        family, kind, protocol, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        with contextlib.ExitStack() as on_error:
            # asyncio turns off Nagle's delay only on sockets that name their protocol.
            listener = on_error.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            on_error.pop_all()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise InputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.",
                "port",
            ) from error
        raise InputError(
            f"Cannot listen on {host!r}: {error}. "
            "Give --host an address of this machine, such as 127.0.0.1.",
            "host",
        ) from error
    return listener


def announcement(model_name: str, address: str, port: int, access: Access = OPEN) -> str:
    """The ready line, after a warning if other machines can connect with no key."""
    authority = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    ready = f"Serving {model_name} at http://{authority}/v1"
    if access.api_key or ipaddress.ip_address(address).is_loopback:
        return ready
    return (
        f"Warning: {address} is not a loopback address, and the server has no API key. "
        f"Anyone who can reach port {port} can use the model. Set --api-key.\n{ready}"
    )
