"""Drafts from a smaller model, from n-grams and from a grammar, each as far as it raises the tokens per second.

A token is worth the time that one takes at the present speed. So a row is added to the step if its chance of being
right is worth more than the row, and the draft model runs once more if its guesses are likely to be worth that step.
"""

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable

from abreast.options.speculation import Speculation
from abreast.scheduler.draft import MOST_ROWS, MOST_SEQUENCES, Draft
from abreast.scheduler.draft_model import DraftModel, Guess
from abreast.scheduler.ngram import NgramMatcher, forced_drafts
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.step_cost import StepCost

_FIRST_CHANCE = 0.7
_LEVELS = 10
_PROBE_SHARE = 0.02
"""Of the time in which the draft model does not pay, so much goes to finding out whether it has begun to."""
_USUAL_REPLY = 128
"""A reply is expected to go on for as long as it has so far, and for at least so many tokens."""
_RETRY_TOKENS = 64
"""After the draft model's KV cache has had no room for a sequence."""
_MOST_SPEEDUP = 2.0
"""Long matches of n-grams end abruptly, so their speed says little about the next tokens."""


class _HitRate:
    __slots__ = ("_hits", "_memory", "_tries")

    def __init__(self, memory: float) -> None:
        self._memory, self._hits, self._tries = memory, 0.0, 0.0

    def record(self, hit: bool) -> None:
        self._hits, self._tries = self._hits * self._memory + hit, self._tries * self._memory + 1

    def chance(self, prior: float, weight: float) -> float:
        return (self._hits + weight * prior) / (self._tries + weight)


class _Agreement:
    """How often the draft model is right in one kind of reply: in all, and by the probability of its guess."""

    def __init__(self) -> None:
        self.overall, self.by_level = _HitRate(0.99), [_HitRate(0.99) for _ in range(_LEVELS)]


class _History:
    """Of one sequence."""

    def __init__(self, settings: Speculation, agreement: _Agreement) -> None:
        self.matcher, self._agreement, self._own = NgramMatcher(settings), agreement, _HitRate(0.97)
        self.retry_at = 0
        self._guesses: list[tuple[int, array[int], int]] = []
        """Unchecked: where each one's draft began, that draft with the guess at its end, and its level."""

    @property
    def chance(self) -> float:
        """That the draft model's next guess will be right."""
        return self._own.chance(self._agreement.overall.chance(_FIRST_CHANCE, 6), 12)

    def note(self, draft: Draft, guess: Guess) -> float:
        """Gives the chance that it is right, if the draft before it is."""
        level = min(int(math.exp(min(guess.logprob, 0.0)) * _LEVELS), _LEVELS - 1)
        self._guesses.append((len(draft.sequence.tokens), draft.tokens + array("i", [guess.token]), level))
        return self._agreement.by_level[level].chance(0.3 + 0.7 * (level + 0.5) / _LEVELS, 4)

    def follow(self, tokens: "array[int]") -> bool:
        """Checks the guesses, also one that was not drafted. True if the first of them was right."""
        self.matcher.follow(tokens)
        hits = []
        for start, guessed, level in self._guesses:
            came = tokens[start : start + len(guessed)]
            if len(came) == len(guessed) and came[:-1] == guessed[:-1]:
                hits.append(came[-1] == guessed[-1])
                for rate in (self._own, self._agreement.overall, self._agreement.by_level[level]):
                    rate.record(hits[-1])
        self._guesses.clear()
        return bool(hits) and hits[0]


