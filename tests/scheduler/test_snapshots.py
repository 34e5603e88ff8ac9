"""What the prefix cache saves a model with recurrent state, which can resume only at a snapshot."""

import random

import pytest

from abreast.core.step import NOT_FINITE, PAGE
from abreast.scheduler.recurrent import LEAST_STATES, most_sequences

from support.stand_in import TURN_END, MostlyRight, StandIn, check_finished, new_sequence


def hybrid(states=40, budget=100, **more):
    return StandIn([2000], budget, max_sequences=most_sequences(states), states=states, context=8192, **more)


def text(length, seed):
    return random.Random(seed).choices([0, 1], k=length)


def generate(model, sequence, count):
    """Returns how many tokens that took."""
    computed, scheduler = 0, model.scheduler
    scheduler.add(sequence)
    while len(sequence.tokens) < sequence.prompt_length + count:
        computed += len((plan := scheduler.plan()).step.tokens)
        scheduler.commit(plan, model.run(plan))
        model.audit([])
    check_finished(sequence)
    scheduler.remove(sequence)
    return computed


@pytest.mark.parametrize("states", [LEAST_STATES, 9, 40])
@pytest.mark.parametrize("dropped", [0, 2, 19])
def test_a_chats_next_turn_resumes_in_the_replys_header(states, dropped):
    """The template drops the reasoning, and with it the last tokens of the header."""
    model, history, header = hybrid(states), [*text(50, "system"), TURN_END], [0] * 11
    for turn in range(10):
        history += [*text(20 + 7 * turn, turn), TURN_END, *header]
        generate(model, sequence := new_sequence(history + [1] * dropped), 70)
        if turn:
            assert sequence.prompt_length - sequence.cached < 30 + 20 + 7 * turn + 1 + 2 * len(header) + dropped + PAGE
        history += [0, *text(28, f"answer {turn}"), TURN_END]


def test_a_chat_that_keeps_its_reply_does_not_compute_it_again():
    model = hybrid()
    generate(model, first := new_sequence([*text(40, 0), TURN_END]), 200)
    assert len(model.scheduler.state.recurrent.pool.names) <= 3  # and not one for each page
    generate(model, second := new_sequence([*first.tokens, *text(9, 1)]), 1)
    assert second.cached == 240


@pytest.mark.parametrize("budget", [7, 100, 2000])
def test_the_second_chat_with_a_system_prompt_finds_it(budget):
    model, system = hybrid(budget=budget), [*text(700, "system"), TURN_END]
    for seed in range(2):
        model.drain(sequence := new_sequence([*system, *text(500, seed), TURN_END]))
    assert sequence.cached == 700 // PAGE * PAGE


@pytest.mark.parametrize("tail", [5, 60, 200, 900])
def test_a_prompt_that_differs_in_its_tail_computes_at_most_four_times_that_and_the_third_only_its_tail(tail):
    model, document = hybrid(), text(5000, "document")
    first, second, third = (model.drain(new_sequence(document + text(tail, seed))) for seed in range(3))
    assert first == 5000 + tail and second <= 4 * tail + PAGE and third <= tail + PAGE


@pytest.mark.parametrize("states", [8, 40])
@pytest.mark.parametrize("budget", [50, 2000])
@pytest.mark.parametrize("scored", [False, True])
def test_a_batch_computes_its_shared_prefix_once(states, budget, scored):
    model, examples = hybrid(states, budget), text(640, "examples")
    batch = [new_sequence(examples + text(100, seed), score_top=0 if scored else None) for seed in range(60)]
    assert model.drain(*batch) <= 640 + 60 * 100 + (59 * PAGE if scored else 0)


@pytest.mark.parametrize("caching", [False, True])
def test_forks_start_from_the_state_in_the_middle_of_a_step(caching):
    model, parent = hybrid(caching=caching), new_sequence([1] * 70)
    model.scheduler.add(parent)
    for _ in range(3):
        model.scheduler.fork(parent, new_sequence([1] * 70), 70)
    model.scheduler.fork(parent, new_sequence([1] * 35 + [0]), 35)
    assert model.drain() == 70 + 3 + 1


def test_a_preempted_sequence_resumes_at_its_latest_page():
    model, sequence = hybrid(), new_sequence(text(1000, 0))
    model.scheduler.add(sequence)
    for _ in range(3):
        model.scheduler.commit(plan := model.scheduler.plan(), model.run(plan))
    model.scheduler._preempt(sequence)
    assert model.drain() == 1000 - 300 // PAGE * PAGE


def test_a_draft_that_overflows_leaves_the_state_before_it():
    model, sequence = hybrid(proposer=MostlyRight(random.Random(0))), new_sequence(text(20, 0))
    sequence.draft_limit, scheduler = 100, model.scheduler
    scheduler.add(sequence)
    while not (plan := scheduler.plan()).spans[0].draft:
        scheduler.commit(plan, model.run(plan))
    picked = model.run(plan)
    picked.words[:] = NOT_FINITE
    assert scheduler.commit(plan, picked) == []
    model.poison_free_pages()
    assert model.drain() == 1
