"""Each Triton kernel in 16 bits at real shapes, with no self-test to hide it, against the plain ops in float32."""

import contextlib
import math

import numpy as np
import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda.executor import ALL_KERNELS, GpuExecutor
from abreast.backends.self_test import with_made_up_adapters
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.worst_step import made_up_step
from abreast.core.sizes import ceil_div
from abreast.core.step import PAGE
from abreast.options.config import EngineConfig
from abreast.program import ops, rope
from abreast.program.adapters import AdapterRoom, with_adapters
from abreast.program.builder import Builder
from abreast.program.kv_dtype import with_kv_cache_dtype
from abreast.program.op import PagedLatent
from abreast.program.ops.recurrent import Conv, GatedDelta, SelectiveScan, Wkv
from abreast.weights.view import Weight

from gpu_check.tracing import record_kernels, traced
from gpu_check.weights import RandomWeights
from support.programs import outputs

_TOKENS = RandomWeights.rows
_HEADS = {
    "heads of 128": (32, 8, 128, {}),
    "heads of 64": (64, 8, 64, {"window": 128, "sinks": True}),
    "heads of 256": (16, 8, 256, {"window": 1024, "cap": 50.0}),
}
"""Of Llama-3-8B, gpt-oss and Gemma 2: query heads, KV heads and their size."""


def _contexts(trial):
    """By step, the tokens of each sequence. One context grows long, and decodes alone and among short ones."""
    long, many = trial.size((2048, 63), (18, 2))
    return {
        "a prompt": [long],
        "its second part": [long - 5],
        "one stream": [1],
        "short prompts": [0, *[trial.size(31, 3)] * many],
        "a batch": [1] * (1 + many),
        "a batch with a prompt": [*[1] * many, trial.size(300, 4)],
    }


def _rows(trial):
    return {f"{count} row{'s' if count > 1 else ''}": [count] for count in trial.size((1, 16, 33, 256, 2048), (1, 17))}