class ModelProposer:
    def __init__(
        self, settings: Speculation, model: DraftModel, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.settings, self.model, self._clock = settings, model, clock
        self.steps = 0
        """Of the draft model."""
        self._cost, self._draft_cost = StepCost(), StepCost()
        self._agreements: defaultdict[tuple[bool, bool], _Agreement] = defaultdict(_Agreement)
        self._histories: dict[Sequence, _History] = {}
        self._proposed = self._probe_seconds = 0.0
        self._tokens = self._plain_steps = 10.0
        """Decaying sums: of a sequence's expected tokens, and of their time in steps without a draft."""
        self._token_seconds = 0.0
        """What a token is worth in this step."""
        self._rows = 0
        """Those that this step's drafts may still take."""

    def propose(self, sequences: list[Sequence]) -> list["array[int]"]:
        if len(sequences) > MOST_SEQUENCES or not self._cost.first:
            drafts = forced_drafts(sequences, self.settings)
        else:
            drafts = self._draft(sequences)
        self._proposed = self._clock()
        return drafts

    def committed(self, sequences: int, drafted: int) -> None:
        if self._proposed and sequences <= MOST_SEQUENCES:
            self._cost.record(sequences + drafted, self._clock() - self._proposed)
        self._proposed = 0.0

    def release(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)
        self.model.release(sequence)

    def _draft(self, sequences: list[Sequence]) -> list["array[int]"]:
        count, plain = len(sequences), self._cost.of(len(sequences))
        speedup = min(max(1.0, self._tokens / self._plain_steps), _MOST_SPEEDUP)
        self._token_seconds, self._rows = plain / count / speedup, MOST_ROWS
        drafts = [Draft(sequence, self.settings.num_speculative_tokens) for sequence in sequences]
        going = [draft for draft in drafts if draft.room]
        were_right = [draft for draft in going if self._history(draft.sequence).follow(draft.sequence.tokens)]
        seconds, first = 0.0, True
        while going := [draft for draft in going if self._without_model(draft)]:
            chosen = self._worth_a_step(going, first)
            if first and not chosen and (probed := self._to_probe(going, were_right, plain)):
                chosen = [probed]
            if not chosen:
                break
            taken, going = self._guess(chosen)
            seconds, first = seconds + taken, False
        self._tokens = 0.98 * self._tokens + 1 + sum(draft.expected for draft in drafts) / count
        seconds += self._cost.of(count + MOST_ROWS - self._rows)
        self._plain_steps = 0.98 * self._plain_steps + seconds / plain
        return [draft.tokens for draft in drafts]

    def _history(self, sequence: Sequence) -> _History:
        if (history := self._histories.get(sequence)) is None:
            assert sequence.sampling
            kind = sequence.sampling.noise_hash is None, sequence.sampling.is_masked
            history = self._histories[sequence] = _History(self.settings, self._agreements[kind])
        return history

    def _add(self, draft: Draft, token: int, chance: float) -> bool:
        pays = draft.chance * chance == 1 or draft.chance * chance * self._token_seconds > self._cost.row
        added = self._rows > 0 and pays and draft.add(token, chance)
        self._rows -= added
        return added

    def _without_model(self, draft: Draft) -> bool:
        """Adds forced tokens, and n-grams where the draft model would not repay its step. True if it may go on."""
        history, sequence = self._histories[draft.sequence], draft.sequence
        while draft.room and self._rows:
            if (forced := draft.forced) is not None:
                if not self._add(draft, forced, 1.0):
                    return False
                continue
            token, chance = history.matcher.next(sequence.tokens, draft.tokens)
            may_guess = history.retry_at <= len(sequence.tokens) <= self.model.context - len(draft.tokens)
            if may_guess and draft.chance * (history.chance - chance) * self._token_seconds > self._draft_cost.first:
                return True
            if not (chance and self._add(draft, token, chance)):
                return may_guess
        return False

    def _gain(self, draft: Draft) -> float:
        """The seconds that one more guess is expected to save, before the draft model's step is paid for."""
        chance = draft.chance * self._histories[draft.sequence].chance
        return chance * self._token_seconds - self._cost.row - self._draft_cost.row

    def _worth_a_step(self, drafts: list[Draft], first: bool) -> list[Draft]:
        """Those that the draft model is to go on with. The others get what n-grams have for them."""
        gains, price = {draft: gain for draft in drafts if (gain := self._gain(draft)) > 0}, self._draft_cost.of(0)
        if first and sum(gains.values()) > price:
            gains = {it: gain for it, gain in gains.items() if self._catches_up(it.sequence, gain - price / len(gains))}
        chosen = list(gains) if sum(gains.values()) > price else []
        for draft in (draft for draft in drafts if draft not in chosen):
            matcher = self._histories[draft.sequence].matcher
            while draft.room and self._add(draft, *matcher.next(draft.sequence.tokens, draft.tokens)):
                pass
        return chosen

    def _catches_up(self, sequence: Sequence, gain: float) -> bool:
        """Whether the rest of the reply is likely to repay the tokens that the draft model has not seen."""
        known = len(sequence.tokens)
        to_come = min(sequence.draft_limit - known, max(_USUAL_REPLY, known - sequence.prompt_length))
        return (self.model.behind(sequence) - 2) * self._draft_cost.row <= max(0.0, gain) * to_come

    def _to_probe(self, drafts: list[Draft], were_right: list[Draft], plain: float) -> Draft | None:
        """One to guess for although that seems not to pay. After a right guess, the next is tried at once."""
        self._probe_seconds += _PROBE_SHARE * plain
        for draft in drafts:
            sequence, cost = draft.sequence, self._draft_cost
            if draft.tokens or self._probe_seconds < (-cost.first if draft in were_right else cost.first):
                continue
            behind = self.model.behind(sequence)
            if draft in were_right or cost.of(behind) <= self._probe_seconds:
                self._probe_seconds -= cost.of(min(behind, self.model.step_tokens))
                return draft
        return None

    def _guess(self, drafts: list[Draft]) -> tuple[float, list[Draft]]:
        """One step of the draft model. Gives its usual seconds, but for catching up, and the drafts that have grown."""
        began = self._clock()
        rows, guesses = self.model.step(drafts)
        if rows:
            self._draft_cost.record(rows, self._clock() - began)
            self.steps += 1
        grown = []
        for draft, guess in guesses.items():
            history = self._histories[draft.sequence]
            if guess is None or guess.token < 0:
                history.retry_at = len(draft.sequence.tokens) + _RETRY_TOKENS
            elif self._add(draft, guess.token, history.note(draft, guess)):
                grown.append(draft)
        return self._draft_cost.of(min(rows, 2 * len(drafts))), grown
