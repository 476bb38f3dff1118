"""Keeps web pages out of a server that has no key.

Any page can make its visitor's browser send a request to this machine. The browser then names the
page in Origin and Sec-Fetch-Site. A page can also point its own DNS name here and so pass for ours,
but then that name is in Host.
"""

import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ktrt.server.access import Access
from ktrt.server.errors import ApiError

# Desktop programs and editors show their own pages from these. No web page can.
APP_ORIGINS = r"(app|tauri|vscode-file|vscode-webview)://[^/]*"

_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]*?)\.?)(?::\d*)?")
# No public DNS server answers for any of these names.
_THIS_MACHINE = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")
_THIS_NETWORK = re.compile(r"[^.]+|.+\.(local|internal|home\.arpa)")


class SiteCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        names = (*access.allowed_hosts, access.own_name, socket.gethostname())
        self._names = {name.lower().removesuffix(".") for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if refusal := self._foreign_host(headers) or self._foreign_page(scope, headers):
                answer = refusal
        await answer(scope, receive, send)

    def _foreign_host(self, headers: Headers) -> ApiError | None:
        host = headers.get("host", "localhost").lower()  # Every browser sends one.
        parts = _HOST.fullmatch(host)
        name = (parts["address"] or parts["name"]) if parts else host
        if (
            _is_address(name)
            or self._names & {name, "*"}
            or _THIS_MACHINE.fullmatch(name)
            # Whoever can answer for such a name can also connect to an exposed server.
            or (self._access.exposed and _THIS_NETWORK.fullmatch(name))
        ):
            return None
        return ApiError(
            403,
            f"This server does not answer to the name {name!r}. "
            f"If that name is yours, start it with --allowed-host {name}, or with --api-key.",
            code="host_not_allowed",
        )

    def _foreign_page(self, scope: Scope, headers: Headers) -> ApiError | None:
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:
            follows_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
            if site in (None, "none", "same-origin") or follows_link:
                return None
        elif (
            site == "same-origin"  # Unlike Host, this passes through a proxy unchanged.
            # Over plain HTTP, browsers send Sec-Fetch-Site to loopback alone.
            or (site is None and origin.partition("://")[2] == headers.get("host", "localhost"))
            or {origin, "*"}.intersection(self._access.cors_origins)
            or re.fullmatch(APP_ORIGINS, origin)
        ):
            return None
        named = origin if origin and origin != "null" else "ORIGIN"
        return ApiError(
            403,
            "This request comes from a page of another site. "
            f"To let that site use the model, start the server with --cors-origin {named}.",
            code="origin_not_allowed",
        )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
