"""One reply's place in its grammar, and the mask of the tokens that may follow."""

import functools
import os
import re
import time
from array import array
from collections.abc import Collection, MutableSet
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from abreast.core.errors import one_line
from abreast.core.step import Array
from abreast.text.grammar_source import matcher_of
from abreast.text.grammar_trial import Trial

_INLINE_SECONDS, _INLINE_SECONDS_OF_ALL = 0.002, 0.02
"""What one guide, and all together, may add to a step. Slower ones are followed in other threads."""
_SLOW_SECONDS = 0.02
_DECAY = 0.8
_STACK_BYTES = 16 << 20


class Thinking(NamedTuple):
    """A model may think freely between these tokens, before the grammar begins."""

    opener: int
    closer: int
    opened: bool
    """The prompt has written the opener."""


@dataclass(frozen=True, eq=False)
class Compiled:
    matcher: Any
    first: Array
    """The mask of the first token."""
    trial: Trial


class _Worker:
    """A thread for slow guides."""

    def __init__(self) -> None:
        import llguidance

        os.environ.setdefault("RUST_MIN_STACK", str(_STACK_BYTES))  # llguidance recurses along chains of rules
        self.thread = ThreadPoolExecutor(1, "abreast-mask")
        self._executor = llguidance.LLExecutor(1)
        self._stopped = matcher_of("", llguidance.LLTokenizer("byte"))

    def consume(self, matcher: Any, token: int) -> None:
        """llguidance releases the GIL only if it is given several matchers, so one that does nothing goes along."""
        self._executor.consume_token_par([(matcher, token), (self._stopped, 0)])


@functools.cache
def _worker(level: int) -> _Worker:
    """One for each level of cost, so that no guide waits for those that are far slower."""
    return _Worker()


class Guide:
    """It depends only on the reply's tokens, so it survives preemption."""

    def __init__(
        self, compiled: Compiled, endings: Collection[int], thinking: Thinking | None, peers: "MutableSet[Guide]"
    ) -> None:
        """``peers`` are all the guides that are open. It joins them."""
        self._compiled, self._endings, self._thinking, self._peers = compiled, endings, thinking, peers
        self._matcher = compiled.matcher.deep_copy()
        self._seen = self._matched = 0
        self._inside = bool(thinking and thinking.opened)
        self._complete = False
        self._pending: Future[None] | None = None
        self._token_seconds = compiled.trial.token_seconds
        self.seconds = 0.0
        """All that it has taken."""
        self.error: str | None = None
        self._mask = self._next_mask(self._matcher)
        peers.add(self)

    def mask(self, reply: "array[int]") -> Array:
        self._follow(reply)
        return self._mask

    def complete(self, reply: "array[int]") -> bool:
        """Nothing more can follow."""
        self._follow(reply)
        return self._complete

    @property
    def is_slow(self) -> bool:
        return self._token_seconds > min(_INLINE_SECONDS, _INLINE_SECONDS_OF_ALL / max(1, len(self._peers)))

    def follow_in_thread(self, reply: "array[int]") -> "Future[None]":
        """Once this is done, ``mask`` and ``complete`` take no time. They may not be called before."""
        worker = _worker(sum(self._token_seconds > limit for limit in (_INLINE_SECONDS, _SLOW_SECONDS)))
        self._pending = worker.thread.submit(self._follow, reply, worker)
        return self._pending

    def close(self) -> None:
        """Frees its memory, however long the reply then waits for its reader."""
        if self._pending:
            self._pending.cancel()
        self._peers.discard(self)
        self._matcher = self._pending = None

    def _follow(self, reply: "array[int]", worker: _Worker | None = None) -> None:
        began, matcher = time.perf_counter(), self._matcher
        if self._seen == len(reply) or matcher is None:
            return
        for token in reply[self._seen :]:
            if self._inside:
                self._inside = token != (self._thinking and self._thinking.closer)
            elif self._thinking and self._seen == 0 and token == self._thinking.opener:
                self._inside = True
            else:
                worker.consume(matcher, token) if worker else matcher.consume_token(token)
                self._matched += 1
            self._seen += 1
        self._complete = not self._inside and matcher.is_stopped() and not matcher.is_error()
        self._mask = self._next_mask(matcher)
        taken = time.perf_counter() - began
        self._token_seconds, self.seconds = max(taken, _DECAY * self._token_seconds), self.seconds + taken

    def _next_mask(self, matcher: Any) -> Array:
        first = self._compiled.first
        if self._inside:
            words = np.full_like(first, 0xFFFFFFFF)
        else:
            words = mask_of(matcher, len(first)) if self._matched and not self._complete else first.copy()
        if matcher.is_error():
            self.error = short_error(matcher.get_error())
            return np.zeros(len(words), np.int32)
        may_end = not self._inside and matcher.is_accepting()
        for token in self._endings:
            _set(words, token, may_end)
        if self._thinking and self._seen == 0:
            _set(words, self._thinking.opener, True)
        return words.view(np.int32)


def _set(words: Array, token: int, allowed: bool) -> None:
    words[token // 32] = int(words[token // 32]) & ~(1 << token % 32) | allowed << token % 32


def mask_of(matcher: Any, words: int) -> Array:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32)[:words].copy()


def short_error(text: str) -> str:
    """Without the dump of its state that llguidance appends, and its advice on settings that are not the user's."""
    if "NoExtension" in text:
        return "no text satisfies it"
    if "limits." in text:
        return "it is too complex"
    return one_line(re.split(r"<state>|<non-verbose/>|\nStack backtrace", text)[0])
