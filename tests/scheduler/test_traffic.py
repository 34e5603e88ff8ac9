"""Random traffic through the scheduler, on a stand-in model that reads its whole context back through the pages."""

import random
import zlib

import numpy as np
import pytest

from abreast import SamplingParams
from abreast.core.step import NULL_PAGE, PAGE, SAMPLE, Picked
from abreast.scheduler.draws import Draws
from abreast.scheduler.scheduler import Scheduler
from abreast.scheduler.sequence import Sequence

VOCABULARY, CONTEXT = 3, 96


def digest(tokens):
    return zlib.crc32(bytes(list(tokens))) >> 8


class Echo:
    """A slot holds a digest of its token's whole prefix, as a real key depends on it. So a wrong page shows."""

    def __init__(self, pages, budget):
        self.tokens, self.digests = np.zeros((2, pages, PAGE), np.int64)
        self.limits = VOCABULARY, VOCABULARY, CONTEXT, pages, budget

    def run(self, step):
        step.check(*self.limits)
        assert len(set(step.slots.tolist())) == len(step.slots) and NULL_PAGE not in step.slots // PAGE
        for source, copy in step.copies:
            self.tokens[copy], self.digests[copy] = self.tokens[source], self.digests[source]
        self.tokens.flat[step.slots] = step.tokens
        for table, start, stop in zip(step.tables, step.starts, step.starts[1:], strict=False):
            context, first = self.tokens[table].ravel(), step.positions[start]
            assert self.digests[table].ravel()[:first].tolist() == [digest(context[: i + 1]) for i in range(first)]
            for row in range(start, stop):
                self.digests.flat[step.slots[row]] = digest(context[: step.positions[row] + 1])
        picked = Picked.blank(step.picks)
        for start, pick in zip(picked.starts, step.picks, strict=False):
            seen = self.digests.flat[step.slots[pick["row"]]]
            picked.words[start : start + 3] = seen % VOCABULARY if pick["target"] == SAMPLE else pick["target"], 0, seen
        return picked


def new_sequence(prompt, samples=True, score_top=None):
    return Sequence(prompt, Draws(SamplingParams(), 0, 0, (), (), VOCABULARY) if samples else None, score_top)


def check_finished(sequence):
    tokens, prompt = sequence.tokens, sequence.prompt_length
    assert list(tokens[prompt:]) == [digest(tokens[:i]) % VOCABULARY for i in range(prompt, len(tokens))]
    if len(sequence.scores):
        assert sequence.scores["token"][1:].tolist() == list(tokens[1:prompt])
        assert sequence.scores["rank"][1:].tolist() == [digest(tokens[:i]) for i in range(1, prompt)]


@pytest.mark.parametrize("seed", range(150))
def test_every_sequence_ends_right_and_the_pages_always_balance(seed):
    rng = random.Random(seed)
    pages, budget = 1 + CONTEXT // PAGE + rng.choice([0, 1, 5, 40]), rng.choice([1, 7, 16, 33, 200])
    scheduler, model = Scheduler(pages, budget, rng.choice([1, 3, 50]), rng.random() < 0.8), Echo(pages, budget)
    stems = [rng.choices(range(VOCABULARY), k=CONTEXT - 10) for _ in range(2)]
    ends = {}

    def some_tokens(start):
        return start + rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 1, 5]) if start else 1)

    def disturb():
        action, other = rng.random(), rng.choice([*ends, None])
        if action < 0.25:
            prompt, top = some_tokens(rng.choice(stems)[: rng.randrange(CONTEXT)]), rng.choice([None, None, 0, 2])
            sequence = new_sequence(prompt, top is None or rng.random() < 0.5, top)
            scheduler.add(sequence)
        elif action < 0.35 and other and len(other.tokens) < CONTEXT - 6:
            shared = rng.choice([len(other.tokens), rng.randint(1, len(other.tokens))])
            sequence = new_sequence(some_tokens(other.tokens[:shared].tolist()))
            scheduler.fork(other, sequence, shared)
        else:
            if action < 0.4 and other:
                scheduler.remove(other)
                del ends[other]
            elif action < 0.5 and other and len(other.tokens) > other.prompt_length:
                scheduler.truncate(other, rng.randrange(other.prompt_length, len(other.tokens)))
            return
        ends[sequence] = rng.randint(len(sequence.tokens) + 1, CONTEXT)

    for turn in range(10_000):
        if turn < 80:
            disturb()
            scheduler.audit()
        elif not ends:
            break
        step = scheduler.plan()
        scheduler.audit()
        assert (step is not None) == bool(ends)
        if step is None:
            continue
        if turn < 80 and rng.random() < 0.04:  # cut short, with anything in the slots that it was to write
            model.digests.flat[step.slots] = -1
            continue
        for sequence, token, *_ in scheduler.commit(model.run(step)):
            if token is None or len(sequence.tokens) == ends[sequence]:
                check_finished(sequence)
                scheduler.remove(sequence)
                del ends[sequence]
        scheduler.audit()
    assert not ends and scheduler.pool.free == pages - 1


def drain(scheduler, model):
    """Runs each sequence to its first token, and returns how many tokens that took."""
    computed = 0
    while step := scheduler.plan():
        computed += len(step.tokens)
        for sequence, *_ in scheduler.commit(model.run(step)):
            check_finished(sequence)
            scheduler.remove(sequence)
    return computed


def test_forks_compute_their_prompt_once():
    scheduler, parent = Scheduler(30, 32, 8, prefix_caching=False), new_sequence([1] * 70)
    scheduler.add(parent)
    for _ in range(3):
        scheduler.fork(parent, new_sequence([1] * 70), 70)
    assert drain(scheduler, Echo(30, 32)) == 70 + 3


@pytest.mark.parametrize(
    ("first_top", "second_top", "computed"), [(None, None, 6), (0, 0, 22), (None, 0, 70), (0, 1, 70)]
)
def test_a_second_prompt_reuses_pages_and_their_scores(first_top, second_top, computed):
    scheduler, model = Scheduler(30, 32, 8, prefix_caching=True), Echo(30, 32)
    scheduler.add(new_sequence([1] * 70, score_top=first_top))
    drain(scheduler, model)
    scheduler.add(new_sequence([1] * 66 + [2] * 4, score_top=second_top))
    assert drain(scheduler, model) == computed


def test_a_prefix_is_evicted_from_its_tail():
    scheduler, model = Scheduler(7, 96, 8, prefix_caching=True), Echo(7, 96)
    for prompt in ([1] * 81, [2] * 40):
        scheduler.add(new_sequence(prompt))
        drain(scheduler, model)
    scheduler.add(again := new_sequence([1] * 81))
    drain(scheduler, model)
    assert again.cached == 3 * PAGE
