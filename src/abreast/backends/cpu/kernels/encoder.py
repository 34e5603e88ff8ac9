"""Kernels whose units are parts of a whole sequence. All is in float32, and nothing is kept between steps."""

from typing import Any

from numpy import float32

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.kernels.attention_chunks import divide, weigh
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    fma,
    inline,
    ints,
    load,
    maximum,
    prefetch,
    record,
    splat,
    sqrt,
    store,
)
from abreast.backends.cpu.kernels.maths import store_first
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.kernels.tile import CACHED_ROWS, INPUT_BYTES, cached_product
from abreast.backends.cpu.registry.encoder import ATTEND_WHOLE, POOL
from abreast.program.ops.encoder import POOL_MODES

as_attend, as_pool = record(ATTEND_WHOLE.dtype), record(POOL.dtype)
_CLS, _MAX, _MEAN, _ROOT, _WEIGHTED, _LAST = range(len(POOL_MODES))
_INPUT = INPUT_BYTES["f32"]


@inline
def _pack(op: Any, first: int, count: int, head: int, keys: int, values: int) -> None:
    """Keys become panels of head_dim inputs by LANES tokens, and values panels of all tokens by LANES columns."""
    dim, scale = op.head_dim, float32(op.scale)
    # Lanes past the last token are ignored, but what they held could be subnormal, which is slow.
    for j in range(count // LANES * LANES * dim, (count + UNIT - 1) // UNIT * UNIT * dim, LANES):
        store(floats(keys), j, splat(0.0))
    for token in range(count):
        k = floats(op.k + (first + token) * op.k_row + 4 * dim * head)
        v = floats(op.v + (first + token) * op.v_row + 4 * dim * head)
        lane = floats(keys + token // LANES * dim * _INPUT + 4 * (token % LANES))
        for j in range(dim):
            lane[j * LANES] = k[j] * scale
        for j in range(0, (dim + UNIT - 1) // UNIT * UNIT, LANES):
            store(floats(values), j * count + token * LANES, load(v, min(j, dim - 1)))


@inline
def _ask_for_next_head(op: Any, row: int, head: int) -> None:
    """A head's few lines in each row are no stream that the CPU could foresee."""
    for column in range(4 * op.head_dim * (head + 1), 4 * op.head_dim * (head + 2), _INPUT):
        prefetch(op.q + row * op.q_row + column)
        prefetch(op.k + row * op.k_row + column)
        prefetch(op.v + row * op.v_row + column)
        prefetch(op.out + row * op.out_row + column)


def attend(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A token's sums run over all the keys in order, so they depend on its own sequence alone."""
    op, frame = as_attend(op_at), as_frame(frame_at)
    dim, starts, keys = op.head_dim, ints(frame.first_rows), frame.scratch + thread * frame.scratch_row
    width, packed = (dim + UNIT - 1) // UNIT * UNIT, -1
    for unit in range(lo, hi):
        sequence, head, share = unit // op.parts, unit % op.parts // op.shares, unit % op.shares
        first, count = starts[sequence], starts[sequence + 1] - starts[sequence]
        padded = (count + UNIT - 1) // UNIT * UNIT
        values, score_row, sum_row = keys + 4 * padded * width, 4 * (padded + LANES), 4 * (width + LANES)
        scores = values + 4 * padded * width
        sums = scores + CACHED_ROWS * score_row
        if packed != unit // op.shares:
            packed = unit // op.shares
            _pack(op, first, count, head, keys, values)
        stop = first + count * (share + 1) // op.shares
        for row in range(first + count * share // op.shares, stop, CACHED_ROWS):
            rows, queries = min(CACHED_ROWS, stop - row), op.q + row * op.q_row + 4 * dim * head
            for j in range(0, count, UNIT):
                cached_product(
                    rows, scores + 4 * j, score_row, queries, op.q_row, keys + 4 * j * dim, dim * _INPUT, dim
                )
            for r in range(rows):
                _ask_for_next_head(op, row + r, head)
                weigh(floats(scores + r * score_row), 0, count, count, floats(sums + r * sum_row + 4 * width))
            for j in range(0, dim, UNIT):
                panel = values + 4 * j * count
                cached_product(rows, sums + 4 * j, sum_row, scores, score_row, panel, count * _INPUT, count)
            for r in range(rows):
                divide(floats(op.out + (row + r) * op.out_row + 4 * dim * head), floats(sums + r * sum_row), dim, width)


def pool(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """From each sequence's last row back to its first."""
    op, frame = as_pool(op_at), as_frame(frame_at)
    starts, so_far = ints(frame.first_rows), floats(frame.scratch + thread * frame.scratch_row)
    for sequence in range(lo, hi):
        last = starts[sequence + 1] - 1
        for index in range(op.mode_count):
            mode, total = ints(op.modes)[index], 0.0
            averages = (mode == _MEAN) | (mode == _WEIGHTED)
            for row in range(last, starts[sequence] - 1, -1):
                x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row + 4 * index * op.width)
                weight = ints(frame.positions)[row] + 1.0 if mode == _WEIGHTED else 1.0
                total += weight
                gain = 1 / total if averages else 1 / sqrt(total) if mode == _ROOT else 1.0
                for j in range(0, op.width, LANES):
                    if row == last or mode == _CLS:
                        store(so_far, j, load(x, j) * weight)
                    elif mode == _MAX:
                        store(so_far, j, maximum(load(x, j), load(so_far, j)))
                    elif mode != _LAST:
                        store(so_far, j, fma(load(x, j), weight, load(so_far, j)))
                    store_first(out, j, op.width - j, load(so_far, j) * gain)
