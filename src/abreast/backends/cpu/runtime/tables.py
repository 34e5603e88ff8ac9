"""Lowers a program, once, to the tables that the pool walks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import address, row_floats
from abreast.backends.cpu.narrow import Narrow, codes_start
from abreast.backends.cpu.runtime.exchange import KERNELS as BOARD_KERNELS
from abreast.backends.cpu.runtime.exchange import Board
from abreast.backends.cpu.runtime.layout import Layout, Workspace, head_bytes
from abreast.backends.cpu.weights import packing
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.core.sizes import MIB, ceil_div
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.stages import Stage, depth
from abreast.weights.source import QUANTIZED, STORAGE, WeightSource
from abreast.weights.view import Weight

Row = dict[str, float]
"""Fields of an op's record."""
Share = tuple[int, int, int]
"""How threads divide a stage: its axis, units and grain."""
PICK_KERNEL = "sample.pick"
_KERNELS = {
    ops.Norm: ["rows.norm"],
    ops.Add: ["rows.add"],
    ops.Activation: ["rows.activation"],
    ops.Rope: ["rows.rope"],
    ops.Select: ["rows.select"],
    ops.Store: ["attention.write"],
    ops.Attend: ["attention.attend"],
    ops.Route: ["experts.dispatch", "experts.route"],
    ops.Mix: ["experts.mix"],
    ops.Gather: [],
}
_NARROWERS = {"q16": "fixed.to_shorts", "q8": "fixed.to_bytes"}
_ONCE = abi.ONCE, 1, 1
_TASK_COLUMNS = 3072
"""A row-wise task writes at least this many values. Fewer are done sooner than another thread can be told."""
_CACHE_A_THREAD = 32 * MIB
"""The most of the last level that a thread may have to itself."""


def kernel_names(op: ops.Op, source: WeightSource) -> list[str]:
    """The op's own kernel, and any other that it needs."""
    if isinstance(op, Narrow):
        return [_NARROWERS.get(op.dtype, "quantized.narrow")]
    if not op.matrices:
        return _KERNELS[type(op)]
    dtype = source.dtype(op.matrices[0])
    module = "quantized" if dtype in QUANTIZED else "fixed" if dtype in abi.FIXED else "linear"
    if isinstance(op, ops.Embed):
        return ["quantized.embed" if dtype in QUANTIZED else f"{module}.embed.{dtype}"]
    return [*["experts.linear"] * isinstance(op, ops.Experts), f"{module}.linear.{dtype}"]


class Leg(NamedTuple):
    """Stages for one native call, and the op that Python sees to after them.

    That is a gather; a route, after which it is known which experts to read; or an op whose weights are streamed, and
    whose stage is ``last``.
    """

    first: int
    last: int
    then: ops.Op | None = None


