"""Continuous batching. Each step spends one budget of tokens, on the oldest sequences first."""

from collections import OrderedDict
from typing import NamedTuple

from abreast.core.step import NOT_FINITE, SAMPLER_BYTES, Array, Picked, Step
from abreast.scheduler.batch import Span, assemble
from abreast.scheduler.proposer import Proposer
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import Copies, StateManager


class Plan(NamedTuple):
    """It is in flight until it is committed or abandoned. Steps must run in the order in which they were planned."""

    step: Step
    spans: list[Span]
    only_decodes: bool


class TokenRun(NamedTuple):
    """A sequence has caught up with its tokens, or has failed."""

    sequence: Sequence
    tokens: list[int]
    """Already appended, unless the owner chooses. Several follow a right draft, and none if it is only scored."""
    records: Array | None = None
    failure: int | None = None
    """The code that came in place of the token after these."""


class Scheduler:
    """Each group must have its ``least_pages``. The oldest sequence can then always go on, and so every one ends."""

    def __init__(self, state: StateManager, budget: int, max_sequences: int, proposer: Proposer | None = None) -> None:
        self.state, self.proposer = state, proposer
        self.drafted = self.accepted = self.preemptions = 0
        self.running: dict[Sequence, None] = {}
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.most_owners: int | None = None
        """A limit on the requests whose sequences run at once."""
        self._budget, self._max_sequences = budget, max_sequences
        self._parents: dict[Sequence, Sequence] = {}
        self._in_flight: dict[Sequence, Span] = {}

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

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, even one in flight: steps run in order, so no later one finds its pages still in use."""
        if parent := self._parents.pop(sequence, None):
            parent.forks = [fork for fork in parent.forks if fork[0] is not sequence]
        self._start_forks(sequence, orphaned=True)
        if sequence in self.running:
            self._stop_running(sequence)
        self.waiting.pop(sequence, None)

    def restart(self) -> None:
        """For a KV cache that is lost. Sequences keep their tokens and are computed again; plans in flight are void."""
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.state.forget()

    def plan(self) -> Plan | None:
        """The next step, without the sequences in flight. None if nothing can run, or room had first to be made."""
        spans: list[Span] = []
        copies: Copies = []
        in_flight, budget, room, preemptions = self._in_flight, self._budget, SAMPLER_BYTES, self.preemptions
        coming = {name for span in in_flight.values() for name in self.state.uncached(*span[:3])}
        queue = iter([each for each in self.running if each.computed < len(each.tokens) and each not in in_flight])
        while budget > 0 and room > 0:
            sequence = next(queue, None) or (self._admit(coming) if self.preemptions == preemptions else None)
            if sequence is None:
                break
            start, stop = sequence.computed, min(len(sequence.tokens), sequence.computed + budget)
            if not self._make_room(sequence, stop, copies):
                break
            spans.append(Span(sequence, start, stop))
            budget, room = budget - (stop - start), room - sequence.sampler_bytes
            if self.waiting:
                coming.update(self.state.uncached(sequence, start, stop))
        if not spans:
            if self.waiting and self.running and not in_flight and self.preemptions == preemptions:
                # All that hold pages are beams, which wait for a beam that can get none. The youngest gives way.
                self._preempt(next(reversed(self.running)))
            return None
        only_decodes = self._budget - budget == len(spans)
        try:
            if self.proposer and only_decodes:  # a step with a prompt in it has rows enough
                self._add_drafts(self.proposer, spans, copies, budget, room)
            step = assemble(spans, self.state.groups, copies)
        except BaseException:  # from a proposer or a grammar: the pages that were to be copied never will be
            for span in reversed(spans):
                self._preempt(span.sequence)
            raise
        in_flight.update({span.sequence: span for span in spans})
        return Plan(step, spans, only_decodes)

    def abandon(self, plan: Plan) -> None:
        """For a step that did not finish. Its pages may hold anything, so its sequences are computed again."""
        for span in reversed(plan.spans):
            if self._in_flight.get(span.sequence) is span:
                self._preempt(span.sequence)

    def commit(self, plan: Plan, picked: Picked) -> list[TokenRun]:
        """Takes a step's result. The caller removes the sequences that are done or have failed."""
        if self.proposer and plan.only_decodes:
            self.proposer.committed(len(plan.spans), len(plan.step.tokens) - len(plan.spans))
        tokens, stop, runs = picked.words[picked.starts[:-1]].tolist(), 0, []
        for span in plan.spans:
            sequence, scored = span.sequence, len(span.scored)
            first, stop = stop, stop + scored + span.samples + len(span.draft)
            if self._in_flight.get(sequence) is not span:  # it was removed or restarted meanwhile
                continue
            del self._in_flight[sequence]
            if NOT_FINITE not in tokens[first:stop]:
                if scored:
                    records = picked.records(first, scored, sequence.score_top)
                    sequence.scores[sequence.scored : sequence.scored + scored] = records
                    sequence.scored += scored
                if run := self._advance(span, tokens[first + scored : stop], picked, first + scored):
                    runs.append(run)
            elif span.draft:  # the fault may be the draft's, so the token is computed again without one
                sequence.draft_limit = 0
                self.state.roll_back(sequence, span.start)
            else:
                self.state.forget(sequence)
                runs.append(TokenRun(sequence, [], failure=NOT_FINITE))
        return runs

    def _add_drafts(self, proposer: Proposer, spans: list[Span], copies: Copies, budget: int, room: int) -> None:
        """Drafts take only the tokens, sampler bytes and pages that the step leaves over, and preempt nothing."""
        for index, draft in enumerate(proposer.propose([span.sequence for span in spans])):
            span = spans[index]
            if draft and span.samples:
                each = 1 + span.sequence.sampler_bytes
                count = max(0, min(len(draft), budget, room // each))
                while count and not self.state.reserve(span.sequence, span.stop + count, copies):
                    count -= 1
                spans[index] = span._replace(draft=draft[:count])
                budget, room, self.drafted = budget - count, room - count * each, self.drafted + count

    def _advance(self, span: Span, sampled: list[int], picked: Picked, first: int) -> TokenRun | None:
        """``sampled`` starts at pick ``first``. Each token counts as long as the draft before it was right."""
        sequence, right, run = span.sequence, 0, None
        while right < len(span.draft) and span.draft[right] == sampled[right]:
            right += 1
        if span.draft:
            self.state.roll_back(sequence, span.stop + right)
            self.accepted += right
        if sampled and (sampling := sequence.sampling):
            tokens, top = sampled[: right + 1], sampling.params.logprobs
            failure = tokens.pop() if tokens[-1] < 0 else None
            run = TokenRun(sequence, tokens, None if top is None else picked.records(first, len(tokens), top), failure)
            if not sampling.owner_chooses:
                sequence.tokens.extend(tokens)
        elif span.stop == len(sequence.tokens):
            run = TokenRun(sequence, [])
        sequence.computed = span.stop + right
        if sequence.forks:  # first, since they may need pages that are about to leave a window
            self._start_forks(sequence)
        self.state.advance(sequence, span.start)
        return run

    def _admit(self, coming: set[bytes]) -> Sequence | None:
        """Starts the first in line, if there are pages for its tokens and one more for each sequence that runs.

        It waits for a part of its prefix that a planned step computes: ``coming`` has the names of those pages.
        """
        if not self.waiting or len(self.running) >= self._max_sequences:
            return None
        sequence = next(iter(self.waiting))
        if self.running and sum(each.width for each in self.running) + sequence.width > self._max_sequences:
            return None
        if self.most_owners and len({sequence.owner, *(each.owner for each in self.running)}) > self.most_owners:
            return None
        hit = self.state.look_up(sequence)
        if coming and not coming.isdisjoint(sequence.page_names(hit, len(sequence.tokens) - 1)):
            return None
        if not self.state.admit(sequence, hit, self._budget, spare=len(self.running)):
            return None
        del self.waiting[sequence]
        self._start_running(sequence, hit)
        return sequence

    def _start_running(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = computed
        if sequence.cached is None:
            sequence.cached = computed
        self.running[sequence] = None

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self._in_flight.pop(sequence, None)
        self.state.release(sequence)

    def _make_room(self, sequence: Sequence, stop: int, copies: Copies) -> bool:
        """Preempts the youngest until there is room. False if that is the sequence itself, or is in flight."""
        while sequence in self.running:
            if self.state.reserve(sequence, stop, copies):
                return True
            if (youngest := next(reversed(self.running))) in self._in_flight:
                break
            self._preempt(youngest)
        return False

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._stop_running(sequence)
        awaits_owner, sequence.computed = sequence.computed == len(sequence.tokens), 0
        if not awaits_owner:  # or else ``extend`` brings it back
            self._put_first(sequence)

    def _put_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _start_forks(self, parent: Sequence, orphaned: bool = False) -> None:
        """Only running sequences hold pages, since only they can be preempted. A fork that cannot run joins the queue.

        A parent in flight shares nothing: its step may have a page to copy, and may yet be abandoned.
        """
        forks, parent.forks, queued = parent.forks, [], []
        computed = 0 if parent in self._in_flight else parent.computed
        for child, shared in forks:
            if computed < shared and not orphaned:
                parent.forks.append((child, shared))
                continue
            del self._parents[child]
            may_run = 0 < shared <= computed and len(self.running) < self._max_sequences
            if may_run and self.state.fork(parent, child, shared):
                self._start_running(child, shared)
            else:
                queued.append(child)
        for child in reversed(queued):
            if parent in self.running:
                self._put_first(child)
            else:
                self.add(child)
