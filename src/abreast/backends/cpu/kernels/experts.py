"""Mixtures of experts. A step's rows are sorted by expert, so that each expert's are a matrix for the usual kernels."""

import math
from typing import Any

from abreast.backends.cpu.abi import LANES, MATMUL
from abreast.backends.cpu.kernels.intrinsics import (
    any_lane,
    call_kernel,
    floats,
    fma,
    inline,
    ints,
    largest,
    load,
    longs,
    maximum,
    record,
    splat,
    store,
    where,
)
from abreast.backends.cpu.kernels.maths import FUNCTIONS, Pointer, exp, load_first
from abreast.backends.cpu.kernels.records import as_frame, as_matmul
from abreast.backends.cpu.registry.experts import EXPERTS, ROUTE, ROUTED_ROWS

as_route, as_rows, as_experts = record(ROUTE.dtype), record(ROUTED_ROWS.dtype), record(EXPERTS.dtype)
_MATMUL_BYTES, _sigmoid = MATMUL.size, FUNCTIONS["sigmoid"]
_LOWEST = -3e38
"""The least merit of an expert that may be chosen. One that is taken, or in a closed group, has minus infinity."""
_ROWS_A_READ = 3
"""Reading an expert's weights from memory takes about as long as multiplying so many rows by them."""


@inline
def _highest(values: Pointer, count: int) -> float:
    best = splat(-math.inf)
    for j in range(0, count, LANES):
        best = maximum(load_first(values, j, count - j, -math.inf), best)
    result: float = largest(best)
    return result


@inline
def _take_best(merits: Pointer, count: int) -> int:
    """The lowest id among those with the highest merit."""
    best, expert = _highest(merits, count), 0
    while not any_lane(load_first(merits, expert, count - expert, -math.inf) >= best):
        expert += LANES
    while merits[expert] < best:
        expert += 1
    merits[expert] = -math.inf
    return expert


@inline
def _close_groups(op: Any, merits: Pointer, sums: Pointer) -> None:
    """All but the best ones."""
    size = op.count // op.groups
    for group in range(op.groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        sums[group] = best + second if op.bias and size > 1 else best
    for group in range(op.groups):
        better = 0
        for other in range(op.groups):
            better += sums[other] > sums[group] or (sums[other] == sums[group] and other < group)
        for expert in range(group * size, (group + 1) * size if better >= op.kept_groups else 0):
            merits[expert] = -math.inf


@inline
def _choose(op: Any, scores: Pointer, chosen: Pointer, shares: Pointer, work: int) -> None:
    """One token's experts, in the order of their ids, and their shares."""
    count, top, apart = op.count, op.top, 4 * (op.count + LANES)
    weights, merits = floats(work), floats(work + apart)
    highest = _highest(scores, count)
    for j in range(0, count, LANES):
        store(weights, j, _sigmoid(load(scores, j)) if op.sigmoid else exp(load(scores, j) - highest))
    whole = 1.0 if op.sigmoid else 0.0
    for expert in range(0 if op.sigmoid or (op.normalise and not op.bias) else count):
        whole += weights[expert]
    for expert in range(count if op.bias else 0):
        merits[expert] = weights[expert] / whole + floats(op.bias)[expert]
    for j in range(0, count, LANES):  # a token whose scores are NaN must still get real experts
        merit = load(merits if op.bias else scores, j)
        store(merits, j, where(merit > _LOWEST, merit, _LOWEST))
    if op.groups > 1:
        _close_groups(op, merits, floats(work + 2 * apart))
    for found in range(top):
        expert, slot = _take_best(merits, count), found
        while slot and chosen[slot - 1] > expert:
            chosen[slot], slot = chosen[slot - 1], slot - 1
        chosen[slot] = expert
    of_chosen = 0.0
    for slot in range(top):
        of_chosen += weights[chosen[slot]]
    for slot in range(top):
        share = weights[chosen[slot]] / (of_chosen if op.normalise else whole) * op.factor
        shares[slot] = share * floats(op.scales)[chosen[slot]] if op.scales else share


def route(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """One thread does all rows. After ``starts`` come the number of the experts that have rows, and their ids."""
    op, frame = as_route(op_at), as_frame(frame_at)
    count, top, work = op.count, op.top, frame.scratch + thread * frame.scratch_row
    starts, places, busy, reached = ints(op.starts), ints(op.places), ints(op.starts + 4 * (count + 1)), ints(work)
    for row in range(frame.rows):
        scores, first = floats(op.scores + row * op.scores_row), 4 * row * top
        _choose(op, scores, ints(op.places + first), floats(op.shares + first), work)
    for expert in range(count):
        reached[expert] = 0
    for slot in range(frame.rows * top):
        reached[places[slot]] += 1
    row = found = 0
    for expert in range(count):
        if reached[expert]:
            found += 1
            busy[found] = expert
        starts[expert], reached[expert], row = row, row, row + reached[expert]
    starts[count], busy[0] = row, found
    for slot in range(frame.rows * top):
        expert = places[slot]
        places[slot] = reached[expert]
        ints(op.owners)[reached[expert]], ints(op.sources)[reached[expert]] = expert, slot // top
        reached[expert] += 1


def dispatch(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_rows(op_at)
    for row in range(lo, hi):
        x, out = floats(op.x + ints(op.sources)[row] * op.x_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))


@inline
def _multiply(op: Any, copy: int, expert: int, weight: int, lo: int, hi: int, thread: int) -> None:
    """Calls a linear layer's kernel on ``copy``, which holds a record and a frame for it."""
    own, first = as_matmul(copy), ints(op.starts)[expert]
    own.x, own.out, own.weight = op.x + first * op.x_row, op.out + first * op.out_row, weight
    own.bias = op.bias + expert * op.bias_stride if op.bias else 0
    as_frame(copy + _MATMUL_BYTES).rows = ints(op.starts)[expert + 1] - first
    call_kernel(op.kernel, copy, copy + _MATMUL_BYTES, lo, hi, thread)


def linear(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """The units of all busy experts lie end to end, each as long as it costs, and ``lo`` to ``hi`` is a share of that.

    So a task reads long runs of weights, and an expert's rows stay in the cache while its units pass.
    """
    op, frame = as_experts(op_at), as_frame(frame_at)
    copy, starts, units = frame.scratch + thread * frame.scratch_row, ints(op.starts), op.units
    for word in range(_MATMUL_BYTES // 8):
        longs(copy)[word] = longs(op_at)[word]
    if op.only >= 0:
        _multiply(op, copy, op.only, op.weight, lo, hi, thread)
        return
    busy = ints(op.starts + 4 * (op.count + 1))
    whole = starts[op.count] + _ROWS_A_READ * busy[0]
    begin, end = whole * units * lo // op.parts, whole * units * hi // op.parts
    for index in range(1, busy[0] + 1):
        expert = busy[index]
        cost = starts[expert + 1] - starts[expert] + _ROWS_A_READ
        if begin < units * cost:
            first, last = (max(begin, 0) + cost - 1) // cost, min(units, (end + cost - 1) // cost)
            if first < last:
                _multiply(op, copy, expert, op.weight + expert * op.stride, first, last, thread)
        begin, end = begin - units * cost, end - units * cost
        if end <= 0:
            return


def mix(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_rows(op_at)
    places, shares = ints(op.places), floats(op.shares)
    for row in range(lo, hi):
        for j in range(0, op.width, LANES):
            total = splat(0.0)
            for slot in range(row * op.top, (row + 1) * op.top):
                total = fma(load(floats(op.x + places[slot] * op.x_row), j), shares[slot], total)
            store(floats(op.out + row * op.out_row), j, total)
