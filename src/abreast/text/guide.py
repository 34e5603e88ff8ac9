"""One reply's place in its grammar, and the mask of the tokens that may follow."""

import copy
import functools
import os
import re
import threading
import time
from array import array
from collections.abc import Callable, Collection, MutableSet
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from abreast.core.errors import one_line
from abreast.core.step import Array
from abreast.system.reservations import account
from abreast.text.chat.thinking import Thinking, Thought, allow
from abreast.text.grammar_source import matcher_of
from abreast.text.grammar_trial import Trial

TOO_LARGE = "it has grown past the memory that --max-memory leaves"
_INLINE_SECONDS, _INLINE_SECONDS_OF_ALL = 0.002, 0.02
"""What one guide, and all together, may add to a step. Slower ones are followed in other threads."""
_SLOW_SECONDS = 0.02
_DECAY = 0.8
_GROWTH_PER_SECOND, _STATE_BYTES = 256 << 20, 512
_RENEWALS = 2
"""The lexer that another guide has renewed may be full again."""
_STACK_BYTES = 16 << 20


class Compiled:
    """All copies of its matcher share one lexer, which keeps a state for all that any of their masks has tried."""

    def __init__(self, build: Callable[[], tuple[Any, Array]], trial: Trial) -> None:
        self._build, self.trial, self._lock = build, trial, threading.Lock()
        self.matcher, self.first = build()
        """``first`` is the mask of the first token."""
        self.generation = 0
        self.seconds = 0.0
        """All that its guides have taken. The lexer grows with that."""
        self.token_seconds = trial.token_seconds
        """What a token has lately taken any of them. Once one has been slow, the others know it beforehand."""

    def renewed(self, generation: int) -> tuple[Any, int]:
        """A matcher to use in place of one whose lexer is full, and its own generation."""
        with self._lock:
            if generation == self.generation:
                self.matcher, self.generation = self._build()[0], generation + 1
            return self.matcher.deep_copy(), self.generation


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
        self._compiled, self._endings, self._peers = compiled, endings, peers
        self._generation, self._matcher = compiled.generation, compiled.matcher.deep_copy()
        self._seen, self._matched = 0, array("i")
        self._account = account()
        self._thought = Thought(thinking, before_grammar=True) if thinking else None
        self._complete = False
        self._pending: Future[None] | None = None
        self._token_seconds = 0.0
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

    def branch(self) -> "Guide | None":
        """A copy, to ``take`` drafted tokens. None while masks are too slow to be made between steps."""
        if self.is_slow or self._matcher is None:
            return None
        other = copy.copy(self)
        other._matcher, other._matched = self._matcher.deep_copy(), self._matched[:]
        other._thought = self._thought and self._thought.copy()
        return other

    def take(self, token: int) -> Array | None:
        """For a branch: the mask after the token. None if the grammar is complete or has failed, or has become slow."""
        if self.is_slow:
            return None
        began, answer = time.perf_counter(), array("i", self._thought.take(token) if self._thought else (token,))
        self._matched += answer
        self._consume(self._matcher, answer, None)
        self._count_time(began)
        return None if self._complete or self.error else self._mask

    @property
    def _expected_seconds(self) -> float:
        return max(self._token_seconds, self._compiled.token_seconds)

    @property
    def is_slow(self) -> bool:
        return self._expected_seconds > min(_INLINE_SECONDS, _INLINE_SECONDS_OF_ALL / max(1, len(self._peers)))

    def follow_in_thread(self, reply: "array[int]") -> "Future[None]":
        """Once this is done, ``mask`` and ``complete`` take no time. They may not be called before."""
        worker = _worker(sum(self._expected_seconds > limit for limit in (_INLINE_SECONDS, _SLOW_SECONDS)))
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
        if worker and self._could_pass_ceiling():
            self._seen, self._mask, self.error = len(reply), np.zeros_like(self._mask), TOO_LARGE
            return
        matched = len(self._matched)
        for token in reply[self._seen :]:
            self._matched.extend(self._thought.take(token) if self._thought else (token,))
            self._seen += 1
        self._consume(matcher, self._matched[matched:], worker)
        for _ in range(_RENEWALS):
            if self.error and "too many states" in self.error:  # the reply itself needs few of them
                self._matcher, self._generation = self._compiled.renewed(self._generation)
                self._consume(self._matcher, self._matched, worker)
        self._count_time(began)

    def _count_time(self, began: float) -> None:
        taken = time.perf_counter() - began
        self.seconds, self._compiled.seconds = self.seconds + taken, self._compiled.seconds + taken
        self._token_seconds = max(taken, _DECAY * self._token_seconds)
        self._compiled.token_seconds = max(taken, _DECAY * self._compiled.token_seconds)

    def _could_pass_ceiling(self) -> bool:
        """A mask's growth is bounded by its time, and by about one state of the lexer for each token it tries."""
        seconds, tokens = self._expected_seconds, 32 * len(self._mask)
        growth = min(int(seconds * _GROWTH_PER_SECOND), tokens * _STATE_BYTES)
        return seconds > _INLINE_SECONDS and self._account.is_near_ceiling(growth)

    def _consume(self, matcher: Any, tokens: "array[int]", worker: _Worker | None) -> None:
        for token in tokens:
            worker.consume(matcher, token) if worker else matcher.consume_token(token)
        has_begun = self._thought is None or self._thought.is_over
        self._complete = has_begun and matcher.is_stopped() and not matcher.is_error()
        self._mask = self._next_mask(matcher)

    def _next_mask(self, matcher: Any) -> Array:
        first, thought = self._compiled.first, self._thought
        if thought and thought.has_begun and not thought.is_over:
            return thought.mask(len(first), banned=self._endings)
        undecided = thought.undecided if thought else []
        if undecided:
            matcher = matcher.deep_copy()
            fits = matcher.try_consume_tokens(undecided) == len(undecided)
            words = mask_of(matcher, len(first)) if fits and not matcher.is_stopped() else np.zeros_like(first)
        else:
            fits = True
            words = mask_of(matcher, len(first)) if self._matched and not self._complete else first.copy()
        self.error = short_error(matcher.get_error()) if matcher.is_error() else None
        if matcher.is_error():
            return np.zeros(len(words), np.int32)
        allow(words, self._endings, fits and matcher.is_accepting())
        allow(words, thought.next_of_opener() if thought else (), True)
        return words.view(np.int32)


def mask_of(matcher: Any, words: int) -> Array:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32)[:words].copy()


def short_error(text: str) -> str:
    """Without the dump of its state that llguidance appends, and its advice on settings that are not the user's."""
    if "NoExtension" in text:
        return "no text satisfies it"
    if "limits." in text:
        return "it is too complex"
    return one_line(re.split(r"<state>|<non-verbose/>|\nStack backtrace", text)[0])
