"""A gather through shared memory, as three stages: each rank sends its part, all wait at a barrier, and each receives.

There are two sides, used alternately. A rank is at most one barrier ahead of another, so it never writes on a side
that is still being read. A dead rank needs no check here: the caller's process ends all ranks when one fails.
"""

from typing import Any

from abreast.backends.cpu.abi import ARRIVED, EXCHANGE, GATHER, LANES, SLEEPERS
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
    record,
    store,
)
from abreast.backends.cpu.kernels.records import as_frame

as_gather, as_exchange = record(GATHER.dtype), record(EXCHANGE.dtype)
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1


@inline
def _side(shared: Any, ago: int) -> int:
    address: int = shared.sides + (atomic_load(shared.progress) // 2 - ago) % 2 * shared.side_bytes
    return address


def send(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_gather(op_at), as_frame(frame_at)
    side, ids = _side(as_exchange(op.exchange), 0), ints(frame.positions if op.by == 2 else frame.tokens)
    whole = op.sent // LANES * LANES
    for row in range(lo, hi):
        if op.by == 0 or 0 <= ids[row] - op.first < op.count:
            x, out = floats(op.x + row * op.x_row), floats(side + row * op.shared_row + (0 if op.by else 4 * op.first))
            for j in range(0, whole, LANES):
                store(out, j, load(x, j))
            for j in range(whole, op.sent):  # not by a vector, whose tail would lie in another rank's columns
                out[j] = x[j]


def barrier(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """Spins for a while, then sleeps. A rank that only yielded would lose its core to any busy process each time."""
    shared = as_exchange(as_gather(op_at).exchange)
    arrived, sleepers = shared.words + ARRIVED, shared.words + SLEEPERS
    goal = (atomic_add(shared.progress, 1) // 2 + 1) * shared.ranks
    if atomic_add(arrived, 1) == goal and atomic_load(sleepers):
        call_kernel(shared.system_call, shared.futex, arrived, _FUTEX_WAKE, shared.ranks, 0)
    spins = 0
    while atomic_load(arrived) < goal:
        spins += 1
        if spins <= shared.spins:
            pause()
        elif shared.futex == 0:
            call_function(shared.yield_core)
        else:
            atomic_add(sleepers, 1)
            seen = atomic_load(arrived)
            if seen < goal:
                call_kernel(shared.system_call, shared.futex, arrived, _FUTEX_WAIT, seen & 0xFFFFFFFF, 0)
            atomic_add(sleepers, -1)
    atomic_add(shared.progress, 1)


def receive(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_gather(op_at)
    side = _side(as_exchange(op.exchange), 1)
    for row in range(lo, hi):
        x, out = floats(side + row * op.shared_row), floats(op.out + row * op.out_row)
        for j in range(0, op.received, LANES):
            store(out, j, load(x, j))
