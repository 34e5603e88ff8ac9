"""Kernels for quantized weights."""

from abreast.backends.cpu.abi import LANES, NARROWINGS, UNIT
from abreast.backends.cpu.kernels.grouped_tile import CHUNK, grouped_product, store_codes
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    from_bits,
    ints,
    largest,
    load,
    maximum,
    shorts,
    splat,
    store,
    total,
)
from abreast.backends.cpu.kernels.linear import BLOCK_BYTES, Kernel
from abreast.backends.cpu.kernels.maths import ROUNDER, load_first
from abreast.backends.cpu.kernels.records import as_frame, as_op
from abreast.backends.cpu.kernels.tile import TILE_ROWS

_I4, _F8 = NARROWINGS.index("i4"), NARROWINGS.index("f8")
_LARGEST = 32767.0
_F8_GAIN = 256.0
_AHEAD_BYTES = 512
"""Into the first level of the cache. Further, or into the second, was measured to be slower."""


def narrow(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """``weight`` is the order of the inputs, if they have one, and ``stride`` leads to that of the next expert."""
    op, frame = as_op(op_at), as_frame(frame_at)
    n = op.depth
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), op.out + row * op.out_row
        if op.weight:
            order = ints(op.weight + (ints(frame.owners)[row] * op.stride if op.stride else 0))
            ordered = floats(frame.scratch + thread * frame.scratch_row)
            for j in range(n):
                ordered[j] = x[order[j]]
            x = ordered
        if op.variant == _F8:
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
                store_codes(out + op.codes + 2 * j, rounded, op.variant == _I4)
                sums = sums + (rounded - ROUNDER)
            floats(out)[LANES + group] = total(sums)


def linear(dtype: str) -> Kernel:
    tile, x_bytes = grouped_product(dtype), 4 if dtype == "f8" else 2

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """As the one for floats, in blocks of whole groups."""
        op, rows = as_op(op_at), as_frame(frame_at).rows
        group_bytes, chunks = op.panel // op.groups, op.group // CHUNK
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        span = op.groups if tiles == 1 else max(1, BLOCK_BYTES // 2 // group_bytes)
        pace = (group_bytes + chunks * tiles - 1) // (chunks * tiles)
        for unit in range(lo, hi):
            out = op.out + 4 * UNIT * unit
            group = 0
            while group < op.groups:
                groups = min(span, op.groups - group)
                w = op.weight + op.panel * unit + group * group_bytes
                ahead = w + (_AHEAD_BYTES * min(rows + 1, 4) if tiles == 1 else groups * group_bytes)
                row = 0
                for left in range(tiles, 0, -1):
                    count = (rows - row + left - 1) // left
                    x = op.x + row * op.x_row
                    tile(
                        count, out + row * op.out_row, op.out_row, group, x + op.codes + x_bytes * group * op.group,
                        op.x_row, x + 4 * (LANES + group), w, op.half, groups, chunks, op.word_bytes, ahead, pace,
                        op.scale,
                    )  # fmt: skip
                    row += count
                    ahead += pace * groups * chunks
                group += groups
            for row in range(rows):
                sums, scale = floats(out + row * op.out_row), floats(op.x + row * op.x_row)[0]
                for j in range(0, UNIT, LANES):
                    value = load(sums, j) * scale
                    store(sums, j, value + load(floats(op.bias), UNIT * unit + j) if op.bias else value)

    return kernel


def embed(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """From a table that was quantized to 8 bits at load."""
    op, frame = as_op(op_at), as_frame(frame_at)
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
