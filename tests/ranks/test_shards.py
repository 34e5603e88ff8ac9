"""Any number of ranks gives the bits of one, and each holds only its share."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch

from abreast import LLM, AbreastError
from abreast.backends.base import Limits, Shard
from abreast.backends.torch.executor import TorchExecutor
from abreast.distributed.nccl import Nccl
from abreast.options.config import EngineConfig
from abreast.program.ops import Gather
from abreast.program.shard import shard
from abreast.runner.model import open_model

from support.checkpoints import oracle_logprobs, own_logprobs, random_ids, write_checkpoint
from support.engines import assert_idle, bits
from support.programs import in_groups, outputs, prompt_step
from support.ranks import PARAMS, PROMPTS, workers

HEADS = "num_attention_heads", "num_key_value_heads"
SHAPES = {
    "grouped": ("llama", {}, [2, 3, 4, 5, 6]),
    "one KV head": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True, "vocab_size": 331}, [4]),
    "odd widths": (
        "qwen3",
        {"hidden_size": 50, "intermediate_size": 1001, "head_dim": 18, "attention_bias": True}
        | dict(zip(HEADS, (15, 3), strict=True))
        | {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
        [2, 4, 7],
    ),
    "gpt2": ("gpt2", {}, [3]),
    "experts": ("mixtral", {"num_local_experts": 3}, [2, 4]),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: write_checkpoint(tmp_path_factory.mktemp("m"), kind, **shape) for name, (kind, shape, _) in SHAPES.items()
    }


def results(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        made = [bits(output) for output in llm.generate(PROMPTS, PARAMS)]
        assert_idle(llm)
    return made


@pytest.mark.parametrize(("name", "size"), [(name, size) for name, (*_, sizes) in SHAPES.items() for size in sizes])
def test_the_bits_are_those_of_one_rank(models, name, size):
    options = {"num_threads": 3, "max_num_batched_tokens": 37} if size == 4 else {}
    assert results(models[name], tensor_parallel_size=size, **options) == results(models[name])
    assert not workers()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("odd widths", 2), ("gpt2", 3), ("experts", 2)])
def test_the_torch_backend_over_gloo_equals_transformers(models, name, size):
    ids = random_ids(70)
    with LLM(models[name], backend="torch", device="cpu", tensor_parallel_size=size) as llm:
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(models[name], ids)[:-1, :260]).max() < 1e-3


@pytest.mark.parametrize("compress", [False, True])
def test_the_transport_of_the_gpus_with_gloo_in_place_of_nccl(models, compress):
    config = EngineConfig(str(models["odd widths"]))
    model, store = open_model(config), torch.distributed.HashStore()

    def logits(rank, size):
        options = torch.distributed.ProcessGroupGloo._Options()
        options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=30)
        gpus = Nccl(torch.distributed.ProcessGroupGloo(store, rank, size, options)) if size > 1 else None
        backend = TorchExecutor(
            Shard(shard(model.program, rank, size, compress), model.source, 260, gpus), config, "cpu"
        )
        groups = len(model.program.windows)
        backend.load(Limits(200, 200, 200, (20,) * groups))
        return outputs(backend, in_groups(*[prompt_step(200)] * groups))

    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(logits, range(4), [4] * 4)
    error = np.abs(first - logits(0, 1)).mean()
    assert (1e-4 < error < 0.1 if compress else error < 1e-5) and all(each.size == 0 for each in others)


def test_int8_is_near_but_not_the_same_and_still_ignores_the_batch(llm, tiny):
    ids = random_ids(70)
    with LLM(tiny, device="cpu", tensor_parallel_size=3, tp_compress="int8") as small:
        assert 1e-4 < np.abs(own_logprobs(small, ids) - own_logprobs(llm, ids)).mean() < 0.1
        alone = [bits(small.generate(*pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]
        small.reset_prefix_cache()
        assert [bits(output) for output in small.generate(PROMPTS, PARAMS)] == alone


def test_a_layer_takes_four_gathers_and_the_vocabulary_is_split(llm):
    program = shard(llm._engine.model.program, 1, 2)
    assert sum(isinstance(op, Gather) for op in program.ops) == 2 * 4 + 2
    assert [weight.rows for weight in program.weights() if weight.shape[0] == 320] == [range(160, 320)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_rank_reads_and_holds_its_share(tmp_path, family):
    wide = {"n_embd": 768} if family == "gpt2" else {"hidden_size": 768, "intermediate_size": 4096}
    folder = write_checkpoint(tmp_path, family, dtype=torch.float32, vocab_size=20_000, **wide)
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    with LLM(folder, device="cpu") as whole:
        (page,) = whole._engine.executor.footprint.pages
    with LLM(folder, device="cpu", tensor_parallel_size=2, load_format="dummy"):
        libraries = min(worker.io_counters().read_chars for worker in workers().values())
    with LLM(folder, device="cpu", tensor_parallel_size=2) as llm:
        for site, worker in zip(llm._engine.executor.sites, workers().values(), strict=True):
            assert site.pages[0] == page // 2 and site.weights < 0.6 * stored
            assert 0.4 * stored < worker.io_counters().read_chars - libraries < 0.6 * stored
            assert worker.memory_info().rss - site.resident < 0.6 * stored


def test_too_many_ranks_are_refused_with_the_sizes_that_work(tiny):
    with pytest.raises(AbreastError, match=r"tensor_parallel_size is 7.*from 1 to 6"):
        LLM(tiny, tensor_parallel_size=7)


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2 or not hasattr(os, "sched_getaffinity"), reason="one core")
def test_ranks_have_their_own_cores_outlive_the_thread_that_made_them_and_idle(tiny):
    made, before = [], os.sched_getaffinity(0)
    maker = threading.Thread(target=lambda: made.append(LLM(tiny, device="cpu", tensor_parallel_size=2)))
    maker.start()
    maker.join()
    first, second = workers().values()
    assert not set(first.cpu_affinity()) & set(second.cpu_affinity()) and os.sched_getaffinity(0) == before
    made[0].generate("a")
    assert set(workers().values()) == {first, second}
    assert first.cpu_percent(interval=1) < 10
    made.clear()
    assert not workers()
