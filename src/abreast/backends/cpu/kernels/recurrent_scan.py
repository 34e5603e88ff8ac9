"""The gated delta rule and Mamba2's scan, token by token, so that no bit depends on where a step begins.

A head's state lies in panels of key_dim rows by LANES columns: 8 KiB for keys of 128, which stay in the first cache
for a chunk of tokens. Each lane owns one column, and sums down the even and the odd rows apart, which keeps two
multiply-add units busy. A token takes one pass: it decays and updates each row, and at once multiplies it by its
query and, for the delta rule, by the next token's key. That is 4 multiply-adds for a load and a store.
"""

from typing import Any

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    fma,
    inline,
    ints,
    load,
    prefetch,
    record,
    splat,
    sqrt,
    store,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import FUNCTIONS, Kernel, Pointer, Vector, exp, load_first
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.registry.recurrent import SCAN, SCAN_CHUNK
from abreast.core.step import NULL_STATE

as_scan = record(SCAN.dtype)
_sigmoid, _softplus = FUNCTIONS["sigmoid"], FUNCTIONS["softplus"]
_ROW = 4 * LANES
_FLOOR = 2.0**-70
"""Added with each decay, where it costs nothing. An idle entry then never sinks among the slow subnormal numbers."""
_DECAYS, _WRITES, _KEY_SCALES, _QUERY_SCALES, _TAIL = (index * SCAN_CHUNK for index in range(5))
"""In a thread's scratch: four numbers for each token of a chunk, and one vector."""


@inline
def _inverse_length(x: Pointer, count: int, eps: float) -> float:
    squares = splat(0.0)
    for j in range(0, count - LANES + 1, LANES):
        squares = fma(load(x, j), load(x, j), squares)
    if count % LANES:
        rest = load_first(x, count - count % LANES, count % LANES, 0.0)
        squares = fma(rest, rest, squares)
    result: float = 1.0 / sqrt(total(squares) + eps)
    return result


@inline
def _gates(op: Any, delta: bool, head: int, queries: int, keys: int, first: int, count: int, gates: Pointer) -> None:
    """Keys and queries are never scaled themselves. Their scales go into the row that is written, and the result."""
    for t in range(count):
        gates[_DECAYS + t] = floats(op.steps + (first + t) * op.steps_row)[head]
        if delta:
            gates[_WRITES + t] = floats(op.strengths + (first + t) * op.strengths_row)[head]
            gates[_KEY_SCALES + t] = _inverse_length(floats(keys + (first + t) * op.keys_row), op.key_dim, op.eps)
            length = _inverse_length(floats(queries + (first + t) * op.queries_row), op.key_dim, op.eps)
            gates[_QUERY_SCALES + t] = length / sqrt(op.key_dim)
    rate = 0.0 - exp(splat(floats(op.log_rate)[head]))
    for t in range(0, count, LANES):
        step = _softplus(load_first(gates, _DECAYS + t, count - t, 0.0) + floats(op.step_bias)[head])
        if delta:
            strength = _sigmoid(load_first(gates, _WRITES + t, count - t, 0.0))
            store(gates, _WRITES + t, strength * load_first(gates, _KEY_SCALES + t, count - t, 0.0))
        else:
            step = where(step < op.least_step, op.least_step, where(step > op.most_step, op.most_step, step))
            store(gates, _WRITES + t, step)
        store(gates, _DECAYS + t, exp(rate * step))


@inline
def _recall(panel: Pointer, key: Pointer, rows: int, ahead: int) -> Vector:
    """What the panel holds for a key, summed in the order of ``_update``. It asks for half a panel at ``ahead``."""
    even = odd = splat(0.0)
    for pair in range(rows >> 1):
        i = 2 * pair
        prefetch(ahead + pair * _ROW)
        even = fma(load(panel, i * LANES), key[i], even)
        odd = fma(load(panel, (i + 1) * LANES), key[i + 1], odd)
    if rows & 1:
        even = fma(load(panel, (rows - 1) * LANES), key[rows - 1], even)
    return even + odd


@inline
def _new_row(before: int, after: int, i: int, decay: Vector, key: Pointer, written: Vector) -> Vector:
    row = fma(written, key[i], fma(load(floats(before), i * LANES), decay, _FLOOR))
    store(floats(after), i * LANES, row)
    return row


