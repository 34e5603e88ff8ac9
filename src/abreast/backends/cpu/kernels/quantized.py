"""Kernels for quantized weights."""

from typing import Any

from abreast.backends.cpu.abi import LANES, STORED_FORMS, UNIT
from abreast.backends.cpu.kernels.grouped_tile import CHUNK, grouped_product, store_codes
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    from_bits,
    inline,
    ints,
    largest,
    load,
    maximum,
    record,
    shorts,
    splat,
    store,
    total,
)
from abreast.backends.cpu.kernels.maths import ROUNDER, Kernel, load_first
from abreast.backends.cpu.kernels.records import as_frame, as_matmul
from abreast.backends.cpu.kernels.sweep import add_bias, sweep
from abreast.backends.cpu.registry.matrices import EMBED, QUANTIZE

as_quantize, as_embed = record(QUANTIZE.dtype), record(EMBED.dtype)
_I4, _F8 = STORED_FORMS.index("i4"), STORED_FORMS.index("f8")
_LARGEST = 32767.0
_F8_GAIN = 256.0


def to_codes(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_quantize(op_at), as_frame(frame_at)
    n = op.depth
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), op.out + row * op.out_row
        if op.order:
            order = ints(op.order + (ints(op.owners)[row] * op.order_stride if op.owners else 0))
            ordered = floats(frame.scratch + thread * frame.scratch_row)
            for j in range(n):
                ordered[j] = x[order[j]]
            x = ordered
        if op.form == _F8:
            floats(out)[0] = _F8_GAIN
            for j in range(0, op.groups * op.group, LANES):
                store(floats(out + op.codes), j, load_first(x, min(j, n), n - j, 0.0))
            continue
        highest, poison = splat(1e-30), splat(0.0)
        for j in range(0, n, LANES):
            values = load_first(x, j, n - j, 0.0)
            highest, poison = maximum(maximum(values, 0.0 - values), highest), poison + values * 0.0
        gain = splat(_LARGEST) / largest(highest)
        floats(out)[0] = largest(highest) / _LARGEST + total(poison)  # NaN and infinity go on in the scale
        for group in range(op.groups):
            sums = splat(0.0)
            for j in range(group * op.group, (group + 1) * op.group, LANES):
                rounded = load_first(x, min(j, n), n - j, 0.0) * gain + ROUNDER
                store_codes(out + op.codes + 2 * j, rounded, op.form == _I4)
                sums = sums + (rounded - ROUNDER)
            floats(out)[LANES + group] = total(sums)


def linear(dtype: str) -> Kernel:
    tile, x_bytes = grouped_product(dtype), 4 if dtype == "f8" else 2

    @sweep
    @inline
    def multiply(op: Any, rows: int, out: int, x: int, w: int, first: int, steps: int, ahead: int, pace: int) -> None:
        w += first * (op.panel // op.groups)
        tile(
            rows, out, op.out_row, first, x + op.codes + x_bytes * first * op.group, op.x_row, x + 4 * (LANES + first),
            w, op.half, steps, op.group // CHUNK, op.word_bytes, ahead, pace, op.zero_step, op.passing,
        )  # fmt: skip

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, rows = as_matmul(op_at), as_frame(frame_at).rows
        for unit in range(lo, hi):
            multiply(op, rows, unit, op.groups, op.panel // op.groups, op.groups * op.group // CHUNK)
            for row in range(rows):
                sums, scale = floats(op.out + row * op.out_row), floats(op.x + row * op.x_row)[0]
                for j in range(UNIT * unit, UNIT * (unit + 1), LANES):
                    store(sums, j, load(sums, j) * scale)
            add_bias(op, rows, unit)

    return kernel


def embed(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """From a table that was quantized to 8 bits at load."""
    op, frame = as_embed(op_at), as_frame(frame_at)
    for row in range(lo, hi):
        index = ints(frame.tokens)[row] - op.first
        if 0 <= index < op.count:
            panel = op.weight + index // LANES % 2 * op.half + index // UNIT * op.panel
            lane, out = index % LANES, floats(op.out + row * op.out_row)
            for group in range(op.groups):
                start = panel + group * (op.panel // op.groups)
                word, codes = ints(start)[lane], shorts(start + op.word_bytes)
                for j in range(min(op.group, op.width - group * op.group)):
                    code = (codes[j // 2 * LANES + lane] >> 8 * (j % 2) & 0xFF) ^ 0x80
                    out[group * op.group + j] = (code - (word & 0xFF)) * from_bits(word & -256)
