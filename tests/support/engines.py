"""Looks inside a running LLM."""

from array import array
from collections import Counter

from abreast.core.sizes import ceil_div
from abreast.core.step import NULL_PAGE, PAGE, SAMPLE


def script(monkeypatch, llm, tokens):
    """Makes the model say these tokens, and start over when they run out."""
    executor = llm._engine.executor
    submit, said = type(executor).submit, []

    def scripted(step):
        for index in (step.picks["target"] == SAMPLE).nonzero()[0]:
            step.picks["target"][index] = tokens[len(said) % len(tokens)]
            said.append(index)
        return submit(executor, step)

    monkeypatch.setattr(executor, "submit", scripted)
    monkeypatch.setattr(llm._engine.scheduler, "proposer", None)  # the script goes by picks, and not by positions


class Replayer:
    """A proposer that knows these outputs' tokens, and spoils some."""

    def __init__(self, outputs, rng):
        self._known = [array("i", it.prompt_token_ids + each.token_ids) for it in outputs for each in it.outputs]
        self._rng = rng

    def propose(self, sequences):
        drafts = []
        for sequence in sequences:
            length, tokens = len(sequence.tokens), sequence.tokens
            known = next((it for it in self._known if it[:length] == tokens), tokens)
            draft = known[length : min(sequence.draft_limit, length + self._rng.randrange(5))]
            drafts.append(array("i", [token if self._rng.random() < 0.7 else 7 for token in draft]))
        return drafts

    def committed(self, sequences, drafted):
        pass

    def release(self, sequence):
        pass


def audit(scheduler):
    """Every sequence, page and slot is accounted for."""
    assert len(scheduler.running) <= scheduler._max_sequences
    in_flight = {sequence for plan in scheduler.overlap.plans for sequence in plan.live}
    assert in_flight == {sequence for sequence in scheduler.running if sequence.planned != sequence.computed}
    assert not any(sequence.computed for sequence in (*scheduler.waiting, *scheduler._parents))
    assert scheduler.running.keys().isdisjoint(scheduler.waiting)
    assert not any(sequence.edits and sequence.edits._rules for sequence in scheduler.waiting)
    for queue in scheduler.waiting.queues.values():
        assert queue.backlog == sum(queue.sequences.values()) and queue.rank == (queue.head.rank or queue.ticket)
    for pool in scheduler.state.pools:
        places = [*pool.holders, *pool._blank, *pool._idle]
        assert sorted(places) == list(range(NULL_PAGE + 1, pool._untouched)), "a page is lost, or in two places"
        assert pool._untouched <= pool.count
        assert pool.by_name == {name: page for page, name in pool.names.items()}
        assert pool._idle.keys() == pool.names.keys() - pool.holders.keys()
        assert pool.scores.keys() <= pool.by_name.keys()
    if recurrent := scheduler.state.recurrent:
        assert recurrent.holdings.keys() == scheduler.running.keys()
        assert recurrent.pool.holders == Counter(slot for each in scheduler.running for slot in recurrent.held(each))
        for sequence in scheduler.running.keys() - in_flight:
            assert list(recurrent.holdings[sequence].slots) == [sequence.computed] * (sequence.computed > 0)
            assert not recurrent.holdings[sequence].reserved
    for pool, _, tables in scheduler.state.groups:
        assert pool.holders == Counter(page for table in tables.values() for page in table if page != NULL_PAGE)
        assert tables.keys() == scheduler.running.keys()
        for sequence, table in tables.items():
            assert sequence.computed <= min(len(sequence.tokens), len(table) * PAGE)
            assert sequence in in_flight or len(table) <= ceil_div(len(sequence.tokens), PAGE)


def assert_idle(llm):
    engine = llm._engine
    engine.step()
    audit(engine.scheduler)
    assert not engine.scheduler.running and not engine.scheduler.waiting and engine.scheduler.state.usage == 0


def bits(output):
    """All that must be the same, bit for bit."""
    return output.prompt_logprobs, [(each.token_ids, each.text, each.logprobs) for each in output.outputs]
