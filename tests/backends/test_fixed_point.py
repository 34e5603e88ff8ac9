"""The fixed-point forms on this CPU and in portable code, against NumPy in float64."""

import contextlib
import functools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from abreast.backends.base import Shard
from abreast.backends.cpu.abi import FLIPS, HADAMARD
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cpu.executor import CpuExecutor
from abreast.backends.cpu.forms import FORMS
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms
from abreast.program.builder import Builder
from abreast.weights.source import reading_bytes
from abreast.weights.view import Weight

from support.programs import LIMITS, MemoryWeights, outputs, prompt_step

SIGNS = 1 - 2 * np.array([FLIPS >> bit & 1 for bit in range(HADAMARD)])
ROTATION = SIGNS[:, None] * functools.reduce(np.kron, [np.array([[1.0, 1], [1, -1]])] * 6)
WEIGHT_ERROR = {"q16": 8e-5, "q8": 6.5e-3, "q4": 0.088, "n4": 0.088}
INPUT_ERROR = {"q16": 1e-4, "q8": 7e-3, "q4": 7e-3, "n4": 1.1e-2}
"""Root mean squares, relative to those of the values. Normal numbers come a little under them."""
ROUNDED = list(WEIGHT_ERROR)


@pytest.fixture(autouse=True)
def only_on_a_cpu(pytestconfig):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("this is no check of a GPU")


def rounded(b, form, given=None):
    program = b.program(LIMITS.context)
    weights = MemoryWeights(program, "bf16", given)
    return program, weights, FixedPoint.of(weights, program, {"bf16": form})


@contextlib.contextmanager
def running(b, form, given=None, target=None):
    program, weights, source = rounded(b, form, given)
    with contextlib.closing(
        CpuExecutor(Shard(program, source, program.logits.width), 3, target or Target.host())
    ) as backend:
        backend.load(LIMITS)
        yield backend, weights


def layer(rows, depth, width, **options):
    b = Builder()
    b.select(b.linear(b.embed("x", rows, depth), "w", width, **options))
    return b


def restored(source, weight):
    form, blocks = source.dtype(weight), list(source.blocks(weight))
    codes, scales = (np.concatenate([getattr(it, name) for it in blocks]) for name in ("values", "scales"))
    codes = np.array(FORMS[form].kind.table)[codes] if FORMS[form].kind.table else codes - 128.0 * (form == "q8")
    groups = codes.reshape(*scales.shape, -1) * scales[..., None].astype(np.float64)
    return (groups if form == "q16" else groups @ ROTATION.T).reshape(len(codes), -1)[:, : weight.columns]


def size(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis))


@pytest.mark.parametrize("form", ROUNDED)
def test_weights_lose_little_whatever_a_group_holds_and_whatever_lies_beside_it(form):
    values = np.random.default_rng(0).standard_normal((64, 512))
    values[0], values[1], values[2], values[3] = 0, 3, np.abs(values[2]), values[3] * 1e-12
    values[4, 7] = 6e4
    _, weights, source = rounded(layer(1, 512, 64), form, {"w.weight": values})
    weight = Weight.whole("w.weight", 64, 512)
    whole, values = restored(source, weight), weights["w.weight"]
    assert size((whole - values)[5:]) < WEIGHT_ERROR[form]
    assert (size(whole - values, 1) <= 2 * WEIGHT_ERROR[form] * size(values, 1) + 1e-18).all()
    assert form != "q16" or (whole == values)[5:].mean() > 0.9
    for row in range(8):
        assert_array_equal(restored(source, weight.part(row, row + 1))[0], whole[row])


@pytest.mark.parametrize("form", ROUNDED)
@pytest.mark.parametrize(("depth", "width", "transposed"), [(37, 70, 0), (4300, 70, 1)])
@pytest.mark.parametrize("target", [None, pytest.param(PORTABLE, marks=pytest.mark.slow)], ids=["host", "portable"])
def test_a_layer_has_the_same_bits_in_every_shape_of_tile(form, depth, width, transposed, target):
    with running(layer(40, depth, width, bias=True, transposed=transposed), form, None, target) as (backend, w):
        products = w["x.weight"] @ restored(backend.source, backend.program.body[-1].weight).T
        whole = outputs(backend, prompt_step(40))
        assert (size(whole - w["w.bias"] - products, 1) < 2 * INPUT_ERROR[form] * size(products, 1)).all()
        for rows in (*range(1, 10), 15, 16, 17, 31):  # AMX takes 16 at a time
            assert_array_equal(outputs(backend, prompt_step(rows)), whole[:rows])


