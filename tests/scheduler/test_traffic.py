"""Random traffic through the scheduler, on a stand-in model that checks every page that a kernel would read."""

import collections
import itertools
import random
from types import SimpleNamespace

import pytest

from abreast import BeamSearchParams, SamplingParams
from abreast.core.feed import FedStep, Feeding
from abreast.core.step import NOT_FINITE, PAGE, Picked
from abreast.engine.beams import BeamRequest
from abreast.engine.request import Choice
from abreast.scheduler import batch
from abreast.scheduler.overlap import Overlap
from abreast.scheduler.pacing import STEP_SECONDS, Pacer
from abreast.scheduler.recurrent import LEAST_STATES
from abreast.scheduler.sampling import Sampling
from abreast.scheduler.sequence import Flow, Sequence
from abreast.scheduler.state import least_pages

from support.stand_in import (
    CONTEXT,
    POISON,
    VOCABULARY,
    MostlyRight,
    StandIn,
    check_finished,
    digests,
    logprob,
    new_sequence,
)

WINDOWS = [(None,), (None, 18), (None, 33, 16), (17,), (40, 1)]
OVERLAPS = [(1, ""), (2, "always"), (2, ""), (3, ""), (1, ""), (2, "always"), (2, "unless it drafts")]
EDITS = [{}, {}, {"repetition_penalty": 2}, {"frequency_penalty": 0.3, "min_tokens": 4}, {"logit_bias": {1: 2}}]


def new_search(prompt, width, length):
    sampling = Sampling(SamplingParams(temperature=0, logprobs=width), 0, 0, (), (), VOCABULARY, owner_chooses=True)
    choices = [Choice(Sequence(prompt, None), None) for _ in range(width)]
    search, root = BeamSearchParams(width, length), Sequence(prompt, sampling)
    return BeamRequest("", None, SamplingParams(logprobs=0), length, (), None, choices, search=search, root=root)


def check_search(request):
    beams = [(0.0, request.root.tokens[: request.prompt_length].tolist())]
    for _ in range(request.max_tokens):
        longer = []
        for total, tokens in beams:
            digest = digests(tokens)[-1]
            best = sorted(range(VOCABULARY), key=lambda token: -logprob(digest, token))[: request.width]
            longer += [(total + logprob(digest, token), [*tokens, token]) for token in best]
        beams = sorted(longer, key=lambda beam: -beam[0])[: request.width]
    assert [choice.sequence.tokens.tolist() for choice in request.choices] == [tokens for _, tokens in beams]


