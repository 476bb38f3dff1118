"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ktformats.errors import CheckError, InputError
from ktrt.api import Model
from ktrt.api.options import Options
from ktrt.api.pipeline import needs_grammar
from ktrt.api.prompts import Prompt
from ktrt.engine.request import BusyError
from ktrt.server.access import OPEN, Access, KeyCheck
from ktrt.server.apis.chat import ChatParameters
from ktrt.server.apis.completions import CompletionParameters
from ktrt.server.apis.embeddings import (
    EmbeddingParameters,
    OllamaEmbeddingParameters,
    OpenAiEmbeddingParameters,
    embed,
)
from ktrt.server.apis.messages import CountParameters, MessagesParameters
from ktrt.server.apis.responses import ResponsesParameters
from ktrt.server.apis.tokens import DetokenizeParameters, TokenizeParameters
from ktrt.server.body import BodyBudget, parse_object, read_body
from ktrt.server.delivery import GenerationResponse, Inbox, json_response
from ktrt.server.errors import ApiError, error_response
from ktrt.server.metrics import Metrics, RequestCounter
from ktrt.server.openapi import document
from ktrt.server.page import page_routes
from ktrt.server.parameters import GenerationParameters, Parameters
from ktrt.server.reply import Exchange, Reply
from ktrt.server.shutdown import CutShort
from ktrt.server.sites import APP_ORIGINS, SiteCheck
from ktrt.server.workers import Lane, Lanes, while_connected

_P = TypeVar("_P", bound=Parameters)
_R = TypeVar("_R")
_Route = Callable[[Request], Awaitable[Response]]
_Query = CountParameters | TokenizeParameters | DetokenizeParameters

_POSTS: dict[str, type[GenerationParameters | EmbeddingParameters | _Query]] = {
    "/v1/chat/completions": ChatParameters,
    "/v1/completions": CompletionParameters,
    "/v1/responses": ResponsesParameters,
    "/v1/messages": MessagesParameters,
    "/v1/messages/count_tokens": CountParameters,
    "/tokenize": TokenizeParameters,
    "/detokenize": DetokenizeParameters,
    "/v1/embeddings": OpenAiEmbeddingParameters,
    "/api/embed": OllamaEmbeddingParameters,
}


def create_app(model: Model, access: Access = OPEN) -> FastAPI:
    """The ASGI application that serves `model`. Closing the model is left to the caller."""
    # No generated documentation: its pages load scripts from other hosts.
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, InputError, CheckError, BusyError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    metrics = Metrics(model._pipeline.engine)
    routes = _Routes(model, metrics)
    open_routes = {"/health": routes.health, **page_routes()}
    for path, route in open_routes.items():
        app.api_route(path, methods=["GET", "HEAD"])(route)
    app.get("/metrics")(metrics.report)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.describe_model)
    for path, schema in _POSTS.items():
        app.post(path)(routes.post(schema))

    @app.get("/openapi.json")
    def describe_routes() -> Response:
        return json_response(document(model.name, _POSTS, bool(access.api_key)))

    # The last one added runs first. A browser's preflight carries no key.
    app.add_middleware(BodyBudget)
    app.add_middleware(CutShort)
    if access.api_key:
        app.add_middleware(KeyCheck, access.api_key, frozenset(open_routes))
    app.add_middleware(
        CORSMiddleware,
        access.cors_origins,
        allow_origin_regex=APP_ORIGINS,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )
    if not access.api_key:  # No page knows the key.
        app.add_middleware(SiteCheck, access)
    app.add_middleware(RequestCounter, metrics)
    return app


