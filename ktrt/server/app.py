"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ktformats.errors import CheckError, InputError
from ktrt.api import Generation, Model
from ktrt.server.body import parse_object, read_body
from ktrt.server.delivery import GenerationResponse, Inbox
from ktrt.server.errors import ApiError, error_response
from ktrt.server.parameters import ChatParameters, CompletionParameters, Parameters
from ktrt.server.replies import ChatReply, CompletionReply, Reply


def create_app(model: Model) -> FastAPI:
    """The ASGI application that serves `model`. Closing the model is left to the caller."""
    # No generated documentation: its pages load scripts from other hosts.
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, InputError, CheckError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    routes = _Routes(model)
    app.get("/health")(routes.health)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.describe_model)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.complete)
    return app


class _Routes:
    def __init__(self, model: Model) -> None:
        self._name = model.name
        self._pipeline = model._pipeline
        self._description = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ktrt",
            "max_model_len": self._pipeline.engine.max_model_len,
        }

    async def health(self) -> Response:
        self._require_engine()
        return JSONResponse({"status": "ok"})

    async def list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._description]})

    async def describe_model(self, name: str) -> Response:
        self._require_model(name)
        return JSONResponse(self._description)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatParameters, ChatReply)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionParameters, CompletionReply)

    async def _generate(
        self, request: Request, schema: type[Parameters], reply_format: type[Reply]
    ) -> Response:
        body = await read_body(request)
        inbox = Inbox()

        def prepare() -> tuple[Parameters, Generation]:
            parameters = schema.parse(parse_object(body))
            self._require_model(parameters.model)
            return parameters, parameters.prepare(self._pipeline, inbox.put)

        # A large prompt takes seconds to tokenize, and other streams must go on meanwhile.
        parameters, generation = await asyncio.to_thread(prepare)
        reply = reply_format(self._name, bool(parameters.stream_options.include_usage))
        self._require_engine()
        try:
            self._pipeline.submit(generation)
        except InputError as error:
            raise InputError(str(error), parameters.own_name(error.field)) from error
        return GenerationResponse(generation, inbox, reply, parameters.stream)

    def _require_engine(self) -> None:
        if not self._pipeline.engine.alive:
            raise ApiError(503, "The engine has stopped. Restart the server.")

    def _require_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"The model {name!r} is not served here. Ask for {self._name!r}."
            raise ApiError(404, message, "model", "model_not_found")
