"""Tuning, with a made-up timer: what wins, where it then runs, and what the next start keeps."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from abreast import AbreastError
from abreast.backends.base import Limits, Shard
from abreast.backends.cuda.buffers import Bucket
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.cuda.tuning import cache, timer, tuner
from abreast.backends.made_up_weights import MadeUpWeights
from abreast.backends.self_test import TOKENS
from abreast.backends.torch import table
from abreast.backends.torch.ops import run_plain
from abreast.backends.worst_step import made_up_step
from abreast.cli.main import main
from abreast.options.config import EngineConfig
from abreast.program.builder import Builder
from abreast.program.ops import AllReduce, Gather
from abreast.weights.view import Weight

from support.checkpoints import TOKENS as VOCABULARY
from support.checkpoints import oracle_logprobs, own_logprobs, random_ids, write_checkpoint
from support.gpus import on_gpu

pytestmark = pytest.mark.usefixtures("empty_disk_cache")

WEIGHTS = MadeUpWeights(SimpleNamespace(dtype=lambda weight: "f32"))
FEW, MANY = 64, 70
"""The rows with which an elementwise op is timed, if a step has at most 70."""


def doubling():
    b = Builder()
    b.select(b.elementwise("2 * x", x=b.embed("x", TOKENS, 8)))
    return b.program(MANY)


class Bench:
    """The elementwise kernel and its variants are plain ops here, which note that they ran and have set times."""

    def __init__(self, gpu, monkeypatch):
        import triton

        self.gpu, self.ran, self.timed, self.clock = gpu, [], [], 0
        self.costs = {"Triton": (5, 5), "plain torch": (9, 4), "narrow": (3, 8)}
        """For few rows and for many. Each timing takes a second."""
        self.faults = {}
        kernel = next(it for it in table.KERNELS if it.name == "elementwise")
        made = kernel._replace(launch=self.launch("Triton"), variants=self.variants)
        monkeypatch.setattr("abreast.backends.cuda.executor.KERNELS", [made, *table.KERNELS])
        monkeypatch.setattr(tuner, "plain_launch", lambda stage: self.launch("plain torch"))
        monkeypatch.setattr(triton.JITFunction, "run", lambda spills: SimpleNamespace(n_spills=spills))
        monkeypatch.setattr(SelfTest, "choose", lambda *_: {"elementwise"})
        monkeypatch.setattr(timer, "timer_for", lambda device: self.measure)
        monkeypatch.setattr(tuner, "monotonic", lambda: self.clock)

    def launch(self, name):
        import triton

        def run(frame, op):
            self.ran.append((name, len(frame[op.inputs[0]])))
            if isinstance(fault := self.faults.get(name, 1), Exception):
                raise fault
            run_plain(frame, op)
            frame.values[op.out] *= fault
            triton.JITFunction.run(3 if "spills" in name else 0)

        return run

    def variants(self, frame, op):
        return {name: table.Variant(self.launch(name), "host" in name) for name in list(self.costs)[2:]}

    def measure(self, work):
        work()
        self.timed.append(self.ran[-1])
        self.clock += 1
        return self.costs[self.ran[-1][0]][self.ran[-1][1] > FEW]

    def start(self, program=None, **options):
        self.timed.clear()
        config = EngineConfig("none", dtype="float32", max_num_batched_tokens=MANY, **options)
        return GpuExecutor(Shard(program or doubling(), WEIGHTS, 1), config, self.gpu)

    def runs(self, executor, sizes=(1, FEW, FEW + 1)):
        """What runs the stage in steps of these sizes."""
        executor.load(limits := Limits(MANY, MANY, MANY, (2,)))
        self.ran.clear()
        for rows in sizes:
            executor.run_body(made_up_step([rows], limits))
        return [name for name, _ in self.ran]


@pytest.fixture
def bench(gpu, monkeypatch):
    return Bench(gpu, monkeypatch)


def test_each_size_takes_the_fastest_that_is_right_and_does_not_spill(bench):
    bench.costs |= dict.fromkeys(("wrong", "not a number", "raises", "spills"), (1, 1))
    bench.faults = {"wrong": 1.01, "not a number": np.nan, "raises": RuntimeError("out of resource: shared memory")}
    executor = bench.start()
    assert bench.runs(executor) == ["narrow", "narrow", "plain torch"]
    report = json.loads(json.dumps([it._asdict() for it in executor.timings]))
    few = {it["candidate"]: it for it in report if it["shape"] == f"Elementwise of [{FEW}, 8]"}
    assert [(it["candidate"], it["microseconds"]) for it in report if it["chosen"]] == [
        ("narrow", 3),
        ("plain torch", 4),
    ]
    assert (few["spills"]["spills"], few["spills"]["microseconds"], few["Triton"]["spills"]) == (12, 1, 0)
    assert "it is off by" in few["wrong"]["fault"] and "shared memory" in few["raises"]["fault"]


def test_what_needs_the_host_wins_only_outside_graphs(bench):
    bench.costs["on the host"] = 1, 1
    executor = bench.start()
    assert bench.runs(executor, [2]) == ["on the host"]
    executor.run_inputs(executor._buffer.send(made_up_step([1, 1], executor.limits), Bucket(4)))
    assert bench.ran[-1] == ("narrow", 4)


def test_the_next_start_times_nothing_until_the_setting_changes(bench, monkeypatch, capsys):
    first = bench.start().timings
    bench.costs["Triton"] = 1, 1
    assert bench.runs(again := bench.start()) == ["narrow", "narrow", "plain torch"]
    assert again.timings == first and not bench.timed
    for owner, name, value in (
        (tuner, "gpu_name", lambda _: "another GPU"),
        (torch, "__version__", "9"),
        (cache, "_SOURCES", ()),
    ):
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, value)
            assert set(bench.runs(bench.start())) == {"Triton"} and len(bench.timed) == 6
    assert main(["cache", "list", "timings"]) == 0
    assert capsys.readouterr().out.count("kernel timings for") == 3
    assert main(["cache", "clear", "timings"]) == 0 and bench.start() and bench.timed


def test_a_winner_that_has_become_wrong_is_replaced(bench):
    bench.start()
    bench.faults["narrow"] = 1.01
    assert bench.runs(bench.start()) == ["Triton", "Triton", "plain torch"]
    assert {rows for _, rows in bench.timed} == {FEW}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("}}", ""),
        ("3.0", '"3"'),
        ("3.0", "null"),
        ("true", "false"),
        ("false", "true"),
        ("narrow", "gone"),
        ('""]', '"",0]'),
    ],
)
def test_a_damaged_cache_is_timed_again(bench, empty_disk_cache, old, new):
    first = bench.start().timings
    (path,) = empty_disk_cache.glob("tuning/*/manifest.json")
    path.write_text(path.read_text().replace(old, new))
    assert bench.start().timings == first and bench.timed
    assert bench.start().timings == first and not bench.timed


def test_a_cache_that_cannot_be_written_costs_only_time(bench, empty_disk_cache, capsys):
    (empty_disk_cache / "tuning").write_text("")
    assert bench.runs(bench.start())[0] == "narrow"
    assert "timings cannot be kept" in capsys.readouterr().err


def test_when_the_time_runs_out_the_next_start_goes_on(bench, capsys):
    assert bench.runs(bench.start(max_tuning_seconds=4)) == ["narrow", "narrow", "Triton"] and len(bench.timed) == 4
    assert "1 of the kernels' cases are not tuned, and run their defaults: max_tuning_s" in capsys.readouterr().err
    assert bench.runs(bench.start(max_tuning_seconds=4))[-1] == "plain torch" and len(bench.timed) == 3


@pytest.mark.parametrize("options", [{"deterministic": True}, {"max_tuning_seconds": 0}])
def test_no_timing_counts_with(bench, options):
    bench.start()
    assert set(bench.runs(executor := bench.start(**options))) == {"Triton"} and executor.timings == bench.timed == []


@pytest.mark.parametrize("fault", ["timer", "memory"])
def test_a_fault_that_is_no_candidates_own_leaves_the_defaults_and_is_not_kept(bench, monkeypatch, capsys, fault):
    with monkeypatch.context() as broken:
        if fault == "timer":
            broken.setattr(bench, "measure", lambda work: 1 / 0)
        else:
            broken.setitem(bench.faults, "narrow", torch.OutOfMemoryError("CUDA out of memory"))
        assert set(bench.runs(bench.start())) == {"Triton"}
    assert "2 of the kernels' cases are not tuned" in capsys.readouterr().err
    assert bench.runs(bench.start())[0] == "narrow"


def test_a_candidate_that_kills_the_gpu_is_named(bench, monkeypatch):
    bench.faults["narrow"] = RuntimeError("CUDA error: an illegal memory access")
    monkeypatch.setattr(SelfTest, "gpu_responds", lambda self: False)
    with pytest.raises(
        AbreastError, match=r"Tuning narrow, for Elementwise of \[64, 8\].*illegal.*max_tuning_seconds=0"
    ):
        bench.start()


def test_a_kernel_that_is_wrong_at_a_real_size_with_nothing_to_capture_in_its_place_is_turned_off(
    bench, monkeypatch, capsys
):
    from abreast.backends.cuda import executor

    monkeypatch.setattr(executor, "KERNELS", [executor.KERNELS[0]._replace(plain_needs_host=True)])
    bench.faults = {"Triton": 1.01, "narrow": 1.01}
    assert bench.start().kernels == set()
    assert "the elementwise kernel is off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ranks", "exchange", "widths"), [(1, Gather, {8, 16, 24}), (2, Gather, {8, 24}), (2, AllReduce, {8, 24})]
)
def test_ranks_do_not_tune_what_each_computes_for_itself_on_the_way_to_a_routing(bench, ranks, exchange, widths):
    b = Builder()
    own = b.elementwise("2 * x", x=b.embed("x", TOKENS, 8))
    if exchange is Gather:
        shared = b.emit(Gather, 16, own, (range(8), range(8, 16)))
    else:
        shared = b.emit(AllReduce, 16, b.linear(own, "terms", 16))
    x = b.elementwise("2 * x", x=shared)
    routing = b.route(b.columns(x, 0, 2), 1, normalise=True)
    mixed = b.mix(b.experts(b.dispatch(x, routing), routing, [Weight.whole(it, 24, 16) for it in "ab"]), routing)
    b.select(b.elementwise("2 * x", x=mixed))
    timings = bench.start(b.program(MANY), tensor_parallel_size=ranks).timings
    shapes = {it.shape for it in timings if it.kernel == "elementwise"}
    assert shapes == {f"Elementwise of [{rows}, {it}]" for rows in (FEW, MANY) for it in widths}


FIXTURES = Path(__file__).parent.parent / "fixtures/quantized"


@pytest.fixture
def later_is_faster(gpu, monkeypatch):
    times = iter(range(10_000, 0, -1))
    monkeypatch.setattr(timer, "timer_for", lambda device: lambda work: next(times))
    monkeypatch.setattr("abreast.backends.cuda.kernels.attention._LONG_PROMPT", 8)
    monkeypatch.setattr("abreast.backends.cuda.tuning.sizes._MATRIX_ROWS", (1, 20, 70))
    monkeypatch.setattr("abreast.backends.cuda.tuning.sizes._SEQUENCES", (2,))
    return {"max_tuning_seconds": 600, "enforce_eager": True}


def winners(llm):
    timings = llm._engine.executor.timings
    assert [it for it in timings if it.fault and "OutOfResources" not in it.fault] == []
    return {it.candidate for it in timings if it.chosen}


@pytest.mark.slow
def test_every_variant_of_a_mixture_is_right_and_the_model_runs_on_them(tmp_path, gpu, later_is_faster):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
    folder, ids = write_checkpoint(tmp_path, "mixtral", num_hidden_layers=1, **experts), random_ids(40)
    with on_gpu(folder, gpu, max_num_batched_tokens=18, **later_is_faster) as llm:
        assert {"torch's fused attention", "torch's fused norm"} < winners(llm)
        assert np.abs(own_logprobs(llm, ids) - oracle_logprobs(folder, ids)[:-1, :VOCABULARY]).max() < 1e-4


@pytest.mark.slow
def test_so_with_a_quantized_model(gpu, later_is_faster, monkeypatch):
    monkeypatch.setattr(SelfTest, "choose", lambda *_: {"quantized matmul"})
    options = {"skip_tokenizer_init": True, "max_num_batched_tokens": 70, "dtype": "float16"}
    with on_gpu(FIXTURES / "awq", gpu, **options, **later_is_faster) as llm:
        assert "widened, then cuBLAS" in winners(llm)
        logprobs = own_logprobs(llm, [(7 * index + 3) % 64 for index in range(24)])
    assert np.abs(logprobs - np.load(FIXTURES / "awq/expected.npy")[:-1]).max() < 0.05
