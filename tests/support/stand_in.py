"""A stand-in model for the scheduler, which checks every page and slot that a kernel would read."""

import hashlib
import itertools
import zlib
from array import array

import numpy as np

from abreast import SamplingParams
from abreast.core.feed import FEED, NONE, FedStep
from abreast.core.sizes import ceil_div
from abreast.core.step import EDIT, NO_LOGPROBS, NULL_PAGE, NULL_STATE, PAGE, SAMPLE, Picked
from abreast.scheduler.sampling import Sampling
from abreast.scheduler.scheduler import Scheduler
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import StateManager

from support.engines import audit
from support.sampling import expected_edits

VOCABULARY, CONTEXT, POISON, TURN_END = 3, 128, -1, 2
NO_FEEDS = np.zeros(0, FEED)


def digests(tokens):
    """Of each prefix. A real key depends on its token's whole prefix too."""
    sums = itertools.accumulate(tokens, lambda crc, token: zlib.crc32(bytes([token]), crc), initial=0)
    return [crc >> 8 for crc in sums][1:]


def logprob(digest, token):
    return -float((digest >> 4 * token) % 16)


def first_page(position, window):
    return max(0, position - window + 1) // PAGE if window else 0


class StandIn:
    """A scheduler, and a model whose pages and slots hold digests. So one that is wrong, stale or freed shows."""

    def __init__(
        self,
        pages,
        budget,
        windows=(None,),
        max_sequences=8,
        caching=True,
        proposer=None,
        states=1,
        context=CONTEXT,
        **more,
    ):
        state = StateManager(windows, pages, caching, states, [TURN_END])
        self.scheduler = Scheduler(state, budget, max_sequences, proposer, **more)
        self.overlap, self.sampled, self.kept = self.scheduler.overlap, [], {}
        self.slots = np.full(states, POISON)
        self.caches, self.windows = [np.full((count, PAGE), POISON) for count in pages], windows
        self.limits = VOCABULARY, VOCABULARY, context, pages, budget, states if states > 1 else 0

    def run(self, plan):
        step, rows = plan.step, []
        step.check(*self.limits)
        for group, source, copy in step.copies.tolist():
            self.caches[group][copy] = self.caches[group][source]
        known, edits = self.feed(plan)
        expected, edges = list(map(digests, known)), itertools.pairwise(step.starts)
        for span, tokens, own, (start, stop) in zip(plan.spans, known, expected, edges, strict=True):
            assert step.tokens[start:stop].tolist() == tokens[span.start :].tolist()
            assert step.positions[start:stop].tolist() == list(range(span.start, len(tokens)))
            rows += own[span.start :]
        for cache, window, slots, tables in zip(self.caches, self.windows, step.slots, step.tables, strict=True):
            assert len(set(slots.tolist())) == len(slots) and NULL_PAGE not in slots // PAGE
            cache.flat[slots] = rows
            for span, own, table in zip(plan.spans, expected, tables, strict=True):
                first = first_page(span.start, window)
                assert cache[table].ravel()[first * PAGE : len(own)].tolist() == own[first * PAGE :]
                if window:  # pages that only an earlier step in flight reads are still held
                    held = np.flatnonzero(table).tolist()
                    assert held == list(range(held[0] if self.overlap.depth > 1 else first, ceil_div(len(own), PAGE)))
        if self.scheduler.state.recurrent:
            self.scan(plan, expected, rows)
        check_picks(plan, known, edits)
        picked = Picked.blank(step.picks)
        for index, (row, target, top, *_) in enumerate(step.picks.tolist()):
            record, digest = picked.records(index, 1, top), rows[row]
            record["token"], record["rank"] = digest % VOCABULARY if target == SAMPLE else target, digest
            if top != NO_LOGPROBS:
                best = sorted(range(VOCABULARY), key=lambda token: -logprob(digest, token))[:top]
                record["top_tokens"], record["top_logprobs"] = best, [logprob(digest, token) for token in best]
        self.sampled = picked.words[picked.starts[:-1]].tolist()
        return picked

    def feed(self, plan):
        """Does what a device does with the feeds. Gives each span's whole history, and each pick's edits."""
        step = plan.step
        edits = [step.edits[first : first + count] for first, count in step.picks[["first_edit", "edits"]].tolist()]
        if isinstance(step, FedStep):
            step.check_feeds(self.overlap.feeds.sizes, len(self.sampled))
        feeds = getattr(step, "feeds", NO_FEEDS).tolist()
        for pick, source, table, first, counts, repetition, frequency, presence in feeds:
            row = step.picks["row"][pick]
            if source != NONE:
                step.tokens[row] = self.sampled[source]
            if first != NONE:
                self.kept[table] = {
                    it[0]: (*it[1:], step.counts[first + n]) for n, it in enumerate(edits[pick].tolist())
                }
            if counts:
                bias, _, _, count = self.kept[table].get(token := step.tokens[row], (0, 0, 0, 0))
                self.kept[table][token] = bias, repetition, frequency * (count + 1) + presence, count + 1
            if table != NONE:
                assert len(self.kept[table]) <= self.overlap.feeds.sizes.rows
                edits[pick] = np.array([(token, *it[:3]) for token, it in sorted(self.kept[table].items())], EDIT)
        # A sequence may lack its last token, since the step that sampled it was not committed.
        lasts = step.tokens[step.starts[1:] - 1].tolist()
        return [
            sequence.tokens[: stop - 1] + (sequence.tokens[stop - 1 : stop] or array("i", [last])) + draft
            for (sequence, _, stop, draft), last in zip(plan.spans, lasts, strict=True)
        ], edits

    def scan(self, plan, expected, rows):
        step, written = plan.step, plan.step.state_out[plan.step.state_out != NULL_STATE].tolist()
        lasts = step.state_out[step.starts[1:] - 1].tolist()
        assert len(set(written)) == len(written) and NULL_STATE not in lasts
        for span, own, source, last in zip(plan.spans, expected, step.state_in.tolist(), lasts, strict=True):
            assert source == last or source not in written
            assert self.slots[source] == own[span.start - 1] if span.start else source == NULL_STATE
        self.slots[step.state_out] = rows

    def spoil(self, plan):
        """A step that was cut short leaves anything in all that it was to write."""
        for group, _, copy in plan.step.copies.tolist():
            self.caches[group][copy] = POISON
        for cache, slots in zip(self.caches, plan.step.slots, strict=True):
            cache.flat[slots] = POISON
        self.slots[plan.step.state_out] = POISON

    def poison_free_pages(self):
        for cache, (pool, _, _) in zip(self.caches, self.scheduler.state.groups, strict=True):
            cache[list(set(range(pool.count)) - pool.holders.keys() - pool.names.keys())] = POISON
        if recurrent := self.scheduler.state.recurrent:
            pool = recurrent.pool
            self.slots[list(set(range(pool.count)) - pool.holders.keys() - pool.names.keys())] = POISON

    def audit(self, plans):
        """Outside a plan, a windowed group holds just the window of a sequence's next token."""
        audit(self.scheduler)
        planned = {span.sequence for plan in plans for span in plan.spans}
        for _, window, tables in self.scheduler.state.groups:
            for sequence in tables.keys() - planned if window else ():
                needed = range(first_page(sequence.computed, window), ceil_div(sequence.computed, PAGE))
                assert np.flatnonzero(tables[sequence]).tolist() == list(needed)

    def drain(self, *sequences):
        """Runs each sequence to its first token, and returns how many tokens that took."""
        computed = 0
        for sequence in sequences:
            self.scheduler.add(sequence)
        while plan := self.scheduler.plan():
            computed += len(plan.step.tokens)
            for run in self.scheduler.commit(plan, self.run(plan)):
                check_finished(run.sequence)
                self.scheduler.remove(run.sequence)
        return computed


