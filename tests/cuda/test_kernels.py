"""What is particular to the torch backend's kernels, plain and Triton: 16-bit types, groups of the cache, refusals."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from abreast import AbreastError
from abreast.backends.base import Limits, Shard
from abreast.backends.cuda.executor import ALL_KERNELS, GpuExecutor
from abreast.backends.made_up_weights import MadeUpWeights
from abreast.backends.self_test import TOKENS, evaluate
from abreast.backends.torch import device, ops
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.worst_step import made_up_step
from abreast.core.step import NULL_PAGE, PAGE
from abreast.options.config import EngineConfig
from abreast.program import formula, rope
from abreast.program.builder import Builder
from abreast.program.op import Access, Axis, Op, Split, Value
from abreast.program.ops import Dispatch, Elementwise
from abreast.weights.source import Block, Grouping
from abreast.weights.view import Weight

from support.interpreter import mend_bfloat16
from support.programs import MemoryWeights, make_picks, prompt_step

WEIGHTS = MadeUpWeights(SimpleNamespace(dtype=lambda weight: "f32"))


@pytest.fixture(params=["plain", "triton"])
def make(request, gpu):
    def executor(program, dtype="float32"):
        given = Shard(program, WEIGHTS, 1), EngineConfig("none", dtype=dtype, enforce_eager=True), gpu
        return TorchExecutor(*given) if request.param == "plain" else GpuExecutor(*given, ALL_KERNELS)

    return executor


def result(executor, step):
    with np.errstate(all="ignore"):
        executor.run_body(step)
        executor.run_head(step, slice(None))
    return executor.read(executor.program.logits)


def got_and_expected(make, builder, dtype="float32"):
    executor = make(program := builder.program(TOKENS), dtype)
    executor.load(limits := Limits(TOKENS, TOKENS, TOKENS, (3,)))
    step = made_up_step([TOKENS], limits, own_pages=True)
    step.tokens[:] = range(TOKENS)
    return result(executor, step), evaluate(program, WEIGHTS)[0]


def test_a_formula_rounds_once_in_16_bits(make):
    b = Builder()
    b.select(b.elementwise("cap * tanh(x / cap)", x=b.embed("x", TOKENS, 50), cap=30000.0))  # x / cap is subnormal
    assert_allclose(*got_and_expected(make, b, "float16"), rtol=2**-11)


@pytest.mark.parametrize("name", formula.FUNCTIONS)
def test_each_function_takes_views_and_numbers(make, name):
    b, calls = Builder(), "{0}(8 * x, n) + {0}(0, y)" if name.endswith("imum") else "{0}(8 * x) + {0}(n) * y"
    calls = {"clamp": "clamp(8 * x, y, n) + clamp(y, -1, 0)", "exp": "exp(x) + exp(n) * y"}.get(name, calls)
    whole = b.embed("x", TOKENS, 30)
    b.select(b.elementwise(calls.format(name), x=b.columns(whole, 3, 14), n=0.5, y=b.columns(whole, 17, 28)))
    assert_allclose(*got_and_expected(make, b), atol=1e-6)


def test_a_gain_with_a_constant_is_held_in_float32(make):
    b = Builder()
    b.select(b.rms_norm(b.embed("x", TOKENS, 8), "norm", 1e-6, plus=1.0))
    executor = make(program := b.program(TOKENS), "float16")
    executor.load(Limits(1, 1, 1, (2,)))
    held = [executor._weights[weight] for weight in program.weights()]
    assert [each.dtype for each in held] == [torch.float16, torch.float32]
    assert sum(each.nbytes for each in held) == executor.footprint.weights


@pytest.mark.parametrize(
    "settings",
    [
        {"scoring": "sigmoid", "normalise": False},
        {"groups": 3, "kept_groups": 1, "normalise": False, "factor": 2.5, "scales": Weight.whole("scales", 12)},
        {"scoring": "sigmoid", "bias": Weight.whole("bias", 12), "groups": 4, "kept_groups": 2, "normalise": True},
    ],
)
def test_routing(make, settings):
    b = Builder()
    x = b.embed("x", TOKENS, 16)
    routing = b.route(b.linear(b.elementwise("7 * x", x=x), "router", 12), 3, **settings)
    matrices = [Weight.whole(f"expert {index}", 5, 16) for index in range(12)]
    b.select(b.mix(b.experts(b.dispatch(x, routing), routing, matrices), routing))
    assert_allclose(*got_and_expected(make, b), atol=1e-6)


@pytest.mark.parametrize("dim", [256, 512])
def test_wide_heads_take_smaller_tiles(make, dim):
    b = Builder()
    q, k, v = (b.embed(name, TOKENS, heads * dim) for name, heads in zip("qkv", (2, 1, 1), strict=True))
    b.select(b.attention(q, k, v, dim, window=7))
    assert_allclose(*got_and_expected(make, b), atol=1e-5)


def test_layers_that_differ_and_pages_that_left_a_window(make):
    """The null page, and all that lies before the window, hold NaN."""
    b, start = Builder(), TOKENS - 1
    x = b.embed("x", TOKENS, 48)
    for heads, dim, window in (1, 16, None), (2, 8, 2), (3, 16, 2), (1, 24, 5):
        rotation, k = rope.linear(dim // 2, 100), b.columns(x, 0, heads * dim)
        x = b.add(x, b.attention(b.rope(x, rotation, dim), b.rope(k, rotation, dim), k, dim, window=window))
    b.select(x)
    executor = make(program := b.program(TOKENS))
    executor.load(limits := Limits(TOKENS, TOKENS, TOKENS, (3, 4, 5)))
    expected = evaluate(program, WEIGHTS)[0]
    tables = np.array([[[2, 1]], [[1, 3]], [[4, 2]]], np.int32)

    def step(first, stop):
        positions = np.arange(first, stop, dtype=np.int32)
        slots = tables[:, 0, positions // PAGE] * PAGE + positions % PAGE
        made = made_up_step([stop - first], limits)
        return replace(made, tokens=positions, positions=positions, slots=slots, tables=tables)

    assert_allclose(result(executor, step(0, start)), expected[:start], atol=1e-5)
    tables[2, 0, 0] = NULL_PAGE
    with torch.inference_mode():
        for layer, cache in executor.caches.items():
            cache[:, NULL_PAGE] = torch.nan
            for position in range(start + 1 - (layer.window or TOKENS)):
                cache[:, tables[program.group(layer), 0, position // PAGE], position % PAGE] = torch.nan
    assert_allclose(result(executor, step(start, TOKENS)), expected[start:], atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("form", "zero_step"), [("i4", 1), ("i4", 1 / 16), ("i8", 1), ("f8", 1)])
def test_every_code_and_zero_widens_exactly_in_16_bits(gpu, monkeypatch, dtype, form, zero_step):
    from abreast.backends.cuda.kernels import widening

    if gpu == "cpu":
        mend_bfloat16(monkeypatch)
    codes = (np.arange(300)[:, None] + 7 * np.arange(256)) % (16 if form == "i4" else 256)
    codes = np.where((codes & 0x7F == 0x7F) & (form == "f8"), 0, codes).astype(np.uint8)  # those are NaN
    zeros = (np.arange(600).reshape(300, 2) // 3 % {"i4": 16 / zero_step, "i8": 256, "f8": 1}[form]).astype(np.uint8)
    values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy() if form == "f8" else codes
    source, b = (
        MadeUpWeights(SimpleNamespace(dtype=lambda _: form, grouping=lambda _: Grouping(128, False, zero_step))),
        Builder(),
    )
    source.blocks = lambda weight: [Block(0, 0, codes, np.full((300, 2), 0.5, np.float32), zeros)]
    b.select(b.embed("w", 300, 256))
    executor = GpuExecutor(Shard(program := b.program(1), source, 1), EngineConfig("none", dtype=dtype), gpu, ())
    executor.load(Limits(1, 1, 1, (2,)))
    monkeypatch.setattr(widening, "SCRATCH_BYTES", 1)  # so it takes two pieces
    (weight,), identity = program.weights(), torch.eye(256, dtype=getattr(torch, dtype), device=gpu)
    with torch.inference_mode():
        got = widening.widened_matmul(identity, executor._weights[weight], None, executor._tiling)
    assert np.array_equal(got.T.float().cpu(), (values - zeros.repeat(128, 1) * float(zero_step)) / 2)


def test_gate_and_up_take_one_launch_and_the_rows_are_not_copied(gpu, monkeypatch):
    b = Builder()
    routing = b.route(b.linear(x := b.embed("x", TOKENS, 48), "router", 5), 2, normalise=True)
    rows, layers = b.dispatch(x, routing), []
    for name in ("gate", "up"):
        matrices, biases = ([Weight.whole(f"{name} {i} {it}", 70, *it) for i in range(5)] for it in ([48], []))
        layers.append(b.experts(rows, routing, matrices, biases=tuple(biases)))
    b.select(b.mix(b.elementwise("gate - 2 * up", gate=layers[0], up=layers[1]), routing))
    monkeypatch.setitem(ops.REGISTRY, Dispatch, (None, None))
    config = EngineConfig("none", dtype="float32", enforce_eager=True)
    got, expected = got_and_expected(lambda it, _: GpuExecutor(Shard(it, WEIGHTS, 1), config, gpu, ALL_KERNELS), b)
    assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1), (40, 0.8), (200, 0.95), (0, 0.9)])
def test_the_sampler_compacts_a_row_of_several_tiles(gpu, monkeypatch, top_k, top_p):
    """The rows: likely tokens anywhere, all in one lane of the tiles, and many ties. 200 is more than the lanes."""
    monkeypatch.setattr("abreast.backends.cuda.kernels.sample._WIDEST_TILE", 128)
    logits = np.random.default_rng(0).normal(0, 4, (3, 300))
    logits[1, 7::128], logits[2] = 14, logits[2].round().clip(None, 3)
    b, results = Builder(), []
    b.select(b.embed("x", 3, 300))
    program = b.program(4)
    given = (
        Shard(program, MemoryWeights(program, "f32", {"x.weight": logits}), 300),
        EngineConfig("none", dtype="float32", enforce_eager=True),
        gpu,
    )
    picks = make_picks(range(3), temperature=1.5, top_k=top_k, top_p=top_p, noise=[0.93, 0.61, 0.98])
    for executor in TorchExecutor(*given), GpuExecutor(*given, ALL_KERNELS):
        executor.load(Limits(3, 3, 4, (2,)))
        picked = executor.run(prompt_step(3, picks=picks))
        results.append(picked.words[picked.starts[:-1]].tolist())
    assert results[0] == results[1]


@dataclass(frozen=True)
class Doubled(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    out: Value
    x: Value

    def evaluate(self, given):
        return 2 * given[self.x]


def test_a_new_op_is_refused_by_name_until_it_has_a_kernel(make, monkeypatch):
    b = Builder()
    b.select(b.emit(Doubled, 8, b.embed("x", TOKENS, 8)))
    with pytest.raises(AbreastError, match=r"no kernel for Doubled\. Add one to abreast\.backends\.torch\.ops"):
        make(b.program(TOKENS))
    monkeypatch.setitem(ops.REGISTRY, Doubled, (lambda frame, op: 2 * frame[op.x], None))
    assert_allclose(*got_and_expected(make, b))


def test_a_function_with_no_version_is_refused_by_name(make, gpu, monkeypatch):
    b = Builder()
    b.select(b.emit(Elementwise, 8, (b.embed("x", TOKENS, 8),), "x: mish(x)"))
    with pytest.raises(AbreastError, match=r"no version of the function mish.*torch\.ops"):
        make(b.program(TOKENS))
    monkeypatch.setitem(ops.dense.FUNCTIONS, "mish", torch.nn.functional.mish)
    with pytest.raises(AbreastError, match=r"no version of the function mish.*kernels\.elementwise"):
        GpuExecutor(Shard(b.program(TOKENS), WEIGHTS, 1), EngineConfig("none"), gpu)


@pytest.mark.parametrize(
    ("overflows", "stored", "major", "chosen"),
    [
        (False, "f16", 9, "float16"),
        (False, "bf16", 9, "bfloat16"),
        (False, "bf16", 7, "float16"),
        (True, "f16", 9, "bfloat16"),
        (True, "bf16", 7, "float32"),
    ],
)
def test_auto_never_takes_float16_for_a_model_that_overflows_it(monkeypatch, overflows, stored, major, chosen):
    b = Builder()
    b.select(b.embed("x", 2, 2))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(torch.version, "hip", None)
    program, source = b.program(2, overflows_float16=overflows), SimpleNamespace(dtype=lambda weight: stored)
    assert device.choose_dtype("auto", program, source, torch.device("cuda")) == chosen


def test_and_float16_by_name_is_refused(make):
    b = Builder()
    b.select(b.embed("x", 2, 2))
    with pytest.raises(AbreastError, match=r"pass 65504.*dtype='bfloat16'"):
        make(b.program(2, overflows_float16=True), "float16")
