"""Freeing the pages that have left a window changes no bit."""

import random

import pytest

from abreast import LLM, BeamSearchParams, SamplingParams
from abreast.core.step import PAGE
from abreast.scheduler.ngram import NgramMatcher, NgramProposer
from abreast.scheduler.state import Group

from support.checkpoints import random_ids, write_checkpoint
from support.engines import assert_idle, bits

WINDOW, STEM, FEW = 40, random_ids(400), [97, 98, 99]
PROMPTS = [STEM[:length] + random_ids(2, length) for length in (3, 47, 150, 300, 400)]
PROMPTS.append(random.Random(0).choices(FEW, k=90))
STYLES = [{"temperature": 0, "prompt_logprobs": 2}, {"seed": 1, "n": 3}, {"seed": 2, "allowed_token_ids": FEW}]
PARAMS = [SamplingParams(max_tokens=70, logprobs=2, ignore_eos=True, **style) for style in STYLES * 2]


def work(llm):
    return (
        [bits(output) for output in llm.generate(PROMPTS, PARAMS)],
        llm.beam_search(PROMPTS[1:3], BeamSearchParams(3, 30, ignore_eos=True)),
        llm.score(STEM[:20], [STEM[20:300], [*STEM[20:100], 1], [2, 3]]),
    )


@pytest.fixture(scope="module", params=[1, 0], ids=["mixed", "only windowed"])
def case(request, tmp_path_factory):
    """A model, and its results when no page is freed, none is reused, and nothing is drafted."""
    settings = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": request.param}
    folder = write_checkpoint(tmp_path_factory.mktemp("windowed"), "qwen2", **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "first_page", lambda group, position: 0)
        with LLM(folder, device="cpu", enable_prefix_caching=False, speculative_config=False) as llm:
            assert llm._engine.model.program.windows == ((None, WINDOW) if request.param else (WINDOW,))
            return folder, llm._engine.executor.footprint.pages, work(llm)


@pytest.mark.parametrize(("chunk", "caching"), [(7, True), (32, False), (32, True)])
def test_in_a_kv_cache_that_holds_far_less_than_the_context(case, monkeypatch, chunk, caching):
    monkeypatch.setattr(NgramMatcher, "chance", lambda matcher, ahead: float(matcher._run > 0 and ahead < 6))
    monkeypatch.setattr(NgramProposer, "committed", lambda *_: None)
    folder, page_bytes, expected = case
    cache = 9 * page_bytes[-1] + 32 * sum(page_bytes[:-1])
    options = {"max_num_batched_tokens": chunk, "enable_prefix_caching": caching, "speculative_config": True}
    with LLM(folder, device="cpu", max_model_len=512, kv_cache_memory_bytes=cache, **options) as llm:
        assert llm._engine.plan.limits.pages[-1] * PAGE <= 160
        assert work(llm) == expected
        assert llm._engine.scheduler.preemptions > 0 and llm._engine.scheduler.accepted > 0
        assert_idle(llm)


def test_from_the_prefix_cache(case):
    folder, _, expected = case
    with LLM(folder, device="cpu", max_num_batched_tokens=64) as llm:
        assert work(llm) == expected == work(llm)
        llm.generate(PROMPTS[3], PARAMS[3])  # a page keeps its latest scores, and those of score() list no top tokens
        cached = [output.num_cached_tokens for output in llm.generate(PROMPTS[2:5], PARAMS[2:5])]
    assert cached == [144, 272, 400]  # the second is scored
