"""The chat page's files."""

from collections.abc import Awaitable, Callable
from importlib import resources
from pathlib import PurePath

from fastapi import Response

_MEDIA_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # With none at all, a browser may hide the Origin too.
    "Cache-Control": "no-cache",
}

_Route = Callable[[], Awaitable[Response]]


def page_routes() -> dict[str, _Route]:
    routes = {"/": _route("index.html", "text/html")}
    for folder in ("", "markdown/", "vendor/"):
        for name in sorted(file.name for file in (resources.files(__name__) / folder).iterdir()):
            if media_type := _MEDIA_TYPES.get(PurePath(name).suffix):
                routes[f"/static/{folder}{name}"] = _route(folder + name, media_type)
    return routes


def _route(name: str, media_type: str) -> _Route:
    content = resources.files(__name__).joinpath(name).read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send_file
