"""Errors, in the shape of the API that was called."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ktformats.errors import CheckError, InputError
from ktrt.chat.errors import QuotingError, TooLongError
from ktrt.engine.request import BusyError

CLIENT_LEFT = 499  # The status that nginx logs for it.
CAUSE = "ktrt.cause"  # In the scope of a request that has failed: its status, and why.

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}
_ROUTE_ADVICE = {
    "openai": "/openapi.json lists the routes.",
    "anthropic": "Of Anthropic's API, only /v1/messages and its count_tokens are served.",
    "ollama": "Of Ollama's API, only /api/embed is served. "
    "For the rest, use an OpenAI client: /v1/chat/completions, /v1/completions, /v1/models.",
}


@dataclass(eq=False)
class ApiError(Exception):
    """A refusal that needs a status or code of its own. An InputError is a plain 400."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None
    summary: str | None = None  # For the log, if the message may quote the request.

    def openai_body(self) -> dict[str, Any]:
        kind = self._type(_OPENAI_TYPES, "server_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = self._type(_ANTHROPIC_TYPES, "api_error")
        return {"type": "error", "error": {"type": kind, "message": self._message_with_param()}}

    def note(self, scope: Scope) -> None:
        scope[CAUSE] = self.status, self.summary or self.message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.response(scope)(scope, receive, send)

    def response(self, scope: Scope) -> Response:
        self.note(scope)
        match error_style(scope["path"]):
            case "anthropic":
                body = self.anthropic_body()
            case "ollama":
                body = {"error": self._message_with_param()}
            case "openai":
                body = self.openai_body()
        # Escaped to ASCII, since a message may quote a lone surrogate from the request.
        return Response(json.dumps(body), self.status, self.headers, "application/json")

    def _type(self, by_status: Mapping[int, str], server_fault: str) -> str:
        if self.status >= 500:
            return server_fault
        return by_status.get(self.status, "invalid_request_error")

    def _message_with_param(self) -> str:
        message = self.message
        return f"{self.param}: {message}" if self.param and self.param not in message else message


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again when it is back.")


def error_style(path: str) -> Literal["openai", "anthropic", "ollama"]:
    if path.startswith("/v1/messages"):
        return "anthropic"
    return "ollama" if path.startswith("/api/") else "openai"


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case TooLongError():
            return ApiError(400, str(error), error.field, "context_length_exceeded")
        case QuotingError():
            return ApiError(400, str(error), error.field, summary=error.summary)
        case InputError():
            return ApiError(400, str(error), error.field)
        case BusyError():
            return ApiError(429, str(error), None, "queue_full", {"Retry-After": "1"})
        case CheckError():
            return ApiError(500, str(error))
        case _:
            return ApiError(500, "Internal error. The server's log has the cause.")


async def error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        advice = _ROUTE_ADVICE[error_style(path)] if error.status_code == 404 else ""
        message = f"{error.detail}: {request.method} {path}. {advice}".rstrip()
        error = ApiError(error.status_code, message, headers=error.headers)
    return as_api_error(error).response(request.scope)
