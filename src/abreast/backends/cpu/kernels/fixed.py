"""The linear layer of every integer form, and the other kernels of those that ``fixed_point.py`` makes of floats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from abreast.backends.cpu.abi import FLIPS, HADAMARD, HALF_LENGTH, INPUT_LENGTH, LANES, STEP_HEADER, UNIT
from abreast.backends.cpu.forms import FORMS, Form
from abreast.backends.cpu.kernels import amx_shorts, amx_tile
from abreast.backends.cpu.kernels.fixed_tile import fixed_product, most_rows
from abreast.backends.cpu.kernels.hadamard import rotate, signs
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    fma,
    from_bits,
    inline,
    ints,
    largest,
    load,
    maximum,
    shorts,
    splat,
    sqrt,
    store,
    store_low_bytes,
    store_low_shorts,
    store_second_bytes,
    total,
)
from abreast.backends.cpu.kernels.maths import ROUNDER, Kernel, Pointer, Vector, load_first
from abreast.backends.cpu.kernels.products import SUMS_IN_HALVES
from abreast.backends.cpu.kernels.quantized import halves
from abreast.backends.cpu.kernels.records import as_embed, as_frame, as_matmul, as_quantize
from abreast.backends.cpu.kernels.sweep import add_bias, sweep

_LEAST_SCALE = 1e-22
"""Under it, the squares of a group's activations underflow."""
_BY_LENGTH = np.float32(127 / HALF_LENGTH)


@inline
def _size(x: Vector) -> Vector:
    return maximum(x, 0.0 - x)


@inline
def _flipped(x: Pointer, start: int, n: int, part: int) -> Vector:
    j = start + part * LANES
    return load_first(x, min(j, n), n - j, 0.0) * signs(FLIPS >> part * LANES)


@inline
def _put_bytes(address: int, x: Vector, gain: float) -> Vector:
    rounded = fma(x, gain, ROUNDER)
    store_low_bytes(address, rounded)
    return rounded - ROUNDER


def to_rotated_bytes(dtype: str) -> Kernel:
    """The rotation spreads a NaN or an infinity over the whole group, so it goes on in the scale."""
    by_length, lift = FORMS[dtype].by_length, FORMS[dtype].lift
    in_halves = FORMS[dtype].narrow and SUMS_IN_HALVES

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op = as_quantize(op_at)
        n = op.depth
        for row in range(lo, hi):
            x, out = floats(op.x + row * op.x_row), op.out + row * op.out_row
            for group in range(op.groups):
                j, header, codes = group * HADAMARD, out + group * STEP_HEADER, out + op.codes + group * HADAMARD
                a, b, c, d = _flipped(x, j, n, 0), _flipped(x, j, n, 1), _flipped(x, j, n, 2), _flipped(x, j, n, 3)
                a, b, c, d = rotate(a, b, c, d)
                top = largest(maximum(_LEAST_SCALE, maximum(maximum(_size(a), _size(b)), maximum(_size(c), _size(d)))))
                if by_length:
                    low, high = halves(fma(a, a, b * b) + fma(c, c, d * d))
                    longest = sqrt(max(low, high)) * _BY_LENGTH
                    top = longest if longest > top else top
                gain = 127.0 / top
                sums = _put_bytes(codes, a, gain) + _put_bytes(codes + LANES, b, gain)
                sums = sums + _put_bytes(codes + 2 * LANES, c, gain) + _put_bytes(codes + 3 * LANES, d, gain)
                floats(header)[0] = top * (1 / 127)
                if in_halves:
                    low, high = halves(sums)
                    shorts(header)[2], shorts(header)[3] = -lift * int(low), -lift * int(high)
                else:
                    ints(header)[1] = -lift * int(total(sums))

    return kernel


def to_shorts(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A group's header is just its scale, in which a NaN or an infinity goes on."""
    op = as_quantize(op_at)
    n, size = op.depth, op.group
    for_amx = amx_shorts.AVAILABLE and size % amx_shorts.STEP == 0 and as_frame(frame_at).rows >= amx_shorts.FEWEST_ROWS
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), op.out + row * op.out_row
        codes, planes = out + op.codes, out + op.codes + 2 * size * op.groups
        for group in range(op.groups):
            highest = squares = splat(0.0)
            for j in range(group * size, min(n, (group + 1) * size), LANES):
                values = load_first(x, j, n - j, 0.0)
                highest, squares = maximum(_size(values), highest), fma(values, values, squares)
            least, by_length = max(largest(highest) * (1 / 32767), _LEAST_SCALE), sqrt(total(squares)) / INPUT_LENGTH
            floats(out + group * STEP_HEADER)[0] = least if least > by_length else by_length
        for group in range(op.groups):
            gain = splat(1.0 / floats(out + group * STEP_HEADER)[0])
            for j in range(group * size, (group + 1) * size, LANES):
                rounded = fma(load_first(x, min(j, n), n - j, 0.0), gain, ROUNDER)
                store_low_shorts(codes + 2 * j, rounded)
                if for_amx:
                    place = planes + 2 * j - j % amx_shorts.STEP
                    store_second_bytes(place, rounded)
                    store_low_bytes(place + amx_shorts.STEP, rounded)