class Traffic:
    def __init__(self, seed, recurrent):
        rng = self.rng = random.Random(seed)
        windows, budget = WINDOWS[seed % len(WINDOWS)], rng.choice([1, 7, 16, 33, 200])
        pages = [1 + least_pages(window, CONTEXT, budget) + rng.choice([0, 1, 5, 40]) for window in windows]
        proposer = MostlyRight(rng) if rng.random() < 0.7 else None
        times = itertools.accumulate(iter(lambda: rng.expovariate(1 / STEP_SECONDS), None))
        more = {"edit_bytes": [1, 1, 100, 10_000][seed % 4], "pacer": Pacer(times.__next__)}
        more["states"] = rng.choice([LEAST_STATES, 6, 12, 60]) if recurrent else 1
        self.depth, feeds = OVERLAPS[seed % len(OVERLAPS)]
        more["overlap"] = Overlap(self.depth, Feeding(rng.choice([1, 50]), VOCABULARY) if feeds else None)
        proposer = None if feeds == "always" else proposer
        self.model = StandIn(pages, budget, windows, rng.choice([1, 3, 6, 50]), rng.random() < 0.8, proposer, **more)
        self.flows = [Flow(rng.choice([0, 0, 0, -1, 5]), rng.random() < 0.5) for _ in range(rng.choice([1, 2, 3, 8]))]
        self.scheduler = self.model.scheduler
        self.stems = [rng.choices(range(VOCABULARY), k=CONTEXT - 10) for _ in range(2)]
        self.ends, self.searches = {}, []
        self.submitted, self.finished = collections.deque(), []
        self.seen = collections.Counter()

    @property
    def plans(self):
        return [*self.submitted, *(plan for plan, _ in self.finished)]

    def some_tokens(self, start):
        return start + self.rng.choices(range(VOCABULARY), k=self.rng.choice([0, 0, 1, 5]) if start else 1)

    def disturb(self):
        rng, scheduler = self.rng, self.scheduler
        action, other = rng.random(), rng.choice([*self.ends, None])
        prompt, sequence = self.some_tokens(rng.choice(self.stems)[: rng.randrange(CONTEXT)]), None
        flow, params = rng.choice(self.flows), rng.choice(EDITS)
        if action < 0.15:
            flow = Flow(-2) if action < 0.03 else flow
            top = rng.choice([None, None, 0, 2])
            scheduler.add(sequence := new_sequence(prompt, top is None or rng.random() < 0.5, top, flow, **params))
        elif action < 0.3 and other and len(other.tokens) < CONTEXT - 6:
            shared = rng.choice([len(other.tokens), rng.randint(1, len(other.tokens))])
            sequence = new_sequence(self.some_tokens(other.tokens[:shared].tolist()), **params)
            scheduler.fork(other, sequence, shared)
        elif 0.3 <= action < 0.35 and other:
            planned = [span.sequence for it in self.plans for span in it.spans if span.sequence in self.ends]
            other = rng.choice([other, *planned])
            self.seen["removed in flight"] += other in planned
            scheduler.remove(other)
            del self.ends[other]
        elif 0.35 <= action < 0.38:
            self.searches.append(new_search(prompt, rng.choice([2, 3]), rng.randint(1, min(20, CONTEXT - len(prompt)))))
            self.searches[-1].first.flow = flow
            self.searches[-1].start(scheduler)
        elif 0.38 <= action < 0.405:
            self.restart()
        if sequence:
            self.ends[sequence] = rng.randint(len(sequence.tokens) + 1, min(CONTEXT, len(sequence.tokens) + 50))
            sequence.draft_limit = rng.choice([self.ends[sequence], CONTEXT])

    def restart(self):
        self.seen["restarted in flight"] += bool(self.plans)
        self.scheduler.restart()
        for cache in (*self.model.caches, self.model.slots):
            cache[:] = POISON
        for plan in self.plans:
            assert self.scheduler.commit(plan, Picked.blank(plan.step.picks)) == []
        self.submitted, self.finished = collections.deque(), []

    def step(self, may_fail):
        """Steps run a while after they were planned, and are committed later still."""
        rng, busy = self.rng, {sequence for plan in self.plans for sequence in plan.live}
        before = set(self.scheduler.running)
        if plan := self.scheduler.plan():
            started, stopped = self.scheduler.running.keys() - before, before - self.scheduler.running.keys()
            self.seen["displaced"] += bool(started and stopped)
            self.seen["edits overflowed"] += self.scheduler._edits_overflowed
            self.seen["in two steps"] += any(span.start > span.sequence.computed for span in plan.spans)
            self.seen["fed forward"] += isinstance(plan.step, FedStep)
            self.seen["from templates"] += plan.steady
            self.seen["preempted in flight"] += bool(busy & stopped)
            self.submitted.append(plan)
            self.seen.update({"two in flight": bool(busy), "copies": len(plan.step.copies)})
        self.model.audit(self.plans)
        if not self.plans or (plan and len(self.plans) < self.depth):
            return
        for _ in range(rng.randint(0 if self.finished else 1, len(self.submitted))):
            oldest = self.submitted.popleft()
            failed = (may_fail and rng.random() < 0.06) or any(picked is None for _, picked in self.finished)
            self.finished.append((oldest, self.model.spoil(oldest) if failed else self.model.run(oldest)))
        plan, picked = self.finished.pop(0)
        if picked is None:
            self.seen["abandoned"] += 1
            for each in (plan, *self.plans):
                self.scheduler.abandon(each)
            self.submitted, self.finished = collections.deque(), []
        else:
            for run in self.scheduler.commit(plan, picked):
                self.take(run)
        if not self.submitted:
            self.model.poison_free_pages()
        self.model.audit(self.plans)

    def take(self, run):
        sequence = run.sequence
        if search := sequence.owner:
            search.take(run, self.scheduler)
            if search.finished:
                check_search(search)
                self.searches.remove(search)
                self.seen["searches"] += 1
        elif not run.tokens or len(sequence.tokens) >= self.ends[sequence]:
            check_finished(sequence)
            self.scheduler.remove(sequence)
            self.seen["prefix hits"] += bool(sequence.cached)
            del self.ends[sequence]

    def run(self):
        for _ in range(80):
            self.disturb()
            self.model.audit(self.plans)
            self.step(may_fail=True)
        for _ in range(20_000):
            if not self.ends and not self.searches:
                break
            self.step(may_fail=False)
        assert not self.ends and not self.searches and self.scheduler.state.usage == 0
        self.seen.update(preempted=self.scheduler.preemptions, accepted=self.scheduler.accepted)
        self.seen["rejected"] = self.scheduler.drafted - self.scheduler.accepted
        return self.seen


