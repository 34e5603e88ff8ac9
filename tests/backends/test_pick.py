"""The sampler of every backend, against a sort in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from abreast.backends.base import Limits
from abreast.core.step import NOT_FINITE, NOTHING_ALLOWED
from abreast.program.builder import Builder

from support.programs import make_picks, prompt_step

WIDTH, REAL = 1003, 990
LOGITS = np.random.default_rng(0).normal(0, 3, (4, WIDTH)).astype(np.float32)
LOGITS[:, REAL + 1] = 14  # a padding row that would win


@pytest.fixture
def run(start):
    def pick(picks, logits=LOGITS, **options):
        b = Builder()
        b.select(b.embed("x", WIDTH, WIDTH))
        limits = Limits(tokens=WIDTH, head_rows=7, context=16, pages=(2,))
        backend, _ = start(b, given={"x.weight": np.resize(logits, (WIDTH, WIDTH))}, sampleable=REAL, limits=limits)
        return backend.run(prompt_step(len(logits), picks=picks, **options))

    return pick


def tokens(picked):
    return picked.words[picked.starts[:-1]].tolist()


def shares(logits, temperature, min_p=0.0, top_k=0, top_p=1.0):
    weights = np.exp((logits[:REAL].astype(float) - logits[:REAL].max()) / temperature)
    weights[weights < min_p] = 0
    order = np.argsort(-weights, kind="stable")
    weights[order[top_k or REAL :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= top_p * weights.sum()]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.3},
        {"temperature": 2.0, "top_k": 40},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.5, "min_p": 0.1},
        {"temperature": 3.0, "min_p": 0.05, "top_k": 30, "top_p": 0.8},
        {"temperature": 1.0, "top_p": 1e-20},
    ],
)
def test_each_token_owns_its_share_of_the_noise(run, settings, slow):
    share = shares(LOGITS[1], **settings)
    likely = np.flatnonzero(share > 1e-4)
    likely = likely[:: 1 + len(likely) // 4] if slow else likely
    for part in (0.1, 0.9):
        noise = (np.cumsum(share) - part * share)[likely]
        assert tokens(run(make_picks([1] * len(likely), noise=noise, **settings))) == likely.tolist()
    assert all(share[tokens(run(make_picks([1, 1], noise=[0, 1 - 2.0**-53], **settings)))] > 0)


def test_greedy_takes_the_best_real_token(run):
    assert tokens(run(make_picks(range(4)))) == LOGITS[:, :REAL].argmax(1).tolist()


def test_ties_go_to_the_lowest_id(run):
    logits = np.full((1, WIDTH), -50, np.float32)
    logits[0, [700, 20, 21, 300]] = 1
    assert tokens(run(make_picks([0]), logits)) == [20]
    noise = np.linspace(0, 0.99, 12)
    assert set(tokens(run(make_picks([0] * 12, temperature=1, top_k=3, noise=noise), logits))) == {20, 21, 300}
    assert set(tokens(run(make_picks([0] * 12, temperature=1, top_p=0.4, noise=noise), logits))) == {20, 21}


@pytest.mark.parametrize("top", [0, 1, 5, REAL])
def test_logprobs_are_the_models_own(run, top):
    picks = make_picks(range(4), top=top, target=[7, -1, -1, REAL - 1], temperature=0.5, top_k=1, edits=[0, 0, 1, 0])
    records = run(picks, edits=[(5, 100, 1, 0)]).records(0, 4, top)
    logprobs = LOGITS - np.log(np.exp(LOGITS.astype(float)).sum(1, keepdims=True))
    order = np.argsort(-LOGITS[:, :REAL], kind="stable")
    chosen = [7, order[1, 0], 5, REAL - 1]
    assert records["token"].tolist() == chosen
    assert_allclose(records["logprob"], logprobs[range(4), chosen], atol=3e-6)
    assert records["rank"].tolist() == [order[row].tolist().index(token) + 1 for row, token in enumerate(chosen)]
    assert records["top_tokens"].tolist() == order[:, :top].tolist()
    assert_allclose(records["top_logprobs"], np.take_along_axis(logprobs, order[:, :top], 1), atol=3e-6)


def test_an_edit_is_bias_then_repetition_then_penalty(run):
    logits = np.full((2, WIDTH), -50, np.float32)
    logits[:, :2] = [[6, 2.99], [-2, -2.99]]
    edits = [(0, 2, 2, 1), (0, 2, 2, 1.02), (0, 1, 2, 0.98), (0, 1, 2, 1)]
    picks = make_picks([0, 0, 1, 1], first_edit=range(4), edits=1)
    assert tokens(run(picks, logits, edits=edits)) == [0, 1, 0, 1]


def test_masks_and_bans(run):
    allowed = np.zeros(992, bool)
    allowed[[3, 31, 989]] = True
    best, second, third = sorted((3, 31, 989), key=lambda token: -LOGITS[0, token])
    edits = [(token, -np.inf, 1, 0) for token in (best, second, third)]
    picks = make_picks([0] * 5, mask=0, edits=[0, 1, 2, 3, 3], temperature=[0, 0, 1, 0, 1], noise=0.5)
    picked = run(picks, edits=edits, masks=[np.packbits(allowed, bitorder="little").view(np.int32)])
    assert tokens(picked) == [best, second, third, NOTHING_ALLOWED, NOTHING_ALLOWED]


def test_logits_that_are_not_finite_fail_their_own_row(run):
    logits = LOGITS.copy()
    logits[0, 500], logits[2, WIDTH - 1], logits[3, 0] = np.nan, np.inf, -np.inf
    picks = make_picks(range(4), top=2, target=[-1, -1, 4, -1], temperature=[1, 0, 0, 0])
    assert tokens(run(picks, logits)) == [NOT_FINITE, LOGITS[1, :REAL].argmax(), NOT_FINITE, NOT_FINITE]
