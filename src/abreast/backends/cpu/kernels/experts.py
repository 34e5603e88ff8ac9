"""Mixtures of experts. A step's rows are sorted by expert, so that each expert's are a matrix for the usual kernels."""

import math
from typing import Any

from abreast.backends.cpu.abi import LANES, MATMUL
from abreast.backends.cpu.kernels.intrinsics import (
    call_kernel,
    floats,
    fma,
    inline,
    ints,
    load,
    longs,
    record,
    splat,
    store,
)
from abreast.backends.cpu.kernels.maths import FUNCTIONS, Pointer, exp
from abreast.backends.cpu.kernels.records import as_frame, as_matmul
from abreast.backends.cpu.registry.experts import EXPERTS, ROUTE, ROUTED_ROWS

as_route, as_rows, as_experts = record(ROUTE.dtype), record(ROUTED_ROWS.dtype), record(EXPERTS.dtype)
_MATMUL_BYTES, _sigmoid = MATMUL.size, FUNCTIONS["sigmoid"]


@inline
def _close_groups(op: Any, merits: Pointer, taken: Pointer, sums: Pointer) -> None:
    """Marks with -1 the experts of all but the best groups."""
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
        for expert in range(group * size, (group + 1) * size):
            taken[expert] = -1 if better >= op.kept_groups else 0


def route(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """One thread does all rows."""
    op, frame = as_route(op_at), as_frame(frame_at)
    count, top = op.count, op.top
    starts, places, shares = ints(op.starts), ints(op.places), floats(op.shares)
    work, apart = frame.scratch + thread * frame.scratch_row, 4 * (count + LANES)
    weights, taken, biased = floats(work), ints(work + apart), floats(work + 2 * apart)
    for expert in range(count + 1):
        starts[expert] = 0
    for row in range(frame.rows):
        scores, highest, whole = floats(op.scores + row * op.scores_row), 0, 0.0
        for expert in range(count):
            taken[expert], highest = 0, expert if scores[expert] > scores[highest] else highest
        for j in range(0, count, LANES):
            store(weights, j, _sigmoid(load(scores, j)) if op.sigmoid else exp(load(scores, j) - scores[highest]))
        for expert in range(count):
            whole = 1.0 if op.sigmoid else whole + weights[expert]
        for expert in range(count if op.bias else 0):
            biased[expert] = weights[expert] / whole + floats(op.bias)[expert]
        merits = biased if op.bias else scores
        if op.groups > 1:
            _close_groups(op, merits, taken, floats(work + 3 * apart))
        for _ in range(top):
            best = -1
            for expert in range(count):
                if not taken[expert] and (best < 0 or merits[expert] > merits[best]):
                    best = expert
            taken[best] = 1
        chosen, slot = 0.0, row * top
        for expert in range(count):
            chosen += weights[expert] if taken[expert] > 0 else 0.0
        for expert in range(count):
            if taken[expert] > 0:
                places[slot], shares[slot] = expert, weights[expert] / (chosen if op.normalise else whole)
                starts[expert + 1] += 1
                slot += 1
    for expert in range(count):
        taken[expert] = starts[expert]
        starts[expert + 1] += starts[expert]
    for slot in range(frame.rows * top):
        expert = places[slot]
        places[slot] = taken[expert]
        ints(op.owners)[taken[expert]], ints(op.sources)[taken[expert]] = expert, slot // top
        taken[expert] += 1


def dispatch(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_rows(op_at)
    for row in range(lo, hi):
        x, out = floats(op.x + ints(op.sources)[row] * op.x_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))


def linear(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """Calls a linear layer's kernel for each expert that has rows, on a copy of the record."""
    op, frame = as_experts(op_at), as_frame(frame_at)
    copy, starts = frame.scratch + thread * frame.scratch_row, ints(op.starts)
    for word in range(_MATMUL_BYTES // 8):
        longs(copy)[word] = longs(op_at)[word]
    own, own_frame = as_matmul(copy), as_frame(copy + _MATMUL_BYTES)
    for expert in range(op.first, op.first + op.count):
        own_frame.rows = starts[expert + 1] - starts[expert]
        if own_frame.rows:
            own.x, own.out = op.x + starts[expert] * op.x_row, op.out + starts[expert] * op.out_row
            own.weight = op.weight + (expert - op.first) * op.stride
            call_kernel(op.kernel, copy, copy + _MATMUL_BYTES, lo, hi, thread)


def mix(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_rows(op_at)
    places, shares = ints(op.places), floats(op.shares)
    for row in range(lo, hi):
        for j in range(0, op.width, LANES):
            total = splat(0.0)
            for slot in range(row * op.top, (row + 1) * op.top):
                total = fma(load(floats(op.x + places[slot] * op.x_row), j), shares[slot], total)
            store(floats(op.out + row * op.out_row), j, total)
