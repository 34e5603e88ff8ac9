"""Reduces a row of logits to a record. Nothing is sorted but the top logprobs that were asked for."""

import math
from typing import Any

from abreast.backends.cpu.abi import LANES, SAMPLER
from abreast.backends.cpu.kernels.intrinsics import (
    any_lane,
    floats,
    from_bitmap,
    from_bits,
    inline,
    ints,
    largest,
    load,
    longs,
    maximum,
    record,
    shorts,
    splat,
    store,
    to_bits,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import Pointer, exp, load_first, log
from abreast.backends.cpu.kernels.records import PICK_BYTES, as_frame, as_pick
from abreast.core.step import EDIT, NO_MASK, NOT_FINITE, NOTHING_ALLOWED, SAMPLE

as_sampler, as_edit, EDIT_BYTES = record(SAMPLER.dtype), record(EDIT), EDIT.itemsize
_BANNED = -math.inf
_HIGHEST = 3e38
_RUN = 16 * LANES
"""Long sums add runs of this length in float32, and the runs in float64."""


@inline
def _measure(weights: Pointer, n: int, floor: float, by_count: bool) -> float:
    """The number, or the total, of the weights above the floor."""
    result = 0.0
    for start in range(0, n, _RUN):
        sums = splat(0.0)
        for j in range(start, min(n, start + _RUN), LANES):
            values = load(weights, j)
            sums = sums + where(values > floor, splat(1.0) if by_count else values, 0.0)
        result += total(sums)
    return result


@inline
def _keep_heaviest(weights: Pointer, n: int, goal: float, by_count: bool) -> None:
    """Zeroes all but the fewest heaviest weights whose number or total reaches the goal. Ties go to the lowest id.

    Weights lie in [0, 1], where floats order as their bits do. So bisecting the bits finds the last weight kept.
    """
    low, high, above = 0, to_bits(1.0), 0.0
    while high - low > 1:
        middle = (low + high) // 2
        reached = _measure(weights, n, from_bits(middle), by_count)
        if reached >= goal:
            low = middle
        else:
            high, above = middle, reached
    edge, below = from_bits(high), from_bits(low)
    for start in range(0, n, LANES):
        values = load(weights, start)
        store(weights, start, where(values > below, values, 0.0))
        if any_lane(values > below):
            for j in range(start, start + LANES):
                if weights[j] == edge:
                    weights[j] = edge if above < goal else 0.0
                    above += 1.0 if by_count else edge


@inline
def _draw(weights: Pointer, n: int, noise: float) -> int:
    """The token in whose share of the total the noise falls, or the last that has a share."""
    left, run = noise * _measure(weights, n, 0.0, False), 0
    for start in range(0, n, _RUN):
        sums = splat(0.0)
        for j in range(start, min(n, start + _RUN), LANES):
            sums = sums + load(weights, j)
        if total(sums) > 0:
            run = start
            if left < total(sums):
                break
            left -= total(sums)
    token = run
    for j in range(run, min(n, run + _RUN)):
        if weights[j] > 0:
            token = j
            left -= weights[j]
            if left < 0:
                break
    return token


@inline
def _sample(logits: Pointer, n: int, pick: Any, frame: Any, work: Pointer) -> int:
    mask = shorts(frame.masks + pick.mask * frame.mask_row)
    for j in range(0, n, LANES):
        values = load_first(logits, j, n - j, _BANNED)
        store(work, j, values if pick.mask == NO_MASK else where(from_bitmap(mask[j // LANES]), values, _BANNED))
    for index in range(pick.first_edit, pick.first_edit + pick.edits):
        edit = as_edit(frame.edits + index * EDIT_BYTES)
        value = work[edit.token] + edit.bias
        work[edit.token] = min(
            (value / edit.repetition if value > 0 else value * edit.repetition) - edit.penalty, _HIGHEST
        )
    highest = splat(_BANNED)
    for j in range(0, n, LANES):
        highest = maximum(load(work, j), highest)
    best = largest(highest)
    if best == _BANNED:
        return NOTHING_ALLOWED
    if pick.temperature == 0:
        token = 0
        while not any_lane(load(work, token) >= best):
            token += LANES
        while work[token] != best:
            token += 1
        return token

    for j in range(0, n, LANES):
        weights = exp((load(work, j) - best) / pick.temperature)
        store(work, j, where(weights < pick.min_p, 0.0, weights))
    if pick.top_k > 0:
        _keep_heaviest(work, n, float(pick.top_k), True)
    if pick.top_p < 1:
        _keep_heaviest(work, n, pick.top_p * _measure(work, n, 0.0, False), False)
    return _draw(work, n, pick.noise)


@inline
def _sift_down(heap: Pointer, size: int, token: int, logits: Pointer) -> None:
    """Puts a token at the root of a heap whose root is its least likely, and moves it down to its place."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _worse(heap[child + 1], heap[child], logits):
            child += 1
        if not _worse(heap[child], token, logits):
            break
        heap[at], at = heap[child], child
    heap[at] = token


@inline
def _worse(token: int, other: int, logits: Pointer) -> bool:
    """-1 stands for an empty place."""
    if token < 0 or other < 0:
        return token < other
    worse: bool = logits[token] < logits[other] or (logits[token] == logits[other] and token > other)
    return worse


@inline
def _top(logits: Pointer, n: int, heap: Pointer, size: int) -> None:
    """The likeliest tokens, best first."""
    for index in range(size):
        heap[index] = -1
    for start in range(0, n, LANES):
        if heap[0] < 0 or any_lane(load(logits, start) > logits[heap[0]]):
            for token in range(start, min(n, start + LANES)):
                if _worse(heap[0], token, logits):
                    _sift_down(heap, size, token, logits)
    for last in range(size - 1, 0, -1):
        token, heap[last] = heap[last], heap[0]
        _sift_down(heap, last, token, logits)


@inline
def _report(logits: Pointer, width: int, n: int, best: float, top: int, record: int) -> None:
    """Logprobs are the model's own, over all its outputs, before any edit or filter."""
    token = ints(record)[0]
    mass, likelier = 0.0, splat(0.0)
    for start in range(0, width, _RUN):
        sums = splat(0.0)
        for j in range(start, min(width, start + _RUN), LANES):
            sums = sums + exp(load_first(logits, j, width - j, _BANNED) - best)
            likelier = likelier + where(load_first(logits, j, n - j, _BANNED) > logits[token], 1.0, 0.0)
        mass += total(sums)
    shift = best + log(mass)
    floats(record)[1], ints(record)[2] = logits[token] - shift, int(total(likelier)) + 1
    if top > 0:
        heap = ints(record + 12)
        _top(logits, n, heap, top)
        for index in range(top):
            floats(record + 12)[top + index] = logits[heap[index]] - shift


def pick(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_sampler(op_at), as_frame(frame_at)
    for row in range(lo, hi):
        logits, this = floats(op.x + row * op.x_row), as_pick(frame.picks + row * PICK_BYTES)
        record = frame.words + 4 * longs(frame.starts)[row]
        highest, zeros = splat(_BANNED), splat(0.0)
        for j in range(0, op.width, LANES):
            values = load_first(logits, j, op.width - j, logits[0])
            highest, zeros = maximum(values, highest), zeros + values * 0.0
        if total(zeros) != 0:
            token = NOT_FINITE
        elif this.target == SAMPLE:
            token = _sample(logits, op.sampleable, this, frame, floats(frame.scratch + thread * frame.scratch_row))
        else:
            token = this.target
        ints(record)[0] = token
        if token >= 0 and this.top >= 0:
            _report(logits, op.width, op.sampleable, largest(highest), this.top, record)
