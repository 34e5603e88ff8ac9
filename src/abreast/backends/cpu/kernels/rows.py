"""Kernels whose units are rows. They may write into the padding at a row's end."""

import math

from abreast.backends.cpu.abi import FUNCTIONS, LANES
from abreast.backends.cpu.kernels.intrinsics import (
    first,
    floats,
    fma,
    ints,
    load,
    maximum,
    splat,
    sqrt,
    store,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import erf, exp, load_first, store_first
from abreast.backends.cpu.kernels.records import PICK_BYTES, as_frame, as_op, as_pick

_SILU, _GELU_TANH, _GELU = (FUNCTIONS.index(name) for name in ("silu", "gelu_tanh", "gelu"))
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)
_ROOT_HALF = math.sqrt(0.5)


def add(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_op(op_at)
    for row in range(lo, hi):
        x, y, out = floats(op.x + row * op.x_row), floats(op.y + row * op.y_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j) + load(y, j))


def select(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, picks = as_op(op_at), as_frame(frame_at).picks
    for row in range(lo, hi):
        x, out = floats(op.x + as_pick(picks + row * PICK_BYTES).row * op.x_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))


def norm(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_op(op_at)
    n, gain, bias = op.depth, floats(op.weight), floats(op.bias)
    for row in range(lo, hi):
        # Left to right, so that a run's last vector spills only into a run that is still to be written.
        for run in range(op.width // n):
            x, out = floats(op.x + row * op.x_row + 4 * n * run), floats(op.out + row * op.out_row + 4 * n * run)
            sums = squares = splat(0.0)
            if op.variant:
                for j in range(0, n, LANES):
                    sums = sums + load_first(x, j, n - j, 0.0)
            mean = total(sums) / n
            for j in range(0, n, LANES):
                centred = where(first(n - j), load(x, j) - mean, 0.0)
                squares = fma(centred, centred, squares)
            spread = total(squares) / n
            # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
            scale = 1.0 / sqrt(spread + op.scale) + 0.0 * spread
            for j in range(0, n, LANES):
                value = (load(x, j) - mean) * scale * load(gain, j)
                store(out, j, value + load(bias, j) if op.bias else value)


def activation(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_op(op_at)
    function, gated = op.variant, op.y != 0
    for row in range(lo, hi):
        xs, ys, out = floats(op.x + row * op.x_row), floats(op.y + row * op.y_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            x = load(xs, j)
            if function == _SILU:
                value = x / (1.0 + exp(0.0 - x))
            elif function == _GELU_TANH:  # (1 + tanh z) / 2 is the sigmoid of 2z
                value = x / (1.0 + exp(x * fma(x * x, -0.044715 * _TANH_SLOPE, -_TANH_SLOPE)))
            elif function == _GELU:
                value = 0.5 * x * (1.0 + erf(x * _ROOT_HALF))
            else:
                value = maximum(0.0, x)
            store(out, j, value * load(ys, j) if gated else value)


def rope(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, positions = as_op(op_at), ints(as_frame(frame_at).positions)
    half = op.head_dim // 2
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row)
        turns = floats(op.y + positions[row] * op.y_row)
        for head in range(op.width // op.head_dim):
            for j in range(0, half, LANES):
                at = head * op.head_dim + j
                real, imaginary, cos, sin = load(x, at), load(x, at + half), load(turns, j), load(turns, half + j)
                store_first(out, at, half - j, real * cos - imaginary * sin)
                store_first(out, at + half, half - j, imaginary * cos + real * sin)
