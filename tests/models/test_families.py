"""Every family against transformers, by value, and to the same bits. A family cannot be added without a case."""

import functools
import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

from abreast import LLM, BeamSearchParams, SamplingParams
from abreast.backends.cpu.weights import packing
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch.table import KERNELS, SAMPLING
from abreast.models import FAMILIES
from abreast.options.config import EngineConfig
from abreast.program.pipeline import layers
from abreast.runner.model import open_model

from support.cases import CASES, LEADING
from support.cases.case import Case
from support.checkpoints import IDS, TOKENS, logprobs, oracle_logprobs, own_logprobs
from support.engines import Replayer, assert_idle, bits, script
from support.gpus import Crossings, on_gpu
from support.in_threads import logits_on_threads
from support.quantizers import FORMS, quantized_twins

FAST = ("llama", "qwen3_5", "gpt_oss", "deepseek_v3")
"""These run in `make test`, on one rank. The whole table runs in `make test-slow`."""
SAMPLE = (*FAST, "gemma4", "granitemoehybrid", "rwkv")
"""One for each kind of state. For the others, the tests that start workers or compile most run in `make test-all`."""
FIRST_OF_FILE = {FAMILIES[case.model_type]: name for name, case in reversed(CASES.items())}.values()
DISTINCT = [name for name, case in CASES.items() if name in FIRST_OF_FILE or case.other_ops]
"""The other cases differ from these only in numbers, or in their tensors' names."""
HALVES_IN_LLAMA = (1e-3, 4e-3)
"""What the float16 cache costs the case "llama", rounded down: the median and the 95th percentile of errors."""

PROMPTS = [IDS[:1], IDS[:33], [*IDS[:70], 1], IDS[:270]]
STYLES = [{"temperature": 0}, {"seed": 1, "n": 3}, {"seed": 2, "prompt_logprobs": 1}, {"seed": 3}]
PARAMS = [SamplingParams(max_tokens=20, logprobs=2, ignore_eos=True, **style) for style in STYLES]


def tiers(names):
    return [pytest.param(name, marks=[] if name in FAST else pytest.mark.slow) for name in names]


class Written(NamedTuple):
    case: Case
    folder: Path
    exact: np.ndarray
    """What transformers gives after each of IDS."""
    with_halves: np.ndarray
    """The same with its cache rounded to float16."""


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    @functools.cache
    def written(name):
        case, folder = CASES[name], tmp_path_factory.mktemp("family")
        case.write(folder)
        expected = [oracle_logprobs(folder, IDS, half)[:-1, :TOKENS] for half in (False, case.round_cache or True)]
        if case.publish:
            case.publish(folder)
        return Written(case, folder, *expected)

    return written


@pytest.fixture(params=tiers(CASES))
def model(request, write):
    return write(request.param)


@pytest.fixture(params=tiers(DISTINCT))
def leading(request, write):
    return write(request.param)


costly = pytest.mark.parametrize(
    "leading",
    [pytest.param(it, marks=[] if it in SAMPLE else pytest.mark.exhaustive) for it in DISTINCT],
    indirect=True,
)


def other_work(llm):
    beams = llm.beam_search([IDS[:40]], BeamSearchParams(3, 6, ignore_eos=True))
    return beams, llm.score(IDS[:20], [IDS[20:60], [*IDS[20:45], 1], [2, 3]])


def test_every_family_has_a_case():
    assert LEADING.keys() == FAMILIES.keys() and set(DISTINCT) >= set(SAMPLE)


def test_logprobs_match_transformers(model):
    assert np.abs(logprobs(model.folder, backend="torch") - model.exact).max() < 3e-4
    # A key that lies on the edge between two halves may round the other way, so single values are a little further off.
    in_floats, whole = logprobs(model.folder, dtype="float32"), logprobs(model.folder)
    error = np.abs(in_floats - model.with_halves)
    assert error.max() < 1e-2 and error.mean() < 3e-4
    # Fixed point adds little to what the cache's halves cost. Either can tip a router, so the worst 5% are left out.
    fixed, floating = (np.quantile(np.abs(it - model.exact), [0.5, 0.95]) for it in (whole, in_floats))
    if open_model(EngineConfig(str(model.folder))).program.recurrent:
        floating = np.maximum(floating, HALVES_IN_LLAMA)  # few of its layers, or none, have such a cache
    assert (fixed < 1.5 * floating).all()


