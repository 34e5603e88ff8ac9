"""Embeddings and reranking: OpenAI's and Ollama's embeddings, Cohere's and Jina's rerank, and vLLM's score."""

import base64
import contextlib
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.responses import Response

from abreast.core.errors import RequestError
from abreast.core.step import Array
from abreast.engine import pooling
from abreast.engine.admission import is_token_list
from abreast.engine.request import Request
from abreast.scheduler.sequence import Flow
from abreast.server.errors import ApiError
from abreast.server.ollama import OllamaBody, nanoseconds
from abreast.server.protocol import Body, Json, ModelBody
from abreast.server.replies import finish, large_response
from abreast.server.service import Service
from abreast.server.settings import MAX_INPUTS

Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)]


class Pooled(ModelBody):
    truncate_prompt_tokens: int | None = None
    truncate: bool | None = None
    priority: int | None = None

    @property
    def limit(self) -> int | None:
        return -1 if self.truncate and self.truncate_prompt_tokens is None else self.truncate_prompt_tokens


class EmbeddingBody(Pooled):
    input: str | list[Any] = Field(examples=["Hello", ["One text", "Another"]])
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(Body):
    text: str


class RerankBody(Pooled):
    query: str
    documents: list[str | Document] = Field(max_length=MAX_INPUTS, fail_fast=True)
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
    instruction: str | None = None


class ScoreBody(Pooled):
    text_1: str | Texts = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: str | Texts = Field(validation_alias=AliasChoices("text_2", "documents"))
    instruction: str | None = None


class OllamaEmbedBody(OllamaBody):
    input: str | Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class OllamaEmbeddingsBody(OllamaBody):
    prompt: str = ""


async def _run(
    service: Service, make: Callable[[], list[Request]], field: str, cleanup: contextlib.ExitStack, priority: Any = 0
) -> tuple[list[Array], Json]:
    """The vector of each, and the usage."""
    requests = await service.prepare(make, field, {"dimensions": "dimensions", "prompt_name": "prompt_name"})
    await finish(requests, await service.load_and_start(requests, cleanup, Flow(priority or 0)))
    tokens = sum(request.prompt_length for request in requests)
    return [it.pooled for it in requests if it.pooled is not None], {"prompt_tokens": tokens, "total_tokens": tokens}


def _check_own_ids(service: Service, inputs: Iterable[Any]) -> None:
    """LangChain sends the ids of OpenAI's tokenizer, which would give the embedding of some other text."""
    if service.engine.model.tokenizer is None:
        return
    special = service.engine.model.tokenizer.special_tokens(pair=False)
    for ids in filter(is_token_list, inputs):
        if ids[: len(special.before)] != special.before or ids[len(ids) - len(special.after) :] != special.after:
            raise RequestError(
                "input has token ids without this model's special tokens, so they seem to be another tokenizer's. Send "
                "text, or ids from /tokenize. In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."
            )


async def embeddings(service: Service, body: EmbeddingBody, cleanup: contextlib.ExitStack) -> Response:
    model, _ = service.check(body)
    inputs = [body.input] if isinstance(body.input, str) or is_token_list(body.input) else body.input
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise ApiError(f"input has {len(inputs)} entries. Give from 1 to {MAX_INPUTS}.", "input")

    def make() -> list[Request]:
        _check_own_ids(service, inputs)
        options: Json = {"dimensions": body.dimensions, "truncate": body.limit, "prompt_name": body.prompt_name}
        return pooling.prepare_embeddings(service.engine, inputs, **options)

    def written(vector: Array) -> Any:
        is_packed = body.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector.tolist()

    vectors, usage = await _run(service, make, "input", cleanup, body.priority)
    data = ({"object": "embedding", "index": index, "embedding": written(it)} for index, it in enumerate(vectors))
    return large_response(service, {"object": "list", "data": data, "model": model, "usage": usage})


async def _scores(
    service: Service, body: RerankBody | ScoreBody, pairs: Sequence[tuple[str, str]], cleanup: contextlib.ExitStack
) -> tuple[list[float], Json]:
    """And the fields that both replies have."""
    model, _ = service.check(body)
    field, kind = ("documents", "rerank") if isinstance(body, RerankBody) else ("text_2", "score")

    limit = body.limit
    if limit is None and isinstance(body, RerankBody) and body.max_tokens_per_doc:
        limit = min(body.max_tokens_per_doc, service.engine.plan.limits.context)

    def make() -> list[Request]:
        return pooling.prepare_pairs(service.engine, pairs, truncate=limit, instruction=body.instruction)

    vectors, usage = await _run(service, make, field, cleanup, body.priority)
    return [float(it[0]) for it in vectors], {"id": f"{kind}-{uuid.uuid4().hex}", "model": model, "usage": usage}


async def rerank(service: Service, body: RerankBody, cleanup: contextlib.ExitStack) -> Response:
    texts = [it if isinstance(it, str) else it.text for it in body.documents]
    scores, head = await _scores(service, body, [(body.query, text) for text in texts], cleanup)

    def result(index: int) -> Mapping[str, Any]:
        document = {} if body.return_documents is False else {"document": {"text": texts[index]}}
        return {"index": index, "relevance_score": scores[index], **document}

    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    return large_response(service, head | {"results": map(result, order)})


async def score(service: Service, body: ScoreBody, cleanup: contextlib.ExitStack) -> Response:
    queries, documents = ([it] if isinstance(it, str) else it for it in (body.text_1, body.text_2))
    if len(queries) not in (1, len(documents)):
        raise ApiError(f"text_1 has {len(queries)} texts. Give one, or one for each of text_2.", "text_1")
    pairs = list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))
    scores, head = await _scores(service, body, pairs, cleanup)
    data = ({"index": index, "object": "score", "score": it} for index, it in enumerate(scores))
    return large_response(service, head | {"object": "list", "created": int(time.time()), "data": data})


async def ollama_embed(service: Service, body: OllamaEmbedBody, cleanup: contextlib.ExitStack) -> Response:
    """In this API, ``truncate`` is true unless it is given, and every vector has a length of 1."""
    (model, _), began = service.check(body), time.monotonic()
    inputs = ([body.input] if isinstance(body.input, str) else body.input) if body.input else []
    options: Json = {"dimensions": body.dimensions or None, "truncate": None if body.truncate is False else -1}
    vectors, usage = await _run(
        service, lambda: pooling.prepare_embeddings(service.engine, inputs, **options), "input", cleanup
    )
    counts = {"total_duration": nanoseconds(began, time.monotonic()), "prompt_eval_count": usage["prompt_tokens"]}
    units = ((it / (np.linalg.norm(it) or np.float32(1))).tolist() for it in vectors)
    return large_response(service, {"model": model, "embeddings": units, **counts})


async def ollama_embeddings(service: Service, body: OllamaEmbeddingsBody, cleanup: contextlib.ExitStack) -> Response:
    """The older route, for one text."""
    service.check(body)
    inputs = [body.prompt] if body.prompt else []
    vectors, _ = await _run(service, lambda: pooling.prepare_embeddings(service.engine, inputs), "prompt", cleanup)
    return large_response(service, {"embedding": vectors[0].tolist() if vectors else []})
