"""Finds the route whatever the client's base URL: with `/v1`, without it, or with a last slash."""

import re
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

_BASE = re.compile(r"(?:/+v1(?=/|$))*/*")


class AnyBaseUrl:
    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        self._app = app
        self._paths = {_rest(path): path for path in paths if path != "/"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            rest = _rest(scope["path"])
            is_model = rest.startswith("models/")
            scope["path"] = f"/v1/{rest}" if is_model else self._paths.get(rest, scope["path"])
        await self._app(scope, receive, send)


def _rest(path: str) -> str:
    return _BASE.sub("", path, count=1).rstrip("/")