def _steps(rounds, limits, first_page, first_state):
    """Pages are shuffled, and are numbered from ``first_page`` on. Sequence i has the slot ``first_state`` + i."""
    width, rng = ceil_div(limits.context, PAGE), np.random.default_rng(0)
    pages = first_page + rng.permutation(limits.sequences * width).reshape(-1, width).astype(np.int32)
    done = np.zeros(limits.sequences, np.int32)
    for counts in rounds.values():
        active, counts = np.flatnonzero(counts), [count for count in counts if count]
        step = made_up_step(counts, limits)
        step.tokens[:] = rng.integers(0, _TOKENS, len(step.tokens))
        step.positions[:] = np.concatenate([done[it] + np.arange(n) for it, n in zip(active, counts, strict=True)])
        step.tables[:] = pages[active]
        step.slots[:] = pages[np.repeat(active, counts), step.positions // PAGE] * PAGE + step.positions % PAGE
        if limits.states > 1:
            step.state_in[:] = np.where(done[active] > 0, first_state + active, 0)
            step.state_out[step.starts[1:] - 1] = first_state + active
        done[active] += counts
        yield step


def _compare(trial, builder, dtype, rounds, form="dense", first_page=1, first_state=1, room=None, kv="auto"):
    """A kernel may be off by three roundings of a row's largest value, or by twice as much as the plain ops are.

    Only Triton's executor has its pages and slots from ``first_page`` and ``first_state`` on.
    """
    dtype, counts = trial.dtype(dtype), list(rounds.values())
    tokens, sequences = max(map(sum, counts)), max(map(len, counts))
    context = max(sum(each[index] for each in counts if index < len(each)) for index in range(sequences))
    source = RandomWeights(lambda weight: form if form != "dense" and weight.name.startswith("matrix") else None)
    program = with_adapters(with_kv_cache_dtype(builder.program(context), source, kv), room)

    @contextlib.contextmanager
    def loaded(kind, dtype, *kernels, first_page=1, first_state=1):
        config = EngineConfig("made by hand", dtype=dtype, enforce_eager=True)
        pages, states = first_page + sequences * ceil_div(context, PAGE), first_state + sequences
        limits = Limits(
            tokens, tokens, context, (pages,), sequences=sequences, states=states if program.recurrent else 1
        )
        with contextlib.closing(kind(Shard(program, source, 1), config, trial.device, *kernels)) as executor:
            executor.load(limits)
            yield (
                executor,
                [with_made_up_adapters(executor, it) for it in _steps(rounds, limits, first_page, first_state)],
            )

    def results(executor, steps):
        with np.errstate(all="ignore"):
            return [outputs(executor, step) for step in steps]

    def errors(got):
        rows = (np.abs(it - wanted).max(1) / np.abs(wanted).max(1) for it, wanted in zip(got, exact, strict=True))
        return [float(np.nan_to_num(each, nan=1e9, posinf=1e9).max()) for each in rows]

    with loaded(TorchExecutor, "float32") as given:
        exact = results(*given)
    with loaded(TorchExecutor, dtype) as given:
        plain = errors(results(*given))
    rounding = torch.finfo(getattr(torch, dtype)).eps / 2
    assert max(plain) < 32 * rounding, f"The plain ops in {dtype} are off by {max(plain):.3g}."
    with loaded(GpuExecutor, dtype, ALL_KERNELS, first_page=first_page, first_state=first_state) as (executor, steps):
        found = [
            {"work": label, "error": error, "allowed": max(3 * rounding, 2 * max(plain))}
            for label, error in zip(rounds, errors(results(executor, steps)), strict=True)
        ]
        trial.record(dtype=dtype, errors=found)
        assert not (wrong := [it for it in found if it["error"] > it["allowed"]]), f"It is too far off: {wrong}"
        for label, step in list(zip(rounds, steps, strict=True))[: trial.size(None, 1)]:
            trace = traced(trial, lambda step=step: [executor.run_body(step) for _ in range(trial.size(5, 1))])
            record_kernels(trial, label, [event for event in trace if event[2].startswith("_") or trial.rehearsal])


def _inputs(b, *widths):
    return [b.embed(f"input {index}", _TOKENS, width) for index, width in enumerate(widths)]


def _attention(heads, kv_heads, dim, settings):
    b, rotation = Builder(), rope.linear(dim, 5e5)
    q, k, v = _inputs(b, heads * dim, kv_heads * dim, kv_heads * dim)
    settings = settings | ({"sinks": Weight.whole("sinks", heads)} if "sinks" in settings else {})
    # Sharp scores, as a trained model has, so that a single key matters.
    b.select(
        b.attention(b.rope(q, rotation, dim), b.rope(k, rotation, dim), v, dim, scale=2 / math.sqrt(dim), **settings)
    )
    return b


def _latent_attention(heads, width, turned):
    b = Builder()
    q, q_rotated, latent, rotated = _inputs(b, heads * width, heads * turned, width, turned)
    b.append(ops.StoreLatent(latent, rotated, cache := PagedLatent(b.new_layer(), 1, width + turned, latent=width)))
    b.select(b.emit(ops.AttendLatent, q.width, q, q_rotated, cache, 2 / math.sqrt(width)))
    return b


def attention(trial, name, dtype):
    if name == "latent":
        builder = _latent_attention(*trial.size((16, 512, 64), (2, 32, 16)))
    else:
        heads, kv_heads, dim, settings = _HEADS[name]
        builder = _attention(*trial.size((heads, kv_heads), (2, 1)), dim, settings)
    _compare(trial, builder, dtype, _contexts(trial))


def int8_cache(trial, name, dtype):
    heads, kv_heads, dim, settings = _HEADS[name]
    builder = _attention(*trial.size((heads, kv_heads), (2, 1)), dim, settings)
    _compare(trial, builder, dtype, _contexts(trial), kv="int8")


def large_cache(trial, dtype):
    """One layer's keys are over 2^31 elements, and the pages in use lie beyond that. A rehearsal touches only those."""
    heads, kv_heads, dim = trial.size((32, 8, 128), (2, 1, 128))
    first = trial.size(2**31, 2**20) // (PAGE * kv_heads * dim)
    _compare(trial, _attention(heads, kv_heads, dim, {}), dtype, _contexts(trial), first_page=first)


def _scans(heads, dim):
    """With heads as in Qwen3.5 and in Nemotron. Each op has inputs of its own, so that errors do not pile up."""
    b, width = Builder(), heads * dim
    x, q, k, steps, strengths = _inputs(b, width, width // 2, width // 2, heads, heads)
    wide, narrow = ([Weight.whole(f"{size}.{index}", size) for index in range(5)] for size in (width, heads))
    results = {
        "conv": b.emit(Conv, width, x, b.new_layer(), tuple(wide[:4]), wide[4], "silu"),
        "delta": b.emit(GatedDelta, width, q, k, x, steps, b.new_layer(), *narrow[:2], dim, 2, 0, strengths),
        "mamba": b.emit(
            SelectiveScan, width, q, k, x, steps, b.new_layer(), *narrow[:2], dim, 2, 0, narrow[2], 0.0, 1e9
        ),
        "wkv": b.emit(Wkv, width, x, x, b.new_layer(), *wide[:2]),
    }
    b.select(b.elementwise(f"4 * conv + {math.sqrt(dim) * 2} * delta + mamba / {math.sqrt(dim) * 2} + wkv", **results))
    return b


def _scan_rounds(trial):
    long, many = trial.size((300, 32), (4, 2))
    return {"a prompt": [long], "one stream": [1], "short prompts": [3] * many, "a batch": [1] * many}


def recurrent(trial, dtype):
    _compare(trial, _scans(*trial.size((32, 128), (2, 16))), dtype, _scan_rounds(trial))


def large_state(trial, dtype):
    """One layer's states are over 2^31 elements, and the slots in use lie beyond that."""
    b, (heads, dim) = Builder(), trial.size((32, 128), (2, 16))
    x, q, k, steps, strengths = _inputs(b, heads * dim, heads * dim // 2, heads * dim // 2, heads, heads)
    vectors = (Weight.whole(name, heads) for name in ("rate", "step"))
    b.select(b.emit(GatedDelta, x.width, q, k, x, steps, b.new_layer(), *vectors, dim, 2, 0, strengths))
    _compare(trial, b, dtype, _scan_rounds(trial), first_state=trial.size(2**31, 2**20) // (heads * dim * dim))


def _mlp(hidden, width):
    b = Builder()
    x = b.rms_norm(b.add(*_inputs(b, hidden, hidden)), "norm", 1e-5)
    gate, up = (b.linear(x, f"matrix {name}", width) for name in ("gate", "up"))
    b.select(b.linear(b.elementwise("silu(gate) * up", gate=gate, up=up), "matrix down", hidden, bias=True))
    return b


def matmul(trial, form, dtype):
    """The MLP of Llama-3-8B, with its norm."""
    _compare(trial, _mlp(*trial.size((4096, 14336), (256, 256))), dtype, _rows(trial), form)


def lora(trial, dtype):
    room = AdapterRoom(2, 16, [f"matrix {name}.weight" for name in ("gate", "down")], False)
    _compare(trial, _mlp(*trial.size((4096, 14336), (64, 64))), dtype, _rows(trial), room=room)


def experts(trial, form, dtype):
    """Half of those of Qwen3-30B-A3B. The router's scores are given, so that no rounding can tip it."""
    b, (count, top, hidden, width) = Builder(), trial.size((64, 8, 2048, 768), (3, 2, 64, 32))
    x, scores = _inputs(b, hidden, count)
    routing = b.route(scores, top, normalise=True)

    def layer(rows, name, outputs):
        return b.experts(
            rows, routing, [Weight.whole(f"matrix {name} {it}", outputs, rows.width) for it in range(count)]
        )

    routed = b.dispatch(x, routing)
    inner = b.elementwise("silu(gate) * up", gate=layer(routed, "gate", width), up=layer(routed, "up", width))
    b.select(b.mix(layer(inner, "down", hidden), routing))
    _compare(trial, b, dtype, _rows(trial), form)
