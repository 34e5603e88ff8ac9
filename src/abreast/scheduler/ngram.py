"""Drafts from the context: what followed the last few tokens once before is the guess at what follows them now."""

import time
from array import array
from collections.abc import Callable

from abreast.options.speculation import Speculation
from abreast.scheduler.draft import MOST_ROWS, MOST_SEQUENCES, Draft
from abreast.scheduler.sequence import Sequence

_PRIOR = (0.0, 0.1, 0.2, 0.35, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.85, 0.85, 0.9)
"""The chance that a match of each length goes on, until a sequence has statistics of its own."""
_LONGEST = len(_PRIOR) - 1
_PRIOR_WEIGHT, _MEMORY = 3.0, 0.95
_NO_GUESS = 0, 0.0


class NgramMatcher:
    """Follows one sequence. It checks every guess, drafted or not, and so learns at no cost how far to trust them."""

    def __init__(self, settings: Speculation) -> None:
        self._settings = settings
        self._seen = self._source = self._run = 0
        """The ``_run`` tokens before ``_seen`` equal those before ``_source``."""
        self._hits, self._tries = [0.0] * len(_PRIOR), [0.0] * len(_PRIOR)

    def chance(self, ahead: int) -> float:
        """That the guess so many tokens ahead is right, if those before it are."""
        run = min(self._run + ahead, _LONGEST) if self._run else 0
        return (self._hits[run] + _PRIOR_WEIGHT * _PRIOR[run]) / (self._tries[run] + _PRIOR_WEIGHT)

    def follow(self, tokens: "array[int]") -> None:
        while self._run and self._seen < len(tokens):
            run, hit = min(self._run, _LONGEST), tokens[self._source] == tokens[self._seen]
            self._hits[run], self._tries[run] = self._hits[run] * _MEMORY + hit, self._tries[run] * _MEMORY + 1
            self._seen, self._source, self._run = self._seen + 1, self._source + 1, self._run + 1 if hit else 0
        if self._run < self._settings.prompt_lookup_max:
            self._search(tokens)

    def next(self, tokens: "array[int]", draft: "array[int]") -> tuple[int, float]:
        """The guess at the token after the draft, and its chance. A match that reaches the end repeats itself."""
        if not self._run:
            return _NO_GUESS
        count = len(draft) + 1
        known = tokens[self._source : self._source + count]
        guess = (known * (count // len(known) + 1))[:count]
        return (guess[-1], self.chance(len(draft))) if guess[:-1] == draft else _NO_GUESS

    def _search(self, tokens: "array[int]") -> None:
        """For the latest of the longest matches."""
        data, size, self._seen = tokens.tobytes(), tokens.itemsize, len(tokens)
        length, end = max(self._run + 1, self._settings.prompt_lookup_min), len(data) - size
        while length <= min(self._settings.prompt_lookup_max, len(tokens) - 1):
            if (found := data.rfind(data[-length * size :], 0, end)) < 0:
                return
            if found % size:
                end = found + length * size - 1
                continue
            self._source, self._run, end = found // size + length, length, found + length * size
            length += 1


def forced_drafts(sequences: list[Sequence], settings: Speculation) -> list["array[int]"]:
    """Only the tokens that constraints force. Their rows are never in vain, so they pay in a step of any size."""
    drafts, left = [array("i")] * len(sequences), MOST_ROWS
    for index, sequence in enumerate(sequences):
        if left and sequence.edits and sequence.sampling and sequence.sampling.constraint:
            draft = Draft(sequence, min(left, settings.num_speculative_tokens))
            while draft.room and (token := draft.forced) is not None and draft.add(token, 1.0):
                left -= 1
            drafts[index] = draft.tokens
    return drafts


class NgramProposer:
    """Drafts as far as that raises the expected tokens per second."""

    def __init__(self, settings: Speculation, clock: Callable[[], float] = time.perf_counter) -> None:
        self.settings, self._clock, self._began = settings, clock, 0.0
        self._row_cost = 0.2
        """What one more row adds to a step, as a share of a step with one row. It is measured as drafts are tried."""
        self._plain = 0, 0.0
        """Of the last steps without a draft: the number of sequences, and the mean of their seconds."""

    def propose(self, sequences: list[Sequence]) -> list["array[int]"]:
        self._began = self._clock()
        if len(sequences) > MOST_SEQUENCES:
            return forced_drafts(sequences, self.settings)
        drafts = [Draft(sequence, self.settings.num_speculative_tokens) for sequence in sequences]
        expected, cost, left = float(len(sequences)), self._cost(len(sequences)), MOST_ROWS
        for draft in (draft for draft in drafts if draft.room):
            sequence = draft.sequence
            matcher = sequence.proposer_state = sequence.proposer_state or NgramMatcher(self.settings)
            matcher.follow(sequence.tokens)
            while draft.room and left:
                forced = draft.forced
                token, chance = matcher.next(sequence.tokens, draft.tokens) if forced is None else (forced, 1.0)
                pays = draft.chance * chance * cost > self._row_cost * expected
                if not ((pays or (forced is not None and draft.chance == 1)) and draft.add(token, chance)):
                    break
                expected, cost, left = expected + draft.chance, cost + self._row_cost, left - 1
        return [draft.tokens for draft in drafts]

    def release(self, sequence: Sequence) -> None:
        """Its matcher follows from its tokens, and stays with it through a preemption."""

    def committed(self, sequences: int, drafted: int) -> None:
        seconds = self._clock() - self._began
        same, plain = self._plain[0] == sequences, self._plain[1]
        if not drafted:
            self._plain = sequences, (3 * plain + min(seconds, 2 * plain)) / 4 if same else seconds
            self._row_cost -= 0.002 * max(0.0, self._row_cost - 0.2)  # or a slow spell would end drafts for good
        elif same and plain > 0:
            measured = (seconds / plain - 1) * self._cost(sequences) / drafted
            self._row_cost = max(0.01, self._row_cost + 0.02 * min(drafted, 5) * (min(measured, 1.0) - self._row_cost))

    def _cost(self, rows: int) -> float:
        return 1 + (rows - 1) * self._row_cost
