"""Follows a reply's reasoning token by token: to end it at its budget, and to begin a grammar only after it."""

import copy
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from abreast.core.step import Array


class Thinking(NamedTuple):
    opener: bytes
    closer: bytes
    opener_tokens: Sequence[int]
    closer_tokens: Sequence[int]
    resume_tokens: Sequence[int]
    """What the model is used to between its reasoning and its answer."""
    bytes_of: Callable[[int], bytes]
    opened: bool
    """The prompt has written the opener."""
    budget: int | None


class Thought:
    """Markers are found by their bytes, since a model may spell them in any tokens."""

    def __init__(self, thinking: Thinking, before_grammar: bool) -> None:
        self._thinking, self._before_grammar = thinking, before_grammar
        self.has_begun, self.is_over = thinking.opened, False
        self.undecided: list[int] = []
        """The first tokens, while they could still be the opener."""
        self._text, self._count, self._is_closed = b"", 0, False
        self._forced: list[int] = []
        self._check_budget()

    def copy(self) -> "Thought":
        other = copy.copy(self)
        other.undecided = self.undecided[:]
        return other

    def take(self, token: int) -> Sequence[int]:
        """The tokens that are now known to be the answer's."""
        thinking = self._thinking
        if self.is_over:
            return (token,)
        self._text += thinking.bytes_of(token)
        if not self.has_begun:
            self.undecided.append(token)
            self._text = self._text.lstrip()
            self.has_begun = self._text.startswith(thinking.opener)
            self.is_over = not (self.has_begun or thinking.opener.startswith(self._text))
            if not (self.has_begun or self.is_over):
                return ()
            answer, self.undecided, self._text = self.undecided if self.is_over else [], [], b""
            self._check_budget()
            return answer
        self._forced, self._count = self._forced[1:], self._count + 1
        if not self._is_closed and thinking.closer in self._text:
            self._is_closed = True
            self._forced = list(thinking.resume_tokens) if self._text.endswith(thinking.closer) else []
        self._text = self._text[-len(thinking.closer) :]
        self.is_over = self._is_closed and not (self._forced and self._before_grammar)
        self._check_budget()
        return ()

    def _check_budget(self) -> None:
        budget = self._thinking.budget
        if self.has_begun and budget is not None and self._count >= budget and not (self._is_closed or self._forced):
            self._forced = list(self._thinking.closer_tokens)

    def next_of_opener(self) -> Sequence[int]:
        tokens, count = self._thinking.opener_tokens, len(self.undecided)
        may_open = not (self.has_begun or self.is_over) and list(tokens[:count]) == self.undecided
        return tokens[count : count + 1] if may_open else ()

    def mask(self, words: int, banned: Collection[int] = ()) -> Array:
        forced = [] if self.is_over else self._forced[:1]
        mask = np.full(words, 0 if forced else 0xFFFFFFFF, np.uint32)
        allow(mask, forced or banned, bool(forced))
        return mask.view(np.int32)


class Budget:
    """The constraint on a reply that has no grammar."""

    def __init__(self, thinking: Thinking, words: int) -> None:
        self._thought, self._words, self._seen = Thought(thinking, before_grammar=False), words, 0

    def mask(self, reply: "array[int]") -> Array:
        for token in reply[self._seen :]:
            self._thought.take(token)
        self._seen = len(reply)
        return self._thought.mask(self._words)

    def branch(self) -> "Budget":
        """A copy, to ``take`` drafted tokens."""
        other = copy.copy(self)
        other._thought = self._thought.copy()
        return other

    def take(self, token: int) -> Array:
        self._thought.take(token)
        return self._thought.mask(self._words)


def allow(mask: Array, tokens: Collection[int], allowed: bool) -> None:
    for token in tokens:
        mask[token // 32] = int(mask[token // 32]) & ~(1 << token % 32) | allowed << token % 32
