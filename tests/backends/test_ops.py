"""One suite for every backend: each op against NumPy in float64, at sizes that fill no vector evenly."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from abreast.core.step import NULL_PAGE, PAGE
from abreast.program import rope
from abreast.program.builder import Builder

from support.programs import LIMITS, in_groups, make_picks, make_step, outputs, prompt_step

DTYPES = ["bf16", "f16", "f32"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_and_add(start, dtype):
    b = Builder()
    b.select(b.add(b.embed("words", 70, 37), b.embed("places", 40, 37, by="positions")))
    backend, w = start(b, dtype)
    tokens = [69, 0, 15, 16, 31, 32, 33]
    expected = w["words.weight"][tokens] + w["places.weight"][30:37]
    assert_allclose(outputs(backend, make_step([(tokens, 30, [1, 2, 3])])), expected, atol=1e-6)


def test_every_finite_half_is_widened_exactly(start):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(62, -1)
    b = Builder()
    b.select(b.embed("x", *halves.shape))
    backend, _ = start(b, "f16", {"x.weight": halves})
    assert_array_equal(outputs(backend, prompt_step(62)), halves.astype(np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "width", "bias", "transposed"), [(37, 5, 1, 0), (64, 96, 0, 0), (1101, 70, 1, 1)])
def test_linear(start, dtype, depth, width, bias, transposed, slow):
    b = Builder()
    b.select(b.linear(b.embed("x", 40, depth), "w", width, bias=bias, transposed=transposed))
    backend, w = start(b, dtype)
    expected = w["x.weight"] @ (w["w.weight"] if transposed else w["w.weight"].T) + (w["w.bias"] if bias else 0)
    for rows in (3, 40) if slow else (1, 2, 3, 4, 5, 6, 7, 13, 40):
        assert_allclose(outputs(backend, prompt_step(rows)), expected[:rows], atol=1e-5 * depth**0.75)


def test_linears_stored_side_by_side(start):
    b = Builder()
    _, second, third = b.linears(b.embed("x", 9, 24), "w", [7, 41, 41], bias=True, transposed=True)
    b.select(b.add(second, third))
    backend, w = start(b, "bf16")
    whole = w["x.weight"] @ w["w.weight"] + w["w.bias"]
    assert_allclose(outputs(backend, prompt_step(9)), whole[:, 7:48] + whole[:, 48:], atol=1e-4)


@pytest.mark.parametrize("run", [120, 24, 5])
def test_rms_norm(start, run):
    b = Builder()
    b.select(b.rms_norm(b.embed("x", 9, 120), "n", 0.01, run))
    backend, w = start(b)
    x = w["x.weight"].reshape(9, -1, run)
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.01) * w["n.weight"]
    assert_allclose(outputs(backend, prompt_step(9)), expected.reshape(9, -1), atol=1e-5)


def test_layer_norm_with_a_large_mean(start):
    b = Builder()
    b.select(b.layer_norm(b.embed("x", 9, 50), "n", 1e-5))
    backend, w = start(b, given={"x.weight": np.random.default_rng(0).normal(100, 1, (9, 50))})
    x = w["x.weight"]
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w["n.weight"] + w["n.bias"]
    assert_allclose(outputs(backend, prompt_step(9)), expected, atol=2e-4)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("gelu", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activation(start, name, function, gated):
    b = Builder()
    operands = {name: b.embed(name, 3, 333) for name in ("xy" if gated else "x")}
    b.select(b.elementwise(f"{name}(x) * y" if gated else f"{name}(x)", **operands))
    backend, w = start(b, given={"x.weight": np.linspace(-1, 1, 333) * [[1], [8], [300]]})
    expected = function(w["x.weight"]) * (w["y.weight"] if gated else 1)
    assert_allclose(outputs(backend, prompt_step(3)), expected, rtol=2e-6, atol=3e-6)


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("cap * tanh(x / cap) + y", lambda x, y, cap: cap * np.tanh(x / cap) + y),
        (
            "(maximum(minimum(y, cap), 0 - cap) + 1) * minimum(x, cap) * sigmoid(1.702 * x)",
            lambda x, y, cap: (y.clip(-cap, cap) + 1) * x.clip(max=cap) / (1 + np.exp(-1.702 * x)),
        ),
    ],
    ids=["soft cap", "clamps"],
)
def test_a_formula_with_numbers_on_views_of_columns(start, formula, function):
    b = Builder()
    whole = b.embed("x", 3, 101)
    x, y = b.columns(whole, 3, 40), b.columns(b.columns(whole, 50, 101), 7, 44)
    b.select(b.elementwise(formula, x=x, y=y, cap=1.5))
    backend, w = start(b)
    expected = function(w["x.weight"][:, 3:40], w["x.weight"][:, 57:94], 1.5)
    assert_allclose(outputs(backend, prompt_step(3)), expected, atol=3e-6)


@pytest.mark.parametrize("formula", ["minimum(x, y)", "minimum(y, x)", "maximum(x, y)", "maximum(y, x)", "tanh(x) + y"])
def test_a_formula_passes_nan_on(start, formula):
    b = Builder()
    b.select(b.elementwise(formula, x=b.embed("x", 1, 20), y=1.0))
    backend, _ = start(b, given={"x.weight": np.full((1, 20), np.nan)})
    assert np.isnan(outputs(backend, prompt_step(1))).all()


def test_a_formula_of_vectors_and_broadcast_columns(start):
    b = Builder()
    x = b.embed("x", 9, 37)
    operands = {"gate": b.linear(x, "w", 1), "x": x, "mix": b.vector("mix", 37), "scalar": b.vector("scalar", 1)}
    b.select(b.elementwise("sigmoid(gate) * softplus(x) + exp(-mix) * clamp(x, -0.5, 1) * relu2(scalar)", **operands))
    backend, w = start(b, given={"scalar": [1.5], "x.weight": np.linspace(-20, 20, 333).reshape(37, 9).T})
    x = w["x.weight"]
    expected = (0.5 + 0.5 * np.tanh(x @ w["w.weight"].T / 2)) * np.logaddexp(x, 0)
    assert_allclose(outputs(backend, prompt_step(9)), expected + np.exp(-w["mix"]) * x.clip(-0.5, 1) * 2.25, atol=1e-4)


def test_norms_without_a_gain_and_with_one_for_each_run(start):
    b = Builder()
    x = b.embed("x", 9, 120)
    b.select(b.add(b.rms_norm(x, None, 0.01, 24), b.layer_norm(x, "n", 0.01, 24)))
    backend, w = start(b)
    x = w["x.weight"].reshape(9, 5, 24)
    plain, centred = (it / np.sqrt((it**2).mean(-1, keepdims=True) + 0.01) for it in (x, x - x.mean(-1, keepdims=True)))
    expected = (plain + centred * w["n.weight"] + w["n.bias"]).reshape(9, -1)
    assert_allclose(outputs(backend, prompt_step(9)), expected, atol=1e-5)


@pytest.mark.parametrize(("turned", "ramp"), [(18, None), (26, (0.3, 4))])
def test_paired_rope(start, turned, ramp):
    b, rotation = Builder(), replace(rope.linear(turned, 50.0), paired=True, ramp=ramp)
    b.select(b.rope(b.embed("x", 20, 78), rotation, 26))
    backend, w = start(b)
    heads, positions = w["x.weight"].reshape(20, 3, 26), np.arange(20)[:, None, None]
    gains = 1 + 0.3 * np.log(1 + positions // 4) if ramp else 1
    heads.view(np.complex128)[..., : turned // 2] *= np.exp(1j * positions * np.array(rotation.frequencies)) * gains
    assert_allclose(outputs(backend, prompt_step(20)), heads.reshape(20, -1), atol=1e-5)


def test_a_view_keeps_its_buffer_and_feeds_any_op(start):
    b = Builder()
    x = b.embed("x", 9, 60)
    view = b.columns(b.linear(x, "first", 60), 5, 45)
    later = b.linear(b.linear(b.linear(x, "w", 60), "w", 60), "last", 40)  # these would reuse the first one's buffer
    b.select(b.add(b.add(b.linear(view, "square", 40), b.rms_norm(view, "n", 0.01)), later))
    backend, w = start(b)
    part = (w["x.weight"] @ w["first.weight"].T)[:, 5:45]
    expected = part @ w["square.weight"].T + part / np.sqrt((part**2).mean(1, keepdims=True) + 0.01) * w["n.weight"]
    expected += w["x.weight"] @ w["w.weight"].T @ w["w.weight"].T @ w["last.weight"].T
    assert_allclose(outputs(backend, prompt_step(9)), expected, atol=2e-3)


def test_linears_fused_by_head(start):
    b = Builder()
    first, _, third = b.linears(b.embed("x", 9, 24), "w", [7, 2, 7], bias=True, repeats=5)
    b.select(b.elementwise("x - y", x=first, y=third))
    backend, w = start(b)
    heads = (w["x.weight"] @ w["w.weight"].T + w["w.bias"]).reshape(9, 5, 16)
    assert_allclose(outputs(backend, prompt_step(9)), (heads[..., :7] - heads[..., 9:]).reshape(9, -1), atol=1e-4)


@pytest.mark.parametrize(("dim", "width"), [(7, 2), (64, 16), (80, 20)])
def test_partial_rope_copies_the_rest_of_each_head(start, dim, width):
    rotation = rope.Rotation(rope.linear(width, 1000).frequencies, gain=1.25)
    b = Builder()
    b.select(b.rope(b.embed("x", 20, 3 * dim), rotation, dim))
    backend, w = start(b)
    real, imaginary, rest = np.split(w["x.weight"].reshape(20, 3, dim), [width // 2, width], -1)
    pairs = (real + 1j * imaginary) * 1.25 * np.exp(1j * np.arange(20)[:, None, None] * rotation.frequencies)
    expected = np.concatenate([pairs.real, pairs.imag, rest], -1).reshape(20, -1)
    assert_allclose(outputs(backend, prompt_step(20)), expected, atol=2e-5)


@pytest.mark.parametrize("dim", [6, 40, 64])
def test_rope(start, dim):
    rotation = rope.Rotation(rope.linear(dim, 1000).frequencies, gain=1.25)
    b = Builder()
    b.select(b.rope(b.embed("x", 20, 3 * dim), rotation, dim))
    backend, w = start(b)
    x = w["x.weight"].reshape(20, 3, 2, -1)
    turned = (x[:, :, 0] + 1j * x[:, :, 1]) * 1.25 * np.exp(1j * np.arange(20)[:, None, None] * rotation.frequencies)
    expected = np.stack([turned.real, turned.imag], 2).reshape(20, -1)
    assert_allclose(outputs(backend, prompt_step(20)), expected, atol=2e-5)


def test_rope_at_positions_that_come_up_in_any_order(start):
    b = Builder()
    b.select(b.rope(b.embed("x", 3, 2), rope.Rotation((0.25,)), 2))
    backend, w = start(b)
    for first in (697, 254, 0, 511):
        turned = w["x.weight"] @ [1, 1j] * np.exp(0.25j * np.arange(first, first + 3))
        assert_allclose(outputs(backend, make_step([(range(3), first, range(1, 46))])) @ [1, 1j], turned, atol=2e-6)


def attention_layer(b, name, length, heads, kv_heads, dim, window=None, cap=None):
    """Its value, and a function from the weights to the rows that token t at position t makes."""
    counts = zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    value = b.attention(*(b.embed(name + it, length, count * dim) for it, count in counts), dim, window=window, cap=cap)

    def expected(w):
        q, k, v = (w[f"{name}{part}.weight"].reshape(length, -1, dim) for part in "qkv")
        k, v = (np.repeat(each, heads // kv_heads, 1) for each in (k, v))
        distance = np.arange(length)[:, None] - np.arange(length)
        scores = np.einsum("qhd,khd->hqk", q, k) / dim**0.5
        seen = (distance >= 0) & (distance < (window or length))
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(length, -1)

    return value, expected


def attention(start, heads, kv_heads, dim, window=None, length=600, cap=None):
    """Weights are f16, so the cache holds them exactly."""
    b = Builder()
    value, expected = attention_layer(b, "", length, heads, kv_heads, dim, window, cap)
    b.select(value)
    backend, w = start(b, "f16")
    return backend, expected(w)


@pytest.mark.parametrize("window", [None, 1, 21, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (6, 2, 24), (7, 1, 80), (4, 2, 5)])
def test_attention_in_chunks_over_scattered_pages(start, heads, kv_heads, dim, window, slow):
    backend, expected = attention(start, heads, kv_heads, dim, window)
    pages = np.random.default_rng(0).permutation(np.arange(1, 100))[:38]
    for first, last in [(0, 1), (1, 250), (250, 251), (251, 270), (270, 599), (599, 600)][: 4 if slow else 6]:
        result = outputs(backend, make_step([(range(first, last), first, pages)]))
        assert_allclose(result, expected[first:last], atol=1e-5)


def test_layers_differ_in_heads_head_size_and_window(start):
    b = Builder()
    shapes = {"a": (6, 2, 16, 21), "b": (2, 1, 48), "c": (12, 4, 8), "d": (4, 4, 24, 21)}
    values, expected = zip(*(attention_layer(b, name, 300, *shape) for name, shape in shapes.items()), strict=True)
    b.select(b.elementwise("a + b + c + d", **dict(zip(shapes, values, strict=True))))
    backend, w = start(b, "f16", limits=replace(LIMITS, pages=(30, 45)))
    expected, tables = sum(each(w) for each in expected), [list(range(1, 20)), list(range(43, 24, -1))]
    for spare, (first, last) in enumerate([(0, 270), (270, 271), (271, 299), (299, 300)], 20):
        moves = [[(table[first // PAGE], spare)] for table in tables]
        for table in tables:
            table[first // PAGE] = spare
        steps = (
            make_step([(range(first, last), first, it)], copies=move) for it, move in zip(tables, moves, strict=True)
        )
        assert_allclose(outputs(backend, in_groups(*steps)), expected[first:last], atol=2e-5)


def test_attention_never_uses_a_page_that_has_left_the_window(start):
    b = Builder()
    x = b.embed("x", 301, 16)
    b.select(b.attention(x, x, x, 16, window=20))
    rows = np.random.default_rng(0).normal(size=(301, 16))
    rows[300] = np.nan
    backend, _ = start(b, "f16", {"x.weight": rows})
    expected = outputs(backend, prompt_step(300))
    outputs(backend, make_step([([300] * PAGE, 0, [NULL_PAGE])]))
    for first, last in [(35, 36), (51, 90), (270, 300), (291, 292)]:
        pages = [NULL_PAGE if page < (first - 19) // PAGE else page + 1 for page in range(19)]
        assert_allclose(
            outputs(backend, make_step([(range(first, last), first, pages)])), expected[first:last], atol=1e-5
        )


def test_attention_with_a_soft_cap(start):
    backend, expected = attention(start, 4, 2, 16, length=70, cap=0.7)
    assert_allclose(outputs(backend, prompt_step(69)), expected[:69], atol=1e-5)
    assert_allclose(outputs(backend, make_step([([69], 69, range(1, 6))])), expected[69:], atol=1e-5)


def test_attention_of_several_sequences_after_a_page_copy(start):
    backend, expected = attention(start, 4, 2, 16, length=60)
    outputs(backend, make_step([(range(20), 0, [1, 2]), (range(50), 0, [3, 4, 5, 6])]))
    spans = [([20], 20, [1, 9]), (range(3), 0, [7]), ([50], 50, [3, 4, 5, 6])]
    result = outputs(backend, make_step(spans, copies=[(2, 8), (8, 9)]))
    assert_allclose(result, expected[[20, 0, 1, 2, 50]], atol=1e-5)


def test_attention_ignores_what_an_earlier_owner_left_in_a_page(start):
    b = Builder()
    x = b.embed("x", 2 * PAGE, 16)
    b.select(b.attention(x, x, x, 16))
    backend, w = start(b, given={"x.weight": np.repeat([[0.5], [np.nan]], PAGE, 0) * np.ones(16)})
    outputs(backend, make_step([(range(PAGE, 2 * PAGE), 0, [1])]))
    assert_allclose(outputs(backend, make_step([(range(3), 0, [1])])), w["x.weight"][:3], atol=1e-6)


def test_the_cache_rounds_to_the_nearest_half(start, kind):
    values = (np.random.default_rng(0).normal(size=512) * np.logspace(-9, 4, 512)).astype(np.float32)
    values[:4] = 2049, 2051, 65519, 2.0**-25  # ties, the largest that stays finite, and half the smallest
    b = Builder()
    zeros = b.embed("zeros", 1, 512)
    b.select(b.attention(zeros, zeros, b.embed("v", 1, 512), 32))
    backend, _ = start(b, given={"zeros.weight": np.zeros((1, 512)), "v.weight": values[None]})
    exact = kind in ("torch", "triton")  # their cache has the type that they compute in
    assert_array_equal(outputs(backend, prompt_step(1))[0], values if exact else values.astype(np.float16))


def test_select_takes_any_rows_in_any_order(start):
    b = Builder()
    b.select(b.embed("x", 9, 20))
    backend, w = start(b)
    assert_array_equal(outputs(backend, prompt_step(9, picks=make_picks([8, 0, 8, 3]))), w["x.weight"][[8, 0, 8, 3]])


@pytest.mark.parametrize(
    "step",
    [
        make_step([([9], 0, [1])]),
        make_step([([-1], 0, [1])]),
        make_step([([0], 700, [1] * 50)]),
        make_step([([0], 0, [100])]),
        make_step([([0], 0, [1])], picks=make_picks([1])),
        make_step([([0], 0, [1])], picks=make_picks([0], target=9)),
        make_step([([0], 0, [1])], picks=make_picks([0], top=10)),
        make_step([([0], 0, [1])], picks=make_picks([0], mask=0)),
        make_step([([0], 0, [1])], picks=make_picks([0], edits=1), edits=[(9, 0, 1, 0)]),
        make_step([([0], 0, [1])], copies=[(1, 100)]),
    ],
)
def test_a_step_out_of_bounds_reaches_no_kernel(start, step):
    b = Builder()
    b.select(b.embed("x", 9, 9))
    backend, _ = start(b)
    with pytest.raises(AssertionError, match="out of bounds"):
        backend.run(step)


@pytest.mark.parametrize(
    "fault", [{"row": 1}, {"row": -1}, {"target": 9}, {"top": 10}, {"mask": 0}, {"first_edit": 2, "edits": 2}], ids=str
)
def test_one_pick_out_of_bounds_is_found_among_many(fault):
    step = make_step([([0], 0, [1])], picks=make_picks([0] * 100), edits=[(0, 0, 1, 0)] * 3)
    step.picks["first_edit"][1], step.picks["edits"][2] = 3, 3
    step.check(9, 9, 16, [2], 100)
    for name, value in fault.items():
        step.picks[name][70] = value
    with pytest.raises(AssertionError, match="out of bounds"):
        step.check(9, 9, 16, [2], 100)
