"""Errors meant for the user. Each message is one paragraph that gives the cause and the fix."""

from collections.abc import Iterable, Sequence
from typing import Any

from abreast.core.near_misses import near_misses


class AbreastError(Exception):
    """The base of every error that Abreast raises on purpose."""

    def within(self, what: str) -> "AbreastError":
        """Itself, saying which of several things it is about."""
        self.args = (f"{what}: {self}",)
        return self


class ConfigError(AbreastError, ValueError):
    """An option has a value that cannot work."""


class UnknownOptionError(ConfigError, TypeError):
    """A keyword that is no option. Python's own error for that is a TypeError, so this is one too."""

    @classmethod
    def among(cls, name: str, known: Iterable[str], what: str) -> "UnknownOptionError":
        return cls(f"{name!r} is not {what}.{did_you_mean(name, known)}")


class CheckpointError(AbreastError, ValueError):
    """A model's files cannot be found, read or understood."""


class WeightsNotReady(CheckpointError):
    """The weights must first be downloaded or converted, and the caller only wanted a look."""


class MemoryPlanError(AbreastError, ValueError):
    """The model does not fit in the memory that it may use."""


class BackendError(AbreastError, RuntimeError):
    """A backend cannot start or run on this machine."""


class RankError(BackendError):
    """A rank died, froze, never came, or differs from the others."""


class CollectiveError(AbreastError, RuntimeError):
    """The ranks of a script disagree on a call, or one of them is missing."""


class RequestError(AbreastError, ValueError):
    """A prompt or its sampling parameters were refused. Nothing was queued."""


class ContextOverflow(RequestError):
    def __init__(self, message: str, context: int = 0, tokens: int | None = None) -> None:
        """``tokens`` is None for a text that was too long to be tokenized whole."""
        super().__init__(message)
        self.context, self.tokens = context, tokens


class GenerationError(AbreastError, RuntimeError):
    """A request failed while it ran. ``outputs`` holds the results of the whole call, in order."""

    outputs: Sequence[Any] = ()


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that suggests a near miss, or else nothing. All of ``known`` must work."""
    nearest = near_misses(name, known)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def brief(value: object, limit: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def one_line(error: BaseException | str, limit: int = 300) -> str:
    """Another library's error, fit to stand inside a sentence of ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Text from a file or a server, without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in text)
