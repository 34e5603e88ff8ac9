"""The arguments and results of ``embed``, ``rerank`` and a reranker's ``score``, for both LLM and AsyncLLM."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from abreast.api.pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    PoolingRequestOutput,
    RerankOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from abreast.core.errors import RequestError, brief
from abreast.engine.admission import as_prompts
from abreast.engine.calls import raise_failures
from abreast.engine.engine import Engine
from abreast.engine.pooling import prepare_embeddings, prepare_pairs
from abreast.engine.request import Request
from abreast.options.kinds import whole

_Output = TypeVar("_Output")


def embedding_requests(
    engine: Engine, prompts: Any, params: Any, dimensions: int | None, truncate: int | None, prompt_name: str | None
) -> list[Request]:
    """The keywords win over ``params``."""
    if not isinstance(params := PoolingParams() if params is None else params, PoolingParams):
        raise RequestError(f"pooling_params must be one PoolingParams, not {brief(params)}.")
    return prepare_embeddings(
        engine,
        [_content(it) for it in as_prompts(prompts)],
        dimensions=params.dimensions if dimensions is None else dimensions,
        truncate=params.truncate_prompt_tokens if truncate is None else truncate,
        prompt_name=prompt_name,
    )


def embeddings(requests: Sequence[Request]) -> list[EmbeddingRequestOutput]:
    return _outputs(requests, [EmbeddingOutput(_numbers(request)) for request in requests])


def pair_requests(
    engine: Engine, queries: Any, documents: Any, truncate: int | None, instruction: str | None
) -> list[Request]:
    """One query for all the documents, or one for each."""
    queries, documents = as_prompts(queries), as_prompts(documents)
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"There are {len(queries)} queries and {len(documents)} documents. Give one, or one each.")
    pairs = list(zip(queries * len(documents) if len(queries) == 1 else queries, documents, strict=True))
    return prepare_pairs(engine, pairs, truncate=truncate, instruction=instruction)


def scores(requests: Sequence[Request]) -> list[ScoringRequestOutput]:
    return _outputs(requests, [ScoringOutput(*_numbers(request) or [float("nan")]) for request in requests])


def rerank_arguments(query: Any, documents: Any, top_n: Any) -> tuple[list[str], int | None]:
    if not isinstance(query, str):
        raise RequestError(f"query must be a string, not {brief(query)}.")
    return as_prompts(documents), None if top_n is None else whole(1).check("top_n", top_n, RequestError)


def ranking(requests: Sequence[Request], documents: list[str], top_n: int | None) -> list[RerankOutput]:
    ranked = [RerankOutput(index, documents[index], it.outputs.score) for index, it in enumerate(scores(requests))]
    return sorted(ranked, key=lambda it: -it.score)[:top_n]


def _content(prompt: Any) -> Any:
    """Of a TextPrompt or a TokensPrompt."""
    if isinstance(prompt, Mapping) and prompt and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        return prompt.get("prompt") if prompt.get("prompt_token_ids") is None else prompt["prompt_token_ids"]
    return prompt


def _numbers(request: Request) -> list[float]:
    return [] if request.pooled is None else list(request.pooled.tolist())


def _outputs(requests: Sequence[Request], results: list[_Output]) -> list[PoolingRequestOutput[_Output]]:
    outputs = [
        PoolingRequestOutput(it.id, result, it.first.tokens.tolist(), not it.error, it.first.cached or 0)
        for it, result in zip(requests, results, strict=True)
    ]
    raise_failures(requests, outputs)
    return outputs