@pytest.mark.parametrize(
    ("kind", "recurrent"),
    [pytest.param(kind, False, id=str(windows)) for kind, windows in enumerate(WINDOWS)]
    + [pytest.param(kind, True, id=f"{WINDOWS[kind]} and recurrent state") for kind in (0, 1)],
)
@pytest.mark.parametrize("rounds", [range(7), pytest.param(range(7, 60), marks=pytest.mark.slow)], ids=str)
def test_every_sequence_ends_right_and_the_pages_always_balance(kind, rounds, recurrent, monkeypatch):
    seen = collections.Counter()
    for seed in (index * len(WINDOWS) + kind for index in rounds):
        print(f"seed {seed}")
        monkeypatch.setattr(batch, "FEWEST", 1 if seed % 3 else 4)
        seen.update(Traffic(seed, recurrent).run())
    assert len(seen) == 16 and min(seen.values()) > 0, seen


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_forks_compute_their_prompt_once(windows):
    model, parent = StandIn([30] * len(windows), 32, windows, caching=False), new_sequence([1] * 70)
    model.scheduler.add(parent)
    for _ in range(3):
        model.scheduler.fork(parent, new_sequence([1] * 70), 70)
    model.scheduler.fork(parent, new_sequence([1] * 35 + [2]), 35)  # which leaves the window in the same step
    assert model.drain() == 70 + 3 + 1


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
@pytest.mark.parametrize(
    ("first_top", "second_top", "computed"), [(None, None, 6), (0, 0, 22), (None, 0, 70), (0, 1, 70)]
)
def test_a_second_prompt_reuses_pages_and_their_scores(windows, first_top, second_top, computed):
    model = StandIn([30] * len(windows), 32, windows)
    model.drain(new_sequence([1] * 70, score_top=first_top))
    assert model.drain(new_sequence([1] * 66 + [2] * 4, score_top=second_top)) == computed


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
def test_prompts_that_come_together_compute_their_prefix_once(windows):
    model = StandIn([30] * len(windows), 200, windows)
    assert model.drain(*(new_sequence([1] * 64 + [last]) for last in range(3))) == 65 + 1 + 1


def test_a_prefix_is_evicted_from_its_tail():
    model = StandIn([7], 96)
    for prompt in ([1] * 81, [2] * 40):
        model.drain(new_sequence(prompt))
    model.drain(again := new_sequence([1] * 81))
    assert again.cached == 3 * PAGE


@pytest.mark.parametrize("windows", [(None, 17), (17,)], ids=str)
@pytest.mark.parametrize(("length", "cached"), [(113, 112), (81, 80), (65, 0)])
def test_a_hit_needs_only_the_window_before_it(windows, length, cached):
    """The windowed group has four pages, so of the first prompt's seven full ones it keeps the last three."""
    model = StandIn([5 if window else 30 for window in windows], 16, windows)
    model.drain(new_sequence([1] * 113))
    model.drain(again := new_sequence([1] * length))
    assert again.cached == cached


