"""What embedding and reranking take and return. The names are vLLM's, where it has them."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from abreast.options.foreign import foreign_keywords

_Output = TypeVar("_Output")


@foreign_keywords
@dataclass
class PoolingParams:
    dimensions: int | None = None
    """Keeps only the first so many numbers of an embedding."""
    truncate_prompt_tokens: int | None = None
    """Cuts a longer text to so many tokens. -1 is the model's limit."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    finished: bool = True
    num_cached_tokens: int = 0


EmbeddingRequestOutput = PoolingRequestOutput[EmbeddingOutput]
ScoringRequestOutput = PoolingRequestOutput[ScoringOutput]


@dataclass
class RerankOutput:
    index: int
    """Of the document, among those that were given."""
    document: str
    score: float
