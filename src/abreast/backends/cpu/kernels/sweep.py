"""How a linear layer's tiles pass over its weights, whatever those are stored as."""

from collections.abc import Callable
from typing import Any

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.kernels.intrinsics import TARGET, floats, inline, load, store
from abreast.backends.cpu.kernels.tile import TILE_ROWS

_BLOCK_BYTES = 32768
"""Of each panel at a time, so that a block and the next stay in the core's own cache while all rows pass over."""
_AHEAD_BYTES = 768
"""For each row of a lone tile, and one more, up to four. Lines that are read once are best asked for from afar."""
_ONCE = TARGET.reads_faster_once


def sweep(tile: Callable[..., None], most_rows: int = TILE_ROWS) -> Callable[..., None]:
    """``tile(op, rows, out, x, panel, first, steps, ahead, pace)`` adds some steps of a unit to some rows.

    A step is an input, or a group of them. In each iteration of its inner loop the tile asks for the weights at
    ``ahead``, which moves on by ``pace``.
    """

    @inline
    def multiply(op: Any, rows: int, unit: int, steps: int, step_bytes: int, iterations: int, done: int = 0) -> None:
        """The panel ends with its steps, which take so many iterations in all. It skips ``done`` rows."""
        out, panel = op.out + 4 * UNIT * unit, op.weight + op.panel * unit
        tiles = (rows - done + most_rows - 1) // most_rows
        span = steps if tiles == 1 else max(1, _BLOCK_BYTES // step_bytes)
        # One tile waits on memory, and reads just ahead of itself. Several share out the next block's reads.
        pace = (op.panel + iterations * tiles - 1) // (iterations * tiles)
        first, distance = 0, _AHEAD_BYTES * (4 if _ONCE and op.passing else min(rows - done + 1, 4))
        while first < steps:
            some = min(span, steps - first)
            ahead = panel + op.panel - (steps - first) * step_bytes
            ahead += distance if tiles == 1 else some * step_bytes
            row, covered = done, pace * iterations * some // steps
            for left in range(tiles, 0, -1):
                count = (rows - row + left - 1) // left
                tile(op, count, out + row * op.out_row, op.x + row * op.x_row, panel, first, some, ahead, pace)
                row, ahead = row + count, ahead + covered
            first += some

    return multiply


@inline
def add_bias(op: Any, rows: int, unit: int) -> None:
    for row in range(rows if op.bias else 0):
        sums = floats(op.out + row * op.out_row)
        for j in range(UNIT * unit, UNIT * (unit + 1), LANES):
            store(sums, j, load(sums, j) + load(floats(op.bias), j))
