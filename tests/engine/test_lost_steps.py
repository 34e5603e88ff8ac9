"""A step that fails, or that loses the KV cache, is computed again."""

import itertools

import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.backends.base import StateLost

from support.checkpoints import random_ids
from support.engines import assert_idle, bits

PROMPTS = [random_ids(70, seed) for seed in range(3)]
PARAMS = SamplingParams(n=2, seed=0, max_tokens=20, logprobs=1, ignore_eos=True)


def fail_at(monkeypatch, executor, steps, error):
    run, count = executor.run, itertools.count()

    def failing(step):
        if next(count) in steps:
            executor.state_lost = isinstance(error, StateLost)
            raise error
        return run(step)

    monkeypatch.setattr(executor, "run", failing)


def test_after_a_lost_kv_cache_nothing_cached_is_trusted(llm, monkeypatch):
    expected = [bits(output) for output in llm.generate(PROMPTS, PARAMS)]
    llm.generate([other := random_ids(70, 9)], PARAMS)
    fail_at(monkeypatch, llm._engine.executor, {0, 5, 6}, StateLost())
    assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected
    assert llm.generate([other], PARAMS)[0].num_cached_tokens == 0
    assert_idle(llm)


def test_another_request_goes_on_after_an_exception_in_its_step(llm, monkeypatch):
    params = SamplingParams(seed=0, max_tokens=60, allowed_token_ids=range(97, 123))
    expected, stream = llm.generate("abc", params)[0].outputs[0].text, llm.stream("abc", params)
    first = next(stream)
    fail_at(monkeypatch, llm._engine.executor, {2}, OSError("no step"))
    with pytest.raises(OSError, match="no step"):
        llm.generate(PROMPTS, PARAMS)
    assert first + "".join(stream) == expected
    assert_idle(llm)


def test_an_executor_that_has_given_up_fails_every_request_with_its_reason(tiny, monkeypatch):
    with LLM(tiny, device="cpu", max_num_seqs=2) as llm:
        fail_at(monkeypatch, llm._engine.executor, range(3, 100), StateLost())
        llm._engine.executor.fault = "It gave up."
        with pytest.raises(AbreastError, match=r"3 of 3 prompts failed.*It gave up"):
            llm.generate(PROMPTS, PARAMS)
        with pytest.raises(AbreastError, match="It gave up"):
            llm._engine.run_worst_step()
        assert_idle(llm)
