"""Carrying generations from the engine's thread to the client, for as long as it listens."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ktformats.errors import CheckError
from ktrt.chat import Part
from ktrt.engine.request import Event, Failure
from ktrt.server.errors import ApiError, as_api_error, shutting_down
from ktrt.server.reply import Reply, to_json
from ktrt.server.request_log import RequestLog

_log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.04
# A long prefill is silent for minutes, and clients and proxies drop a silent connection.
HEARTBEAT_SECONDS = 15
# A reply that is no stream keeps its status open this long. nginx drops it after 60.
WHOLE_REPLY_SECONDS = 45
TICK_SECONDS = 1
MAX_REPLY_LOGPROBS = 2**22  # Each takes a few hundred bytes until the reply is sent.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the stream back.
)
_JSON_HEADERS = ((b"content-type", b"application/json"), (b"x-accel-buffering", b"no"))

_Events = list[tuple[int, Event]]


async def disconnect(receive: Receive) -> None:
    """Returns when the client has gone. Call it once the body is read."""
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")


class EventQueue:
    """Holds one request's events, put from any thread and taken on the loop that made it.

    Each turn of the loop takes a core and its cache from the kernels, so tokens that come quickly
    are taken together. The first and the last never wait.
    """

    def __init__(self, on_first_event: Callable[[float], None]) -> None:
        """`on_first_event` is told the seconds that it took."""
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, Event]] = deque()
        self._woken = asyncio.Event()
        self._gathering = False
        self._hung_up = False
        self._on_first_event = on_first_event
        self._waiting_since: float | None = time.monotonic()

    def put(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        if not self._gathering or isinstance(event, Failure) or event.finish:
            with contextlib.suppress(RuntimeError):  # The loop closes before the engine does.
                self._loop.call_soon_threadsafe(self._woken.set)

    def hang_up(self) -> None:
        self._hung_up = True
        self._woken.set()

    async def take(self) -> _Events:
        """Takes at least one event, unless a tick passes first."""
        if self._gathering:
            await self._sleep(_GATHER_SECONDS)
        self._gathering = False
        self._woken.clear()
        deadline = self._loop.time() + TICK_SECONDS
        while not self._events and not self._hung_up and self._loop.time() < deadline:
            await self._sleep(deadline - self._loop.time())
            self._woken.clear()
        if self._hung_up:
            raise ClientDisconnect
        if not self._events:
            return []
        if self._waiting_since is not None:
            self._on_first_event(time.monotonic() - self._waiting_since)
            self._waiting_since = None
        self._gathering = True
        return [self._events.popleft() for _ in range(len(self._events))]

    async def _sleep(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._woken.set)
        await self._woken.wait()
        timer.cancel()


class GenerationResponse(Response):
    """Sends submitted generations, whole or as a stream, and cancels them however that ends.

    Starlette's own responses notice a disconnect only while streaming, and under newer ASGI
    versions only at the next write, which may be a long prefill away.
    """

    def __init__(self, queue: EventQueue, reply: Reply, stream: bool) -> None:
        super().__init__()
        self._queue = queue
        self._reply = reply
        self._stream = stream
        self._unfinished = len(reply.generations)
        # Logprobs can run to megabytes, which other streams should not wait for.
        top = reply.generations[0].request.logprobs
        self._bulky = top is not None
        self._logprobs_of_a_token = 0 if top is None else top + 1
        self._logprobs = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            with contextlib.suppress(ClientDisconnect):
                if self._stream:
                    await self._send_stream(scope, send)
                else:
                    await self._send_whole(scope, receive, send)
        finally:
            self._reply.cancel()
            watcher.cancel()

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        await disconnect(receive)
        self._reply.cancel()
        self._queue.hang_up()

    def _read(self, events: _Events, on_step: Callable[[int, list[Part]], None]) -> None:
        self._logprobs += len(events) * self._logprobs_of_a_token
        if self._logprobs > MAX_REPLY_LOGPROBS:
            raise ApiError(
                400,
                f"The reply has grown past the limit of {MAX_REPLY_LOGPROBS:,} logprobs. "
                "Ask for fewer choices, tokens or logprobs.",
                "logprobs",
            )
        for index, event in events:
            generation = self._reply.generations[index]
            if generation.finish_reason is None:
                on_step(index, generation.read(event))
                self._unfinished -= generation.finish_reason is not None

    async def _take(self, scope: Scope) -> _Events:
        if not (events := await self._queue.take()):
            RequestLog.of(scope).log_progress()
        return events

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A slow one begins early, with the white space that JSON allows before a value."""
        begun, due = False, time.monotonic() + WHOLE_REPLY_SECONDS

        def build() -> Response:
            return json_response(self._reply.whole())

        failed = True
        try:
            while self._unfinished:
                if time.monotonic() >= due:
                    if not begun:
                        await send(_start(_JSON_HEADERS))
                    begun, due = True, time.monotonic() + HEARTBEAT_SECONDS
                    await send(_body(b"\n"))
                self._read(await self._take(scope), self._reply.collect)
            response = await asyncio.to_thread(build) if self._bulky else build()
            failed = False
        except (ApiError, CheckError) as error:
            response = as_api_error(error).response(scope)
        except asyncio.CancelledError:  # Only the shutdown cancels a request's task.
            response = shutting_down().response(scope)
        self._reply.cancel()
        if begun:  # A failure leaves the body open, so that no client takes it for an answer.
            await send(_body(bytes(response.body), more=failed))
        else:
            await response(scope, receive, send)

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        reply, unsent, sent_at, computed = self._reply, [], time.monotonic(), -1

        def enqueue(index: int, parts: list[Part]) -> None:
            unsent.append(reply.step(index, parts))

        def has_progress() -> bool:
            nonlocal computed
            before, computed = computed, reply.timings().computed
            return computed != before

        def fail(error: ApiError) -> None:
            self._reply.cancel()
            error.note(scope)
            unsent.append(reply.failure(error))

        await send(_start(_STREAM_HEADERS))
        try:
            unsent.append(reply.opening())
            while self._unfinished:
                if body := "".join(unsent):
                    unsent.clear()
                    await send(_body(body.encode()))
                    sent_at = time.monotonic()
                events = await self._take(scope)
                # Tokens may come for minutes with nothing to send, as while a call is held back.
                is_due = time.monotonic() - sent_at >= HEARTBEAT_SECONDS
                if (reply.reports_progress and has_progress()) or is_due:
                    unsent.append(reply.heartbeat())
                if self._bulky and events:
                    await asyncio.to_thread(self._read, events, enqueue)
                else:
                    self._read(events, enqueue)
            unsent.append(reply.closing())
        except ClientDisconnect:
            raise
        except asyncio.CancelledError:
            fail(shutting_down())
        except Exception as error:  # The status is sent, so only an event can say so.
            if not isinstance(error, ApiError | CheckError):  # The engine logs its own.
                _log.exception("A reply failed")
            fail(as_api_error(error))
        await send(_body("".join(unsent).encode(), more=False))


def _start(headers: Sequence[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": 200, "headers": list(headers)}


def _body(data: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
