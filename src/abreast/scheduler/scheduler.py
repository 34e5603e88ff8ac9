"""Continuous batching. Each step spends one budget of tokens, on the oldest sequences first."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from abreast.core.sizes import ceil_div
from abreast.core.step import NOT_FINITE, PAGE, SAMPLER_BYTES, Array, Picked, Step
from abreast.scheduler import prefix
from abreast.scheduler.batch import Span, assemble
from abreast.scheduler.drafts import Drafter, Echo
from abreast.scheduler.pages import PagePool
from abreast.scheduler.sequence import Sequence


class Progress(NamedTuple):
    """A sequence has caught up with its tokens, or has failed."""

    sequence: Sequence
    token: int | None
    """The new token, appended unless its owner chooses; a negative code for a failure; None if it is only scored."""
    record: Array | None = None
    further: tuple["Progress", ...] = ()
    """The tokens that a right draft has won. The owner takes each through ``accept``, unless the reply has ended."""


class Scheduler:
    """The pool must hold the longest sequence. The oldest can then always go on, and so every sequence ends."""

    def __init__(
        self, pages: int, budget: int, seats: int, prefix_caching: bool, drafter: Drafter | None = None
    ) -> None:
        self.drafter = drafter
        self.drafted = self.accepted = 0
        self.pool = PagePool(pages)
        self.running: dict[Sequence, None] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self.most_owners: int | None = None
        """Of the sequences that run."""
        self._budget = budget
        self._seats = seats
        self._prefix_caching = prefix_caching
        self._parents: dict[Sequence, Sequence] = {}
        self._planned: list[Span] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def fork(self, parent: Sequence, child: Sequence, shared: int) -> None:
        """Adds a child whose first ``shared`` tokens are the parent's. It starts once the parent has computed them."""
        parent.forks.append((child, min(shared, child.reusable)))
        self._parents[child] = parent
        self._start_forks(parent)

    def extend(self, sequence: Sequence, token: int) -> None:
        """Gives a sequence that waits for its owner the next token."""
        sequence.tokens.append(token)
        if sequence not in self.running:
            self._put_first(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Takes back generated tokens. Call it between steps."""
        self._start_forks(sequence, orphaned=True)
        sequence.cut(length)
        self._release(sequence, keep=ceil_div(length, PAGE))

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, in whatever state it is."""
        if parent := self._parents.pop(sequence, None):
            parent.forks = [fork for fork in parent.forks if fork[0] is not sequence]
        self._start_forks(sequence, orphaned=True)
        self._release(sequence)
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)

    def restart(self) -> None:
        """For a cache whose contents are lost. Every sequence keeps its tokens, and is computed again."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.pool.forget_all()

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to do, or room had first to be made."""
        for span in reversed(self._planned):  # of a step that was cut short, whose pages may hold anything
            if span.sequence in self.running:
                self._preempt(span.sequence)
        spans: list[Span] = []
        copies: list[tuple[int, int]] = []
        coming: set[bytes] = set()
        budget, room, preemptions = self._budget, SAMPLER_BYTES, self.preemptions
        queue = iter([sequence for sequence in self.running if sequence.computed < len(sequence.tokens)])
        while budget > 0 and room > 0:
            sequence = next(queue, None) or (self._admit(coming) if self.preemptions == preemptions else None)
            if sequence is None or not self._make_room(sequence, copies):
                break
            spans.append(Span(sequence, sequence.computed, min(len(sequence.tokens), sequence.computed + budget)))
            budget -= spans[-1].stop - spans[-1].start
            if self.waiting and self._prefix_caching:
                coming.update(prefix.filling(*spans[-1][:3]))
            room -= sequence.draws.step_bytes if sequence.draws else 0
        self._planned = spans
        if self.drafter and self._budget - budget == len(spans):  # a step with a prompt in it has rows enough
            self._draft(self.drafter, budget, room)
        if not spans and self.waiting and self.running and self.preemptions == preemptions:
            self._preempt(next(reversed(self.running)))  # all with pages wait for an owner, who waits for one without
        return assemble(spans, copies) if spans else None

    def _draft(self, drafter: Drafter, budget: int, room: int) -> None:
        """Drafts take only what the step leaves over, and preempt nothing."""
        spans = {
            at: span for at, span in enumerate(self._planned) if span.samples and span.stop < span.sequence.draft_limit
        }
        candidates = []
        for sequence, _, stop, _ in spans.values():
            sequence.echo = sequence.echo or Echo(drafter.settings)
            candidates.append((sequence.echo, sequence.tokens, sequence.draft_limit - stop))
        counts = drafter.counts(candidates, len(self._planned))
        for (at, span), (echo, tokens, _), count in zip(spans.items(), candidates, counts, strict=True):
            pages, draws = span.sequence.pages, span.sequence.draws
            each = 1 + (draws.step_bytes if draws else 0)
            if (count := min(count, budget, room // each, (len(pages) + self.pool.free) * PAGE - span.stop)) > 0:
                pages.extend([self.pool.take() for _ in range(ceil_div(span.stop + count, PAGE) - len(pages))])
                self._planned[at] = span._replace(draft=echo.guess(tokens, count))
                budget, room, self.drafted = budget - count, room - count * each, self.drafted + count

    def accept(self, progress: Progress) -> None:
        """Appends one of the ``further`` tokens. The one before it was computed as a draft."""
        sequence = progress.sequence
        self._computed(sequence, len(sequence.tokens))
        self.accepted += 1
        if progress.token is not None and progress.token >= 0:
            sequence.tokens.append(progress.token)

    def commit(self, picked: Picked) -> list[Progress]:
        """Takes the result of the planned step. The caller removes the sequences that are done or have failed."""
        tokens, index = picked.words[picked.starts[:-1]].tolist(), 0
        progress = []
        for span in self._planned:
            sequence, scored, samples = span.sequence, len(span.scored), span.samples + len(span.draft)
            first, index = index, index + scored + samples
            if span.draft and NOT_FINITE in tokens[first:index]:  # the fault may be the draft's, so it goes again
                sequence.draft_limit = 0
                self._release(sequence, keep=ceil_div(span.stop, PAGE))
                continue
            if NOT_FINITE in tokens[first:index]:
                for page in sequence.pages:
                    self.pool.forget(page)
                progress.append(Progress(sequence, NOT_FINITE))
                continue
            if scored:
                records = picked.records(first, scored, sequence.score_top)
                sequence.scores[sequence.scored : sequence.scored + scored] = records
                sequence.scored += scored
            self._computed(sequence, span.stop)
            if sequence.forks:
                self._start_forks(sequence)
            if samples:
                progress.append(self._sampled(span, picked, tokens, index - samples))
            elif span.stop == len(sequence.tokens):
                progress.append(Progress(sequence, None))
        self._planned = []
        return progress

    def _computed(self, sequence: Sequence, stop: int) -> None:
        start, sequence.computed = sequence.computed, stop
        if self._prefix_caching:
            prefix.publish(self.pool, sequence, start)

    def _sampled(self, span: Span, picked: Picked, tokens: list[int], first: int) -> Progress:
        sequence, right = span.sequence, 0
        assert sequence.draws is not None
        while right < len(span.draft) and span.draft[right] == tokens[first + right]:
            right += 1
        self._release(sequence, keep=ceil_div(span.stop + right, PAGE))
        top = sequence.draws.params.logprobs
        won = [
            Progress(sequence, tokens[at], None if top is None else picked.records(at, 1, top))
            for at in range(first, first + right + 1)
        ]
        if tokens[first] >= 0 and not sequence.draws.chooses:
            sequence.tokens.append(tokens[first])
        return won[0]._replace(further=tuple(won[1:])) if right else won[0]

    def _admit(self, coming: set[bytes]) -> Sequence | None:
        """Seats the first in line, if there are pages for all its tokens and one more for each that runs.

        It waits a step for a prefix that this one computes, which is in ``coming``.
        """
        if not self.waiting or len(self.running) >= self._seats:
            return None
        sequence, pool = next(iter(self.waiting)), self.pool
        if self.running and sum(each.seats for each in self.running) + sequence.seats > self._seats:
            return None
        if self.most_owners and len({sequence.owner, *(each.owner for each in self.running)}) > self.most_owners:
            return None
        if coming and prefix.awaits(pool, sequence, coming):
            return None
        found = prefix.lookup(pool, sequence) if self._prefix_caching else []
        needed = ceil_div(len(sequence.tokens), PAGE) - sum(page in pool.holders for page in found)
        if needed + len(self.running) > pool.free:
            return None
        del self.waiting[sequence]
        self._seat(sequence, found, len(found) * PAGE)
        return sequence

    def _seat(self, sequence: Sequence, pages: list[int], computed: int) -> None:
        for page in pages:
            self.pool.hold(page)
        sequence.pages.extend(pages)
        sequence.computed = computed
        if sequence.cached is None:
            sequence.cached = computed
        self.running[sequence] = None

    def _make_room(self, sequence: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Gives it pages of its own to write in, at the cost of the youngest. False if that is the sequence itself."""
        pool, pages, current = self.pool, sequence.pages, sequence.computed // PAGE
        while sequence in self.running:
            shared = current < len(pages) and pool.holders[pages[current]] > 1
            missing = ceil_div(len(sequence.tokens), PAGE) - len(pages)
            if shared + missing > pool.free:
                self._preempt(next(reversed(self.running)))
                continue
            if shared:
                copies.append((pages[current], pool.take()))
                pool.release(pages[current])
                pages[current] = copies[-1][1]
            pages.extend(pool.take() for _ in range(missing))
            pool.forget(pages[current])  # about to change, if it was full once
            return True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        del self.running[sequence]
        self._release(sequence)
        idle, sequence.computed = sequence.computed == len(sequence.tokens), 0
        if not idle:  # or it comes back with its next token
            self._put_first(sequence)

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: Sequence, keep: int = 0) -> None:
        """Tail first, so that the start of a prefix is the last to be evicted."""
        while len(sequence.pages) > keep:
            self.pool.release(sequence.pages.pop())

    def _start_forks(self, parent: Sequence, orphaned: bool = False) -> None:
        """Only a running sequence may hold pages, since only those can be preempted. A fork with no seat waits."""
        forks, parent.forks, unseated = parent.forks, [], []
        for child, shared in forks:
            if parent.computed < shared and not orphaned:
                parent.forks.append((child, shared))
                continue
            del self._parents[child]
            if 0 < shared <= parent.computed and len(self.running) < self._seats:
                self._seat(child, parent.pages[: ceil_div(shared, PAGE)].tolist(), shared)
            else:
                unseated.append(child)
        for child in reversed(unseated):
            if parent in self.running:
                self._put_first(child)
            else:
                self.add(child)

    def audit(self) -> None:
        """Raises AssertionError unless the books balance."""
        self.pool.audit()
        assert self.pool.holders == Counter(page for sequence in self.running for page in sequence.pages)
        assert len(self.running) <= self._seats
        assert not any(sequence.pages or sequence.computed for sequence in (*self.waiting, *self._parents))
        for sequence in self.running:
            assert sequence.computed <= min(len(sequence.tokens), len(sequence.pages) * PAGE)
            assert len(sequence.pages) <= ceil_div(len(sequence.tokens), PAGE)
