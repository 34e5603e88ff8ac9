"""The routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from abreast import __version__
from abreast.core.errors import AbreastError
from abreast.engine.replicas import replicas_of
from abreast.server import (
    anthropic,
    bodies,
    chat,
    completions,
    embeddings,
    errors,
    jittor,
    model_lists,
    ollama,
    responses,
    tokens,
)
from abreast.server.adapters import add_adapter_routes
from abreast.server.encoding import json_response
from abreast.server.errors import ApiError, api_of
from abreast.server.guard import CLEANUP
from abreast.server.models import Models
from abreast.server.page import add_page_routes
from abreast.server.protocol import ChatBody, CompletionBody, DetokenizeBody, JittorBody, TokenizeBody
from abreast.server.replies import answer
from abreast.server.response_store import ResponseStore
from abreast.system.reservations import NoRoom

_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error, in the shape of the route's own API."}}


def build_app(models: Models) -> FastAPI:
    # FastAPI's own pages for the schema load their scripts from a CDN.
    app = FastAPI(title="Abreast", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.route_class = bodies.Route
    for kind in (AbreastError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    for add in (_add_openai, _add_responses, _add_anthropic, _add_ollama, _add_pooling, _add_tokens, _add_status):
        add(app, models)
    add_adapter_routes(app, models.first)
    add_page_routes(app)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return errors.from_validation(error).response(request.scope)
    if isinstance(error, NoRoom):
        return errors.from_no_room(error).response(request.scope)
    if isinstance(error, HTTPException):
        path = errors.route_path(request.scope)
        response = errors.from_http(error, path, [it.path for it in request.app.routes]).response(request.scope)
        response.headers.update(error.headers or {})
        return response
    return (error if isinstance(error, ApiError) else ApiError(str(error), status=503)).response(request.scope)


def _add_openai(app: FastAPI, models: Models) -> None:
    @app.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatBody, request: Request) -> Response:
        service = models.find(body.model, "generate")
        return await answer(service, await chat.prepare(service, body), request.scope[CLEANUP])

    @app.post("/v1/completions")
    async def create_completion(body: CompletionBody, request: Request) -> Response:
        service = models.find(body.model, "generate")
        return await answer(service, await completions.prepare(service, body), request.scope[CLEANUP])

    @app.post("/")
    async def reply_as_jittorllms(body: JittorBody, request: Request) -> Response:
        return json_response(await jittor.reply(models.find(body.model, "generate"), body, request.scope[CLEANUP]))

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        return json_response(model_lists.cards(models, api_of(request.scope) == "anthropic"))

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, request: Request) -> Response:
        if not name:
            return await list_models(request)
        return json_response(model_lists.card(name, models.find(name), api_of(request.scope) == "anthropic"))


def _add_responses(app: FastAPI, models: Models) -> None:
    store = ResponseStore(models.first.budget)

    @app.post("/v1/responses")
    async def create_response(body: responses.ResponsesBody, request: Request) -> Response:
        return await responses.create(models.find(body.model, "generate"), store, body, request.scope[CLEANUP])

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str) -> Response:
        return Response(store.response(response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _add_anthropic(app: FastAPI, models: Models) -> None:
    @app.post("/v1/messages")
    async def create_message(body: anthropic.MessagesBody, request: Request) -> Response:
        return await anthropic.create(models.find(body.model, "generate"), body, request.scope[CLEANUP])

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(body: anthropic.CountBody) -> Response:
        return await anthropic.count_tokens(models.find(body.model, "generate"), body)


def _add_ollama(app: FastAPI, models: Models) -> None:
    @app.post("/api/chat")
    async def ollama_chat(body: ollama.OllamaChatBody, request: Request) -> Response:
        return await ollama.create_chat(models.find(body.model, "generate"), body, request.scope[CLEANUP])

    @app.post("/api/generate")
    async def ollama_generate(body: ollama.GenerateBody, request: Request) -> Response:
        service = models.find(body.model, "generate" if body.prompt else None)
        return await ollama.generate(service, body, request.scope[CLEANUP])

    @app.post("/api/embed")
    async def ollama_embed(body: embeddings.OllamaEmbedBody, request: Request) -> Response:
        return await embeddings.ollama_embed(models.find(body.model, "embed"), body, request.scope[CLEANUP])

    @app.post("/api/embeddings")
    async def ollama_embeddings(body: embeddings.OllamaEmbeddingsBody, request: Request) -> Response:
        return await embeddings.ollama_embeddings(models.find(body.model, "embed"), body, request.scope[CLEANUP])

    @app.post("/api/show")
    async def ollama_show(body: model_lists.ShowBody) -> Response:
        service = models.find(body.model or body.name)
        return json_response(await service.prepare(lambda: model_lists.show(service), "model"))

    @app.get("/api/tags")
    async def ollama_tags() -> Response:
        return json_response(model_lists.tags(models))

    @app.get("/api/ps")
    async def ollama_ps() -> Response:
        return json_response(model_lists.running(models))

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return json_response({"version": model_lists.OLLAMA_VERSION})


def _add_pooling(app: FastAPI, models: Models) -> None:
    @app.post("/v1/embeddings")
    async def create_embeddings(body: embeddings.EmbeddingBody, request: Request) -> Response:
        return await embeddings.embeddings(models.find(body.model, "embed"), body, request.scope[CLEANUP])

    @app.post("/v1/rerank")
    @app.post("/v2/rerank", include_in_schema=False)
    @app.post("/rerank", include_in_schema=False)
    async def rerank(body: embeddings.RerankBody, request: Request) -> Response:
        return await embeddings.rerank(models.find(body.model, "rerank"), body, request.scope[CLEANUP])

    @app.post("/score")
    @app.post("/v1/score", include_in_schema=False)
    async def score(body: embeddings.ScoreBody, request: Request) -> Response:
        return await embeddings.score(models.find(body.model, "rerank"), body, request.scope[CLEANUP])


def _add_tokens(app: FastAPI, models: Models) -> None:
    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        (service := models.find(body.model)).check(body)
        field = "messages" if body.messages else "prompt"
        return await service.prepare(lambda: json_response(tokens.tokenize(service, body)), field)

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        (service := models.find(body.model)).check(body)
        return await service.prepare(lambda: json_response(tokens.detokenize(service, body)), "tokens")

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        service = models.find(model)
        return json_response(await service.prepare(lambda: tokens.info(service), "model"))


def _add_status(app: FastAPI, models: Models) -> None:
    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.get("/ping", include_in_schema=False)
    @app.get("/api/check_health", include_in_schema=False)
    async def health() -> Response:
        for service in models.services:
            await service.llm.check_health()
        states = [replica.state for replica in replicas_of(models.first.engine)]
        return json_response({"replicas": states}) if states else Response()

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(models.first.metrics.page(), media_type=CONTENT_TYPE_LATEST)
