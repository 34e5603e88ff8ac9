"""Who is served when, counted in steps, or in the seconds of a clock that the steps advance."""

import itertools

import pytest

from abreast import SamplingParams
from abreast.core.step import PAGE, Picked
from abreast.scheduler.pacing import STEP_SECONDS, Pacer
from abreast.scheduler.sampling import Sampling
from abreast.scheduler.scheduler import Scheduler
from abreast.scheduler.sequence import Flow, Sequence
from abreast.scheduler.state import StateManager

from support.engines import audit


class Simulation:
    def __init__(self, tokens=20_000, budget=64, max_sequences=256, window=None, seconds=lambda tokens: 0, **more):
        self.now, self._seconds, state = 0.0, seconds, StateManager([window], [1 + tokens // PAGE], True)
        self.scheduler = Scheduler(state, budget, max_sequences, pacer=Pacer(lambda: self.now), **more)
        self.steps, self.ends, self.finished, self._words = [], {}, [], itertools.count(1)

    def add(self, flow, length, reply=1, n=1, prefix=(), **params):
        prompt = [*prefix, *[next(self._words)] * length]
        sampling = Sampling(SamplingParams(**params), 0, 0, (), (), 151_936)
        first, *forks = choices = [Sequence(prompt, sampling) for _ in range(n)]
        first.flow = flow
        self.scheduler.add(first)
        for fork in forks:
            self.scheduler.fork(first, fork, len(prompt))
        self.ends |= dict.fromkeys(choices, len(prompt) + reply)
        return first

    def step(self, count=1):
        for _ in range(count):
            if plan := self.scheduler.plan():
                self.steps.append(plan.step)
                self.now += self._seconds(len(plan.step.tokens))
                for sequence, *_ in self.scheduler.commit(plan, Picked.blank(plan.step.picks)):
                    if len(sequence.tokens) == self.ends[sequence]:
                        self.scheduler.remove(sequence)
                        self.finished.append(sequence)

    def steps_until(self, *sequences, each_step=lambda: None):
        for count in range(2000):
            if set(sequences or self.ends) <= set(self.finished):
                audit(self.scheduler)
                return count
            each_step()
            self.step()
        raise AssertionError("it starves")

    @property
    def computed(self):
        return sum(len(step.tokens) for step in self.steps)


HEAVY = {  # what runs out: the limits, and the prompts of each heavy request
    "the budget": ({}, 10, {"length": 640}),
    "the budget, with a window": ({"window": 100, "tokens": 400}, 10, {"length": 640}),
    "the budget, to decoding": ({}, 1, {"length": 4, "reply": 200, "n": 128}),
    "sequences": ({"max_sequences": 8}, 10, {"length": 4, "reply": 200}),
    "sequences, to forks": ({"max_sequences": 8}, 1, {"length": 4, "reply": 200, "n": 128}),
    "pages": ({"tokens": 30 * PAGE}, 10, {"length": 2 * PAGE + 1, "reply": 200}),
    "room for edits": ({"edit_bytes": 64}, 10, {"length": 4, "reply": 200, "logit_bias": dict.fromkeys(range(4), 1)}),
}


@pytest.mark.parametrize("heavy_requests", [1, 3, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("limits", "count", "prompt"), HEAVY.values(), ids=HEAVY)
def test_a_short_request_waits_for_no_heavy_one(limits, count, prompt, heavy_requests):
    run = Simulation(**{name: max(limit, 2 * heavy_requests) for name, limit in limits.items()})
    for flow in [Flow() for _ in range(heavy_requests)]:
        for _ in range(count):
            run.add(flow, **prompt)
    run.step(12)
    short = run.add(Flow(), 8, reply=3, logit_bias={1: 1})
    turns = 1 + heavy_requests if "edit_bytes" in limits else 1
    assert run.steps_until(short) <= 3 * turns + 1


def test_a_request_keeps_to_the_limit_on_owners_by_displacing_one():
    run, heavy = Simulation(), Flow()
    run.scheduler.most_owners = 3
    for owner in range(10):
        run.add(heavy, 4, reply=100).owner = owner
    run.step(2)
    assert len(run.scheduler.running) == 3
    assert run.steps_until(run.add(Flow(), 4)) == 1 and len(run.scheduler.running) == 2


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    run = Simulation()
    run.steps_until(before := run.add(Flow(), 2000))
    for _ in range(3):
        run.add(Flow(), 640)
    assert run.steps_until(run.add(Flow(), 10, prefix=before.tokens)) == 1


@pytest.mark.parametrize("length", [8, 64])
def test_a_long_prompt_gets_half_however_many_short_ones_come(length):
    run = Simulation()
    long = run.add(Flow(), 640)
    assert run.steps_until(long, each_step=lambda: [run.add(Flow(), length) for _ in range(8)]) == 20


def test_a_prompt_that_needs_the_whole_cache_is_not_passed_for_ever():
    run = Simulation(tokens=640)
    run.add(Flow(), 4, reply=10)
    long = run.add(Flow(), 630)
    assert run.steps_until(long, each_step=lambda: run.add(Flow(), 4, reply=10)) <= 10 + 10 + 20


def test_sharing_wastes_no_token_and_no_step():
    run, heavy = Simulation(), Flow()
    for _ in range(10):
        run.add(heavy, 640)
    run.step(3)
    run.add(Flow(), 20)
    run.add(Flow(), 172)
    assert 3 + run.steps_until() == 103 and run.computed == 103 * 64


def test_a_burst_of_equal_requests_ends_about_in_order():
    run = Simulation()
    requests = [run.add(Flow(), 256) for _ in range(20)]
    assert run.steps_until(*requests[:10]) == 40


@pytest.mark.parametrize("flows", [[Flow()] * 6, [Flow() for _ in range(6)]], ids=["a batch", "requests"])
def test_a_shared_prefix_is_computed_once(flows):
    run = Simulation()
    for index, flow in enumerate(flows):
        run.add(flow, 60 - 10 * index, prefix=[0] * 640)
    run.steps_until()
    assert run.computed == 640 + 210


def test_a_batch_runs_in_order_and_displaces_nothing():
    run, flow = Simulation(max_sequences=4), Flow()
    batch = [run.add(flow, length, reply=3) for length in range(200, 0, -10)]
    run.steps_until()
    assert run.finished == batch and run.scheduler.preemptions == 0


def test_priority_orders_prompts_and_takes_the_whole_budget():
    run = Simulation()
    requests = {priority: run.add(Flow(priority), 320 - 64 * priority) for priority in (2, -1, 0, 1)}
    assert run.steps_until(requests[-1]) == 6
    run.steps_until()
    assert run.finished == [requests[priority] for priority in (-1, 0, 1, 2)]


@pytest.mark.parametrize("limits", [{"max_sequences": 1}, {"tokens": 320}], ids=str)
@pytest.mark.parametrize(("priority", "preemptions"), [(-1, 1), (0, 0), (1, 0)])
def test_only_a_lower_priority_displaces_a_requests_last_sequence(limits, priority, preemptions):
    run = Simulation(**limits)
    first = run.add(Flow(), 200, reply=50)
    run.step(6)
    second = run.add(Flow(priority), 200)
    run.steps_until()
    assert run.scheduler.preemptions == preemptions
    assert run.finished == ([second, first] if preemptions else [first, second])


def test_nothing_is_displaced_in_vain():
    run = Simulation(tokens=640)
    run.add(Flow(-1), 300, reply=30)
    run.add(Flow(1), 20, reply=30)
    run.step(8)
    run.add(Flow(), 400)
    run.step(10)
    assert run.scheduler.preemptions == 0 and len(run.scheduler.waiting) == 1


@pytest.mark.parametrize(
    ("fixed", "per_token", "allowed"), [(0.02, 0.005, STEP_SECONDS), (1, 0.02, 2.04), (30, 0.001, 60)]
)
@pytest.mark.parametrize("streams", [True, False])
def test_steps_stay_short_while_a_stream_is_open(fixed, per_token, allowed, streams):
    run = Simulation(budget=512, seconds=lambda tokens: fixed + per_token * tokens)
    run.add(Flow(streams=streams), 5, reply=1000)
    run.step()
    steps = run.steps_until(run.add(Flow(), 8000))
    if streams:
        assert fixed + per_token * max(len(step.tokens) for step in run.steps) <= allowed
        assert steps <= 1.1 * 8000 / min(511, (allowed - fixed) / per_token - 1) + 10
    else:
        assert steps == 16


def test_the_bound_follows_a_model_that_slows_down():
    costs = [0.0001]
    run = Simulation(budget=512, seconds=lambda tokens: costs[-1] * tokens)
    run.add(Flow(streams=True), 5, reply=1000)
    run.add(Flow(), 8000)
    run.step(4)
    costs.append(0.01)
    run.step(12)
    assert len(run.steps[3].tokens) == 512 and 18 <= max(len(step.tokens) for step in run.steps[6:]) <= 21


def test_masks_hold_back_no_sequence():
    run = Simulation(budget=512)
    run.add(Flow(), 2, reply=5, n=256, allowed_token_ids=[0, 151_935])
    run.step(3)
    assert run.steps[-1].masks.shape == (256, 151_936 // 32)