@inline
def _update(
    before: int, after: int, rows: int, decay: Vector, key: Pointer, written: Vector, query: Pointer, later: Pointer,
    recalls: bool, ahead: int, fetched: int,
) -> tuple[Vector, Vector]:  # fmt: skip
    """Returns what the new panel holds for the query and, if it ``recalls``, for the ``later`` key.

    For each two rows, it asks meanwhile for ``fetched`` rows at ``ahead``. That and the flag are constants.
    """
    even = odd = later_even = later_odd = splat(0.0)
    for pair in range(rows >> 1):
        i = 2 * pair
        if fetched > 0:
            prefetch(ahead + fetched * pair * _ROW)
        if fetched > 1:
            prefetch(ahead + (fetched * pair + 1) * _ROW)
        row = _new_row(before, after, i, decay, key, written)
        even = fma(row, query[i], even)
        if recalls:
            later_even = fma(row, later[i], later_even)
        row = _new_row(before, after, i + 1, decay, key, written)
        odd = fma(row, query[i + 1], odd)
        if recalls:
            later_odd = fma(row, later[i + 1], later_odd)
    if rows & 1:
        row = _new_row(before, after, rows - 1, decay, key, written)
        even, later_even = fma(row, query[rows - 1], even), fma(row, later[rows - 1], later_even)
    return even + odd, later_even + later_odd


def scan(rule: str) -> Kernel:
    delta, fetched = (True, 1) if rule == "delta" else (False, 2)

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """A unit is some panels of one head of one sequence. Units run through the sequences first.

        Between two tokens, the state is in the slot that the first names, or else in the sequence's last slot.
        """
        op, frame = as_scan(op_at), as_frame(frame_at)
        rows, dim, cuts, slots = op.key_dim, op.value_dim, op.parts // op.heads, ints(frame.state_out)
        panels, gates = (dim + LANES - 1) // LANES, floats(frame.scratch + thread * frame.scratch_row)
        for unit in range(lo, hi):
            sequence, head, cut = (
                unit % frame.sequences,
                unit // frame.sequences // cuts,
                unit // frame.sequences % cuts,
            )
            left, right, state = (
                panels * cut // cuts,
                panels * (cut + 1) // cuts,
                op.state + head * panels * rows * _ROW,
            )
            shared = 4 * rows * ((head + op.skip) // op.group)
            queries, keys = op.queries + shared, op.keys + shared
            start, stop = ints(frame.first_rows)[sequence], ints(frame.first_rows)[sequence + 1]
            slot, last = ints(frame.state_in)[sequence], slots[stop - 1]
            wraps = sequence + 1 == frame.sequences
            next_unit = state + (right if wraps else left) * rows * _ROW
            next_unit += ints(frame.state_in)[0 if wraps else sequence + 1] * op.state_row
            if slot == NULL_STATE:
                slot = last
                for i in range(left * rows, right * rows):
                    store(floats(state + slot * op.state_row), i * LANES, 0.0)
            for first in range(start, stop, SCAN_CHUNK):
                count = min(SCAN_CHUNK, stop - first)
                _gates(op, delta, head, queries, keys, first, count, gates)
                for panel in range(left, right):
                    own, column, width = state + panel * rows * _ROW, head * dim + panel * LANES, dim - panel * LANES
                    before, held = own + slot * op.state_row, splat(0.0)
                    ahead = before + rows * _ROW if panel + 1 < right else next_unit
                    if delta:
                        held = _recall(floats(before), floats(keys + first * op.keys_row), rows, ahead)
                        ahead += rows // 2 * _ROW
                    for t in range(count):
                        row, decay = first + t, splat(gates[_DECAYS + t])
                        after = own + (last if slots[row] == NULL_STATE else slots[row]) * op.state_row
                        key, query = floats(keys + row * op.keys_row), floats(queries + row * op.queries_row)
                        value = written = load_first(floats(op.values + row * op.values_row), column, width, 0.0)
                        if delta:
                            written = fma(held * (0.0 - splat(gates[_KEY_SCALES + t])), decay, value)
                        written = written * gates[_WRITES + t]
                        if t + 1 < count:
                            later = floats(keys + (row + 1) * op.keys_row)
                            out, held = _update(before, after, rows, decay, key, written, query, later, delta, 0, 0)
                        else:
                            out, _ = _update(
                                before, after, rows, decay, key, written, query, key, False, ahead, fetched
                            )
                        before = after
                        out = out * gates[_QUERY_SCALES + t] if delta else fma(value, floats(op.direct)[head], out)
                        place = floats(op.out + row * op.out_row)
                        if width >= LANES:
                            store(place, column, out)
                        else:  # a vector's tail would lie in another thread's head
                            store(gates, _TAIL, out)
                            for j in range(width):
                                place[column + j] = gates[_TAIL + j]
                slot = last if slots[first + count - 1] == NULL_STATE else slots[first + count - 1]

    return kernel
