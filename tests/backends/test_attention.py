"""Sinks, wide heads, shared layers of the KV cache and latent attention on every backend, against NumPy in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from abreast.core.step import PAGE
from abreast.program import ops
from abreast.program.builder import Builder
from abreast.program.op import PagedLatent
from abreast.weights.view import Weight

from support.programs import make_step, outputs, prompt_step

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


def latent_layer(heads, latent, rest):
    b, cache = Builder(), PagedLatent(0, 1, latent + rest, latent=latent)
    widths = {"c": latent, "k": rest, "x": heads * latent, "q": heads * rest}
    c, k, x, q = (b.embed(name, LENGTH, width) for name, width in widths.items())
    b.append(ops.StoreLatent(c, k, cache))
    b.select(b.emit(ops.AttendLatent, x.width, x, q, cache, (latent + rest) ** -0.5))
    return b


@pytest.mark.parametrize(("heads", "latent", "rest"), [(1, 5, 2), (19, 40, 12), (4, 512, 64)])
def test_latent_attention_in_chunks_over_scattered_pages(start, kind, slow, heads, latent, rest):
    heads = min(heads, 3) if slow else heads
    backend, w = start(latent_layer(heads, latent, rest), "f16")
    (c, x), (k, q) = by_head(w, "cx", latent), by_head(w, "kq", rest)
    assert_in_chunks(backend, attended(np.dstack((x, q)), np.dstack((c, k)), c, (latent + rest) ** -0.5), 3e-5)
    if kind in ("cpu", "portable"):
        whole = outputs(backend, prompt_step(LENGTH))
        for first, last in CHUNKS:
            assert_array_equal(outputs(backend, make_step([(range(first, last), first, PAGES)])), whole[first:last])


def test_a_latent_is_held_once(start, kind):
    backend, _ = start(latent_layer(1, 512, 64))
    assert backend.footprint.pages == (PAGE * 576 * (2 if kind in ("cpu", "portable") else 4),)


def test_latent_attention_ignores_what_an_earlier_owner_left_in_a_page(start):
    rows = np.where(np.arange(LENGTH)[:, None] < PAGE, 0.5, np.nan)
    backend, _ = start(latent_layer(2, 40, 12), given={"c.weight": rows * np.ones(40), "k.weight": rows * np.ones(12)})
    outputs(backend, make_step([(range(PAGE, 2 * PAGE), 0, [1])]))
    assert_allclose(outputs(backend, make_step([(range(3), 0, [1])])), 0.5, atol=1e-6)


@pytest.mark.parametrize(("heads", "depth", "width"), [(1, 7, 70), (5, 37, 14), (3, 64, 96)])
def test_a_linear_layer_for_each_head(start, heads, depth, width):
    b, matrices = Builder(), tuple(Weight.whole(f"w{head}", width, depth) for head in range(heads))
    b.select(b.emit(ops.HeadLinear, heads * width, b.embed("x", 53, heads * depth), matrices))
    backend, w = start(b, "bf16")
    expected = np.hstack([x @ w[f"w{head}"].T for head, x in enumerate(np.hsplit(w["x.weight"], heads))])
    for rows in (1, 53):
        assert_allclose(outputs(backend, prompt_step(rows)), expected[:rows], atol=2e-4)
