"""A request can leave its replica after any step, and go on in another. These replicas need no ranks and no threads."""

import itertools

import pytest

from abreast import LLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from abreast.engine import calls, scoring
from abreast.engine.replica import Replica
from abreast.text import guide

from support.cases import CASES
from support.checkpoints import random_ids
from support.engines import audit, bits


def work(engine):
    stem = random_ids(70)
    grammar = StructuredOutputsParams(regex="[a-f]{9}")
    params = [
        SamplingParams(max_tokens=9, n=4, seed=1, logprobs=2, prompt_logprobs=1, stop_token_ids=list(range(60))),
        SamplingParams(max_tokens=9, seed=2, logprobs=0, repetition_penalty=1.3, ignore_eos=True),
        SamplingParams(max_tokens=12, n=2, seed=3, logprobs=0, structured_outputs=grammar),
    ]
    return [
        *calls.prepare(engine, [stem, stem[:40], stem[:5]], params)[0],
        *calls.prepare_beams(engine, [stem[:20]], BeamSearchParams(3, 6, ignore_eos=True)),
        *scoring.prepare(engine, [random_ids(40, 1)], [[random_ids(count, count) for count in (2, 30, 9)]], False),
    ]


def results(requests):
    assert all(request.finished and not request.error for request in requests)
    return [bits(request.output()) for request in requests[:-1]], requests[-1].scores()


@pytest.mark.parametrize(
    ("family", "depth", "slow_grammar"),
    [("llama", 1, False), ("llama", 2, True), pytest.param("qwen3_5_text", 1, False, marks=pytest.mark.slow)],
)
def test_every_kind_of_request_keeps_its_bits(tiny, tmp_path, monkeypatch, family, depth, slow_grammar):
    folder = tiny if family == "llama" else CASES[family].write_published(tmp_path)
    with LLM(folder, device="cpu", max_num_batched_tokens=32, max_num_seqs=6) as llm:
        engine, reports = llm._engine, []
        calls.finish_all(engine, expected := work(engine), False)
        monkeypatch.setattr(guide.Guide, "is_slow", slow_grammar)
        monkeypatch.setattr(engine.executor, "depth", depth)
        for first_move in range(1, 30, 1 if depth == 1 else 3):
            requests = going = work(engine)
            for steps in itertools.chain([first_move, 7], itertools.repeat(40)):
                replica = Replica(0, engine, engine.executor, reports.append)
                assert replica.offer(going)
                for _ in range(steps):
                    replica.step()
                reports.clear()
                replica._go_down("down")
                audit(replica.scheduler)
                assert not replica.scheduler.waiting and not replica.offer(going)
                if not (going := [request for report in reports for request in report.returned]):
                    break
            assert results(requests) == results(expected), first_move