class Tables(NamedTuple):
    stages: Array
    ops: Array
    body: list[Leg]
    head: list[Leg]
    """The stage after its last one picks."""
    orders: list[Array]
    """What the ops point to, to be kept alive."""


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
    _stages: list[tuple[int, ...]] = field(default_factory=list)
    _linear: list[int] = field(default_factory=list)
    _ops: list[Row] = field(default_factory=list)
    _orders: list[Array] = field(default_factory=list)

    def tables(self) -> Tables:
        body, head = list(self._legs(self.layout.body)), list(self._legs(self.layout.head))
        logits = self.layout.program.logits
        sizes = {"width": logits.width, "depth": self.sampleable}
        self._append([{"kernel": self.kernels[PICK_KERNEL], **self._value("x", logits), **sizes}], (abi.BY_ROW, 1, 1))
        names = abi.OP.names or ()
        table = np.array([tuple(row.get(name, 0) for name in names) for row in self._ops], abi.OP)
        stages, linear = np.array(self._stages, abi.STAGE), np.array(self._linear or [0])
        stages["upcoming"] = linear[np.searchsorted(linear, np.arange(len(stages)), "right") % len(linear)]
        return Tables(stages, table, body, head, self._orders)

    def _append(self, rows: list[Row], share: Share) -> None:
        self._stages.append((len(self._ops), len(self._ops) + len(rows), *share, 0))
        self._ops.extend(rows)

    def _legs(self, part: list[Stage]) -> Iterator[Leg]:
        first = len(self._stages)
        for whole in part:
            apart = [op for op in whole if any(map(self.weights.is_streamed, op.weights))]
            for stage in [(op,) for op in whole] if apart else [whole]:
                op = stage[0]
                self._lower(stage)
                pauses = (
                    self.board is None
                    if isinstance(op, ops.Gather)
                    else isinstance(op, ops.Route) and self.weights.stream
                )
                if op in apart or pauses:
                    yield Leg(first, len(self._stages) - (op in apart), op)
                    first = len(self._stages)
        yield Leg(first, len(self._stages))

    def _lower(self, stage: Stage) -> None:
        op = stage[0]
        if isinstance(op, ops.Gather):
            if self.board:
                self._gather(op, self.board)
            return
        rows = [self._op(each) for each in stage]
        if isinstance(op, ops.Attend):
            self._append(rows, (abi.BY_QUERY_BLOCK, self.layout.program.cache.heads, 1))
        elif isinstance(op, ops.Linear | ops.Experts):
            units = 0
            for row in rows:
                row["first_unit"], row["units"] = units, ceil_div(int(row["width"]), abi.UNIT)
                units += int(row["units"])
            if isinstance(op, ops.Linear) and not self.weights.is_streamed(op.weight):
                self._linear.append(len(self._stages))
            self._append(rows, (abi.ONCE, units, 1))
        else:
            if isinstance(op, ops.Route):
                self._append([rows[0] | {"kernel": self.kernels["experts.route"]}], _ONCE)
            self._append(rows, _by_row(rows, depth(op)))

    def _gather(self, op: ops.Gather, shared: Board) -> None:
        own = op.parts[self.rank]
        row: Row = {"board": shared.address, "y_row": 4 * row_floats(op.width), "first": own.start, "count": len(own)}
        row |= self._value("x", op.x) | self._value("out", op.out)
        row["variant"] = (None, "tokens", "positions").index(op.by)
        put, meet, take = (row | {"kernel": self.kernels[name]} for name in BOARD_KERNELS)
        put["width"], take["width"] = op.x.width, op.out.width
        self._append([put], _by_row([put], op.x.depth))
        self._append([meet], _ONCE)
        if op.out.width:
            self._append([take], _by_row([take], op.x.depth))

    def _value(self, role: str, value: ops.Value | None) -> dict[str, int]:
        return {} if value is None else _matrix(role, self.workspace.values[value])

    def _op(self, op: ops.Op) -> Row:
        names = kernel_names(op, self.source)
        row: Row = {"kernel": self.kernels[names[0]]}
        for role, value in (*zip("xy", op.inputs, strict=False), ("out", op.output)):
            row |= self._value(role, value)
        row["width"] = (op.output or op.inputs[0]).width
        place = self.weights.address
        match op:
            case ops.Embed():
                row |= self._packed(op.table) | {"first": op.table.rows.start, "count": len(op.table.rows)}
                row["variant"] = op.by == "positions"
            case ops.Linear():
                row |= self._packed(op.weight) | {"bias": place(op.bias)}
            case ops.Experts():
                row |= self._packed(op.matrices[0]) | {"inner": self.kernels[names[1]], "count": len(op.matrices)}
                row["stride"] = 2 * row["half"]
            case ops.Route():
                row |= {"count": op.scores.width, "group": op.out.depth, "variant": op.normalise}
            case ops.Mix():
                row["group"] = op.x.depth
            case Narrow():
                row |= _groups(op.x.width, op.group, op.dtype) | {"depth": op.x.width}
                row["variant"] = op.dtype in abi.NARROWINGS and abi.NARROWINGS.index(op.dtype)
                row |= self._order(op.ordered_like) if op.ordered_like else {}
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
                row["first"], row["cap"] = op.skip, op.cap or 0.0
        return row

    def _packed(self, weight: Weight) -> Row:
        panel = packing.panel_bytes(weight, self.source)
        row: Row = {"weight": self.weights.address(weight), "depth": weight.columns, "panel": panel}
        row["half"] = packing.units_of(weight) * panel
        row["passing"] = self.weights.size > _CACHE_A_THREAD * self.layout.threads
        if (dtype := self.source.dtype(weight)) not in STORAGE:
            grouping = self.source.grouping(weight)
            row |= _groups(weight.columns, grouping.size, dtype)
            row |= {"word_bytes": packing.word_bytes(weight, self.source), "scale": grouping.zero_step}
        return row

    def _order(self, weights: tuple[Weight, ...]) -> Row:
        orders = [self.source.order(weight) for weight in weights]
        self._orders.append(np.array([range(weights[0].columns) if it is None else it for it in orders], np.int32))
        return {"weight": address(self._orders[-1]), "stride": self._orders[-1][0].nbytes * (len(weights) > 1)}

    def _cache(self, layer: int) -> dict[str, int]:
        shape, pages = self.layout.program.cache, self.cache[layer]
        sizes = {"page_bytes": pages.shape[1], "head_bytes": head_bytes(shape), "head_dim": shape.head_dim}
        return {"cache": address(pages), **sizes}


def _groups(columns: int, size: int, dtype: str) -> Row:
    groups = ceil_div(columns, size)
    return {"group": size, "groups": groups, "codes": codes_start(groups, dtype)}


def _by_row(rows: list[Row], each: int) -> Share:
    return abi.BY_ROW, each, ceil_div(_TASK_COLUMNS, int(sum(row["width"] for row in rows)))


def _matrix(role: str, array: Array) -> dict[str, int]:
    return {role: address(array), f"{role}_row": 4 * array.shape[1]}