def _adder(form: Form, tile: Callable[..., None]) -> Callable[..., None]:
    input_bytes, x_bytes, step = LANES * form.kind.bits // 8, form.input_bytes, form.step or 0

    @inline
    def add_groups(op: Any, rows: int, out: int, x: int, w: int, first: int, count: int, ahead: int, pace: int) -> None:
        before = first * op.group
        x_headers = STEP_HEADER * (before // step if step else first)
        tile(
            rows, out, op.out_row, first, x, op.x_row, op.codes + x_bytes * before, x_headers,
            w + op.word_bytes + before * input_bytes, w + first * op.header_bytes, op.header_bytes, op.half, count,
            op.group, ahead, pace, op.passing, op.zero_step,
        )  # fmt: skip

    return add_groups


def _amx_sweep(form: Form) -> Callable[[Any, int, int], int]:
    """Multiplies as many of a unit's rows as fill AMX's tiles, and counts them."""
    if amx_shorts.AVAILABLE and form == FORMS["q16"]:
        return amx_shorts.multiply
    if not amx_tile.takes(form):
        return inline(lambda op, rows, unit: 0)
    add_groups, input_bytes = _adder(form, amx_tile.amx_product(form)), LANES * form.kind.bits // 8
    step = form.step or 0

    @inline
    def multiply(op: Any, rows: int, unit: int) -> int:
        tiles, span = rows // amx_tile.ROWS, amx_tile.BLOCK_INPUTS // op.group
        out, panel, first = op.out + 4 * UNIT * unit, op.weight + op.panel * unit, 0
        while tiles and first < op.groups:
            # The tiles share out the reads of the next block. That of the last block starts with a panel's headers.
            some, iterations = min(span, op.groups - first), op.groups * op.group // step * tiles
            ahead = panel + op.panel - (op.groups - first - some) * op.group * input_bytes
            pace = (op.panel + iterations - 1) // iterations
            add_groups(op, tiles * amx_tile.ROWS, out, op.x, panel, first, some, ahead, pace)
            first += some
        return tiles * amx_tile.ROWS

    return multiply


def linear(dtype: str) -> Kernel:
    """For every form."""
    form = FORMS[dtype]
    input_bytes, chunk = LANES * form.kind.bits // 8, form.chunk
    by_amx, multiply = _amx_sweep(form), sweep(_adder(form, fixed_product(form)), most_rows(form))

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, rows = as_matmul(op_at), as_frame(frame_at).rows
        for unit in range(lo, hi):
            done = by_amx(op, rows, unit)
            if done < rows:
                multiply(op, rows, unit, op.groups, op.group * input_bytes, op.groups * op.group // chunk, done)
            add_bias(op, rows, unit)

    return kernel


def embed(dtype: str) -> Kernel:
    rotated = dtype == "q8"

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """From a table that is tied to the head."""
        op, frame = as_embed(op_at), as_frame(frame_at)
        work = floats(frame.scratch + thread * frame.scratch_row)
        for row in range(lo, hi):
            index = ints(frame.tokens)[row] - op.first
            if not 0 <= index < op.count:
                continue
            panel = op.weight + index // LANES % 2 * op.half + index // UNIT * op.panel
            lane, out = index % LANES, floats(op.out + row * op.out_row)
            codes = ints(panel + op.word_bytes + 4 * lane)
            for group in range(op.groups):
                scale, start = from_bits(shorts(panel)[group * LANES + lane] << 16), group * op.group
                for j in range(start, start + op.group):
                    if rotated:
                        work[j - start] = ((codes[j // 4 * LANES] >> 8 * (j % 4) & 0xFF) - 128) * scale
                    else:
                        work[j - start] = (((codes[j // 2 * LANES] >> 16 * (j % 2) & 0xFFFF) ^ 0x8000) - 0x8000) * scale
                if rotated:
                    a, b, c, d = rotate(load(work, 0), load(work, LANES), load(work, 2 * LANES), load(work, 3 * LANES))
                    for j in range(0, HADAMARD, LANES):
                        store(work, j, a * signs(FLIPS >> j))
                        a, b, c = b, c, d
                for j in range(start, min(op.width, start + op.group), LANES):
                    store(out, j, load(work, j - start))

    return kernel
