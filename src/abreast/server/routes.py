"""The routes."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from abreast import __version__
from abreast.core.errors import AbreastError, brief
from abreast.engine.replicas import replicas_of
from abreast.server import bodies, chat, completions, errors, jittor, tokens
from abreast.server.adapters import add_adapter_routes
from abreast.server.errors import ApiError, json_response
from abreast.server.guard import CLEANUP
from abreast.server.protocol import ChatBody, CompletionBody, DetokenizeBody, JittorBody, TokenizeBody
from abreast.server.replies import answer
from abreast.server.service import Service
from abreast.system.reservations import NoRoom

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error, in OpenAI's shape."}}


def build_app(service: Service) -> FastAPI:
    # FastAPI's own pages for the schema load their scripts from a CDN.
    app = FastAPI(title="Abreast", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.route_class = bodies.Route
    for kind in (AbreastError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    _add_model_routes(app, service)
    add_adapter_routes(app, service)
    _add_status_routes(app, service)
    _add_page(app)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return errors.from_validation(error).response()
    if isinstance(error, NoRoom):
        return errors.from_no_room(error).response()
    if isinstance(error, HTTPException):
        response = errors.from_http(error, request.scope["path"]).response()
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else ApiError(str(error), status=503)).response()


def _add_model_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatBody, request: Request) -> Response:
        return await answer(service, await chat.prepare(service, body), request.scope[CLEANUP])

    @app.post("/v1/completions")
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        return await answer(service, await completions.prepare(service, body), request.scope[CLEANUP])

    @app.post("/")
    async def reply_as_jittorllms(body: JittorBody, request: Request) -> Response:
        return json_response(await jittor.reply(service, body, request.scope[CLEANUP]))

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        service.check(body)
        field = "messages" if body.messages else "prompt"
        return await service.prepare(lambda: json_response(tokens.tokenize(service, body)), field)

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        service.check(body)
        return await service.prepare(lambda: json_response(tokens.detokenize(service, body)), "tokens")

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(await service.prepare(lambda: tokens.info(service), "model"))


def _add_status_routes(app: FastAPI, service: Service) -> None:
    engine = service.engine
    model_info = {"object": "model", "created": int(time.time()), "owned_by": "abreast", "root": engine.config.model}
    model_info |= {"max_model_len": engine.plan.limits.context, "generation_defaults": engine.model.defaults.sampling}

    def card(name: str) -> dict[str, Any]:
        served = service.adapters.get(name)
        return {"id": name, **model_info} | ({"root": served.path, "parent": served.parent} if served else {})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [*map(card, (*service.names, *service.adapters))]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name not in service.names and name not in service.adapters:
            raise ApiError(f"There is no model {brief(name)} here. See /v1/models.", "model", 404, "model_not_found")
        return json_response(card(name))

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping", include_in_schema=False)
    @app.get("/api/check_health", include_in_schema=False)
    async def health() -> Response:
        await service.llm.check_health()
        states = [replica.state for replica in replicas_of(service.engine)]
        return json_response({"replicas": states}) if states else Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.metrics.page(), media_type=CONTENT_TYPE_LATEST)


def _add_page(app: FastAPI) -> None:
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in _STATIC.iterdir() if path.suffix in _TYPES}

    @app.get("/static/{name}", include_in_schema=False)
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name][0], headers=_PAGE_HEADERS, media_type=files[name][1])

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return await file("index.html")
