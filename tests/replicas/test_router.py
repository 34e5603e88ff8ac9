"""Requests go where their prefix is, as far as the loads allow."""

from array import array
from collections import Counter

import pytest

from abreast import SamplingParams
from abreast.engine.router import Router

from support.checkpoints import random_ids


@pytest.fixture
def make(llm):
    return lambda ids, **params: llm._engine.admission.request(None, array("i", ids), SamplingParams(**params))


def places(router, requests, among=(0, 1)):
    router.route(requests, among)
    return [router.places[request] for request in requests]


def test_a_batch_that_shares_one_prefix_is_still_spread(make):
    requests = [make(random_ids(800) + random_ids(20, seed)) for seed in range(1, 61)]
    counts = Counter(places(Router(3, 1000), requests, range(3)))
    assert len(counts) == 3 and max(counts.values()) <= 21


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_questions_on_a_document_stay_together(make, interleaved):
    pairs = sorted(((doc, question) for doc in range(4) for question in range(6)), key=lambda it: it[interleaved])
    found = places(Router(2, 1000), [make(random_ids(400, doc) + random_ids(20, 9 + it)) for doc, it in pairs])
    homes = {(doc, replica) for (doc, _), replica in zip(pairs, found, strict=True)}
    assert len(homes) == 4 and sum(found) == 12


def test_load_counts_tokens_and_choices(make):
    router = Router(2, 1000)
    heavy = [make(random_ids(400)), make([1], n=8, max_tokens=100)]
    assert places(router, heavy) == [0, 1]
    assert places(router, [make(random_ids(50, seed)) for seed in range(1, 6)]) == [0] * 5
    for request in list(router.places):
        router.remove(request)
    assert router.loads == [0, 0]


def test_a_next_turn_returns_to_its_replica_unless_that_is_overloaded_or_has_lost_the_prefix(make):
    def next_turn(others, pages=1000, lost=False, among=(0, 1)):
        router, history = Router(2, pages), random_ids(320)
        router.route([first := make(history)], [1])
        router.remove(first)
        router.route([make(random_ids(320, seed)) for seed in range(1, 1 + others)], [1])
        if lost:
            router.forget(1)
        return places(router, [make(history + random_ids(20, 99))], among)[0]

    assert next_turn(0) == next_turn(1) == 1
    assert next_turn(8) == next_turn(1, lost=True) == next_turn(1, pages=20) == next_turn(0, among=[0]) == 0
