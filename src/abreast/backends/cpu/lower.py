"""Lowers a program, once, to the tables that the pool walks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.board import KERNELS as BOARD_KERNELS
from abreast.backends.cpu.board import Board
from abreast.backends.cpu.memory import address, allocate, allocated_size, row_floats
from abreast.backends.cpu.weights import PackedWeights
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import PAGE, Array
from abreast.core.weights import WeightSource
from abreast.program import ops
from abreast.program.buffers import assign_buffers
from abreast.program.rope import Rotation
from abreast.program.stages import Stage, stages

Row = dict[str, float]
"""Fields of an op's record."""
PICK_KERNEL = "sample.pick"
_ROW_KERNELS = {
    ops.Norm: "rows.norm",
    ops.Add: "rows.add",
    ops.Activation: "rows.activation",
    ops.Rope: "rows.rope",
    ops.Select: "rows.select",
    ops.Store: "attention.write",
    ops.Attend: "attention.attend",
}
_TASK_COLUMNS = 8192
"""A row-wise task writes at least this many values. Fewer are done sooner than another thread can be told."""


def kernel_name(op: ops.Op, source: WeightSource) -> str:
    if isinstance(op, ops.Linear):
        return f"linear.linear.{source.dtype(op.weight)}"
    if isinstance(op, ops.Embed):
        return f"linear.embed.{source.dtype(op.table)}"
    return _ROW_KERNELS[type(op)]


def head_bytes(cache: ops.CacheShape) -> int:
    """One KV head's part of a page, in f16: a panel of keys, then panels of values, padded to whole units."""
    return 2 * PAGE * (cache.head_dim + round_up(cache.head_dim, abi.UNIT))