@pytest.mark.parametrize(("window", "cached"), [(17, 80), (18, 0)])
def test_a_hit_needs_the_page_of_the_windows_very_first_token(window, cached):
    model, first = StandIn([30, 30], 16, (None, window)), new_sequence([1] * 81)
    model.drain(first)
    pool = model.scheduler.state.groups[1].pool
    for name in first.page_names(0, 64):
        pool.forget(pool.by_name[name])
    model.drain(again := new_sequence([1] * 81))
    assert again.cached == cached


def test_a_second_plan_leaves_the_first_ones_sequences_alone():
    model, first, second, third = StandIn([4], 32), *(new_sequence([token] * 20) for token in range(3))
    scheduler = model.scheduler
    scheduler.add(first)
    one = scheduler.plan()
    scheduler.add(second)
    assert scheduler.plan() is None and scheduler.preemptions == 0  # there is no room, and none is made
    scheduler.remove(first)
    two = scheduler.plan()
    assert [span.sequence for span in two.spans] == [second] and set(one.step.slots.flat) & set(two.step.slots.flat)
    picked = model.run(one), model.run(two)
    assert scheduler.commit(one, picked[0]) == [] and len(first.tokens) == 20
    assert [run.sequence for run in scheduler.commit(two, picked[1])] == [second]
    scheduler.abandon(two)  # too late to have any effect
    assert second.computed == 20
    scheduler.remove(second)
    assert model.drain(third) == 20


@pytest.mark.parametrize(("fed", "spans"), [(4, None), (5, 5)])
def test_a_step_is_planned_ahead_only_if_few_sequences_would_miss_it(fed, spans):
    model = StandIn([30], 32, max_sequences=8, overlap=Overlap(2, Feeding(8, VOCABULARY)))
    for limit in [0, 2, *[CONTEXT] * fed]:  # the first is never fed, and the second ends with its first token
        model.scheduler.add(sequence := new_sequence([1, 2]))
        sequence.draft_limit = limit
    assert len(model.scheduler.plan().spans) == 2 + fed
    ahead = model.scheduler.plan()
    assert (ahead and len(ahead.spans)) == spans


def test_a_fork_takes_no_page_that_a_plan_in_flight_has_yet_to_copy():
    model, parent = StandIn([30], 32), new_sequence([1] * 5)
    scheduler = model.scheduler
    scheduler.add(parent)
    scheduler.commit(plan := scheduler.plan(), model.run(plan))
    scheduler.fork(parent, new_sequence(parent.tokens), 5)
    plan = scheduler.plan()
    assert len(plan.step.copies) == 1
    scheduler.fork(parent, new_sequence(parent.tokens), 5)
    model.spoil(plan)
    scheduler.abandon(plan)
    assert model.drain() == 6 + 6 + 1


def test_an_error_while_planning_leaves_nothing_half_done():
    model, sequence = (
        StandIn([30], 32, caching=False, proposer=SimpleNamespace(release=lambda sequence: None)),
        new_sequence([1] * 5),
    )
    model.scheduler.add(sequence)
    plan = model.scheduler.plan()
    model.scheduler.commit(plan, model.run(plan))
    model.scheduler.fork(sequence, new_sequence(sequence.tokens), 5)
    with pytest.raises(AttributeError, match="propose"):
        model.scheduler.plan()
    assert model.drain() == 6 + 6


def test_a_sequence_that_overflows_leaves_nothing_in_the_prefix_cache():
    model, sequence = StandIn([30, 30], 32, (None, 17)), new_sequence([1] * 70)
    model.scheduler.add(sequence)
    while plan := model.scheduler.plan():
        picked = model.run(plan)
        picked.words[:] = NOT_FINITE
        for run in model.scheduler.commit(plan, picked):
            assert run.failure == NOT_FINITE
            model.scheduler.remove(sequence)
    assert sequence.computed == 64 and not any(pool.names for pool, _, _ in model.scheduler.state.groups)
