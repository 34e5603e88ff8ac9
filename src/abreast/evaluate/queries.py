"""What a task asks of a model, and what comes back, whether the model is in this process or behind an endpoint."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy.typing as npt

Messages = list[dict[str, str]]
Key = TypeVar("Key")


class Generation(NamedTuple):
    prompt: list[int] | str | Messages
    sampling: Mapping[str, Any]
    """Keywords of SamplingParams."""
    rendered: str | None = None
    """The text of a prompt of tokens, if a chat template wrote it. The reply then has that template's markup."""


class Scoring(NamedTuple):
    context: str | list[int]
    endings: list[str] | list[list[int]]
    include_context: bool


class Prediction(NamedTuple):
    """Scores a window of text, and also asks for the likeliest tokens at each place."""

    tokens: list[int]
    top: int


class Reply(NamedTuple):
    text: str
    is_cut: bool


class Losses(NamedTuple):
    totals: list[float]
    counts: list[int]
    likeliest: npt.NDArray[Any] | None = None
    """For a Prediction, ``top_tokens`` and ``top_logprobs`` at each place."""


class Failure(NamedTuple):
    cause: str


Query = Generation | Scoring | Prediction
Outcome = Reply | Losses | Failure


class Runner(Protocol):
    def run(self, queries: Iterable[tuple[Key, Query | Failure]]) -> Iterator[tuple[Key, Outcome]]:
        """Yields each query's outcome once, as they finish. A Failure is its own outcome."""