@dataclass(frozen=True)
class Workspace:
    """Everything that a step writes, apart from the cache."""

    values: dict[ops.Value, Array]
    turns: dict[Rotation, Array]
    """For each token of the step, the cosines and then the sines."""
    scratch: Array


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
        attention = abi.QUERY_BLOCK * group * (2 * row_floats(program.cache.head_dim) + 2)
        attention += abi.MOST_TILE_ROWS * row_floats(abi.KEY_CHUNK)
        self._scratch_floats = round_up(max(attention, row_floats(program.logits.width)), abi.LINE)

    def _shapes(self, limits: Limits) -> list[tuple[int, int]]:
        body, head = self._parts
        return [
            *((limits.tokens, row_floats(width)) for width in body.widths),
            *((limits.head_rows, row_floats(width)) for width in head.widths),
            *((limits.tokens, row_floats(rotation.head_dim)) for rotation in self._rotations),
            (self.threads, self._scratch_floats),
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
            buffers = [next(arrays) for _ in part.widths]
            values |= {value: buffers[index] for value, index in part.of.items()}
        return Workspace(values, {rotation: next(arrays) for rotation in self._rotations}, next(arrays))


class Leg(NamedTuple):
    """Stages for one native call, and the gather that Python makes after them."""

    first: int
    last: int
    gather: ops.Gather | None = None


class Tables(NamedTuple):
    stages: Array
    ops: Array
    body: list[Leg]
    head: list[Leg]
    """The stage after its last one picks."""


@dataclass(frozen=True)
class Lowering:
    layout: Layout
    source: WeightSource
    kernels: Mapping[str, int]
    weights: PackedWeights
    workspace: Workspace
    cache: Array
    """Layers by pages by bytes."""
    sampleable: int
    rank: int
    board: Board | None
    """Without one, gathers are left to Python."""

    def tables(self) -> Tables:
        stage_rows: list[tuple[int, ...]] = []
        op_rows: list[Row] = []

        def append(rows: list[Row], share: tuple[int, int, int]) -> None:
            stage_rows.append((len(op_rows), len(op_rows) + len(rows), *share))
            op_rows.extend(rows)

        def lower(part: list[Stage]) -> list[Leg]:
            legs, first = [], len(stage_rows)
            for stage in part:
                if not isinstance(stage[0], ops.Gather):
                    rows = [self._op(op) for op in stage]
                    append(rows, self._share(stage, rows))
                elif self.board:
                    put, meet, take = self._gather(stage[0], self.board)
                    append([put], _by_row([put]))
                    append([meet], (abi.ONCE, 1, 1))
                    if take["width"]:
                        append([take], _by_row([take]))
                else:
                    legs.append(Leg(first, len(stage_rows), stage[0]))
                    first = len(stage_rows)
            return [*legs, Leg(first, len(stage_rows))]

        body, head = lower(self.layout.body), lower(self.layout.head)
        logits = self.layout.program.logits
        sizes = {"width": logits.width, "depth": self.sampleable}
        append([{"kernel": self.kernels[PICK_KERNEL], **self._value("x", logits), **sizes}], (abi.BY_ROW, 1, 1))
        names = abi.OP.names or ()
        table = np.array([tuple(row.get(name, 0) for name in names) for row in op_rows], abi.OP)
        return Tables(np.array(stage_rows, abi.STAGE), table, body, head)

    def _gather(self, op: ops.Gather, shared: Board) -> list[Row]:
        own = op.parts[self.rank]
        row: Row = {"board": shared.address, "y_row": 4 * row_floats(op.width), "first": own.start, "count": len(own)}
        row |= self._value("x", op.x) | self._value("out", op.out)
        row["variant"] = (None, "tokens", "positions").index(op.by)
        widths = op.x.width, 0, op.out.width
        return [row | {"kernel": self.kernels[name], "width": n} for name, n in zip(BOARD_KERNELS, widths, strict=True)]

    def _share(self, stage: Stage, rows: list[Row]) -> tuple[int, int, int]:
        """How threads divide a stage: its axis, units and grain."""
        if isinstance(stage[0], ops.Attend):
            return abi.BY_QUERY_BLOCK, self.layout.program.cache.heads, 1
        if isinstance(stage[0], ops.Linear):
            units = 0
            for row in rows:
                row["first_unit"], row["units"] = units, ceil_div(int(row["width"]), abi.UNIT)
                units += int(row["units"])
            return abi.ONCE, units, 1
        return _by_row(rows)

    def _value(self, role: str, value: ops.Value | None) -> dict[str, int]:
        return {} if value is None else _matrix(role, self.workspace.values[value])

    def _op(self, op: ops.Op) -> Row:
        row: Row = {"kernel": self.kernels[kernel_name(op, self.source)]}
        for role, value in (*zip("xy", op.inputs, strict=False), ("out", op.output)):
            row |= self._value(role, value)
        row["width"] = (op.output or op.inputs[0]).width
        place = self.weights.address
        match op:
            case ops.Embed():
                row |= {"weight": place(op.table), "variant": op.by == "positions"}
                row["depth"] = ceil_div(len(op.table.rows), abi.UNIT)
                row |= {"first": op.table.rows.start, "count": len(op.table.rows)}
            case ops.Linear():
                row |= {"weight": place(op.weight), "bias": place(op.bias), "depth": op.x.width}
            case ops.Norm():
                row |= {"weight": place(op.gain), "bias": place(op.bias), "depth": len(op.gain.rows)}
                row |= {"scale": op.eps, "variant": op.centred}
            case ops.Activation():
                row["variant"] = abi.FUNCTIONS.index(op.function)
            case ops.Rope():
                row |= _matrix("y", self.workspace.turns[op.rotation]) | {"head_dim": op.rotation.head_dim}
            case ops.Store():
                row |= self._cache(op.layer)
            case ops.Attend():
                row |= self._cache(op.layer) | {"group": op.group, "scale": op.scale, "window": op.window or 2**31}
                row["first"] = op.skip
        return row

    def _cache(self, layer: int) -> dict[str, int]:
        shape, pages = self.layout.program.cache, self.cache[layer]
        sizes = {"page_bytes": pages.shape[1], "head_bytes": head_bytes(shape), "head_dim": shape.head_dim}
        return {"cache": address(pages), **sizes}


def _by_row(rows: list[Row]) -> tuple[int, int, int]:
    return abi.BY_ROW, 1, ceil_div(_TASK_COLUMNS, int(sum(row["width"] for row in rows)))


def _matrix(role: str, array: Array) -> dict[str, int]:
    return {role: address(array), f"{role}_row": 4 * array.shape[1]}
