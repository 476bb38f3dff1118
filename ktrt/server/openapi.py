"""The OpenAPI document, which FastAPI writes from the models of the requests and responses."""

import inspect
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Security
from fastapi.openapi.utils import get_openapi
from fastapi.security import APIKeyHeader, HTTPBearer

from ktrt.server import response_models
from ktrt.server.errors import error_style
from ktrt.server.parameters import GenerationParameters, Parameters

_KEYS = (Security(HTTPBearer()), Security(APIKeyHeader(name="x-api-key")))


def document(posts: Mapping[str, type[Parameters]], keyed: bool) -> dict[str, Any]:
    """Describes dummy routes, since FastAPI would parse a real body on the loop, with no limits."""
    router = APIRouter()
    for path, model in response_models.BY_PATH.items():
        body, error = posts.get(path), response_models.ERRORS[error_style(path)]
        streams = body and issubclass(body, GenerationParameters)
        router.add_api_route(
            path,
            _endpoint({"body": body} if body else {"name": str} if "{name}" in path else {}),
            methods=["POST" if body else "GET"],
            name=path,
            response_model=model,
            responses={
                200: {"content": {"text/event-stream": {}} if streams else {}},
                "4XX": {"model": error, "description": "The request is refused"},
                "5XX": {"model": error, "description": "The engine failed"},
            },
            dependencies=_KEYS if keyed and path != "/health" else (),
        )
    return get_openapi(title="ktrt", version=version("ktrt"), routes=router.routes)


def _endpoint(arguments: Mapping[str, type]) -> Any:
    def endpoint() -> None: ...

    kind = inspect.Parameter.KEYWORD_ONLY
    signature = [inspect.Parameter(name, kind, annotation=each) for name, each in arguments.items()]
    endpoint.__dict__["__signature__"] = inspect.Signature(signature)
    return endpoint
