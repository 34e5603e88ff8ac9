"""Reduces each row of logits to its record, by the rules of the other samplers. A row is one program's.

So the order of its sums is the same in any batch. Top-k and top-p need no sort: they search for a threshold,
among the few tokens that pass a bound on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda import abi
from abreast.backends.cuda.buffers import BufferViews
from abreast.core import step

_WIDEST_TILE = 8192
_INF = tl.constexpr(float("inf"))
_NO_TOKEN = tl.constexpr(1 << 30)
_SAMPLE, _NO_MASK = tl.constexpr(step.SAMPLE), tl.constexpr(step.NO_MASK)
_NOT_FINITE, _NOTHING_ALLOWED = tl.constexpr(step.NOT_FINITE), tl.constexpr(step.NOTHING_ALLOWED)
_PICK_WORDS, _RESULT_WORDS, _MOST_TOP = map(tl.constexpr, (step.PICK.itemsize // 4, abi.RESULT_WORDS, abi.MOST_TOP))
_LOGPROB, _RANK, _SHIFT = map(tl.constexpr, (abi.LOGPROB, abi.RANK, abi.SHIFT))
_TOP_TOKENS, _TOP_LOGPROBS = map(tl.constexpr, (abi.TOP_TOKENS, abi.TOP_LOGPROBS))


def pick(logits: Tensor, sampleable: int, inputs: BufferViews, first: int, results: Tensor) -> None:
    """Row i of the logits is for pick first + i, and fills that row of the results."""
    work = logits.new_empty(len(logits), sampleable, dtype=torch.float32)
    ids = torch.empty_like(work, dtype=torch.int32)
    tile = min(_WIDEST_TILE, triton.next_power_of_2(logits.shape[1]))
    _pick[(len(logits),)](
        logits, work, ids, inputs.words, inputs.picks, results, first, logits.stride(0), WIDTH=logits.shape[1],
        REAL=sampleable, TILE=tile, num_warps=max(1, tile // 512), num_stages=1,
    )  # fmt: skip


@triton.jit
def _real(words: tl.tensor) -> tl.tensor:
    return tl.load(words).to(tl.float32, bitcast=True)


@triton.jit
def _best_below(
    row: tl.tensor, value: tl.tensor, token: tl.tensor, REAL: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The value and id that come next after these, by falling value and then by rising id."""
    best, where = tl.full([TILE], -_INF, tl.float32), tl.full([TILE], _NO_TOKEN, tl.int32)
    for tile in range(0, REAL, TILE):
        j = tile + tl.arange(0, TILE)
        values = tl.load(row + j, j < REAL, other=-_INF).to(tl.float32)
        better = ((values < value) | ((values == value) & (j > token))) & (values > best)
        best, where = tl.where(better, values, best), tl.where(better, j, where)
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, where, _NO_TOKEN), 0)


