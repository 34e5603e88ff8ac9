"""The buffers that a step works in."""

from dataclasses import dataclass

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import allocate, allocated_size, row_floats
from abreast.backends.cpu.narrow import Narrow
from abreast.backends.cpu.runtime.query_blocks import MOST_PARTIALS
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import PAGE, Array
from abreast.program import ops
from abreast.program.buffers import assign_buffers
from abreast.program.rope import Rotation
from abreast.program.stages import stages


def head_bytes(cache: ops.CacheShape) -> int:
    """One KV head's part of a page, in f16: a panel of keys, then panels of values, padded to whole units."""
    return 2 * PAGE * (cache.head_dim + round_up(cache.head_dim, abi.UNIT))


@dataclass(frozen=True)
class Workspace:
    """Everything that a step writes, apart from the cache."""

    values: dict[ops.Value, Array]
    turns: dict[Rotation, Array]
    """For each position, the cosines and then the sines."""
    routing: Array
    """As int32, a row for each of the frame's four fields."""
    scratch: Array
    partials: Array
    """For each KV head, attention's results by chunk."""
    arrivals: Array
    """For each unit of attention, a 64-bit count of the chunks that are done."""


class Layout:
    """Stages and buffer sizes. They need no memory, so the plan can ask for them."""

    def __init__(self, program: ops.Program, threads: int) -> None:
        self.program = program
        self.threads = threads
        self.body, self.head = stages(program.body), stages(program.head)
        self._parts = (
            assign_buffers(self.body, keep=program.head[0].inputs),
            assign_buffers(self.head, keep=[program.logits]),
        )
        self._rotations = list(dict.fromkeys(op.rotation for op in program.body if isinstance(op, ops.Rope)))
        group = max((op.group for op in program.body if isinstance(op, ops.Attend)), default=0)
        self._token_floats = group * row_floats(program.cache.head_dim)
        attention = 2 * abi.QUERY_BLOCK * self._token_floats
        attention += abi.MOST_TILE_ROWS * (row_floats(abi.KEY_CHUNK) + row_floats(program.cache.head_dim))
        self._routes = [op for op in program.body if isinstance(op, ops.Route)]
        rows = [program.logits.width, *(op.x.width for op in program.ops if isinstance(op, Narrow))]
        rows += [2 * row_floats(op.scores.width) for op in self._routes]
        self._scratch_floats = round_up(max(attention, *map(row_floats, rows)), abi.LINE)

    def partials(self, limits: Limits) -> int:
        chunks = ceil_div(limits.context, abi.KEY_CHUNK)
        return min(MOST_PARTIALS, limits.tokens * chunks) if self.threads > 1 and chunks > 1 else 0

    def _shapes(self, limits: Limits) -> list[tuple[int, int]]:
        body, head = self._parts
        return [
            *((depth * limits.tokens, row_floats(width)) for depth, width in body.shapes),
            *((limits.head_rows, row_floats(width)) for _, width in head.shapes),
            *((limits.context, row_floats(rotation.head_dim)) for rotation in self._rotations),
            (4, row_floats(max((limits.tokens * op.out.depth + op.scores.width for op in self._routes), default=0))),
            (self.threads, self._scratch_floats),
            (self.program.cache.heads, self.partials(limits) * self._token_floats),
            (self.program.cache.heads, 2 * self.partials(limits)),
        ]

    def workspace_bytes(self, limits: Limits) -> int:
        return allocated_size(sum(4 * rows * floats for rows, floats in self._shapes(limits)))

    def workspace(self, limits: Limits) -> Workspace:
        memory = allocate(self.workspace_bytes(limits)).view(np.float32)
        shapes = self._shapes(limits)
        pieces = np.split(memory, np.cumsum([rows * floats for rows, floats in shapes]))
        arrays = (piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False))
        values: dict[ops.Value, Array] = {}
        for part in self._parts:
            buffers = [next(arrays) for _ in part.shapes]
            values |= {value: buffers[index] for value, index in part.of.items()}
        turns = {rotation: next(arrays) for rotation in self._rotations}
        return Workspace(values, turns, next(arrays).view(np.int32), *arrays)
