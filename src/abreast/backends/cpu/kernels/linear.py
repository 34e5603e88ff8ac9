"""Kernels that read a packed matrix, one for each stored precision."""

from typing import Any

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.kernels.intrinsics import floats, from_bits, from_half, inline, ints, shorts
from abreast.backends.cpu.kernels.maths import Kernel
from abreast.backends.cpu.kernels.records import as_embed, as_frame, as_matmul
from abreast.backends.cpu.kernels.sweep import add_bias, sweep
from abreast.backends.cpu.kernels.tile import INPUT_BYTES, product


def linear(dtype: str) -> Kernel:
    """Its units are UNIT output columns, for all rows."""
    tile, input_bytes = product(dtype), INPUT_BYTES[dtype]

    @sweep
    @inline
    def multiply(op: Any, rows: int, out: int, x: int, w: int, first: int, steps: int, ahead: int, pace: int) -> None:
        w += first * input_bytes
        tile(rows, out, op.out_row, first, x + 4 * first, op.x_row, w, op.half, steps, ahead, op.half, pace)

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, rows = as_matmul(op_at), as_frame(frame_at).rows
        for unit in range(lo, hi):
            multiply(op, rows, unit, op.depth, input_bytes, (op.depth + 1) // 2)
            add_bias(op, rows, unit)

    return kernel


def embed(dtype: str) -> Kernel:
    bf16, f16 = dtype == "bf16", dtype == "f16"

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        """Reads one lane of a panel, so that a tied head and embedding are held once."""
        op, frame = as_embed(op_at), as_frame(frame_at)
        ids = ints(frame.positions if op.by_position else frame.types if op.by_type else frame.tokens)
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
