"""Paged attention. Keys and values are always read back from the f16 cache, whichever step wrote them.

A head's part of a page is a panel of keys (head_dim inputs by PAGE slots), then panels of values (PAGE slots by LANES
columns each). Both products are then the tile of the linear layers, and all query heads of a KV head share each load.
"""

import math

from abreast.backends.cpu.abi import KEY_CHUNK, LANES, UNIT
from abreast.backends.cpu.kernels.intrinsics import (
    first,
    floats,
    inline,
    ints,
    largest,
    load,
    maximum,
    splat,
    store,
    store_halves,
    store_halves_strided,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import Pointer, exp, load_first
from abreast.backends.cpu.kernels.records import QUERIES_BYTES, as_frame, as_op, as_queries
from abreast.backends.cpu.kernels.tile import TILE_ROWS, paged_product, product
from abreast.core.step import PAGE

_score = product("f16")
_SCORE_ROW = 4 * (KEY_CHUNK + LANES)
_HIDDEN = -math.inf
_LOWEST = -3e38


def write(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, slots = as_op(op_at), ints(as_frame(frame_at).slots)
    dim = op.head_dim
    for row in range(lo, hi):
        page, slot = op.cache + slots[row] // PAGE * op.page_bytes, slots[row] % PAGE
        k, v = floats(op.x + row * op.x_row), floats(op.y + row * op.y_row)
        for head in range(op.width // dim):
            keys = page + head * op.head_bytes
            values = keys + 2 * PAGE * dim
            for j in range(0, dim, LANES):
                store_halves_strided(
                    keys + 2 * (j * PAGE + slot), 2 * PAGE, load(k, head * dim + j), min(LANES, dim - j)
                )
                store_halves(values + 2 * (j * PAGE + slot * LANES), load_first(v, head * dim + j, dim - j, 0.0))


@inline
def _weigh(scores: Pointer, start: int, stop: int, span: int, state: Pointer, sums: Pointer, dim: int) -> None:
    """One chunk of a running softmax: scores from start to stop become weights, and the rest of the span 0.

    ``state`` is the highest score so far and the total of the weights, against which ``sums`` is rescaled.
    """
    highest = splat(state[0])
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
    if top > state[0]:
        fade = exp(splat(state[0] - top))
        for j in range(0, dim, LANES):
            store(sums, j, load(sums, j) * fade)
        state[0], state[1] = top, state[1] * largest(fade)
    state[1] += total(weights)


def attend(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A unit is one KV head for one block of a sequence's tokens. Its rows are those tokens times the head's group."""
    op, frame = as_op(op_at), as_frame(frame_at)
    dim = op.head_dim
    stride = 4 * ((dim + UNIT - 1) // UNIT * UNIT + LANES)
    for unit in range(lo, hi):
        head = unit // frame.block_count
        query = max(0, head * op.group - op.first)
        group = min(op.width // dim, (head + 1) * op.group - op.first) - query  # the part of it that is on this rank
        block = as_queries(frame.blocks + unit % frame.block_count * QUERIES_BYTES)
        rows, position = block.count * group, ints(frame.positions)[block.row]
        table = frame.tables + block.sequence * frame.table_row
        keys = op.cache + head * op.head_bytes
        scores = frame.scratch + thread * frame.scratch_row
        queries = scores + TILE_ROWS * _SCORE_ROW
        sums = queries + rows * stride
        states = sums + rows * stride

        for row in range(rows):
            q = floats(op.x + (block.row + row // group) * op.x_row + 4 * dim * (query + row % group))
            for j in range(0, stride // 4 - LANES, LANES):
                store(floats(queries + row * stride), j, load(q, min(j, dim)) * op.scale)
                store(floats(sums + row * stride), j, 0.0)
            floats(states)[2 * row], floats(states)[2 * row + 1] = _LOWEST, 0.0

        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        for chunk in range(
            max(0, position + 1 - op.window) // KEY_CHUNK * KEY_CHUNK, position + block.count, KEY_CHUNK
        ):
            pages = table + 4 * (chunk // PAGE)
            row = 0
            for left in range(tiles, 0, -1):
                count = (rows - row + left - 1) // left
                span = min(KEY_CHUNK, position + (row + count - 1) // group + 1 - chunk)
                if span > 0:
                    last = (span - 1) // PAGE
                    for page in range(0, last + 1, 2):
                        this, second = ints(pages)[page], ints(pages)[min(page + 1, last)]
                        third, fourth = ints(pages)[min(page + 2, last)], ints(pages)[min(page + 3, last)]
                        _score(
                            count, scores + 4 * PAGE * page, _SCORE_ROW, 0, queries + row * stride, stride,
                            keys + this * op.page_bytes, (second - this) * op.page_bytes, dim,
                            keys + third * op.page_bytes, (fourth - third) * op.page_bytes, 64,
                        )  # fmt: skip
                    for r in range(row, row + count):
                        stop = position + r // group + 1 - chunk
                        weights, state = floats(scores + (r - row) * _SCORE_ROW), floats(states + 8 * r)
                        if op.cap > 0:
                            for j in range(0, span, LANES):
                                store(
                                    weights, j, (2.0 / (1.0 + exp(load(weights, j) * (-2.0 / op.cap))) - 1.0) * op.cap
                                )
                        _weigh(weights, max(0, stop - op.window), stop, span, state, floats(sums + r * stride), dim)
                    for j in range(0, dim, UNIT):
                        values = keys + 2 * PAGE * (dim + j)
                        out = sums + row * stride + 4 * j
                        paged_product(count, out, stride, scores, _SCORE_ROW, values, pages, op.page_bytes, span)
                row += count

        for row in range(rows):
            out = floats(op.out + (block.row + row // group) * op.out_row + 4 * dim * (query + row % group))
            result, weight = floats(sums + row * stride), floats(states)[2 * row + 1]
            for j in range(dim):  # not by vectors, whose tail would lie in another thread's head
                out[j] = result[j] / weight
