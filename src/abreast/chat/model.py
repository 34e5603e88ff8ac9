"""What a chat needs of a model, whether that runs in this process or on a server."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

Messages = list[dict[str, Any]]


class Chunk(NamedTuple):
    text: str
    is_reasoning: bool = False
    """A server has split it from the reply."""


class Ending(NamedTuple):
    is_finished: bool
    """False if the user stopped it."""
    cut_at: str | None
    """The limit that ended it, if one did."""
    tokens: int
    prompt_tokens: int
    cached: int | None
    """Of the prompt's tokens. None if the server does not say."""


class Reply(NamedTuple):
    chunks: Generator[Chunk, None, None]
    """Raises GenerationError. Closing it stops the model."""
    ending: Callable[[], Ending]
    """For when the chunks have ended."""


class ChatModel(Protocol):
    name: str
    min_tokens: int
    max_tokens: int | None
    context: int | None
    """None if the server does not say."""

    def count(self, messages: Messages) -> int | None:
        """The prompt's tokens, or None if the server cannot count them. It may raise as ``reply`` does."""

    def reply(self, messages: Messages) -> Reply:
        """Raises RequestError if it is refused, and ContextOverflow if that is for its length."""
