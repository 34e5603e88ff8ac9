"""The shared memory through which the ranks of one host gather, inside the native step."""

import ctypes
import platform
import sys

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import address, row_floats
from abreast.backends.cpu.runtime.pool import yield_function
from abreast.distributed.shared import SharedMemory
from abreast.program.ops import Gather
from abreast.program.program import Program

KERNELS = ("exchange.put", "exchange.meet", "exchange.take")
_FUTEX = {"x86_64": 202, "aarch64": 98}
_SPINS = 10_000
"""About a quarter of a millisecond: longer than ranks that keep step wait for each other."""


def side_bytes(program: Program, limits: Limits) -> int:
    parts = (program.body, limits.tokens), (program.head, limits.head_rows)
    return max(
        4 * rows * op.x.depth * row_floats(op.width) for ops, rows in parts for op in ops if isinstance(op, Gather)
    )


class Board:
    def __init__(self, transport: SharedMemory, side: int) -> None:
        sides = abi.TURNS + transport.size * abi.LINE
        self._memory = transport.board(sides + 2 * side)
        self._turns = self._memory[abi.TURNS + transport.rank * abi.LINE :][:8].view(np.int64)
        futex = _FUTEX.get(platform.machine(), 0) if sys.platform == "linux" else 0
        fields = {
            "words": address(self._memory),
            "turns": address(self._turns),
            "ranks": transport.size,
            "sides": address(self._memory) + sides,
            "side_bytes": side,
            "spins": 0 if transport.crowded else _SPINS,
            "futex": futex,
            "system_call": ctypes.cast(ctypes.CDLL(None).syscall, ctypes.c_void_p).value if futex else 0,
            "yield_core": yield_function(),
        }
        self._record = np.array([tuple(fields[name] for name in abi.BOARD.names or ())], abi.BOARD)
        self.address = address(self._record)

    @property
    def turns(self) -> int:
        return int(self._turns[0])
