"""A gather through shared memory, as three stages: each rank puts its part on a board, all meet, and each takes it.

There are two boards, used in turn. A rank can be at most one meeting ahead of another, so it never writes on a board
that is still being read. A dead rank needs no check here: the caller's process ends all ranks when one fails.
"""

from typing import Any

from abreast.backends.cpu.abi import ARRIVED, LANES, SLEEPERS
from abreast.backends.cpu.kernels.intrinsics import (
    atomic_add,
    atomic_load,
    call_function,
    call_kernel,
    floats,
    inline,
    ints,
    load,
    pause,
    store,
)
from abreast.backends.cpu.kernels.records import as_board, as_frame, as_op

_FUTEX_WAIT, _FUTEX_WAKE = 0, 1


@inline
def _side(board: Any, ago: int) -> int:
    address: int = board.sides + (atomic_load(board.turns) // 2 - ago) % 2 * board.side_bytes
    return address


def put(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """This rank's columns begin at ``first``; or, by ``variant``, it owns the rows of ``count`` ids from there."""
    op, frame = as_op(op_at), as_frame(frame_at)
    side, ids = _side(as_board(op.board), 0), ints(frame.positions if op.variant == 2 else frame.tokens)
    whole = op.width // LANES * LANES
    for row in range(lo, hi):
        if op.variant == 0 or 0 <= ids[row] - op.first < op.count:
            x, out = floats(op.x + row * op.x_row), floats(side + row * op.y_row + (0 if op.variant else 4 * op.first))
            for j in range(0, whole, LANES):
                store(out, j, load(x, j))
            for j in range(whole, op.width):  # not by a vector, whose tail would lie in another rank's columns
                out[j] = x[j]


def meet(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """Spins for a while, then sleeps. A rank that only yielded would lose its core to any busy process each time."""
    board = as_board(as_op(op_at).board)
    arrived, sleepers = board.words + ARRIVED, board.words + SLEEPERS
    goal = (atomic_add(board.turns, 1) // 2 + 1) * board.ranks
    if atomic_add(arrived, 1) == goal and atomic_load(sleepers):
        call_kernel(board.system_call, board.futex, arrived, _FUTEX_WAKE, board.ranks, 0)
    spins = 0
    while atomic_load(arrived) < goal:
        spins += 1
        if spins <= board.spins:
            pause()
        elif board.futex == 0:
            call_function(board.yield_core)
        else:
            atomic_add(sleepers, 1)
            seen = atomic_load(arrived)
            if seen < goal:
                call_kernel(board.system_call, board.futex, arrived, _FUTEX_WAIT, seen & 0xFFFFFFFF, 0)
            atomic_add(sleepers, -1)
    atomic_add(board.turns, 1)


def take(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_op(op_at)
    side = _side(as_board(op.board), 1)
    for row in range(lo, hi):
        x, out = floats(side + row * op.y_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))
