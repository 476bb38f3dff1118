"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from ktformats.errors import CheckError, InputError


class ApiError(Exception):
    """A refusal that needs a status or code of its own. An InputError is a plain 400."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        # Escaped to ASCII, since a message may quote a lone surrogate from the request.
        return Response(json.dumps(self.body()), self.status, headers, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case InputError():
            return ApiError(400, str(error), error.field).response()
        case CheckError():
            return ApiError(500, str(error)).response()
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}"
            return ApiError(error.status_code, message).response(error.headers)
        case _:
            return ApiError(500, "Internal error. The server's log has the cause.").response()
