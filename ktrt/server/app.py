"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from ktformats.errors import CheckError, InputError
from ktrt.engine.request import BusyError
from ktrt.inference import Model
from ktrt.inference.options import Options
from ktrt.inference.pipeline import needs_grammar
from ktrt.inference.prompts import Prompt
from ktrt.server.access import OPEN, Access, KeyCheck
from ktrt.server.body import BodyBudget, parse_object, read_body
from ktrt.server.delivery import EventQueue, GenerationResponse, json_response
from ktrt.server.errors import ApiError, error_response
from ktrt.server.metrics import Metrics
from ktrt.server.page import page_routes
from ktrt.server.parameters import GenerationParameters, Parameters, Query
from ktrt.server.paths import AnyBaseUrl
from ktrt.server.protocols.chat import ChatParameters
from ktrt.server.protocols.completions import CompletionParameters
from ktrt.server.protocols.embeddings import (
    EmbeddingParameters,
    OllamaEmbeddingParameters,
    OpenAiEmbeddingParameters,
    embed,
)
from ktrt.server.protocols.llama_cpp import InfillParameters, NativeCompletionParameters, properties
from ktrt.server.protocols.messages.request import CountParameters, MessagesParameters
from ktrt.server.protocols.responses.request import ResponsesParameters
from ktrt.server.protocols.tokens import (
    DetokenizeParameters,
    TemplateParameters,
    TokenizeParameters,
)
from ktrt.server.reply import Reply, ReplyContext
from ktrt.server.request_log import IGNORED_HEADER, RequestLog, RequestLogger
from ktrt.server.shutdown import ShutdownErrors
from ktrt.server.sites import APP_ORIGINS, SiteCheck
from ktrt.server.workers import WorkerPools, while_connected

_P = TypeVar("_P", bound=Parameters)
_R = TypeVar("_R")
_Route = Callable[[Request], Awaitable[Response]]
_Schema = type[GenerationParameters | EmbeddingParameters | Query]

_POSTS: dict[str, _Schema] = {
    "/v1/chat/completions": ChatParameters,
    "/v1/completions": CompletionParameters,
    "/v1/responses": ResponsesParameters,
    "/v1/messages": MessagesParameters,
    "/v1/messages/count_tokens": CountParameters,
    "/completion": NativeCompletionParameters,
    "/infill": InfillParameters,
    "/apply-template": TemplateParameters,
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
    # Claude Code asks for /api/hello as it starts.
    open_routes = {"/health": routes.health, "/api/hello": routes.health, **page_routes()}
    for path, route in open_routes.items():
        app.api_route(path, methods=["GET", "HEAD"])(route)
    app.get("/metrics")(metrics.report)
    app.get("/props")(routes.properties)
    app.get("/v1/models")(routes.list_models)
    app.get("/v1/models/{name:path}")(routes.describe_model)
    for path, schema in _POSTS.items():
        app.post(path)(routes.post(schema))

    @app.get("/openapi.json")
    @cache
    def describe_routes() -> dict[str, Any]:
        from ktrt.server.openapi import document  # Its models would slow every start.

        return document(_POSTS, bool(access.api_key))

    # The last one added runs first. A browser's preflight carries no key.
    app.add_middleware(BodyBudget)
    app.add_middleware(ShutdownErrors)
    if access.api_key:
        app.add_middleware(KeyCheck, access.api_key, frozenset(open_routes))
    app.add_middleware(
        CORSMiddleware,
        access.cors_origins,
        allow_origin_regex=APP_ORIGINS,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER],
    )
    if not access.api_key:  # No page knows the key.
        app.add_middleware(SiteCheck, access)
    app.add_middleware(AnyBaseUrl, [route.path for route in app.routes if isinstance(route, Route)])
    app.add_middleware(RequestLogger, metrics)
    return app


