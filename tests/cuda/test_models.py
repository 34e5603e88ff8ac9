"""Whole models through the Triton kernels, graphs and sampler."""

import collections
import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from abreast import SamplingParams
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest

from support.checkpoints import TOKENS, oracle_logprobs, own_logprobs, random_ids, write_checkpoint
from support.engines import assert_idle, bits
from support.gpus import Crossings, on_gpu

FIXTURES = Path(__file__).parent.parent / "fixtures/quantized"
PROMPTS = [random_ids(length, length) for length in (3, 45, 18)]
PARAMS = [
    SamplingParams(logprobs=2, ignore_eos=True, **style)
    for style in (
        {"max_tokens": 6, "temperature": 0, "prompt_logprobs": 1},
        {"max_tokens": 2, "seed": 1, "top_p": 0.9, "presence_penalty": 1},
        {"max_tokens": 4, "seed": 2, "allowed_token_ids": list(range(100))},
    )
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


def assert_tuned(llm, *more):
    assert llm._engine.executor.kernels == {"attention", "norm", "rope", "elementwise", "sampling", *more}


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
GEMMA = {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "settings", "dtype", "tolerance"),
    [
        slow("llama", {}, "float32", 1e-4),
        ("llama", {}, "bfloat16", 0.4),
        slow("gpt2", {}, "float16", 0.05),
        slow("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, "float16", 0.05),
        ("qwen3_moe", EXPERTS, "float32", 1e-4),
        slow("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, "float32", 1e-4),
        slow("gemma3_text", GEMMA, "float32", 1e-4),
        ("gpt_neox", {"num_hidden_layers": 1}, "float16", 0.05),
    ],
)
def test_logprobs_match_transformers(tmp_path, gpu, family, settings, dtype, tolerance):
    if (gpu, dtype) == ("cpu", "bfloat16"):
        pytest.skip("Triton's interpreter is wrong in bfloat16")
    folder, ids = write_checkpoint(tmp_path, family, **settings), random_ids(23)
    with on_gpu(folder, gpu, dtype=dtype, enforce_eager=True, max_num_batched_tokens=11) as llm:
        assert_tuned(llm, *(["experts", "routing"] if family == "qwen3_moe" else []))
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(folder, ids)[:-1, :TOKENS]).max() < tolerance


@pytest.mark.parametrize(
    ("case", "dtype"), [slow("awq", "float16"), ("gptq-desc-act", "float32"), slow("ct-fp8-block", "float16")]
)
def test_quantized_checkpoints_match_the_dequantized_model(gpu, case, dtype):
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_num_batched_tokens": 17, "dtype": dtype}
    with on_gpu(FIXTURES / case, gpu, **options) as llm:
        assert_tuned(llm, "quantized matmul")
        logprobs = own_logprobs(llm, [(7 * index + 3) % 64 for index in range(24)])
    assert np.abs(logprobs - np.load(FIXTURES / case / "expected.npy")[:-1]).max() < (
        1e-4 if dtype == "float32" else 0.05
    )


def test_padded_buckets_follow_transformers_with_one_transfer_each_way(small, gpu, monkeypatch):
    with on_gpu(small, gpu) as llm:
        executor, calls = llm._engine.executor, collections.defaultdict(list)

        def watch(owner, name):
            def watched(*given):
                with Crossings() as crossings:
                    result = method(*given)
                assert crossings.seen == []
                calls[name].append(given[0])
                return result

            method = getattr(owner, name)
            monkeypatch.setattr(owner, name, watched)

        for owner, names in (executor._graphs, ("replay", "replay_body")), (executor._buffer, ["send"]):
            for name in names:
                watch(owner, name)
        watch(executor._results, "fetch")
        watch(executor, "submit")
        monkeypatch.setattr(torch.Tensor, "cpu", None)
        results = llm.generate(PROMPTS, PARAMS)
        monkeypatch.undo()
        assert set(calls["replay"]) == {4, 2, 1} and calls["replay_body"] == [40, 32]
        assert len(calls["submit"]) == len(calls["send"]) == len(calls["fetch"]) == 2 + len(calls["replay"])
        assert_idle(llm)
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids, logprobs = result.outputs[0].token_ids, result.outputs[0].logprobs
        rows = oracle_logprobs(small, prompt + ids)[len(prompt) - 1 : -1]
        for row, entry in zip(rows, logprobs, strict=True):
            assert max(abs(row[token] - each.logprob) for token, each in entry.items()) < 1e-4


def test_graphs_with_two_groups_of_the_cache_follow_transformers_past_the_window(tmp_path, gpu, monkeypatch):
    folder, replay, buckets = write_checkpoint(tmp_path, "gemma3_text", **GEMMA), Graphs.replay, []
    prompts, params = (
        [random_ids(2), random_ids(19), random_ids(3, 1)],
        SamplingParams(max_tokens=3, logprobs=0, seed=1),
    )
    monkeypatch.setattr(Graphs, "replay", lambda graphs, bucket: (buckets.append(bucket), replay(graphs, bucket)))
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"attention", "rope", "sampling"})
    with on_gpu(folder, gpu, max_num_batched_tokens=24) as llm:
        results = llm.generate(prompts, params)
        assert len(llm._engine.plan.limits.pages) == 2 and 4 in buckets
    for prompt, result in zip(prompts, results, strict=True):
        reply = result.outputs[0]
        rows = oracle_logprobs(folder, prompt + reply.token_ids)[len(prompt) - 1 : -1]
        assert abs(rows[range(len(rows)), reply.token_ids].sum() - reply.cumulative_logprob) < 1e-4


@pytest.mark.slow
def test_the_same_bits_in_any_batch_with_graphs_or_without_and_on_two_ranks(small, gpu):
    options = {"deterministic": True, "dtype": "float16" if gpu == "cpu" else "bfloat16"}
    with on_gpu(small, gpu, **options) as llm:
        assert_tuned(llm, "matmul")
        together = list(map(bits, llm.generate(PROMPTS, PARAMS)))
    with on_gpu(small, gpu, enforce_eager=True, max_num_batched_tokens=7, **options) as llm:
        assert [bits(llm.generate([one], its)[0]) for one, its in zip(PROMPTS, PARAMS, strict=True)] == together
    if gpu == "cpu" or torch.cuda.device_count() > 1:
        with on_gpu(small, gpu, tensor_parallel_size=2, **options) as llm:
            summary = llm._engine.executor.info.summary
            assert "2 ranks" in summary and "deterministic Triton" in summary
            assert list(map(bits, llm.generate(PROMPTS, PARAMS))) == together
