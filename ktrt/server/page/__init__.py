"""The chat page's files."""

from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/static/chat.css": ("chat.css", "text/css"),
    "/static/chat.js": ("chat.js", "text/javascript"),
    "/static/icon.svg": ("icon.svg", "image/svg+xml"),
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
    return {path: _route(*file) for path, file in _FILES.items()}


def _route(name: str, media_type: str) -> _Route:
    content = resources.files(__name__).joinpath(name).read_bytes()

    async def send_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return send_file
