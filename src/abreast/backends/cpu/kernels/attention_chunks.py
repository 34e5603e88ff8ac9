"""The softmax of attention, taken a chunk of keys at a time."""

import math
from typing import Any

from abreast.backends.cpu.abi import ALL_CHUNKS, KEY_CHUNK, LANES, QUERIES, UNIT
from abreast.backends.cpu.kernels.intrinsics import (
    atomic_add,
    atomic_store,
    first,
    floats,
    fma,
    inline,
    largest,
    load,
    maximum,
    record,
    splat,
    store,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import Pointer, exp
from abreast.core.step import PAGE

as_queries = record(QUERIES)
QUERIES_BYTES = QUERIES.itemsize
SCORE_ROW = 4 * (KEY_CHUNK + LANES)
CHUNK_PAGES = KEY_CHUNK // PAGE
_HIDDEN = -math.inf
_LOWEST = -3e38


@inline
def query_heads(op: Any, head: int) -> tuple[int, int]:
    """The first that reads a KV head, and how many of its group are on this rank."""
    query = max(0, head * op.group - op.skip)
    return query, min(op.width // op.head_dim, (head + 1) * op.group - op.skip) - query


@inline
def weigh(scores: Pointer, start: int, stop: int, span: int, state: Pointer) -> None:
    """Scores from start to stop become weights, and the rest of the span 0. ``state`` gets their highest and total."""
    highest = splat(_LOWEST)
    for j in range(0, span, LANES):
        values = load(scores, j)
        if j < start or j + LANES > stop:
            values = where(first(start - j), _HIDDEN, where(first(stop - j), values, _HIDDEN))
            store(scores, j, values)
        highest = maximum(values, highest)
    top = largest(highest)
    weights = splat(0.0)
    for j in range(0, span, LANES):
        values = exp(load(scores, j) - top)
        store(scores, j, values)
        weights = weights + values
    state[0], state[1] = top, total(weights)


@inline
def merge(whole: Pointer, part: Pointer, width: int) -> None:
    """Adds one chunk's result. A result is ``width`` weighted sums, the highest score, and the total of the weights."""
    if part[width + 1] == 0:  # the token sees none of the chunk
        return
    if whole[width + 1] == 0:
        for j in range(0, width + LANES, LANES):
            store(whole, j, load(part, j))
        return
    top = max(whole[width], part[width])
    old, new = exp(splat(whole[width] - top)), exp(splat(part[width] - top))
    for j in range(0, width, LANES):
        store(whole, j, fma(load(whole, j), old, load(part, j) * new))
    whole[width], whole[width + 1] = top, whole[width + 1] * largest(old) + part[width + 1] * largest(new)


@inline
def divide(place: Pointer, result: Pointer, count: int, width: int) -> None:
    """Writes the first ``count`` sums of a result, over the total of its weights."""
    for j in range(0, count - LANES + 1, LANES):
        store(place, j, load(result, j) / result[width + 1])
    for j in range(count - count % LANES, count):  # a vector's tail would lie in another thread's head
        place[j] = result[j] / result[width + 1]


@inline
def cap_scores(scores: Pointer, span: int, cap: float) -> None:
    for j in range(0, span, LANES):
        store(scores, j, (2.0 / (1.0 + exp(load(scores, j) * (-2.0 / cap))) - 1.0) * cap)


@inline
def finish(op: Any, frame: Any, unit: int, sums: int, begin: int, end: int) -> None:
    """Writes a unit's results, unless it is one chunk of a block whose other chunks are not yet done."""
    dim, head, index = op.head_dim, unit // frame.block_count, unit % frame.block_count
    width, block = (dim + UNIT - 1) // UNIT * UNIT, as_queries(frame.blocks + index * QUERIES_BYTES)
    (query, group), stride = query_heads(op, head), 4 * (width + LANES)
    rows = block.count * group
    if block.chunk != ALL_CHUNKS:
        arrivals = op.arrivals + head * op.arrivals_row + 8 * (index - block.chunk)
        if atomic_add(arrivals, 1) < end - begin:
            return
        atomic_store(arrivals, 0)
        partials = op.partials + head * op.partials_row + block.partial * op.group * stride
        for row in range(begin * rows, end * rows):
            merge(floats(sums + row % rows * stride), floats(partials + row * stride), width)
    for row in range(rows):
        place = floats(op.out + (block.row + row // group) * op.out_row + 4 * dim * (query + row % group))
        result = floats(sums + row * stride)
        if op.sinks:
            result[width + 1] += largest(exp(splat(floats(op.sinks)[query + row % group] - result[width])))
        divide(place, result, dim, width)
