"""Runs a draft model, with a KV cache of its own. Its copy of a sequence is computed only when it is to draft."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from abreast.core.step import Picked, Step
from abreast.scheduler.batch import Batch, Picks, Span, assemble
from abreast.scheduler.draft import Draft
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import StateManager


class Guess(NamedTuple):
    token: int
    logprob: float
    """The draft model's own."""


class DraftModel:
    """A copy's ``computed`` tokens are known to be the sequence's. Those from there to ``planned`` may be drafts."""

    def __init__(
        self, run: Callable[[Step], Picked], state: StateManager, step_tokens: int, context: int, vocabulary: int
    ) -> None:
        self.state, self.context = state, context
        self._run, self.step_tokens, self._vocabulary = run, step_tokens, vocabulary
        self._copies: dict[Sequence, Sequence] = {}

    def behind(self, sequence: Sequence) -> int:
        """Takes back the drafts that were wrong. Gives the tokens that it must compute before it can guess again."""
        state, tokens = self.state, sequence.tokens
        if (own := self._copies.get(sequence)) is None:
            own = self._copies[sequence] = Sequence(self._embeddable(tokens), None)
            own.computed = own.planned = state.look_up(own)
            state.admit(own, own.computed)
        known = len(own.tokens)
        if own.planned > (start := own.computed):
            right, most = start, min(own.planned, len(tokens) - 1)
            while right < most and (own.tokens[right] == tokens[right] or tokens[right] >= self._vocabulary):
                right += 1
            while state.recurrent and right > start and not state.recurrent.has(own, right):
                right -= 1
            state.roll_back(own, right)
            own.computed = own.planned = known = right
            state.advance(own, start)
            own.truncate(right)
        own.tokens += self._embeddable(tokens[known:])
        return len(tokens) - own.computed

    def _embeddable(self, tokens: "array[int]") -> "array[int]":
        """A prompt may hold ids that pad the model's embedding, and the draft model's may be padded less."""
        if max(tokens, default=0) < self._vocabulary:
            return tokens
        return array("i", [token if token < self._vocabulary else 0 for token in tokens])

    def step(self, drafts: list[Draft]) -> tuple[int, dict[Draft, Guess | None]]:
        """After ``behind``. Gives the step's rows, and the token after each draft, or None if there is no room for it.

        One that the step could not catch up with is left out.
        """
        batch, picks, guesses = Batch(self.step_tokens, 0, None), Picks(None), dict[Draft, Guess | None]()
        picking = []
        for draft in sorted(drafts, key=lambda it: len(it.sequence.tokens) - self._copies[it.sequence].planned):
            if not batch.tokens:
                break
            own, known = self._copies[draft.sequence], len(draft.sequence.tokens)
            own.tokens += self._embeddable(draft.tokens[len(own.tokens) - known :])
            stop = min(len(own.tokens), own.planned + batch.tokens)
            if not self.state.reserve(own, stop, batch.copies, keep_state=True):
                if own.planned == own.computed:
                    self.release(draft.sequence)
                    guesses[draft] = None
                continue
            batch.spans[own] = Span(own, own.planned, stop)
            batch.tokens -= stop - own.planned
            if stop == len(own.tokens):
                picks.guess(draft.sequence, self.step_tokens - batch.tokens - 1, draft.tokens)
                picking.append(draft)
        if not batch.spans:
            return 0, guesses
        try:
            picked = self._run(assemble(batch, self.state, 0, 0.0, picks).step)
        except BaseException:
            for draft in drafts:
                self.release(draft.sequence)
            raise
        for own, _, stop, _ in batch.spans.values():
            own.planned = stop
        tokens, logprobs = picked.words[::3].tolist(), picked.words.view(np.float32)[1::3].tolist()
        guesses.update(zip(picking, map(Guess, tokens, logprobs), strict=True))
        return self.step_tokens - batch.tokens, guesses

    def release(self, sequence: Sequence) -> None:
        if own := self._copies.pop(sequence, None):
            self.state.release(own)
