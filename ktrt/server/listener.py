"""Opening the port and running the application on it."""

import contextlib
import errno
import ipaddress
import socket
import sys

import uvicorn

from ktformats.errors import InputError
from ktrt.api import Model
from ktrt.server.app import create_app


def serve(model: Model, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM, then finish the replies under way. Port 0 picks a free one."""
    with listen(host, port) as listener:
        server = create_server(model)
        address, port = listener.getsockname()[:2]
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it again once it has drained.
            print(announcement(model.name, address, port), file=sys.stderr, flush=True)
            server.run([listener])


def create_server(model: Model) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(model), log_level="warning", access_log=False, lifespan="off", ws="none"
    )
    return uvicorn.Server(config)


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


def announcement(model_name: str, address: str, port: int) -> str:
    """The ready line, after a warning if other machines can connect."""
    authority = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    ready = f"Serving {model_name} at http://{authority}/v1"
    if ipaddress.ip_address(address).is_loopback:
        return ready
    return (
        f"Warning: {address} is not a loopback address, and the server has no authentication. "
        f"Anyone who can reach port {port} can use the model.\n{ready}"
    )
