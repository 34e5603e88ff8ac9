"""A whole random model on the torch backend, on the device that the tests were given."""

import numpy as np
import pytest
import torch

from abreast import LLM, SamplingParams
from abreast.distributed import nccl
from abreast.runner.ranks.preflight import check_link

from support.checkpoints import TOKENS, oracle_logprobs, own_logprobs, random_ids


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.05), ("bfloat16", 0.4)])
def test_logprobs_match_transformers(tiny, pytestconfig, dtype, tolerance):
    ids = random_ids(150)
    with LLM(tiny, backend="torch", device=pytestconfig.getoption("--device"), dtype=dtype) as llm:
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(tiny, ids)[:-1, :TOKENS]).max() < tolerance


def test_batched_decoding_with_forks_and_preemption_follows_transformers(tiny, pytestconfig):
    options = {"device": pytestconfig.getoption("--device"), "dtype": "float32", "max_num_batched_tokens": 50}
    prompts = [random_ids(length, length) for length in (3, 40, 70, 21)]
    params = SamplingParams(n=2, seed=1, max_tokens=40, logprobs=0, ignore_eos=True, top_p=0.9, presence_penalty=1)
    with LLM(tiny, backend="torch", kv_cache_memory_bytes=100_000, **options) as llm:
        results = llm.generate(prompts, params)
        assert llm._engine.scheduler.preemptions > 0
    for prompt, result in zip(prompts, results, strict=True):
        for choice in result.outputs:
            rows = oracle_logprobs(tiny, prompt + choice.token_ids)[len(prompt) - 1 : -1]
            own = [entry[token].logprob for entry, token in zip(choice.logprobs, choice.token_ids, strict=True)]
            assert np.abs(own - rows[range(40), choice.token_ids]).max() < 1e-4


def test_two_ranks_match_transformers(tiny, pytestconfig):
    device, ids = pytestconfig.getoption("--device").partition(":")[0], random_ids(150)
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    with LLM(tiny, backend="torch", device=device, dtype="float32", tensor_parallel_size=2) as llm:
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(tiny, ids)[:-1, :TOKENS]).max() < 1e-4


def test_nccl_gathers_on_one_gpu(pytestconfig, monkeypatch):
    if not (device := pytestconfig.getoption("--device")).startswith("cuda"):
        pytest.skip("it takes a GPU")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    transport = nccl.Nccl(nccl.nccl_group(torch.distributed.HashStore(), "test", 0, 1, 60))
    assert check_link(transport, device)["wrong"] == []
    piece = torch.arange(77, dtype=torch.uint8, device=device)
    assert torch.equal(transport.exchange([piece], [77])[0], piece)
