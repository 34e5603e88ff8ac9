"""Kernels that read a packed matrix, one for each stored precision."""

from collections.abc import Callable

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.kernels.intrinsics import floats, from_bits, from_half, ints, load, shorts, store
from abreast.backends.cpu.kernels.records import as_frame, as_op
from abreast.backends.cpu.kernels.tile import INPUT_BYTES, TILE_ROWS, product

Kernel = Callable[[int, int, int, int, int], None]
BLOCK_BYTES = 32768
"""Of each panel at a time, so that a block and the next stay in the core's own cache while all rows pass over."""
_AHEAD_BYTES = 1024
"""For each row of a lone tile, up to four."""


def linear(dtype: str) -> Kernel:
    tile, input_bytes = product(dtype), INPUT_BYTES[dtype]
    block = BLOCK_BYTES // input_bytes

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """Units are UNIT output columns, for all rows."""
        op, rows = as_op(op_at), as_frame(frame_at).rows
        panel, half = op.panel, op.half
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        span = op.depth if tiles == 1 else block
        # One tile waits on memory, and reads just ahead of itself. Several share out the next block's reads.
        pace = (2 * input_bytes + tiles - 1) // tiles
        for unit in range(lo, hi):
            out = op.out + 4 * UNIT * unit
            k = 0
            while k < op.depth:
                depth = min(span, op.depth - k)
                w = op.weight + panel * unit + k * input_bytes
                ahead = w + (_AHEAD_BYTES * min(rows, 4) if tiles == 1 else depth * input_bytes)
                row = 0
                for left in range(tiles, 0, -1):
                    count = (rows - row + left - 1) // left
                    x = op.x + row * op.x_row + 4 * k
                    tile(count, out + row * op.out_row, op.out_row, k, x, op.x_row, w, half, depth, ahead, half, pace)
                    row += count
                    ahead += pace * depth // 2
                k += depth
            if op.bias:
                bias = floats(op.bias + 4 * UNIT * unit)
                for row in range(rows):
                    sums = floats(out + row * op.out_row)
                    for j in range(0, UNIT, LANES):
                        store(sums, j, load(sums, j) + load(bias, j))

    return kernel


def embed(dtype: str) -> Kernel:
    bf16, f16 = dtype == "bf16", dtype == "f16"

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """Reads one lane of a panel, so that a tied head and embedding are held once."""
        op, frame = as_op(op_at), as_frame(frame_at)
        ids = ints(frame.positions if op.variant else frame.tokens)
        for row in range(lo, hi):
            index = ids[row] - op.first
            if not 0 <= index < op.count:
                continue
            panel = op.weight + index // LANES % 2 * op.half + index // UNIT * op.panel
            lane, out = index % LANES, floats(op.out + row * op.out_row)
            for j in range(op.width):
                if bf16:
                    out[j] = from_bits(shorts(panel)[2 * (j // 2 * LANES + lane) + j % 2] << 16)
                elif f16:
                    out[j] = from_half(shorts(panel)[j * LANES + lane])
                else:
                    out[j] = floats(panel)[j * LANES + lane]

    return kernel
