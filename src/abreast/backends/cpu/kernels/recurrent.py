"""Recurrent ops whose columns are independent. A unit is some columns of one sequence, and takes its tokens in order.

Units run through the sequences first, so that the parts of one long sequence fall to different threads.
"""

from typing import Any

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import floats, fma, inline, ints, load, longs, record, splat, store, where
from abreast.backends.cpu.kernels.maths import FUNCTIONS, Kernel, exp
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.registry.recurrent import CONV, CONV_BLOCK, WKV
from abreast.core.step import NULL_STATE

as_conv, as_wkv = record(CONV.dtype), record(WKV.dtype)
_NO_EXPONENT = -1e30


@inline
def _columns(op: Any, part: int) -> tuple[int, int]:
    vectors = op.padded // LANES
    return vectors * part // op.parts * LANES, vectors * (part + 1) // op.parts * LANES


@inline
def _input_row(op: Any, row: int, start: int, column: int, before: int, before_row: int) -> Any:
    """The rows before the sequence's ``start`` are those of its state."""
    if row < start:
        return floats(before + (row - start + op.kept) * before_row)
    return floats(op.x + row * op.x_row + 4 * column)


def conv(name: str) -> Kernel:
    function = FUNCTIONS.get(name, inline(lambda x: x))

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_conv(op_at), as_frame(frame_at)
        kept, taps, zeros = op.kept, longs(op.taps), frame.scratch + thread * frame.scratch_row
        for j in range(0, CONV_BLOCK, LANES):
            store(floats(zeros), j, 0.0)
        for unit in range(lo, hi):
            sequence, (left, right) = unit % frame.sequences, _columns(op, unit // frame.sequences)
            start, stop = ints(frame.first_rows)[sequence], ints(frame.first_rows)[sequence + 1]
            slot_in = ints(frame.state_in)[sequence]
            for column in range(left, right, CONV_BLOCK):
                count, bias = min(CONV_BLOCK, right - column), op.bias + 4 * column if op.bias else zeros
                before = zeros if slot_in == NULL_STATE else op.state + slot_in * op.state_row + 4 * column
                before_row = 0 if slot_in == NULL_STATE else 4 * op.padded
                for row in range(start, stop):
                    out, sums = floats(op.out + row * op.out_row + 4 * column), floats(bias)
                    if op.taps:
                        for tap in range(kept):
                            x = _input_row(op, row - kept + tap, start, column, before, before_row)
                            weights = floats(taps[tap] + 4 * column)
                            for j in range(0, count, LANES):
                                store(out, j, fma(load(x, j), load(weights, j), load(sums, j)))
                            sums = out
                        x, weights = floats(op.x + row * op.x_row + 4 * column), floats(taps[kept] + 4 * column)
                        for j in range(0, count, LANES):
                            store(out, j, function(fma(load(x, j), load(weights, j), load(sums, j))))
                    else:
                        x = _input_row(op, row - 1, start, column, before, before_row)
                        for j in range(0, count, LANES):
                            store(out, j, load(x, j))
                    # Oldest first, so that a state which is updated in place is read before it is overwritten.
                    slot = ints(frame.state_out)[row]
                    for age in range(0 if slot == NULL_STATE else kept):
                        x = _input_row(op, row + 1 - kept + age, start, column, before, before_row)
                        after = floats(op.state + slot * op.state_row + 4 * (age * op.padded + column))
                        for j in range(0, count, LANES):
                            store(after, j, load(x, j))

    return kernel


@inline
def _shares(one: Any, other: Any) -> tuple[Any, Any]:
    """exp of each, over that of the larger."""
    less = exp(where(one < other, one - other, other - one))
    return where(one < other, less, 1.0), where(one < other, 1.0, less)


def wkv(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """Between two tokens, the state is in the slot that the first names, or else in the sequence's last slot."""
    op, frame = as_wkv(op_at), as_frame(frame_at)
    padded, slots, log_rate, bonus = op.padded, ints(frame.state_out), floats(op.log_rate), floats(op.bonus)
    for unit in range(lo, hi):
        sequence, (left, right) = unit % frame.sequences, _columns(op, unit // frame.sequences)
        start, stop = ints(frame.first_rows)[sequence], ints(frame.first_rows)[sequence + 1]
        slot = ints(frame.state_in)[sequence]
        if slot == NULL_STATE:
            slot = slots[stop - 1]
            blank = floats(op.state + slot * op.state_row)
            for j in range(left, right, LANES):
                store(blank, j, 0.0)
                store(blank, padded + j, 0.0)
                store(blank, 2 * padded + j, splat(_NO_EXPONENT))
        for row in range(start, stop):
            before = floats(op.state + slot * op.state_row)
            slot = slots[stop - 1] if slots[row] == NULL_STATE else slots[row]
            after, out = floats(op.state + slot * op.state_row), floats(op.out + row * op.out_row)
            keys, values = floats(op.keys + row * op.keys_row), floats(op.values + row * op.values_row)
            for j in range(left, right, LANES):
                above, below, exponent = load(before, j), load(before, padded + j), load(before, 2 * padded + j)
                key, value = load(keys, j), load(values, j)
                old, new = _shares(exponent, key + load(bonus, j))
                store(out, j, fma(old, above, new * value) / fma(old, below, new))
                exponent = exponent - exp(load(log_rate, j))
                old, new = _shares(exponent, key)
                store(after, j, fma(old, above, new * value))
                store(after, padded + j, fma(old, below, new))
                store(after, 2 * padded + j, where(exponent < key, key, exponent))
