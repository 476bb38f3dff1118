"""What the operator learns of each request: its figures and faults, and never its text."""

import itertools
import logging
import time
from collections.abc import Iterable
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktrt.console import duration_text
from ktrt.server.errors import CAUSE, CLIENT_LEFT
from ktrt.server.metrics import Metrics
from ktrt.server.reply import Reply

IGNORED_HEADER = "x-ktrt-ignored-fields"
PROGRESS_SECONDS = 5

_RECORD = "ktrt.record"
_MAX_NAME_LENGTH = 64
_MAX_IGNORED_BYTES = 2000  # nginx allows 4 KB for all of a reply's headers.
_MAX_REMEMBERED = 1000
_MAX_QUOTED_LENGTH = 400
_POLLED = ("/health", "/metrics")

_log = logging.getLogger(__name__)


class RequestLog:
    """The figures of one request, which its route fills in."""

    def __init__(self, number: int, scope: Scope) -> None:
        self.number = number
        self.title = f"#{number} {scope['method']} {quote(scope['path'])[:_MAX_QUOTED_LENGTH]}"
        self.arrived = self._logged_at = time.perf_counter()
        self.ignored: list[str] = []
        self.reply: Reply | None = None
        self.embedded_tokens = 0
        self._logged: int | None = None

    @staticmethod
    def of(scope: Scope) -> "RequestLog":
        return scope[_RECORD]

    def ignore(self, fields: Iterable[str]) -> None:
        """Clients choose the names, so they are cut and quoted."""
        names: dict[str, None] = {}
        size = 0
        for field in fields:
            if (name := quote(field[:_MAX_NAME_LENGTH]) or '""') not in names:
                size += len(name) + 2
                names["..." if size > _MAX_IGNORED_BYTES else name] = None
                if size > _MAX_IGNORED_BYTES:
                    break
        self.ignored = list(names)

    def log_progress(self) -> None:
        """Logs how far a long prefill has come, now and then."""
        now = time.perf_counter()
        if self.reply is None or now - self._logged_at < PROGRESS_SECONDS:
            return
        timings = self.reply.timings()
        done = timings.cached + timings.computed
        if done in (self._logged, timings.prompt):
            return
        self._logged, self._logged_at = done, now
        state = "waiting for its first step"
        if rate := timings.prefill_rate:
            left = duration_text((timings.prompt - done) / rate)
            state = f"{timings.cached} cached, {rate:.1f} tok/s, {left} left"
        share = f"{done}/{timings.prompt} tokens ({done * 100 // timings.prompt}%)"
        _log.info("%s prefill progress: %s, %s", self.title, share, state)

    def figures(self) -> list[str]:
        if self.reply is None:
            return [f"prompt={self.embedded_tokens}"] if self.embedded_tokens else []
        timings = self.reply.timings()
        endings = {each.finish_reason or "unfinished" for each in self.reply.generations}
        return [
            f"prompt={timings.prompt} cached={timings.cached} new={timings.new}",
            f"prefill={timings.prefill_rate:.1f} tok/s decode={timings.decode_rate:.1f} tok/s",
            f"waited={(timings.started or time.perf_counter()) - self.arrived:.2f}s",
            f"finish={','.join(sorted(endings))}",
        ]


class RequestLogger:
    """Gives each request a record, and at its end a line in the log and a part in the metrics."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._numbers = itertools.count(1)
        self._known: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope[_RECORD] = record = RequestLog(next(self._numbers), scope)
        status = CLIENT_LEFT

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if record.ignored:
                    MutableHeaders(scope=message)[IGNORED_HEADER] = ", ".join(record.ignored)
                    self._log_ignored(record)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            status = 500
            raise
        finally:
            self._finish(scope, record, status)

    def _log_ignored(self, record: RequestLog) -> None:
        new = [name for name in record.ignored if name not in self._known]
        if new and len(self._known) < _MAX_REMEMBERED:
            self._known.update(new)
            _log.warning(
                "%s has unknown or unsupported fields, now ignored: %s",
                record.title,
                ", ".join(new),
            )

    def _finish(self, scope: Scope, record: RequestLog, status: int) -> None:
        seconds = time.perf_counter() - record.arrived
        route = getattr(scope.get("route"), "path", "other")
        timings = record.reply.timings() if record.reply else None
        self._metrics.count(route, status, seconds, timings)
        words = [record.title, f"status={status} time={seconds:.2f}s", *record.figures()]
        if client := scope.get("client"):
            words.append(f"client={quote(client[0], ':')[:_MAX_NAME_LENGTH]}")
        level = logging.DEBUG if route in _POLLED else logging.INFO
        if status == 500 or CAUSE in scope:
            fault, cause = scope.get(CAUSE, (500, "Internal error."))
            words.append(f"cause={cause[:_MAX_QUOTED_LENGTH]!r}")
            level = logging.ERROR if fault >= 500 else logging.WARNING
        _log.log(level, "%s", " ".join(words))