@triton.jit
def _edited(
    logits: tl.tensor, work: tl.tensor, words: tl.tensor, draw: tl.tensor, REAL: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    edits, count, mask = words + tl.load(draw + 3), tl.load(draw + 4), tl.load(draw + 5)
    masked = tl.where(mask == _NO_MASK, 0, REAL)
    for tile in range(0, REAL, TILE):
        j = tile + tl.arange(0, TILE)
        allowed = tl.load(words + mask + j // 32, j < masked, other=-1) >> (j % 32) & 1
        values = tl.load(logits + j, j < REAL, other=0.0).to(tl.float32)
        tl.store(work + j, tl.where(allowed != 0, values, -_INF), j < REAL)
    tl.debug_barrier()
    for tile in range(0, count, TILE):
        i = tile + tl.arange(0, TILE)
        edit, real = edits + 4 * i, i < count
        at = work + tl.load(edit, real, other=0)
        bias = tl.load(edit + 1, real, other=0).to(tl.float32, bitcast=True)
        repetition = tl.load(edit + 2, real, other=0x3F800000).to(tl.float32, bitcast=True)
        penalty = tl.load(edit + 3, real, other=0).to(tl.float32, bitcast=True)
        value = tl.load(at, real, other=0.0) + bias
        tl.store(at, tl.minimum(tl.where(value > 0, value / repetition, value * repetition) - penalty, 3e38), real)
    tl.debug_barrier()


@triton.jit
def _measure(
    work: tl.tensor, least: tl.tensor, count: tl.tensor, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weight, or the number, of the tokens whose weight has at least these bits."""
    sums = tl.zeros([TILE], tl.float32)
    for tile in range(0, count, TILE):
        j = tile + tl.arange(0, TILE)
        weights = tl.load(work + j, j < count, other=0.0)
        heavy = weights.to(tl.int32, bitcast=True) >= least
        sums += tl.where(heavy, weights if BY_WEIGHT else 1.0, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _keep_heaviest(
    work: tl.tensor, goal: tl.tensor, count: tl.tensor, BY_WEIGHT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Keeps the fewest that reach the goal. Weights are at most 1, and are ordered as their 30 bits are."""
    least = tl.zeros([], tl.int32)
    for bit in range(30):
        candidate = least | ((1 << 29) >> bit)
        least = tl.where(_measure(work, candidate, count, BY_WEIGHT, TILE) >= goal, candidate, least)
    above, tied = _measure(work, least + 1, count, BY_WEIGHT, TILE), tl.zeros([], tl.int32)
    tl.debug_barrier()
    for tile in range(0, count, TILE):
        j = tile + tl.arange(0, TILE)
        weights = tl.load(work + j, j < count, other=0.0)
        bits = weights.to(tl.int32, bitcast=True)
        ties = (bits == least).to(tl.int32)
        before = (tied + tl.cumsum(ties, 0) - ties).to(tl.float32)
        if BY_WEIGHT:
            before *= weights
        kept = (bits > least) | ((bits == least) & (above + before < goal))
        tl.store(work + j, tl.where(kept, weights, 0.0), j < count)
        tied += tl.sum(ties, 0)
    tl.debug_barrier()


@triton.jit
def _compact(work: tl.tensor, ids: tl.tensor, least: tl.tensor, REAL: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Moves the weights that have at least these bits to the front, in order, and notes their ids. Counts them."""
    count = tl.zeros([], tl.int32)
    for tile in range(0, REAL, TILE):
        j = tile + tl.arange(0, TILE)
        weights = tl.load(work + j, j < REAL, other=0.0)
        heavy = weights.to(tl.int32, bitcast=True) >= tl.maximum(least, 1)
        place = count + tl.cumsum(heavy.to(tl.int32), 0) - 1
        tl.debug_barrier()
        tl.store(work + place, weights, heavy)
        tl.store(ids + place, j, heavy)
        count += tl.sum(heavy.to(tl.int32), 0)
    tl.debug_barrier()
    return count


@triton.jit
def _drawn(
    work: tl.tensor, ids: tl.tensor, draw: tl.tensor, best: tl.tensor, likeliest: tl.tensor, REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first token with a weight that passes the noise, or the likeliest if rounding leaves none."""
    top_k, temperature, top_p, min_p = tl.load(draw + 6), _real(draw + 7), _real(draw + 8), _real(draw + 9)
    highs, sums = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    tl.debug_barrier()
    for tile in range(0, REAL, TILE):
        j = tile + tl.arange(0, TILE)
        weights = tl.minimum(tl.exp((tl.load(work + j, j < REAL, other=-_INF) - best) / temperature), 1.0)
        weights = tl.where(weights < min_p, 0.0, weights)
        tl.store(work + j, weights, j < REAL)
        highs, sums = tl.maximum(highs, weights), sums + weights
    tl.debug_barrier()
    total, count, filtered = tl.sum(sums, 0), tl.full([], REAL, tl.int32), (top_k > 0) | (top_p < 1)
    if top_k > 0:  # what the heaviest of k lanes reach, k tokens reach
        least = tl.zeros([], tl.int32)
        for bit in range(12):
            candidate = least | ((1 << 29) >> bit)
            reaching = tl.sum((highs.to(tl.int32, bitcast=True) >= candidate).to(tl.int32), 0)
            least = tl.where(reaching >= top_k, candidate, least)
    else:  # all lighter tokens together weigh less than top-p leaves out
        least = ((1 - top_p) * total * (0.5 / REAL)).to(tl.int32, bitcast=True)
    if filtered:
        count = _compact(work, ids, least, REAL, TILE)
    if top_k > 0:
        _keep_heaviest(work, top_k.to(tl.float32), count, False, TILE)
        total = _measure(work, 0, count, True, TILE)
    if top_p < 1:
        _keep_heaviest(work, top_p * total, count, True, TILE)
        total = _measure(work, 0, count, True, TILE)
    goal = tl.load((draw + 10).to(tl.pointer_type(tl.float64))).to(tl.float32) * total
    reached, token = tl.zeros([], tl.float32), tl.full([], _NO_TOKEN, tl.int32)
    for tile in range(0, count, TILE):
        j = tile + tl.arange(0, TILE)
        weights = tl.load(work + j, j < count, other=0.0)
        passes = (reached + tl.cumsum(weights, 0) > goal) & (weights > 0)
        token = tl.minimum(token, tl.min(tl.where(passes, j, _NO_TOKEN), 0))
        reached += tl.sum(weights, 0)
    if token == _NO_TOKEN:
        token = likeliest
    elif filtered:
        token = tl.load(ids + token)
    return token


@triton.jit
def _report(
    logits: tl.tensor, result: tl.tensor, token: tl.tensor, top: tl.tensor, highest: tl.tensor, WIDTH: tl.constexpr,
    REAL: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    own = tl.load(logits + token).to(tl.float32)
    weights, above = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.int32)
    for tile in range(0, WIDTH, TILE):
        j = tile + tl.arange(0, TILE)
        values = tl.load(logits + j, j < WIDTH, other=-_INF).to(tl.float32)
        weights += tl.exp(values - highest)
        above += ((values > own) & (j < REAL)).to(tl.int32)
    shift = highest + tl.log(tl.sum(weights, 0))
    tl.store(result + _LOGPROB, (own - shift).to(tl.int32, bitcast=True))
    tl.store(result + _RANK, tl.sum(above, 0) + 1)
    tl.store(result + _SHIFT, shift.to(tl.int32, bitcast=True))
    value, which = tl.full([], _INF, tl.float32), token
    for place in range(tl.where(top > _MOST_TOP, 0, top)):
        value, which = _best_below(logits, value, which, REAL, TILE)
        tl.store(result + _TOP_TOKENS + place, which)
        tl.store(result + _TOP_LOGPROBS + place, (value - shift).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["first"])
def _pick(
    all_logits: tl.tensor, all_work: tl.tensor, all_ids: tl.tensor, words: tl.tensor, draws: tl.tensor,
    results: tl.tensor, first: tl.tensor, logits_row: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, work = all_logits + row * logits_row, all_work + row * REAL
    draw, result = draws + (first + row) * _PICK_WORDS, results + (first + row) * _RESULT_WORDS
    highs = tl.full([TILE], -_INF, tl.float32)
    for tile in range(0, WIDTH, TILE):
        j = tile + tl.arange(0, TILE)
        values = tl.load(logits + j, j < WIDTH, other=0.0).to(tl.float32)
        highs = tl.maximum(highs, tl.where(j < WIDTH, tl.where(tl.abs(values) < _INF, values, _INF), -_INF))
    highest, token, top = tl.max(highs, 0), tl.load(draw + 1), tl.load(draw + 2)
    if highest == _INF:
        token = tl.full([], _NOT_FINITE, tl.int32)
    elif token == _SAMPLE:
        _edited(logits, work, words, draw, REAL, TILE)
        best, token = _best_below(work, _INF, token, REAL, TILE)
        if best == -_INF:
            token = tl.full([], _NOTHING_ALLOWED, tl.int32)
        elif _real(draw + 7) > 0:
            token = _drawn(work, all_ids + row * REAL, draw, best, token, REAL, TILE)
    tl.store(result, token)
    if (top >= 0) & (token >= 0):
        _report(logits, result, token, top, highest, WIDTH, REAL, TILE)
