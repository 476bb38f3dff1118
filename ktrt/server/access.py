"""Who may call the server: the API key, and the sites and names that are let in."""

import hashlib
import hmac
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Receive, Scope, Send

from ktformats.errors import InputError
from ktrt.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    own_name: str = "localhost"  # As --host gives it.
    exposed: bool = False  # Whether other machines can connect.

    def __post_init__(self) -> None:
        # An empty key is usually an unset shell variable, and must not open the server.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("--api-key must be printable ASCII with no spaces, and not empty.")
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[!-.0-~]+", origin):
                raise InputError(
                    f"--cors-origin {origin!r} is no origin. "
                    "Write it as https://chat.example.com, with no path, or as *."
                )
        for name in self.allowed_hosts:
            if not re.fullmatch(r"\*|[\w.-]+", name, re.ASCII):
                raise InputError(
                    f"--allowed-host {name!r} is no host name. "
                    "Write it as llm.example.com, with no scheme or port, or as *."
                )


OPEN = Access()


class KeyCheck:
    """Guards every path that is not listed as open, so that a new route starts out guarded."""

    def __init__(self, app: ASGIApp, api_key: str, open_paths: Collection[str]) -> None:
        self._app = app
        self._digest = _digest(api_key.encode())
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and not self._admits(scope):
            answer = ApiError(
                401,
                "The API key is missing or wrong. "
                "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        await answer(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"] in self._open_paths:
            return True
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        return any(
            hmac.compare_digest(_digest(offered), self._digest)
            for offered in (bearer, headers.get(b"x-api-key", b""))
        )


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not show the key's."""
    return hashlib.sha256(key).digest()
