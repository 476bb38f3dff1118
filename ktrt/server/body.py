"""Reading a JSON request body, within limits."""

import asyncio
import json
import re
from typing import Any, NoReturn

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktformats.errors import InputError
from ktrt.chat.json_values import require_writable
from ktrt.engine.request import BusyError
from ktrt.inference.lengths import require_characters
from ktrt.server.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
MAX_PLAIN_BYTES = 8 * 2**20  # Outside base64. Parsed, these can take thirty times their size.
LARGE_BODY_BYTES = 2**20
MAX_HELD_BYTES = 2**30
MAX_NESTING = 64
MAX_OBJECTS = 200_000  # Each takes some microseconds and a kilobyte to validate.
MAX_BODY_SECONDS = 120

_TOO_DEEP = f"The request body nests deeper than the limit of {MAX_NESTING} levels."
_URL_KEYS = ("url", "image_url", "file_data")
_BASE64 = re.compile(rb'(?:;base64,|"data" ?: ?")[-\w+/=\\]{256,}')


class BodyBudget:
    """Limits the large bodies of all requests together, from arrival to the end of the reply.

    A request holds its images for that long, and the queue alone would admit 16 GiB of them.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if arrived := len(message.get("body", b"")):
                size += arrived
                self._held += arrived
                if size > LARGE_BODY_BYTES and self._held > MAX_HELD_BYTES:
                    raise BusyError("Too many large requests are under way. Try again shortly.")
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held -= size


async def read_body(request: Request) -> bytearray:
    _require_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _require_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"The request body took over {MAX_BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise InputError("The request body ended early.") from None
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    if len(body) > MAX_PLAIN_BYTES and _plain_bytes(body) > MAX_PLAIN_BYTES:
        raise _too_large(MAX_PLAIN_BYTES, "Only images may take more")
    try:
        value = json.loads(body, parse_constant=_refuse_constant)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        raise InputError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("The request body must be a JSON object.")
    _check_nesting(value)
    if len(body) > MAX_PLAIN_BYTES:  # Text can look like base64 too.
        require_characters(_text_length(value))
    try:  # Far quicker than the walk, which only a faulty body needs.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        require_writable(value, "")
    return value


def _require_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise _too_large(MAX_BODY_BYTES, "Send fewer or smaller images")


def _text_length(value: object) -> int:
    if isinstance(value, dict):
        return sum(
            len(key) + _text_length(child)
            for key, child in value.items()
            if not _is_image(value, key)
        )
    if isinstance(value, list):
        return sum(map(_text_length, value))
    return len(value) if isinstance(value, str) else 0


def _is_image(parent: dict[str, Any], key: str) -> bool:
    has_its_place = key in _URL_KEYS or (key, parent.get("type")) == ("data", "base64")
    return has_its_place and isinstance(parent[key], str) and parent[key].isascii()


def _plain_bytes(body: bytearray) -> int:
    return len(body) - sum(run.end() - run.start() for run in _BASE64.finditer(body))


def _too_large(limit: int, advice: str) -> ApiError:
    return ApiError(413, f"The request body is over the limit of {limit // 2**20} MiB. {advice}.")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _check_nesting(root: dict[str, Any]) -> None:
    level: list[Any] = [root]
    objects = 0
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if (objects := objects + sum(isinstance(each, dict) for each in level)) > MAX_OBJECTS:
            raise InputError(f"The request body has over {MAX_OBJECTS:,} objects. Shorten it.")
        if not level:
            return
    raise InputError(_TOO_DEEP)
