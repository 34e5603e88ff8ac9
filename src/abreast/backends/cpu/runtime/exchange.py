"""The shared memory through which the ranks of one host gather, inside the native step."""

import ctypes
import platform
import sys

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import address, row_floats
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.pool import yield_function
from abreast.core.step import Array
from abreast.distributed.shared import SharedMemory
from abreast.program.ops import Gather
from abreast.program.program import Program

KERNELS = ("exchange.send", "exchange.barrier", "exchange.receive")
_FUTEX = {"x86_64": 202, "aarch64": 98}
_SPINS = 10_000
"""About a quarter of a millisecond: longer than ranks that keep step wait for each other."""


def side_bytes(program: Program, limits: Limits) -> int:
    parts = (program.body, limits.tokens), (program.head, limits.head_rows)
    gathers = [(op, rows) for ops, rows in parts for op in ops if isinstance(op, Gather)]
    return max((4 * rows * op.x.depth * row_floats(op.width) for op, rows in gathers), default=0)


class Exchange:
    def __init__(self, transport: SharedMemory, side: int) -> None:
        self._rank, sides = transport.rank, abi.PROGRESS + transport.size * abi.LINE
        self._memory = transport.native_buffer(sides + 2 * side)
        self._progress = self._memory[abi.PROGRESS + transport.rank * abi.LINE :][:8].view(np.int64)
        futex = _FUTEX.get(platform.machine(), 0) if sys.platform == "linux" else 0
        self._record = abi.EXCHANGE(
            words=address(self._memory),
            progress=address(self._progress),
            ranks=transport.size,
            sides=address(self._memory) + sides,
            side_bytes=side,
            spins=0 if transport.crowded else _SPINS,
            futex=futex,
            system_call=ctypes.cast(ctypes.CDLL(None).syscall, ctypes.c_void_p).value if futex else 0,
            yield_core=yield_function(),
        )

    @property
    def progress(self) -> int:
        return int(self._progress[0])

    def calls(self, op: Gather, at: Addresses) -> list[tuple[str, Array, int]]:
        """The kernel of each of a gather's stages, its record, and the columns that it copies."""
        own, widths = op.parts[self._rank], (op.x.width, 0, op.out.width)
        record = abi.GATHER(
            **at.rows(x=op.x, out=op.out),
            **{"sent": op.x.width, "received": op.out.width, "first": own.start, "count": len(own)},
            exchange=address(self._record),
            shared_row=4 * row_floats(op.width),
            by=(None, "tokens", "positions").index(op.by),
        )
        return [(name, record, width) for name, width in zip(KERNELS, widths, strict=True)][: 3 if widths[2] else 2]