class _Routes:
    def __init__(self, model: Model, metrics: Metrics) -> None:
        self._name = model.name
        self._pipeline = model._pipeline
        self._engine = model._pipeline.engine
        self._metrics = metrics
        self._pools = WorkerPools(self._engine.max_waiting)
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
        return json_response(self._description)

    async def properties(self) -> Response:
        return json_response(properties(self._name, self._pipeline))

    def post(self, schema: _Schema) -> _Route:
        async def answer(request: Request) -> Response:
            if not issubclass(schema, Query):
                self._require_capacity(1)
            body = await read_body(request)
            work = self._answer(schema, body, RequestLog.of(request.scope))
            return await while_connected(request.receive, work)

        return answer

    async def _answer(self, schema: _Schema, body: bytearray, record: RequestLog) -> Response:
        """Works off the loop: a large prompt takes seconds, and streams must go on."""
        if issubclass(schema, GenerationParameters):
            return await self._generate(schema, body, record)
        if issubclass(schema, EmbeddingParameters):
            return await self._embed(schema, body, record)
        _, response = await self._read(schema, body, record, self._answer_query)
        return response

    async def _generate(
        self, schema: type[GenerationParameters], body: bytearray, record: RequestLog
    ) -> Response:
        queue = EventQueue(self._metrics.first_tokens.observe)
        parameters, asked = await self._read(schema, body, record, self._prompts)
        prompts, options = asked
        self._require_capacity(len(prompts) * options.n)

        def prepare() -> Reply:
            generations = self._pipeline.prepare(prompts, options, queue.put)
            context = ReplyContext(self._name, self._pipeline, prompts, options, generations)
            return parameters.reply(context)

        compiles = any(needs_grammar(prompt, options) for prompt in prompts)
        pool = self._pools.grammars if compiles else self._pools.for_body(len(body))
        with parameters.renaming_errors():
            reply = await pool.run(prepare)
            for file in (file for prompt in prompts for file in prompt.files):
                await self._pools.images.run(file.check)
            self._require_engine()
            requests = [generation.request for generation in reply.generations]
            try:  # The engine checks and copies the prompt of each choice.
                await asyncio.to_thread(self._engine.submit, *requests)
            except asyncio.CancelledError:
                reply.cancel()
                raise
        record.reply = reply
        return GenerationResponse(queue, reply, parameters.stream)

    async def _embed(
        self, schema: type[EmbeddingParameters], body: bytearray, record: RequestLog
    ) -> Response:
        parameters, inputs = await self._read(
            schema, body, record, lambda asked: asked.token_lists(self._pipeline)
        )
        self._require_engine()
        with parameters.renaming_errors():
            vectors = await embed(self._engine, inputs, parameters.dimensions)
        record.embedded_tokens = tokens = sum(map(len, inputs))
        return await asyncio.to_thread(
            lambda: json_response({"model": self._name} | parameters.answer(vectors, tokens))
        )

    async def _read(
        self, schema: type[_P], body: bytearray, record: RequestLog, work: Callable[[_P], _R]
    ) -> tuple[_P, _R]:
        def parse_and_work() -> tuple[_P, _R]:
            parameters = schema.parse(parse_object(body))
            record.ignore(parameters.ignored())
            with parameters.renaming_errors():
                return parameters, work(parameters)

        return await self._pools.for_body(len(body)).run(parse_and_work)

    def _prompts(self, parameters: GenerationParameters) -> tuple[list[Prompt], Options]:
        prompts = parameters.prompts(self._pipeline)
        for prompt in prompts:
            self._pipeline.require_room(prompt)
        return prompts, parameters.options(self._pipeline)

    def _answer_query(self, query: Query) -> Response:
        return json_response(query.answer(self._pipeline))

    def _require_capacity(self, choices: int) -> None:
        """The engine would refuse a full queue too, but only after the work of preparing."""
        waiting = self._engine.status().waiting
        if waiting and waiting + choices > self._engine.max_waiting:
            raise BusyError(f"{waiting} requests are waiting already. Try again shortly.")

    def _require_engine(self) -> None:
        if self._engine.damage or not self._engine.alive:
            cause = self._engine.damage or "The engine has stopped. Restart the server."
            raise ApiError(503, cause)
