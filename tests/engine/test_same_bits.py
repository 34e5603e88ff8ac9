"""Tokens and logprobs depend on the request alone."""

import random
import threading

import pytest

from abreast import LLM, SamplingParams
from abreast.backends.cpu import executor as cpu
from abreast.backends.cpu.runtime.pool import Pool

from support.checkpoints import random_ids, write_checkpoint
from support.engines import assert_idle, bits

STEM = random_ids(330)
PROMPTS = [
    STEM[:length] + random_ids(index % 3, index) for index, length in enumerate([1, 15, 16, 33, 250, 270, 330] * 2)
]
STYLES = [
    {"temperature": 0, "prompt_logprobs": 2},
    {"seed": 1},
    {"seed": 2, "n": 3, "top_k": 20, "top_p": 0.9},
    {"seed": 3, "min_p": 0.02, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
]
PARAMS = [SamplingParams(max_tokens=40, logprobs=3, ignore_eos=True, **STYLES[i % 4]) for i in range(len(PROMPTS))]


@pytest.fixture(
    scope="module",
    params=[
        ("llama", {}),
        ("qwen3", {"use_sliding_window": True}),
        pytest.param(("gpt2", {}), marks=pytest.mark.slow),
        pytest.param(("mixtral", {}), marks=pytest.mark.slow),
    ],
    ids=str,
)
def case(request, tmp_path_factory):
    """A model, and each request's result when alone, cold and on one thread."""
    family, settings = request.param
    if settings:
        settings = {**settings, "sliding_window": 50, "max_window_layers": 1, "head_dim": 24, "intermediate_size": 1100}
    folder = write_checkpoint(tmp_path_factory.mktemp(family), family, **settings)
    with LLM(folder, device="cpu", num_threads=1, enable_prefix_caching=False) as llm:
        return folder, [bits(llm.generate(*pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]


def batch(llm):
    return [bits(output) for output in llm.generate(PROMPTS, PARAMS)]


@pytest.mark.parametrize(("chunk", "threads"), [(1, 2), (5, 1), (16, 3), (37, 8), (512, 2)])
def test_in_a_batch_for_any_chunk_size_and_thread_count(case, chunk, threads):
    folder, alone = case
    with LLM(folder, device="cpu", max_num_batched_tokens=chunk, num_threads=threads) as llm:
        assert batch(llm) == alone


def test_sixty_four_threads_share_out_a_long_context(case):
    prompt, params = random_ids(760), SamplingParams(max_tokens=12, logprobs=2, seed=1, ignore_eos=True)
    with LLM(case[0], device="cpu", num_threads=1) as one, LLM(case[0], device="cpu", num_threads=64) as many:
        assert bits(many.generate([prompt], params)[0]) == bits(one.generate([prompt], params)[0])
        assert many._engine.executor._frame["block_count"] == 4  # one for each chunk of keys


def test_cached(case):
    folder, alone = case
    with LLM(folder, device="cpu") as llm:
        batch(llm)
        outputs = llm.generate(PROMPTS, PARAMS)
    assert [bits(output) for output in outputs] == alone
    assert outputs[6].num_cached_tokens == 320 and outputs[4].num_cached_tokens == 224  # the second is scored


@pytest.mark.parametrize("caching", [False, True])
def test_preempted(case, caching):
    folder, alone = case
    with LLM(folder, device="cpu") as llm:
        cache = 25 * sum(llm._engine.executor.footprint.pages)
    with LLM(folder, device="cpu", kv_cache_memory_bytes=cache, enable_prefix_caching=caching) as llm:
        assert batch(llm) == alone
        assert llm._engine.scheduler.preemptions > 0
        assert_idle(llm)


def test_wherever_the_op_list_is_cut_into_calls(case, monkeypatch):
    folder, alone = case
    run, rng = Pool.run, random.Random(0)

    def in_pieces(pool, first, last):
        while first < last:
            cut = rng.randint(first + 1, last)
            run(pool, first, cut)
            first = cut

    monkeypatch.setattr(Pool, "run", in_pieces)
    monkeypatch.setattr(cpu, "MULTIPLIES_PER_CALL", 1e6)
    with LLM(folder, device="cpu") as llm:
        assert batch(llm) == alone


def test_from_many_threads_at_once(case):
    folder, alone = case
    results = {}
    with LLM(folder, device="cpu") as llm:

        def ask(index):
            results[index] = bits(llm.generate(PROMPTS[index], PARAMS[index])[0])

        threads = [threading.Thread(target=ask, args=(index,)) for index in range(len(PROMPTS))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert_idle(llm)
    assert [results[index] for index in range(len(PROMPTS))] == alone


def test_the_body_is_one_native_call(llm, monkeypatch):
    calls, run = [], Pool.run
    monkeypatch.setattr(Pool, "run", lambda *arguments: (calls.append(arguments), run(*arguments)))
    llm.generate([STEM], SamplingParams(max_tokens=1))
    assert len(calls) == 3  # the body, the head and the sampler


def test_an_engine_seed_replays_unseeded_requests(tiny):
    def replies(seed):
        with LLM(tiny, device="cpu", seed=seed) as llm:
            return [output.outputs[0].token_ids for output in llm.generate(["a", "a"], SamplingParams(ignore_eos=True))]

    first = replies(5)
    assert first == replies(5) != replies(6) and first[0] != first[1]