class MostlyRight:
    """A proposer that knows the stand-in's next tokens, and spoils some."""

    def __init__(self, rng):
        self.rng = rng

    def propose(self, sequences):
        drafts = []
        for sequence in sequences:
            tokens = sequence.tokens[:]
            for _ in range(min(sequence.draft_limit - len(tokens), self.rng.choice([0, 1, 3, 20]))):
                tokens.append((digests(tokens)[-1] + (self.rng.random() < 0.1)) % VOCABULARY)
            drafts.append(tokens[len(sequence.tokens) :])
        return drafts

    def committed(self, sequences, drafted):
        pass

    def release(self, sequence):
        pass


def new_sequence(prompt, samples=True, score_top=None, flow=None, **params):
    sampling = Sampling(SamplingParams(**params), len(prompt), 0, (TURN_END,), (), VOCABULARY)
    sequence = Sequence(prompt, sampling if samples else None, score_top)
    sequence.flow = flow or sequence.flow
    return sequence


def expected_noise(sampling, length):
    digest = hashlib.blake2b(f"{sampling.seed:x} {sampling.choice} {length}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53 if sampling.params.temperature else 0


def check_picks(plan, known, edits):
    picks, ranges = plan.step.picks, itertools.starmap(range, itertools.pairwise(plan.first_picks))
    for (sequence, _, stop, _), tokens, own in zip(plan.spans, known, ranges, strict=True):
        for ahead, pick in enumerate(it for it in own if picks["target"][it] == SAMPLE):
            history = tokens[: stop + ahead]
            assert picks["noise"][pick] == expected_noise(sequence.sampling, len(history))
            assert picks["temperature"][pick] == sequence.sampling.params.temperature
            expected = expected_edits(sequence.sampling, history, sequence.prompt_length) if sequence.edits else b""
            assert edits[pick].tobytes() == expected


def check_finished(sequence):
    tokens, prompt, expected = sequence.tokens, sequence.prompt_length, digests(sequence.tokens)
    assert list(tokens[prompt:]) == [digest % VOCABULARY for digest in expected[prompt - 1 : -1]]
    if len(sequence.scores):
        assert sequence.scores["token"][1:].tolist() == list(tokens[1:prompt])
        assert sequence.scores["rank"][1:].tolist() == expected[: prompt - 1]
