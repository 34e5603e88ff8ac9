"""Adds each row's own LoRA adapter to a layer's results. ``weights/adapters.py`` describes the slots and the tiles.

In both products a lane owns one output and sums along its input in order, so a row's bits do not depend on its tile.
"""

from typing import Any

from numba import types

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import (
    FLOATS,
    SHORTS,
    VECTOR,
    ask_for,
    at,
    floats,
    fma,
    inline,
    ints,
    load,
    primitive,
    record,
    splat,
    store,
    widen_half,
)
from abreast.backends.cpu.kernels.maths import Kernel, Pointer, Vector
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.registry.low_rank import LOW_RANK
from abreast.backends.cpu.weights.adapters import HEADER_BYTES, TILE_WORDS

as_low_rank = record(LOW_RANK.dtype)
_AHEAD_BYTES = 2048


def add(dtype: str) -> Kernel:
    input_bytes = LANES * (2 if dtype == "f16" else 4)

    @primitive(VECTOR, types.int64)
    def weights(b: Any, address: Any) -> Any:
        ask_for(b, b.add(address, address.type(_AHEAD_BYTES)))
        if dtype == "f16":
            return widen_half(b, b.load(at(b, address, SHORTS), align=2))
        return b.load(at(b, address, FLOATS), align=4)

    @inline
    def products(
        panel: int, depth: int, x0: Pointer, x1: Pointer, x2: Pointer, x3: Pointer, four: bool
    ) -> tuple[Vector, Vector, Vector, Vector]:
        """Of two rows, or of four."""
        a = b = c = d = splat(0.0)
        for j in range(depth):
            w = weights(panel + j * input_bytes)
            a, b = fma(x0[j], w, a), fma(x1[j], w, b)
            if four:
                c, d = fma(x2[j], w, c), fma(x3[j], w, d)
        return a, b, c, d

    @inline
    def add_tile(op: Any, tile: Pointer, factors: int, rank: int, scratch: int, four: bool) -> None:
        ranks, count, depth = (rank + LANES - 1) // LANES * LANES, tile[1], op.depth
        gains, panel = floats(factors + HEADER_BYTES), factors + HEADER_BYTES + 4 * ranks
        x0, x1 = floats(op.x + tile[2] * op.x_row), floats(op.x + tile[3] * op.x_row)
        x2, x3 = floats(op.x + tile[4] * op.x_row), floats(op.x + tile[5] * op.x_row)
        t0, t1 = floats(scratch), floats(scratch + 4 * ranks)
        t2, t3 = floats(scratch + 8 * ranks), floats(scratch + 12 * ranks)
        for r in range(0, rank, LANES):
            (a, b, c, d), gain = products(panel, depth, x0, x1, x2, x3, four), load(gains, r)
            store(t0, r, a * gain)
            store(t1, r, b * gain)
            store(t2, r, c * gain)
            store(t3, r, d * gain)
            panel += depth * input_bytes
        y0, y1 = floats(op.out + tile[2] * op.out_row), floats(op.out + tile[3] * op.out_row)
        y2, y3 = floats(op.out + tile[4] * op.out_row), floats(op.out + tile[5] * op.out_row)
        for j in range(0, op.width, LANES):
            a, b, c, d = products(panel, rank, t0, t1, t2, t3, four)
            store(y0, j, load(y0, j) + a)
            if count > 1:
                store(y1, j, load(y1, j) + b)
            if four:
                store(y2, j, load(y2, j) + c)
            if four and count > 3:
                store(y3, j, load(y3, j) + d)
            panel += rank * input_bytes

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_low_rank(op_at), as_frame(frame_at)
        tiles, scratch = ints(op.tiles)[0], frame.scratch + thread * frame.scratch_row
        for index in range(tiles * lo // op.parts, tiles * hi // op.parts):
            tile = ints(op.tiles + 4 + 4 * TILE_WORDS * index)
            factors = op.factors + tile[0] * op.factors_row
            rank = ints(factors)[0]
            if rank and tile[1] > 2:
                add_tile(op, tile, factors, rank, scratch, True)
            elif rank:
                add_tile(op, tile, factors, rank, scratch, False)

    return kernel