def test_the_same_bits_in_a_batch_in_chunks_preempted_drafted_and_cached(leading):
    with LLM(leading.folder, device="cpu", num_threads=1, enable_prefix_caching=False, speculative_config=False) as llm:
        alone = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
        expected, others, reply = list(map(bits, alone)), other_work(llm), alone[-1].outputs[0]
        prefilled = own_logprobs(llm, PROMPTS[-1] + reply.token_ids)[-len(reply.token_ids) :]
    for row, token, decoded in zip(prefilled, reply.token_ids, reply.logprobs, strict=True):
        assert row[token] == decoded[token].logprob

    with LLM(leading.folder, device="cpu", num_threads=3, max_num_batched_tokens=23, max_model_len=320) as llm:
        scheduler, rng, plan = llm._engine.scheduler, random.Random(0), llm._engine.scheduler.plan
        scheduler.proposer = Replayer(alone, rng)

        def preempt_at_times():
            if scheduler.running and rng.random() < 0.1:
                scheduler._preempt(rng.choice(list(scheduler.running)))
            return plan()

        scheduler.plan = preempt_at_times
        for _ in range(2):
            together = llm.generate(PROMPTS, PARAMS)
            assert list(map(bits, together)) == expected and other_work(llm) == others
        assert together[-1].num_cached_tokens == 256
        assert scheduler.preemptions > 0 and scheduler.drafted > scheduler.accepted > 0
        assert_idle(llm)


@pytest.mark.slow
@costly
def test_three_workers_give_the_bits_of_one(leading):
    assert np.array_equal(logprobs(leading.folder, tensor_parallel_size=3), logprobs(leading.folder))


@pytest.mark.slow
@costly
def test_quantized_at_load_on_two_ranks_and_streamed(leading, keep, monkeypatch):
    int8, int4 = (logprobs(leading.folder, quantization=kind) for kind in ("int8", "int4"))
    errors = [np.median(np.abs(it - leading.exact)) for it in (int8, int4)]
    assert 0 < 4 * errors[0] < errors[1] < np.median(np.abs(leading.exact[1:] - leading.exact[:-1]))
    assert np.array_equal(logprobs(leading.folder, quantization="int8", tensor_parallel_size=2), int8)

    keep(0)
    monkeypatch.setattr(packing, "PIECE_BYTES", 4000)  # the stream's slots must be smaller than the smallest model
    with LLM(leading.folder, device="cpu", quantization="int4") as llm:
        assert llm._engine.executor._weights.absent and np.array_equal(own_logprobs(llm, IDS), int4)


@pytest.mark.slow
@costly
@pytest.mark.parametrize("form", FORMS)
def test_awq_gptq_and_fp8_match_the_dequantized_model(leading, tmp_path, form):
    if leading.case.family == "gpt2":
        pytest.skip("its layers are stored transposed, and are no torch.nn.Linear")
    small, wide = quantized_twins(leading.folder, tmp_path, form)
    expected = logprobs(wide, backend="torch")
    assert np.abs(logprobs(small, backend="torch") - expected).max() < 3e-4
    assert np.median(np.abs(logprobs(small) - expected)) < 0.1 * np.median(np.abs(expected - leading.exact))


@pytest.mark.slow
def test_three_ranks_or_a_stage_for_each_layer_give_the_bits_of_one(leading):
    config = EngineConfig(str(leading.folder), backend="cpu", num_threads=1)
    opened = open_model(config)
    count = len(layers(opened.program))
    settings = leading.case.settings
    assert count == settings.get("num_hidden_layers", len(settings.get("layers_block_type", range(2))))
    alone = logits_on_threads(config, opened, IDS[:-1])
    for layout in ({"pipeline_parallel_size": count}, {"tensor_parallel_size": 3}):
        assert np.array_equal(logits_on_threads(replace(config, **layout), opened, IDS[:-1]), alone)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "stages", "gathers"), [(3, 1, True), (2, 2, False)])
def test_torch_matches_transformers_on_ranks(leading, size, stages, gathers):
    layout = {"tensor_parallel_size": size, "pipeline_parallel_size": stages, "deterministic": gathers}
    config = EngineConfig(str(leading.folder), backend="torch", **layout)
    logits = logits_on_threads(config, open_model(config), IDS[:-1])
    assert np.abs(torch.tensor(logits).double().log_softmax(-1).numpy()[:, :TOKENS] - leading.exact).max() < 3e-4


@pytest.mark.slow
@costly
def test_triton_matches_transformers_and_decodes_in_a_graph(leading, gpu, monkeypatch):
    """Triton's interpreter takes a tenth of a second for each token, so without a GPU it gets few, and no self-test."""
    count, replay, crossings = 18 if gpu == "cpu" else 290, Graphs.replay, []
    if gpu == "cpu":
        monkeypatch.setattr(SelfTest, "choose", lambda *_: {SAMPLING, *(kernel.name for kernel in KERNELS)})
        monkeypatch.setattr(GpuExecutor, "_run_worst_step", lambda *_: None)

    def watched(graphs, bucket):
        with Crossings() as watch:
            replay(graphs, bucket)
        crossings.append(watch.seen)

    with on_gpu(leading.folder, gpu, max_model_len=count + 6, max_num_seqs=1) as llm:
        monkeypatch.setattr(Graphs, "replay", watched)
        script(monkeypatch, llm, IDS[count:])
        params = SamplingParams(max_tokens=3, logprobs=0, prompt_logprobs=0, ignore_eos=True)
        (output,) = llm.generate([IDS[:count]], params)
    entries = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    own = [entry[token].logprob for entry, token in zip(entries, IDS[1:], strict=False)]
    assert np.abs(own - leading.exact[range(count + 2), IDS[1 : count + 3]]).max() < 3e-4 and crossings == [[], []]
