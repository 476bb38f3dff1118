"""The end of the server, which waits for no client and no thread beyond its timeout."""

import asyncio
import os
import threading

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktrt.server.errors import shutting_down


class ShutdownErrors:
    """Answers a request that the shutdown cancels. A stream that has begun sends its own error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if begun:
                raise
            await shutting_down()(scope, receive, send)


def exit_within(seconds: float, status: int) -> None:
    """Python waits for its threads, and a step or a tokenizer cannot be interrupted."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
