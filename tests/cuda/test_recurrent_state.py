"""Recurrent state on the GPU's path: in padded graphs, as plain ops and by Triton, and in the self-test."""

import numpy as np
import pytest

from abreast import SamplingParams
from abreast.backends.base import Shard
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch import table
from abreast.options.config import EngineConfig
from abreast.program.builder import Builder

from support.cases import CASES
from support.checkpoints import oracle_logprobs, random_ids
from support.gpus import Crossings, on_gpu
from support.programs import MemoryWeights
from support.recurrent_ops import OPS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kernels", [(), ("conv", "scan", "wkv")], ids=["plain", "Triton"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "rwkv"])
def test_a_padded_graph_follows_transformers_and_needs_no_host(tmp_path, gpu, monkeypatch, family, kernels):
    folder, replay, seen = CASES[family].write(tmp_path), Graphs.replay, []
    prompts = [random_ids(count, count) for count in (1, 4, 2)]
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"sampling", "experts", "routing", *kernels})
    monkeypatch.setattr(GpuExecutor, "_run_worst_step", lambda *_: None)
    monkeypatch.setattr(GpuExecutor, "_agree", lambda *_: True)

    def watched(graphs, bucket):
        with Crossings() as crossings:
            replay(graphs, bucket)
        seen.append((bucket, crossings.seen))

    with on_gpu(folder, gpu) as llm:
        monkeypatch.setattr(Graphs, "replay", watched)
        results = llm.generate(prompts, SamplingParams(max_tokens=3, logprobs=0, seed=1, ignore_eos=True))
    assert seen == [(4, [])] * 2
    for prompt, reply in zip(prompts, (result.outputs[0] for result in results), strict=True):
        rows = oracle_logprobs(folder, prompt + reply.token_ids)[len(prompt) - 1 : -1]
        assert abs(rows[np.arange(3), reply.token_ids].sum() - reply.cumulative_logprob) < 3e-4


@pytest.mark.parametrize(("op", "name"), [("conv", "conv"), ("delta", "scan"), ("selective", "scan"), ("wkv", "wkv")])
def test_the_self_test_turns_off_a_kernel_that_leaves_a_wrong_state(gpu, monkeypatch, op, name):
    b = Builder()
    b.select(OPS[op](b))
    program = b.program(8)
    shard, config = Shard(program, MemoryWeights(program, "f32"), 8), EngineConfig("made by hand", dtype="float32")
    assert name in GpuExecutor(shard, config, gpu).kernels

    def spoiling(kernel):
        def launch(frame, op):
            kernel.launch(frame, op)
            frame.states[op.state].neg_()

        return kernel._replace(launch=launch, batches=lambda *given: kernel.batches(*given)[:1])

    spoiled = [spoiling(it) if it.name == name else it for it in table.KERNELS]
    monkeypatch.setattr("abreast.backends.cuda.executor.KERNELS", spoiled)
    assert name not in GpuExecutor(shard, config, gpu).kernels
