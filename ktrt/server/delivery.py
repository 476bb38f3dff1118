"""Carrying a generation from the engine's thread to the client, for as long as it listens."""

import asyncio
import contextlib
import logging
from collections import deque

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ktformats.errors import CheckError
from ktrt.api import Generation
from ktrt.engine.request import Event, Failure
from ktrt.server.errors import ApiError
from ktrt.server.replies import Reply

_log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.04
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the stream back.
)


class Inbox:
    """One request's events, put from any thread and taken on the loop that made the inbox.

    Each turn of the loop takes a core and its cache from the kernels, so tokens that come quickly
    are taken together. The first and the last never wait.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._woken = asyncio.Event()
        self._gathering = False
        self._hung_up = False

    def put(self, event: Event) -> None:
        self._events.append(event)
        if not self._gathering or isinstance(event, Failure) or event.finish:
            with contextlib.suppress(RuntimeError):  # The loop closes before the engine does.
                self._loop.call_soon_threadsafe(self._woken.set)

    def hang_up(self) -> None:
        self._hung_up = True
        self._woken.set()

    async def take(self) -> list[Event]:
        """At least one."""
        if self._gathering:
            timer = self._loop.call_later(_GATHER_SECONDS, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        self._gathering = False
        self._woken.clear()
        while not self._events and not self._hung_up:
            await self._woken.wait()
            self._woken.clear()
        if self._hung_up:
            raise ClientDisconnect
        self._gathering = True
        return [self._events.popleft() for _ in range(len(self._events))]


class GenerationResponse(Response):
    """Sends a submitted generation, whole or as a stream, and cancels it however that ends.

    Starlette's own responses notice a disconnect only while streaming, and under newer ASGI
    versions only at the next write, which may be a long prefill away.
    """

    def __init__(self, generation: Generation, inbox: Inbox, reply: Reply, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._inbox = inbox
        self._reply = reply
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            with contextlib.suppress(ClientDisconnect):
                if self._stream:
                    await self._send_stream(send)
                else:
                    response = await self._whole_response()
                    await response(scope, receive, send)
        finally:
            self._generation.request.cancel()
            watcher.cancel()

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._inbox.hang_up()

    def _read(self, events: list[Event], pieces: list[str]) -> None:
        """Adds to `pieces`, which keeps what came before a failure."""
        try:
            for event in events:
                if self._generation.finish_reason is None and (
                    text := self._generation.read(event)
                ):
                    pieces.append(text)
        except CheckError as error:
            _log.error("A request failed: %s", error)
            raise ApiError(500, str(error)) from error

    async def _whole_response(self) -> Response:
        pieces: list[str] = []
        try:
            while self._generation.finish_reason is None:
                self._read(await self._inbox.take(), pieces)
        except ApiError as error:
            return error.response()
        return JSONResponse(self._reply.whole("".join(pieces), self._generation))

    async def _send_stream(self, send: Send) -> None:
        async def write(events: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._reply.opening())
        try:
            while self._generation.finish_reason is None:
                pieces: list[str] = []
                try:
                    self._read(await self._inbox.take(), pieces)
                finally:
                    if pieces:
                        await write("".join(map(self._reply.piece, pieces)))
        except ApiError as error:
            await write(self._reply.failure(error), more=False)
        else:
            await write(self._reply.closing(self._generation), more=False)
