"""Several steps in flight give the bits of one at a time."""

import pytest

from abreast import LLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from abreast.backends.base import StateLost

from support.checkpoints import random_ids
from support.engines import assert_idle, bits
from support.pipelines import pipelined

STEM = random_ids(230)
PROMPTS = [STEM[:length] + random_ids(3, length) for length in (5, 40, 100, 200, 220, 2)]
COMMON = {"max_tokens": 20, "logprobs": 1, "seed": 0}
PARAMS = [
    SamplingParams(n=3, repetition_penalty=1.3, **COMMON),
    SamplingParams(structured_outputs=StructuredOutputsParams(regex="[a-f]{12}"), **COMMON),
    SamplingParams(allowed_token_ids=[97, 98], stop="bbb", **COMMON),
    SamplingParams(prompt_logprobs=1, **COMMON),
    SamplingParams(n=2, frequency_penalty=0.5, min_tokens=5, **COMMON),
    SamplingParams(allowed_token_ids=[97], **COMMON),
]


def work(llm):
    llm.reset_prefix_cache()
    beams = llm.beam_search([STEM[:90], STEM[:7]], BeamSearchParams(3, 6, ignore_eos=True))
    growing = llm.generate([random_ids(20, seed) for seed in range(8)], SamplingParams(max_tokens=30, seed=0))
    return list(map(bits, llm.generate(PROMPTS, PARAMS) + growing)), beams


@pytest.fixture(scope="module")
def expected(llm):
    return work(llm)


@pytest.fixture(scope="module")
def tight(tiny, llm):
    setting = 22 * sum(llm._engine.executor.footprint.pages)
    with LLM(tiny, device="cpu", max_model_len=256, kv_cache_memory_bytes=setting, speculative_config=True) as small:
        yield small


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_any_depth_has_the_same_bits(llm, tight, expected, depth):
    preemptions = tight._engine.scheduler.preemptions
    for each in (llm, tight):
        with pipelined(each, depth) as pipeline:
            assert work(each) == expected and pipeline.most == depth
        assert_idle(each)
    assert tight._engine.scheduler.preemptions > preemptions


def test_sequences_and_a_long_prompt_are_divided_evenly(llm, monkeypatch):
    monkeypatch.setattr(llm._engine.scheduler, "proposer", None)
    with pipelined(llm, 3) as pipeline:
        llm.generate([random_ids(240, 77)], SamplingParams(max_tokens=1))
        assert [len(step.tokens) for step in pipeline.steps] == [80, 80, 80] and pipeline.most == 3
    with pipelined(llm, 4) as pipeline:
        llm.generate([[token, 1] for token in range(12)], SamplingParams(max_tokens=6, ignore_eos=True))
        assert [step.sequences for step in pipeline.steps[:17]] == [12] + [3] * 16 and pipeline.most == 4


def test_after_a_lost_kv_cache_every_step_in_flight_is_computed_again(llm, expected):
    with pipelined(llm, 3) as pipeline:
        pipeline.errors = {number: StateLost() for number in (0, 4, 5, 22, 30)}
        assert work(llm) == expected and pipeline.ran > 30
    assert_idle(llm)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_another_request_goes_on_after_an_exception_with_steps_in_flight(llm, expected, error):
    params = SamplingParams(seed=0, max_tokens=60, allowed_token_ids=range(97, 123))
    text = llm.generate("abc", params)[0].outputs[0].text
    with pipelined(llm, 3) as pipeline:
        first = next(stream := llm.stream("abc", params))
        pipeline.errors = {pipeline.ran + 5: error(), pipeline.ran + 6: OSError()}
        with pytest.raises(error):
            llm.generate(PROMPTS, PARAMS)
        assert first + "".join(stream) == text and work(llm) == expected
    assert_idle(llm)
