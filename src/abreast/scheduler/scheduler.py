"""Continuous batching. Each step spends one budget of tokens, which ``prefill`` shares between the requests."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from abreast.core.step import NOT_FINITE, PAGE, SAMPLER_BYTES, Array, Picked
from abreast.scheduler.adapters import SlotTable
from abreast.scheduler.batch import NO_DRAFT, Batch, Plan, Span, assemble
from abreast.scheduler.disk_prefixes import DiskPrefixes
from abreast.scheduler.displacement import victims
from abreast.scheduler.draft import MOST_SEQUENCES
from abreast.scheduler.overlap import Overlap
from abreast.scheduler.pacing import Pacer
from abreast.scheduler.prefill import BY_RANK, PrefillShares, interleaved
from abreast.scheduler.proposer import Proposer
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import StateManager
from abreast.scheduler.waiting import Waiting

_LOOK_AHEAD = 8
"""A sequence that starts looks for a prefix in common with so many of those that wait."""
_new = tuple.__new__
"""Makes a named tuple without a call in Python, where each step makes one for each sequence."""


class TokenRun(NamedTuple):
    """A sequence has caught up with its tokens, or has failed."""

    sequence: Sequence
    tokens: list[int]
    """Already appended, unless the owner chooses. Several follow a right draft, and none if it is only scored."""
    records: Array | None = None
    failure: int | None = None
    """The code that came in place of the token after these."""


class Scheduler:
    """Each group must have its ``least_pages``. Every sequence then ends, since the oldest that runs can always go on:
    it is never preempted for pages, it is displaced only by a more urgent priority, and its prompt is served first.
    """

    def __init__(
        self,
        state: StateManager,
        budget: int,
        max_sequences: int,
        proposer: Proposer | None = None,
        edit_bytes: int = SAMPLER_BYTES,
        pacer: Pacer | None = None,
        adapter_slots: int = 0,
        overlap: Overlap | None = None,
    ) -> None:
        self.state, self.proposer, self.pacer = state, proposer, pacer or Pacer()
        self.drafted = self.accepted = self.preemptions = 0
        self.drafts: dict[int, int] = {}
        """How many drafts had each number of right tokens."""
        self.running: dict[Sequence, None] = {}
        self.waiting = Waiting()
        self.adapters = SlotTable(adapter_slots)
        self.most_owners: int | None = None
        """A limit on the requests whose sequences run at once."""
        self.disk: DiskPrefixes | None = None
        self.most_masks = budget
        """In a step. A sequence needs one, and under a constraint one more for each drafted token."""
        self._budget, self._max_sequences, self._edit_bytes = budget, max_sequences, edit_bytes
        self._parents: dict[Sequence, Sequence] = {}
        self.overlap = overlap or Overlap()
        self._steps, self._edits_overflowed = 0, False

    def use_disk(self, disk: DiskPrefixes) -> None:
        weak = weakref.proxy(disk)  # a cycle would keep the KV cache of an engine that was dropped
        self.disk, self.state.on_advance = disk, lambda sequence, start: weak.advanced(sequence, start)

    @property
    def is_reading(self) -> bool:
        """The last ``plan`` has read part of a prefix from disk, and the next will go on with it."""
        return bool(self.disk and self.disk.is_reading)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        """To the queue of its flow."""
        self.waiting.add(sequence, len(sequence.tokens) - self.state.look_up(sequence), first)

    def fork(self, parent: Sequence, child: Sequence, shared: int) -> None:
        """Adds a child whose first ``shared`` tokens are the parent's. It starts once the parent has computed them."""
        parent.forks.append((child, min(shared, child.reusable)))
        self._parents[child], child.flow = parent, parent.flow
        self._start_forks(parent)

    def extend(self, sequence: Sequence, token: int) -> None:
        """Gives a sequence that waits for its owner the next token."""
        sequence.tokens.append(token)
        if sequence not in self.running:
            self.add(sequence, first=True)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, even one in flight: steps run in order, so no later one finds its pages still in use."""
        if parent := self._parents.pop(sequence, None):
            parent.forks = [fork for fork in parent.forks if fork[0] is not sequence]
        self._start_forks(sequence, orphaned=True)
        if sequence in self.running:
            self._stop_running(sequence)
            self.waiting.renew_ticket(sequence.flow)
        self.waiting.discard(sequence)

    def restart(self) -> None:
        """For a KV cache that is lost. Sequences keep their tokens and are computed again; plans in flight are void."""
        for sequence in sorted(self.running, key=BY_RANK)[::-1]:
            self._preempt(sequence)
        self.overlap.plans.clear()
        self.state.forget()

    def plan(self) -> Plan | None:
        """The step after those in flight. None if nothing can run, or room had first to be made."""
        # Drafts need the last token, and gain more than feeding it forward as long as the sequences are few.
        feeds = None if self.proposer and len(self.running) <= MOST_SEQUENCES else self.overlap.feeds
        batch, began, preemptions = Batch(self._budget, self._edit_bytes, feeds), self.pacer.clock(), self.preemptions
        if self.disk:
            self.disk.begin_step()
        self._fill(batch)
        if not batch.spans:
            stuck = not (self.overlap.plans or self.is_reading) and self.preemptions == preemptions
            if stuck and self.waiting and self.running:
                # All that hold pages are beams, which wait for a beam that can get none. The youngest gives way.
                self._preempt(self._youngest())
            return None
        prompt_tokens = sum([stop - start for _, start, stop, _ in batch.spans.values() if stop - start > 1])
        if self.disk and self.disk.has_read:  # which says nothing of a step's time
            began = self.pacer.clock()
        try:
            if self.proposer and not prompt_tokens and not feeds:  # a step with a prompt in it has rows enough
                self._add_drafts(self.proposer, batch)
            plan = assemble(batch, self.state, prompt_tokens, began)
        except BaseException:  # from a proposer or a grammar: the pages that were to be copied never will be
            for sequence in reversed(batch.spans):
                self._preempt(sequence)
            if feeds:
                feeds.take()
            raise
        if self.adapters.count and (slots := self.adapters.assign(plan.spans, self.running)) is not None:
            plan.step = replace(plan.step, adapters=slots)
        for sequence, _, stop, draft in plan.spans:
            sequence.planned = stop + len(draft) if draft else stop
        self.overlap.plans.append(plan)
        return plan

    def abandon(self, plan: Plan) -> None:
        """For a step that did not finish. Its pages may hold anything, so its sequences are computed again."""
        if plan in self.overlap.plans:
            for sequence in list(plan.live)[::-1]:
                self._preempt(sequence)
            self.overlap.plans.remove(plan)

    def commit(self, plan: Plan, picked: Picked) -> list[TokenRun]:
        """Takes a step's result. The caller removes the sequences that are done or have failed."""
        if plan not in self.overlap.plans:
            return []
        self.overlap.plans.remove(plan)
        if not plan.live:  # it may have been over long ago, so its time says nothing
            return []
        self.pacer.record(plan.began, plan.prompt_tokens)
        if self.proposer and not plan.prompt_tokens:
            self.proposer.committed(len(plan.spans), len(plan.step.tokens) - len(plan.spans))
        tokens, runs, eventful = picked.words[picked.starts[:-1]].tolist(), list[TokenRun](), self.state.eventful
        live, rest = plan.live, list(range(plan.steady, len(plan.spans)))
        for index, (sequence, start, stop, _), token in zip(range(plan.steady), plan.spans, tokens, strict=False):
            if token >= 0 and sequence.only_tokens and not sequence.forks and sequence in live:  # as ``_advance``
                sequence.tokens.append(token)
                sequence.computed = stop
                runs.append(_new(TokenRun, (sequence, [token], None, None)))
                if stop % PAGE in eventful:
                    self.state.advance(sequence, start)
            else:
                rest.append(index)
        for index in rest:
            span, first, end = plan.spans[index], plan.first_picks[index], plan.first_picks[index + 1]
            sequence, start, _, draft = span
            if sequence not in live:
                continue
            if NOT_FINITE not in tokens[first:end]:
                if scored := len(span.scored) if len(sequence.scores) else 0:
                    records = picked.records(first, scored, sequence.score_top)
                    sequence.scores[sequence.scored : sequence.scored + scored] = records
                    sequence.scored += scored
                if run := self._advance(span, tokens[first + scored : end], picked, first + scored):
                    runs.append(run)
            elif draft:  # the fault may be the draft's, so the token is computed again without one
                sequence.draft_limit, sequence.planned = 0, start
                self.state.roll_back(sequence, start)
            else:
                self.overlap.void(sequence)
                self.state.forget(sequence)
                runs.append(TokenRun(sequence, [], failure=NOT_FINITE))
        return runs

    def _fill(self, batch: Batch) -> None:
        if not (ready := self.overlap.ready(self.running, batch.feeds)):
            return
        prefills, decodes = ready
        self._steps, first = self._steps + 1, self._budget - self._budget // 4
        if len(decodes) > first or self._edits_overflowed:
            decodes = interleaved(decodes)
        fed = batch.feeds is not None
        fitting = [
            each
            for each in decodes
            if not each.edits or (fed and each.planned < each.steady_until) or batch.fit_edits(each)
        ]
        self._edits_overflowed, decodes = len(fitting) < len(decodes), fitting
        if len(decodes) > first:  # the last quarter goes to another flow's prompt, if one is as urgent
            last, flows = decodes[-1].flow, [*self.waiting.queues, *(each.flow for each in prefills)]
            if not any(flow is not last and flow.priority <= last.priority for flow in flows):
                first = self._budget
        self._decode(batch, decodes[:first])
        if batch.tokens and (prefills or self.waiting):
            self._prefill(batch, prefills)
        if len(decodes) > first:
            self._decode(batch, decodes[first : first + batch.tokens])

    def _decode(self, batch: Batch, decodes: list[Sequence]) -> None:
        """Skips those that were preempted while this step was planned."""
        spans = batch.spans
        for sequence in decodes:
            stop = sequence.planned + 1
            if stop < len(sequence.tokens) or sequence in spans:
                continue
            if stop <= sequence.writable or self._make_room(batch, sequence, stop):
                spans[sequence], sequence.last_step = _new(Span, (sequence, stop - 1, stop, NO_DRAFT)), self._steps
                batch.tokens -= 1

    def _prefill(self, batch: Batch, prefills: list[Sequence]) -> None:
        for plan in self.overlap.plans if self.waiting else ():
            for sequence, start, stop, _ in plan.live.values():
                if start // PAGE < stop // PAGE:
                    batch.coming.update(self.state.uncached(sequence, start, min(stop, len(sequence.tokens))))
        for each in prefills if self.waiting else ():
            batch.coming.update(self.state.uncached(each, each.planned, min(each.planned + PAGE, len(each.tokens))))
        streams = any(sequence.flow.streams for sequence in batch.spans)
        admit, take = functools.partial(self._admit, batch), functools.partial(self._take, batch)
        shares = PrefillShares(batch, prefills, self.running, self.waiting, admit, take)
        tokens = self.overlap.prompt_tokens(batch.tokens, prefills, self.waiting)
        shares.share(self.pacer.limit(tokens) if streams else tokens)

    def _take(self, batch: Batch, sequence: Sequence, most: int) -> bool:
        """Adds up to so many tokens to its span. False if it can use no more in this step."""
        planned = batch.spans[sequence].stop if sequence in batch.spans else sequence.planned
        stop = wanted = min(len(sequence.tokens), planned + most)
        if stop == len(sequence.tokens) and not batch.fit_edits(sequence):
            stop -= 1  # its last token takes turns with the sequences that decode
        if stop == planned or not self._make_room(batch, sequence, stop):
            return False
        batch.spans[sequence] = Span(sequence, sequence.planned, stop)
        batch.tokens -= stop - planned
        if self.waiting:
            batch.coming.update(self.state.uncached(sequence, planned, stop))
        return wanted < len(sequence.tokens)

    def _add_drafts(self, proposer: Proposer, batch: Batch) -> None:
        """Drafts take only the tokens, edits, masks and pages that the step leaves over, and preempt nothing."""
        masks = self.most_masks - len(batch.spans)
        for span, draft in zip(list(batch.spans.values()), proposer.propose(list(batch.spans)), strict=True):
            if draft and span.samples:
                sequence = span.sequence
                each = sequence.edits.size(span.stop + len(draft), sequence.prompt_length) if sequence.edits else 0
                count = min(len(draft), batch.tokens, max(0, batch.edit_bytes) // each if each else len(draft))
                lookahead = sequence.edits and sequence.edits.lookahead(sequence.tokens, sequence.prompt_length)
                count = lookahead.follow(draft[: max(0, min(count, masks))]) if lookahead else count
                while count and not self.state.reserve(sequence, span.stop + count, batch.copies):
                    count -= 1
                masks -= count if lookahead else 0
                batch.spans[sequence] = span._replace(draft=draft[:count])
                batch.tokens, batch.edit_bytes = batch.tokens - count, batch.edit_bytes - count * each
                self.drafted += count

    def _advance(self, span: Span, sampled: list[int], picked: Picked, first: int) -> TokenRun | None:
        """``sampled`` starts at pick ``first``. Each token counts as long as the draft before it was right."""
        sequence, right, run = span.sequence, 0, None
        while right < len(span.draft) and span.draft[right] == sampled[right]:
            right += 1
        if span.draft:
            self.state.roll_back(sequence, span.stop + right)
            sequence.planned, self.accepted = span.stop + right, self.accepted + right
            self.drafts[right] = self.drafts.get(right, 0) + 1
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

    def _admit(self, batch: Batch, sequence: Sequence) -> bool:
        """Starts it if there is room, or others owe it some. It waits for a part of its prefix that is coming.

        Younger ones may pass a sequence that finds no room, but only as long as an older one still runs.
        """
        candidates = victims(sequence, self.running, self._max_sequences, self.state.capacity)
        full = len(self.running) >= self._max_sequences
        first = list(itertools.islice(candidates, 1)) if full else []
        if first or not full:
            hit = self.state.look_up(sequence)
            if batch.coming and not batch.coming.isdisjoint(sequence.page_names(hit, len(sequence.tokens) - 1)):
                self.state.share((each for each in self.running if each.computed < each.prompt_length), [sequence])
                return False
            if (displaced := self._to_displace(sequence, hit, itertools.chain(first, candidates))) is not None:
                if self.disk and self.disk.has_more(sequence):
                    return self.disk.read(sequence) and self._admit(batch, sequence)
                self.waiting.start(sequence)
                self.state.admit(sequence, hit)
                if self.disk:
                    self.disk.admitted(sequence, hit)
                for victim in displaced:
                    self._preempt(victim, batch)
                self._start_running(sequence, hit)
                self.state.share([sequence], itertools.islice(self.waiting, _LOOK_AHEAD))
                return True
        rank = self.waiting.queues[sequence.flow].rank
        batch.may_admit = any(each.rank <= rank for each in self.running)
        return False

    def _to_displace(self, sequence: Sequence, hit: int, candidates: Iterator[Sequence]) -> list[Sequence] | None:
        """As few as leave room for its tokens and its adapter, and a page for each that still runs.

        None if all would not do.
        """
        has_room, displaced = self.state.room_check(sequence, hit, self._budget), list[Sequence]()
        width = sequence.width + sum(each.width for each in self.running)
        owners = Counter(each.owner for each in (sequence, *self.running)) if self.most_owners else Counter()
        adapters = (
            Counter(it.adapter for it in (sequence, *self.running) if it.adapter) if sequence.adapter else Counter()
        )
        while True:
            left = len(self.running) - len(displaced)
            within = (width <= self._max_sequences or not left) and len(+owners) <= (self.most_owners or 0)
            if has_room(displaced[-1:], left) and within and len(+adapters) <= self.adapters.count:
                return displaced
            if (victim := next(candidates, None)) is None:
                return None
            displaced.append(victim)
            width -= victim.width
            owners[victim.owner] -= 1
            adapters.subtract(filter(None, [victim.adapter]))

    def _start_running(self, sequence: Sequence, computed: int) -> None:
        sequence.computed = sequence.planned = computed
        if sequence.cached is None:
            sequence.cached = computed
        self.running[sequence] = None

    def _stop_running(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.overlap.void(sequence)
        self.state.release(sequence)
        if self.proposer:
            self.proposer.release(sequence)
        if sequence.edits:
            sequence.edits.release()

    def _youngest(self) -> Sequence:
        """Forks have their parent's rank, and of those the last to start is the youngest."""
        youngest: Sequence = max(reversed(self.running), key=BY_RANK)
        return youngest

    def _make_room(self, batch: Batch, sequence: Sequence, stop: int) -> bool:
        """Preempts the youngest until there is room. False if that is the sequence itself. One in flight just waits."""
        while sequence in self.running:
            if self.state.reserve(sequence, stop, batch.copies):
                return True
            batch.may_admit = False
            if sequence.planned > sequence.computed:
                break
            self._preempt(self._youngest(), batch)
        return False

    def _preempt(self, sequence: Sequence, batch: Batch | None = None) -> None:
        """A copy that the batch has for it stays, and does no harm: copies run in order, and before any write."""
        if batch and (span := batch.spans.pop(sequence, None)):
            batch.tokens += span.stop - span.start
        self.preemptions += 1
        self._stop_running(sequence)
        awaits_owner, sequence.computed, sequence.planned = sequence.computed == len(sequence.tokens), 0, 0
        if not awaits_owner:  # or else ``extend`` brings it back
            self.add(sequence, first=True)

    def _start_forks(self, parent: Sequence, orphaned: bool = False) -> None:
        """Only running sequences hold pages, since only they can be preempted. A fork that cannot run joins the queue.

        A parent in flight shares nothing: its step may have a page to copy, and may yet be abandoned.
        """
        forks, parent.forks, queued = parent.forks, [], []
        computed = 0 if parent.planned > parent.computed else parent.computed
        for child, shared in forks:
            if computed < shared and not orphaned:
                parent.forks.append((child, shared))
                continue
            del self._parents[child]
            may_run = 0 < shared <= computed and len(self.running) < self._max_sequences
            if may_run and self.state.fork(parent, child, shared):
                child.rank = parent.rank
                self._start_running(child, shared)
            else:
                queued.append(child)
        for child in reversed(queued):
            self.add(child, first=parent in self.running)