@pytest.mark.parametrize("depth", [64, 380, 1100])
def test_q16_has_the_same_bits_with_rows_enough_for_amx(depth):
    with running(layer(100, depth, 70, bias=True), "q16") as (backend, _):
        whole = outputs(backend, prompt_step(100))
        for rows in (63, 64, 81):
            assert_array_equal(outputs(backend, prompt_step(rows)), whole[:rows])


@pytest.mark.parametrize("form", ROUNDED)
def test_the_largest_sums_do_not_wrap_round(form):
    """A row meets itself and its opposite, at every place between two powers of two."""
    values = np.repeat(np.concatenate((up := np.linspace(1, 2, 129)[:, None], -up)), 512, 1)
    values[::2, 1::4] = 0
    with running(layer(258, 512, 258), form, {"x.weight": values, "w.weight": values}) as (backend, w):
        expected = w["x.weight"] @ w["w.weight"].T
        assert_allclose(outputs(backend, prompt_step(258)), expected, rtol=max(1e-3, WEIGHT_ERROR[form]))


def test_the_largest_sums_of_n4_fit_16_bits():
    """After the rotation, every weight is the lowest level, and the inputs of one half or of both are all alike."""
    turned = np.array([np.tile(each, 16) for each in ((1, 1, 1, 1), (-1, -1, -1, -1), (1, 1, 0, 0), (0, 0, -1, -1))])
    values = turned @ ROTATION.T
    with running(layer(4, 64, 4), "n4", {"x.weight": values, "w.weight": values}) as (backend, _):
        matrix = restored(backend.source, backend.program.body[-1].weight)
        assert_allclose(outputs(backend, prompt_step(4)), values @ matrix.T, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("form", ["q16", "q8", "n4"])
def test_odd_activations_spoil_only_their_own_row(form):
    x = np.random.default_rng(0).standard_normal((6, 128))
    x[0, 5], x[1, 70], x[2], x[3], x[4, 9] = np.nan, np.inf, 0, x[3] * 1e-15, 1e4
    with running(layer(6, 128, 64), form, {"x.weight": x}) as (backend, w):
        matrix = restored(backend.source, backend.program.body[-1].weight) if form == "n4" else w["w.weight"]
        result, expected = outputs(backend, prompt_step(6)), w["x.weight"][2:] @ matrix.T
        assert not np.isfinite(result[:2]).any()
        assert (size(result[2:] - expected, 1) <= 3 * INPUT_ERROR[form] * size(expected, 1)).all()


@pytest.mark.parametrize("form", ["q16", "q8"])
def test_a_table_that_is_tied_to_a_layer_gives_that_layers_rows(form):
    b = Builder()
    rows = b.select(b.embed("w", 300, 300))
    b.elementwise("x + 0 * logits", x=rows, logits=b.linear(rows, "w", 300))
    with running(b, form) as (backend, _):
        expected = restored(backend.source, backend.program.body[0].table)
        assert_allclose(outputs(backend, prompt_step(300)), expected, atol=2e-6)


@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        ("", ""),
        ("+neon", ""),
        ("+avx2", "q16 q16 n4 q4_k+bytes"),
        ("+avx2,+avxvnni", "q16 q16 q8 q4 q4_k+bytes q8_0+bytes"),
        ("+neon,+dotprod", "q8 q4 q4_k+bytes q8_0+bytes"),
    ],
)
def test_a_form_is_taken_only_where_its_products_are_faster(features, chosen):
    found = forms(Target("any", features))
    keys = "bf16", "f16", "i8", "i4", "stored q4_k", "stored q8_0"
    assert [found[key] for key in keys if key in found] == chosen.split()


@pytest.mark.parametrize("form", ROUNDED)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(768, 3072), (3072, 768)])
def test_rounding_stays_within_the_planned_memory(form, transposed, shape):
    program, _, source = rounded(layer(4, *shape, transposed=transposed), form)
    (weight,) = (it for it in program.weights() if it.name.startswith("w"))
    tracemalloc.start()
    try:
        for _ in source.blocks(weight):
            pass
        assert tracemalloc.get_traced_memory()[1] <= reading_bytes(weight, source)
    finally:
        tracemalloc.stop()


def test_cpus_that_round_otherwise_have_another_arithmetic():
    targets = [Target("one name", it) for it in ("", "+avx2", "+avx2,+avxvnni", "+dotprod")]
    assert len({it.arithmetic for it in targets}) == len({str(forms(it)) for it in targets}) == 4
