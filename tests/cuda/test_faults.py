"""Faults put into the GPU's path, and the fallback or the message that each must give."""

import contextlib
import re
import types

import numpy as np
import pytest
import torch
from torch.nn import functional

from abreast import AbreastError, SamplingParams
from abreast.backends.cuda import faults, toolchain
from abreast.backends.cuda.buffers import Bucket
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch import table
from abreast.backends.torch.executor import TorchExecutor
from abreast.core.errors import MemoryPlanError
from abreast.core.sizes import GIB, MIB
from abreast.system.host import Memory

from support.checkpoints import oracle_logprobs, random_ids, write_checkpoint, write_config_only
from support.gpus import on_gpu

CUBLAS = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx(handle, opa, opb, m, n, k)`"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), "mixtral", num_hidden_layers=1, **experts)


@pytest.fixture
def start(small, gpu):
    return lambda **options: on_gpu(small, gpu, **{"max_num_seqs": 1, "max_num_batched_tokens": 6} | options)


@pytest.fixture
def kernels(gpu):
    from abreast.backends.cuda import kernels

    return kernels


@pytest.fixture
def put(kernels, monkeypatch):
    """Puts a function in place of each kernel of a name."""

    def change(name, launch):
        changed = [it._replace(launch=launch) if it.name == name else it for it in table.KERNELS]
        monkeypatch.setattr("abreast.backends.cuda.executor.KERNELS", changed)
        monkeypatch.setattr(table, "KERNELS", changed)

    return change


def raises(error):
    def fail(*arguments, **options):
        raise error

    return fail


def assert_right(llm, folder):
    prompt = random_ids(5)
    reply = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=3, logprobs=0))[0].outputs[0]
    rows = oracle_logprobs(folder, prompt + reply.token_ids)[4:-1]
    assert abs(rows[range(3), reply.token_ids].sum() - reply.cumulative_logprob) < 1e-4


def test_a_kernel_that_raises_and_one_that_is_wrong_give_way_to_plain_ops(start, small, kernels, put, capsys):
    def wrong_for_many_rows(frame, op):
        kernels.attention.attend(frame, op)
        frame.values[op.out] *= 1.02 if len(frame[op.x]) > 9 else 1

    put("elementwise", raises(RuntimeError("no kernel image is available")))
    put("attention", wrong_for_many_rows)
    with start() as llm:
        assert llm._engine.executor.kernels == {"norm", "rope", "sampling"}
        assert_right(llm, small)
    said = capsys.readouterr().err
    assert re.search(r"elementwise kernel is off.*Elementwise of \[3, 160\].*torch .*Triton \d.*no kernel image", said)
    assert re.search(r"attention kernel is off.*Attend of \[\d+, 96\].*it is off by.*Reinstall torch", said)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["norm", "rope", "elementwise", "routing", "experts"])
def test_the_self_test_sees_a_result_that_is_a_little_wrong(mixture, gpu, kernels, monkeypatch, name):
    def skewed(launch):
        def run(frame, *stage):
            launch(frame, *stage)
            if isinstance(result := frame.values.get(stage[0].output), torch.Tensor):
                result *= 1.02

        return run

    changed = [it._replace(launch=skewed(it.launch)) if it.name == name else it for it in table.KERNELS]
    monkeypatch.setattr("abreast.backends.cuda.executor.KERNELS", changed)
    with on_gpu(mixture, gpu, enforce_eager=True, max_num_batched_tokens=2) as llm:
        used = {"attention", "norm", "rope", "elementwise", "routing", "experts", "sampling"}
        assert llm._engine.executor.kernels == used - {name}


def test_a_wrong_sampler_gives_way(start, small, kernels, monkeypatch, capsys):
    pick = kernels.sample.pick
    monkeypatch.setattr(kernels.sample, "pick", lambda logits, *more: pick(logits * 1.1, *more))
    with start() as llm:
        assert_right(llm, small)
    assert "sampling kernel is off" in capsys.readouterr().err


def test_deterministic_is_refused_without_its_kernels(start, kernels, monkeypatch):
    with pytest.raises(AbreastError, match="needs the tuned kernels"):
        start(deterministic=True, tuned_kernels=False)
    monkeypatch.setattr(kernels.matmul, "matmul", raises(RuntimeError("PassManager::run failed")))
    with pytest.raises(AbreastError, match=r"matmul kernel, for Linear.*PassManager.*Leave out deterministic"):
        start(deterministic=True)


def test_without_a_compiler_plain_ops_run(start, small, monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "interpreted", lambda: False)
    monkeypatch.setenv("CC", "no-such-compiler")
    with start() as llm:
        assert not llm._engine.executor.kernels
        assert_right(llm, small)
    assert re.search(r"plain torch ops run.*CC=no-such-compiler is no program\. Install one", capsys.readouterr().err)


def broken_cublas(monkeypatch):
    """The reference that is then taken on the host must still work."""
    linear, run, on_host = functional.linear, TorchExecutor.run_inputs, [False]

    def noted(executor, inputs):
        on_host[0] = not isinstance(executor, GpuExecutor)
        run(executor, inputs)

    monkeypatch.setattr(TorchExecutor, "run_inputs", noted)
    fail = raises(RuntimeError(CUBLAS))
    monkeypatch.setattr(functional, "linear", lambda *given: (linear if on_host[0] else fail)(*given))


def test_a_call_that_cublas_does_not_support_goes_to_triton(start, small, monkeypatch, capsys):
    with monkeypatch.context() as broken:
        broken_cublas(broken)
        llm = start()
    assert "matmul" in llm._engine.executor.kernels
    assert_right(llm, small)
    assert re.search("Triton's matmul runs in place of torch's.*CUBLAS_STATUS_NOT_SUPPORTED", capsys.readouterr().err)


@pytest.mark.slow
def test_so_do_the_experts_and_their_routing_is_not_blamed(mixture, gpu, monkeypatch, capsys):
    with monkeypatch.context() as broken:
        broken_cublas(broken)
        llm = on_gpu(mixture, gpu, enforce_eager=True, max_num_batched_tokens=6)
    assert_right(llm, mixture)
    assert re.findall(r"Triton's (\w+) runs in place", capsys.readouterr().err) == ["matmul", "experts"]


def test_and_without_triton_it_is_reported_as_what_it_is(start, monkeypatch):
    broken_cublas(monkeypatch)
    with pytest.raises(AbreastError) as caught:
        start(tuned_kernels=False)
    assert not isinstance(caught.value, MemoryPlanError) and "\n" not in str(caught.value)
    wanted = r"Linear \+ Linear \+ Linear of \[3, 96\] by \[96, 96\], \[32, 96\], \[32, 96\] \(.*q_proj.weight\) "
    wanted += r"failed in float32 on .*torch \d.*CUBLAS_STATUS_NOT_SUP"
    assert re.match(wanted + ".*not a shortage of memory", str(caught.value))


def test_a_fault_that_kills_the_gpu_names_its_kernel(start, put, monkeypatch):
    put("rope", raises(RuntimeError("CUDA error: an illegal memory access")))
    monkeypatch.setattr(SelfTest, "gpu_responds", lambda self: False)
    with pytest.raises(AbreastError, match=r"The rope kernel, for Rope \+ Rope \+ Store.*illegal.*tuned_kernels=False"):
        start()


@pytest.mark.parametrize(("where", "doing"), [("load", "loading the weights"), ("pick", "the worst-case step")])
def test_memory_that_vanishes_after_the_plan_stops_the_start(start, monkeypatch, where, doing):
    monkeypatch.setattr(SelfTest, "choose", lambda *_: set())
    monkeypatch.setattr(TorchExecutor, where, raises(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")))
    with pytest.raises(MemoryPlanError, match=f"ran out of memory in {doing}.*another program.*gpu_memory_utilization"):
        start(tuned_kernels=False)


@pytest.mark.parametrize(
    ("capture", "reason"),
    [
        (raises(RuntimeError("operation not permitted when capturing")), "not permitted"),
        (lambda *_: int, "eager result"),
    ],
)
def test_a_graph_that_fails_or_is_stale_gives_way(start, small, monkeypatch, capsys, capture, reason):
    monkeypatch.setattr(Graphs, "_capture", capture)
    with start() as llm:
        assert_right(llm, small)
    assert re.search(f"CUDA graphs are off.*{reason}", capsys.readouterr().err)


def test_a_stale_graph_for_prompts_is_noticed(start, small, monkeypatch, capsys):
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"attention", "sampling"})
    monkeypatch.setattr(Graphs, "_capture", lambda _, work: (work(), int)[1])
    with start() as llm:
        assert_right(llm, small)
    assert "the one for 6 tokens does not give the eager result" in capsys.readouterr().err


class LeakyCapture:
    """Stands in for a torch that, when ending a capture fails, leaves its allocator and its generator in it."""

    def __init__(self, monkeypatch, dead):
        self.pools, self.generator_held, self.invalid, self.dead = set(), False, False, dead
        for name in ("Stream", "stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: types.SimpleNamespace(replay=int))
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "current_device", int)
        monkeypatch.setattr(torch.cuda, "graph", self.graph)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, pool: self.pools.remove(pool), raising=False)
        monkeypatch.setattr(torch, "zeros", lambda size, device: torch.tensor([0.0]))

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.pools.add(pool)
        self.generator_held, self.invalid = True, self.invalid and self.dead
        yield
        if self.invalid:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.pools.remove(pool)
        self.generator_held = False

    def work(self):
        if self.pools:
            self.invalid = True
            raise RuntimeError("operation not permitted when stream is capturing")


def test_a_failed_capture_is_undone_or_else_stops_the_start(monkeypatch, capsys):
    stand_in, graphs = LeakyCapture(monkeypatch, dead=False), Graphs(torch.device("cuda"))
    graphs.add(Bucket(1), stand_in.work, lambda *_: True)
    assert not stand_in.pools and not stand_in.generator_held and graphs.replays == {1: stand_in.work}
    assert "not permitted" in capsys.readouterr().err
    with pytest.raises(AbreastError, match=r"left torch unable to use the GPU.*enforce_eager=True"):
        Graphs(torch.device("cuda")).add(Bucket(1), LeakyCapture(monkeypatch, dead=True).work, lambda *_: True)


def test_on_a_real_gpu_torch_works_after_a_failed_capture(gpu, capsys):
    if gpu == "cpu":
        pytest.skip("it takes a GPU")
    Graphs(torch.device(gpu)).add(Bucket(1), lambda: torch.ones(1, device=gpu).item(), lambda *_: True)
    assert "CUDA graphs are off" in capsys.readouterr().err
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    assert torch.rand(64 * MIB, device=gpu).max() <= 1
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + 64 * MIB


def test_the_plan_follows_our_own_share_and_not_the_load_of_others(start, monkeypatch):
    plans = []
    for free in (23 * GIB, 9 * GIB):
        monkeypatch.setattr(faults, "gpu_memory", lambda device, free=free: Memory(24 * GIB, free, "a GPU"))
        with start(tuned_kernels=False, gpu_memory_utilization=0.3, max_num_seqs=256, max_model_len=1024) as llm:
            plans.append(llm._engine.plan.limits)
    assert plans[0] == plans[1]
    monkeypatch.setattr(faults, "gpu_memory", lambda device: Memory(24 * GIB, 300 * MIB, "a GPU"))
    with pytest.raises(MemoryPlanError, match=r"300 MiB is free under the present load on a GPU"):
        start(tuned_kernels=False)


def test_the_largest_step_that_the_scheduler_makes_fits_in_the_step_buffer(tmp_path, gpu):
    folder = write_config_only(tmp_path, vocab_size=40_000, num_hidden_layers=1)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "tuned_kernels": False, "max_num_seqs": 40}
    heavy = {"logit_bias": dict.fromkeys(range(40_000), 1), "allowed_token_ids": [1, 2], "repetition_penalty": 2}
    with on_gpu(folder, gpu, **options) as llm:
        assert len(llm.generate([[5]], SamplingParams(n=40, max_tokens=2, ignore_eos=True, **heavy))[0].outputs) == 40


def test_on_a_real_gpu_the_worst_requests_stay_under_the_ceiling(tmp_path, gpu):
    if gpu == "cpu":
        pytest.skip("it takes a GPU")
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
    folder = write_config_only(tmp_path, vocab_size=152_064, max_position_embeddings=8192, num_hidden_layers=4, **shape)
    torch.cuda.empty_cache()
    before, ceiling = torch.cuda.memory_reserved(), 6 * GIB
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "auto", "max_model_len": 8192}
    options |= {"max_num_seqs": 256, "max_num_batched_tokens": None}
    with on_gpu(folder, gpu, gpu_memory_utilization=ceiling / torch.cuda.mem_get_info()[1], **options) as llm:
        prompts = np.random.default_rng(0).integers(0, 150_000, (16, 8000)).tolist()
        llm.generate(prompts, SamplingParams(n=16, max_tokens=8, prompt_logprobs=5, top_p=0.9, repetition_penalty=1.1))
        assert torch.cuda.max_memory_reserved() - before <= ceiling
