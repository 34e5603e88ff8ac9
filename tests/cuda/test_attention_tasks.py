"""How attention is divided among programs, and that the parts add up."""

import numpy as np
import pytest
import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda.buffers import Bucket
from abreast.backends.cuda.executor import ALL_KERNELS, GpuExecutor
from abreast.backends.cuda.toolchain import KERNEL_PACKAGE
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.worst_step import made_up_step
from abreast.options.config import EngineConfig
from abreast.program.builder import Builder
from abreast.weights.view import Weight

from support.programs import MemoryWeights, make_step, outputs

triton = pytest.importorskip("triton")
attention, attention_tasks = (pytest.importorskip(f"{KERNEL_PACKAGE}.{it}") for it in ("attention", "attention_tasks"))


def divided(gpu, lengths, shares):
    """For decoding sequences, and a spare block. Tiles have 64 keys."""
    blocks = [(row, 1, 0, 0) for row in range(len(lengths))] + [(0, 0, 0, 0)]
    given = (torch.tensor(it, dtype=torch.int32, device=gpu) for it in (blocks, np.array(lengths) - 1))
    found = attention_tasks.divide(*given, attention_tasks.Division(4, 0, 16, 64, shares, 1))
    return (it[it[:, 1] > 0].cpu().numpy() for it in found)


def test_one_long_context_among_short_ones_is_spread_over_the_gpu(gpu):
    tasks, joins = divided(gpu, [100] * 8 + [64_000] + [100] * 8, 33)
    assert np.bincount(tasks[:, 0]).tolist() == [1] * 8 + [32] + [1] * 8
    assert (tasks[:, 6] - tasks[:, 5]).max() == 2048 and joins[:, [0, 4, 5]].tolist() == [[8, 0, 32]]


@pytest.mark.parametrize(("sequences", "shares"), [(1, 500), (300, 0), (300, 400), (7, 33)])
def test_tasks_cover_each_key_once_and_parts_fit_their_room(gpu, sequences, shares):
    lengths = np.random.default_rng(0).geometric(1e-3, sequences) + np.eye(sequences, dtype=int)[0] * 9000
    tasks, joins = divided(gpu, lengths, shares)
    split = {row: range(first, first + count) for row, *_, first, count, _, _ in joins.tolist()}
    for row, length in enumerate(lengths):
        starts, stops, parts = tasks[tasks[:, 0] == row, 5:].T
        assert [0, *stops] == [*starts, length] and parts.tolist() == list(split.get(row, [-1]))
        assert len(parts) <= attention_tasks.MOST_SPLITS
    assert sorted(part for parts in split.values() for part in parts) == list(range((tasks[:, 7] >= 0).sum()))
    assert tasks[:, 7].max() < 2 * shares


@pytest.mark.parametrize("window", [None, 150])
def test_a_prompt_and_decoding_rows_of_very_different_lengths_in_one_step(gpu, monkeypatch, window):
    """The prompt has tiles that need no mask, between masked ones if there is a window. Unread slots hold NaN."""
    b = Builder()
    q, k, v = (b.embed(name, 64, heads * 16) for name, heads in zip("qkv", (2, 1, 1), strict=True))
    b.select(b.attention(q, k, v, 16, window=window, sinks=Weight.whole("sinks", 2)))
    program, results = b.program(1024), []
    given = Shard(program, MemoryWeights(program, "f32"), 1), EngineConfig("none", dtype="float32"), gpu
    spans = [([1], 1000, range(1, 64)), ([2], 3, [64]), (range(40), 290, range(65, 86))]
    monkeypatch.setattr(attention, "_default", lambda *_: attention.Tile(32, 4, 2, fill=4))
    for executor in TorchExecutor(*given), GpuExecutor(*given, {"attention"}):
        executor.load(Limits(42, 42, 1024, (86,)))
        with torch.inference_mode():
            (cache,) = executor.caches.values()
            cache[:] = torch.nan
            for _, first, pages in spans:
                seen = slice(16 * pages[0] + max(0, first + 1 - (window or 1024)), 16 * pages[0] + first)
                held = cache.flatten(1, 2)[:, seen]
                held.copy_(torch.from_numpy(np.random.default_rng(first).standard_normal(held.shape)))
        results.append(outputs(executor, make_step(spans)))
    assert np.isfinite(results[0]).all()
    np.testing.assert_allclose(results[1], results[0], atol=1e-5)


@pytest.mark.parametrize(
    ("bucket", "steps"), [(Bucket(4), ([1], [1] * 4)), (Bucket(48, decoding=False), ([2], [1, 1, 46], [20, 13]))]
)
def test_the_launches_in_a_graph_follow_from_its_bucket_alone(gpu, monkeypatch, bucket, steps):
    """A graph replays the grids and arguments that it captured. The interpreter makes them anew each time."""
    b, launches = Builder(), []
    q, k, v = (b.embed(name, 64, heads * 16) for name, heads in zip("qkv", (2, 1, 1), strict=True))
    x = b.attention(q, k, v, 16)
    routing = b.route(b.linear(x, "router", 3), 2, normalise=True)
    b.select(b.mix(b.experts(b.dispatch(x, routing), routing, [Weight.whole(it, 8, 32) for it in "abc"]), routing))
    program, config = b.program(1024), EngineConfig("none", dtype="float32", enforce_eager=True)
    executor = GpuExecutor(Shard(program, MemoryWeights(program, "f32"), 1), config, gpu, ALL_KERNELS)
    executor.table.chosen.remove("routing")  # its results are read by a plain op
    executor.load(Limits(48, 48, 1024, (2,), sequences=4))

    def noted(kernel, grid):
        def launch(*arguments, **options):
            given = [(it.shape, it.storage_offset()) if torch.is_tensor(it) else it for it in arguments]
            launches[-1].append((kernel.fn.__name__, grid, given, options))

        return launch

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", noted)
    for index, counts in enumerate(steps):
        launches.append([])
        step = made_up_step(counts, Limits(48, 48, 50 + 400 * index, (2,)))
        executor.run_inputs(executor._buffer.send(step, bucket))
        executor._buffer._views.clear()
    assert {name for name, *_ in launches[0]} >= {"_divide", "_attend", "_join", "_matmul"}
    assert all(each == launches[0] for each in launches)
