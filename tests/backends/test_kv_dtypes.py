"""KV caches in int8 and float32 on every backend, against the definitions of the ops before the pass."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from abreast.core.step import PAGE
from abreast.program import rope
from abreast.program.builder import Builder
from abreast.program.kv_dtype import with_kv_cache_dtype
from abreast.weights.view import Weight

from support.programs import LIMITS, MemoryWeights, make_step, outputs, prompt_step

LENGTH = 300
PAGES = np.random.default_rng(0).permutation(np.arange(1, 100))[:19]
CHUNKS = [(0, 1), (1, 250), (250, 251), (251, 299), (299, 300)]


class Converted:
    """Stands for a builder."""

    def __init__(self, builder, dtype, given=None):
        self.plain = builder.program(LIMITS.context)
        self.weights = MemoryWeights(self.plain, "f32", given)
        self.converted = with_kv_cache_dtype(self.plain, self.weights, dtype)

    def program(self, context):
        return self.converted

    def start(self, start):
        return start(self, source=lambda _: self.weights)[0]

    def expected(self, length):
        given = dict.fromkeys(("tokens", "positions"), np.arange(length))
        for op in self.plain.ops:
            given |= {it: self.weights[it.name] for it in op.weights}
            given[op.output] = op.evaluate(given)
        return given[self.plain.logits]


def error(start, kind, case, chunks=CHUNKS):
    """As a share of the result's root mean square. The cpu backend must also give the same bits in one step."""
    backend, length = case.start(start), chunks[-1][1]
    got = np.concatenate([outputs(backend, make_step([(range(a, b), a, PAGES)])) for a, b in chunks])
    if kind in ("cpu", "portable"):
        assert_array_equal(outputs(backend, prompt_step(length)), got)
    expected = case.expected(length)
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def plain_layer(dim, heads=2, group=3, **settings):
    b = Builder()
    q, k, v = (b.embed(name, LENGTH, count * dim) for name, count in (("q", heads * group), ("k", heads), ("v", heads)))
    b.select(b.attention(q, k, v, dim, **settings))
    return b


@pytest.mark.parametrize(
    ("dim", "settings"),
    [(128, {}), (24, {"window": 21, "sinks": Weight.whole("sinks", 6)}), (80, {"cap": 2.0, "window": 270}), (7, {})],
)
def test_int8_in_chunks_over_scattered_pages(start, kind, slow, dim, settings):
    chunks = [(0, 35), (35, 36)] if slow else CHUNKS
    assert 1e-3 < error(start, kind, Converted(plain_layer(dim, **settings), "int8"), chunks) < 0.03


def test_float32_keeps_what_float16_would_round_or_overflow(start, kind, slow):
    values = np.random.default_rng(0).standard_normal((LENGTH, 48)) * 1e6
    case = Converted(plain_layer(24, window=270), "float32", {"v.weight": values})
    assert error(start, kind, case, CHUNKS[:1] if slow else CHUNKS) < 1e-5


@pytest.mark.parametrize(("width", "paired"), [(32, False), (8, True), (0, False)])
def test_a_bias_of_400_is_taken_out_of_the_keys(start, kind, slow, width, paired):
    """The queries are small where the bias is, so that the rest of a key decides the scores."""
    b, rng, large = Builder(), np.random.default_rng(0), [3, 15, 31]
    q, k = b.embed("q", LENGTH, 128), b.linear(b.embed("x", LENGTH, 64), "k", 64, bias=True)
    if width:
        rotation = rope.Rotation(rope.linear(width, 1e4).frequencies, paired=paired)
        q, k = b.rope(q, rotation, 32), b.rope(k, rotation, 32)
    b.select(b.attention(q, k, b.embed("v", LENGTH, 64), 32, cap=30.0, sinks=Weight.whole("sinks", 4)))
    bias, queries = rng.standard_normal((2, 32)), rng.standard_normal((LENGTH, 4, 32))
    bias[:, large], queries[..., [2, 19, *large]] = [400, -400, 400], queries[..., [2, 19, *large]] / 400
    given = {"k.weight": np.eye(64), "k.bias": bias.ravel(), "q.weight": queries.reshape(LENGTH, -1)}
    case = Converted(b, "int8", given)
    assert error(start, kind, case, [(0, 35), (35, 36)] if slow else CHUNKS) < 0.03


def test_a_norms_large_gains_are_shared_between_keys_and_queries(start, kind):
    b, gains = Builder(), np.where(np.arange(64) % 32 == 5, 100.0, 1.0)
    q, k = (b.rms_norm(b.embed(name, LENGTH, 64), f"{name} norm", 1e-6, 64) for name in "qk")
    b.select(b.attention(q, k, b.embed("v", LENGTH, 64), 64))
    case = Converted(b, "int8", {"k norm.weight": gains, "q norm.weight": 1 / gains})
    assert error(start, kind, case, [(0, 40)]) < 0.05


@pytest.mark.parametrize("name", "qkv")
def test_int8_passes_on_an_overflow_and_ignores_one_that_an_earlier_owner_left(start, name):
    given = {f"{it}.weight": np.full((LENGTH, 16), 0.5) for it in "qkv"}
    given[f"{name}.weight"][PAGE:, 3] = np.inf
    backend = Converted(plain_layer(16, 1, 1), "int8", given).start(start)
    with np.errstate(all="ignore"):
        assert not np.isfinite(outputs(backend, make_step([(range(PAGE, 2 * PAGE), 0, [1])]))).all(1).any()
    assert np.abs(outputs(backend, make_step([(range(3), 0, [1])])) - 0.5).max() < 1e-3


def test_int8_takes_a_byte_a_number_and_a_scale_a_head(start):
    backend = Converted(plain_layer(128), "int8").start(start)
    assert backend.footprint.pages == (PAGE * 2 * 2 * (128 + 4),)
