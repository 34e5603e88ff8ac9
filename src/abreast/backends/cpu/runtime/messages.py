"""The two ends of a pipeline stage. They have no kernels: Python copies the messages before and after the body."""

from collections.abc import Hashable, Mapping

import numpy as np

from abreast.backends.cpu.memory import allocate
from abreast.core.step import Array
from abreast.program.ops import Receive, Send
from abreast.program.program import Program


class Messages:
    def __init__(self, program: Program, buffers: Mapping[Hashable, Array], tokens: int) -> None:
        self._first, self._last, self._buffers = program.body[0], program.body[-1], buffers
        self.incoming, self.outgoing = (
            allocate(4 * tokens * width).view(np.float32).reshape(tokens, width) for width in program.message_widths
        )

    def unpack(self, rows: int) -> None:
        if isinstance(op := self._first, Receive):
            self._buffers[op.out][:rows, : op.out.width] = self.incoming[:rows]

    def pack(self, rows: int) -> None:
        if isinstance(op := self._last, Send):
            np.concatenate([self._buffers[it][:rows, : it.width] for it in op.values], 1, out=self.outgoing[:rows])