class _Routes:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._name = model.name
        self._pipeline = model._pipeline
        self._engine = model._pipeline.engine
        self._metrics = metrics
        self._lanes = Lanes(self._engine.max_waiting)
        self._description = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ktrt",
            "max_model_len": self._engine.max_model_len,
            "input_modalities": ["text", "image"] if self._engine.image_format else ["text"],
        }

    async def health(self) -> Response:
        await asyncio.to_thread(self._engine.check_pack)
        self._require_engine()
        return json_response({"status": "ok"})

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": [self._description]})

    async def describe_model(self, name: str) -> Response:
        self._require_model(name)
        return json_response(self._description)

    def post(self, schema: type[GenerationParameters | EmbeddingParameters | _Query]) -> _Route:
        async def answer(request: Request) -> Response:
            if not issubclass(schema, _Query):
                self._require_place(1)
            body = await read_body(request)
            return await while_connected(request.receive, self._answer(schema, body))

        return answer

    async def _answer(
        self, schema: type[GenerationParameters | EmbeddingParameters | _Query], body: bytearray
    ) -> Response:
        """Works off the loop: a large prompt takes seconds, and streams must go on."""
        lane = self._lanes.for_body(len(body))
        if issubclass(schema, GenerationParameters):
            return await self._generate(schema, body, lane)
        if issubclass(schema, EmbeddingParameters):
            return await self._embed(schema, body, lane)
        _, response = await self._read(
            schema, body, lane, lambda asked: json_response(asked.answer(self._pipeline))
        )
        return response

    async def _generate(
        self, schema: type[GenerationParameters], body: bytearray, lane: Lane
    ) -> Response:
        inbox = Inbox(self._metrics.first_tokens.observe)
        parameters, asked = await self._read(schema, body, lane, self._prompts)
        prompts, options = asked
        self._require_place(len(prompts) * options.n)

        def prepare() -> Reply:
            generations = self._pipeline.prepare(prompts, options, inbox.put)
            return parameters.reply(Exchange(self._name, self._pipeline, generations))

        if any(prompt.conversation and needs_grammar(prompt.conversation) for prompt in prompts):
            lane = self._lanes.grammars
        with parameters.own_errors():
            reply = await lane.run(prepare)
            for file in (file for prompt in prompts for file in prompt.files):
                await self._lanes.images.run(file.check)
            self._require_engine()
            try:  # The engine checks and copies the prompt of each choice.
                await asyncio.to_thread(self._pipeline.submit, reply.generations)
            except asyncio.CancelledError:
                for generation in reply.generations:
                    generation.request.cancel()
                raise
        return GenerationResponse(inbox, reply, parameters.stream)

    async def _embed(
        self, schema: type[EmbeddingParameters], body: bytearray, lane: Lane
    ) -> Response:
        parameters, inputs = await self._read(
            schema, body, lane, lambda asked: asked.token_lists(self._pipeline)
        )
        self._require_engine()
        with parameters.own_errors():
            vectors = await embed(self._engine, inputs, parameters.dimensions)
        tokens = sum(map(len, inputs))
        return await asyncio.to_thread(
            lambda: json_response(parameters.answer(self._name, vectors, tokens))
        )

    async def _read(
        self, schema: type[_P], body: bytearray, lane: Lane, work: Callable[[_P], _R]
    ) -> tuple[_P, _R]:
        def parse_and_work() -> tuple[_P, _R]:
            parameters = schema.parse(parse_object(body))
            self._require_model(parameters.model)
            with parameters.own_errors():
                return parameters, work(parameters)

        return await lane.run(parse_and_work)

    def _prompts(self, parameters: GenerationParameters) -> tuple[list[Prompt], Options]:
        prompts = parameters.prompts(self._pipeline)
        return prompts, parameters.options(min(map(self._pipeline.require_room, prompts)))

    def _require_place(self, choices: int) -> None:
        """The engine would refuse a full queue too, but only after the work of preparing."""
        waiting = self._engine.status().waiting
        if waiting and waiting + choices > self._engine.max_waiting:
            raise BusyError(f"{waiting} requests are waiting already. Try again shortly.")

    def _require_engine(self) -> None:
        if self._engine.damage or not self._engine.alive:
            cause = self._engine.damage or "The engine has stopped. Restart the server."
            raise ApiError(503, cause)

    def _require_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"The model {name!r} is not served here. Ask for {self._name!r}."
            raise ApiError(404, message, "model", "model_not_found")
