"""Sinks, wide heads and shared layers of the KV cache on every backend, against NumPy in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from abreast.program.builder import Builder
from abreast.weights.view import Weight

from support.programs import make_step, outputs

LENGTH = 300
PAGES = np.random.default_rng(0).permutation(np.arange(1, 100))[:19]
CHUNKS = [(0, 1), (1, 250), (250, 251), (251, 299), (299, 300)]
"""The last token alone has two chunks of keys, which threads and a GPU's programs take apart."""


def attended(q, k, v, scale, window=None, sinks=None):
    """Each of the three is by tokens, heads and columns."""
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], 1) for each in (k, v))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * scale
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or len(q))))
    weights /= weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights @ v.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(q), -1)


def assert_in_chunks(backend, expected, atol=1e-5):
    for first, last in CHUNKS:
        result = outputs(backend, make_step([(range(first, last), first, PAGES)]))
        assert_allclose(result, expected[first:last], atol=atol)


def by_head(w, names, dim):
    return (w[f"{name}.weight"].reshape(LENGTH, -1, dim) for name in names)


@pytest.mark.parametrize("window", [None, 21])
def test_sinks_from_far_under_the_scores_to_far_over_them(start, window):
    b = Builder()
    q, k, v = (b.embed(name, LENGTH, heads * 24) for name, heads in zip("qkv", (6, 2, 2), strict=True))
    b.select(b.attention(q, k, v, 24, window=window, sinks=Weight.whole("sinks", 6)))
    backend, w = start(b, "f16", {"sinks": [-200, 3, 0, 6, 200, -1]})
    assert_in_chunks(backend, attended(*by_head(w, "qkv", 24), 24**-0.5, window, w["sinks"]))


@pytest.mark.parametrize("dim", [256, 512])
def test_two_layers_read_one_cache_of_wide_heads(start, dim):
    b = Builder()
    cache = b.store(b.embed("k", LENGTH, dim), b.embed("v", LENGTH, dim), dim, 2)
    b.select(b.add(b.attend(b.embed("p", LENGTH, 2 * dim), cache), b.attend(b.embed("q", LENGTH, 2 * dim), cache)))
    backend, w = start(b, "f16")
    assert len(backend.program.caches) == 1
    assert_in_chunks(backend, sum(attended(*by_head(w, names, dim), dim**-0.5) for names in ("pkv", "qkv")), 3e-5)
