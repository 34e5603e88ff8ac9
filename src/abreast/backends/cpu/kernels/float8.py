"""Kernels for float8 weights, which are widened in registers and meet float32 inputs.

A group is summed in order, and then scaled and added, each lane for its own output. So no tile shape changes a bit.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.kernels.fixed_panel import LINE
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    SHORTS,
    WORDS,
    at,
    broadcast,
    floats,
    inline,
    load,
    multiply_add,
    primitive,
    store,
    widen_half,
)
from abreast.backends.cpu.kernels.maths import load_first
from abreast.backends.cpu.kernels.quantized import ordered_row
from abreast.backends.cpu.kernels.records import as_frame, as_matmul, as_quantize
from abreast.backends.cpu.kernels.sweep import add_bias, sweep
from abreast.backends.cpu.kernels.tile import ask_for_weights, each_shape, offset

_CHUNK = 8
"""Inputs in one iteration of the inner loop."""
_GAIN = 256.0
"""With its sign in place and the rest one bit lower, a float8 is the float16 of 1/256 of its value."""


@dataclass
class _Tile:
    b: Any
    rows: int
    panels: range

    def emit(self, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        x, x_row, w, w_panel, groups, chunks, header_bytes, ahead, pace, passing = operands
        b, cells = self.b, [(row, panel) for row in range(self.rows) for panel in self.panels]
        places = {cell: at(b, offset(b, offset(b, out, cell[0], out_row), cell[1], LINE), FLOATS) for cell in cells}
        nothing, code_bytes = ir.Constant(FLOATS, None), LANES * _CHUNK
        self._sums = {cell: cgutils.alloca_once(b, FLOATS) for cell in cells}
        with b.if_then(b.icmp_signed("==", resume, I64(0))):
            for place in places.values():
                b.store(nothing, place, align=4)
        scale_mask = broadcast(b, b.select(b.icmp_signed("==", header_bytes, I64(LINE)), I32(-256), I32(-1)))
        with cgutils.for_range(b, groups) as group:
            start = offset(b, w, group.index, offset(b, header_bytes, chunks, code_bytes))
            for total in self._sums.values():
                b.store(nothing, total)
            with cgutils.for_range(b, chunks) as chunk:
                iteration = offset(b, chunk.index, group.index, chunks)
                lines = [offset(b, offset(b, ahead, iteration, pace), it, LINE) for it in range(code_bytes // LINE)]
                wanted = [offset(b, line, panel, w_panel) for panel in self.panels for line in lines]
                ask_for_weights(b, self.rows, passing, wanted)
                codes = offset(b, b.add(start, header_bytes), chunk.index, code_bytes)
                for index in range(_CHUNK):
                    self._input(offset(b, x, iteration, 4 * _CHUNK), x_row, codes, w_panel, index)
            for panel in self.panels:
                words = b.load(at(b, offset(b, start, panel, w_panel), WORDS), align=4)
                scale = b.bitcast(b.and_(words, scale_mask), FLOATS)
                for row in range(self.rows):
                    total, place = b.load(self._sums[row, panel]), places[row, panel]
                    b.store(multiply_add(b, total, scale, b.load(place, align=4)), place, align=4)

    def _input(self, x: Any, x_row: Any, codes: Any, w_panel: Any, index: int) -> None:
        b = self.b
        weights = {panel: self._weights(offset(b, codes, panel, w_panel), index) for panel in self.panels}
        for row in range(self.rows):
            value = broadcast(b, b.load(at(b, offset(b, offset(b, x, row, x_row), index, 4), F32)))
            for panel, weight in weights.items():
                b.store(multiply_add(b, value, weight, b.load(self._sums[row, panel])), self._sums[row, panel])
        if self.rows > 2:  # keeps LLVM from hoisting the next input's loads, for which no register is left
            b.fence("acquire", "singlethread")

    def _weights(self, codes: Any, index: int) -> Any:
        b = self.b
        lanes = b.load(at(b, offset(b, codes, index // 2, 2 * LANES), SHORTS), align=4)
        high = lanes if index % 2 else b.shl(lanes, SHORTS([8] * LANES))
        return widen_half(b, b.and_(b.ashr(high, SHORTS([1] * LANES)), SHORTS([0xBF80 - 0x10000] * LANES)))


@primitive(types.void, *[types.int64] * 14)
def _product(b: Any, rows: Any, *operands: Any) -> None:
    each_shape(b, rows, True, lambda count, panels: _Tile(b, count, panels).emit(*operands))


@sweep
@inline
def _multiply(op: Any, rows: int, out: int, x: int, w: int, first: int, steps: int, ahead: int, pace: int) -> None:
    _product(
        rows, out, op.out_row, first, x + 4 * first * op.group, op.x_row, w + first * (op.panel // op.groups), op.half,
        steps, op.group // _CHUNK, op.header_bytes, ahead, pace, op.passing,
    )  # fmt: skip


def in_order(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_quantize(op_at), as_frame(frame_at)
    for row in range(lo, hi):
        x, n = ordered_row(op, frame, row, thread), op.depth
        for j in range(0, op.groups * op.group, LANES):
            store(floats(op.out + row * op.out_row), j, load_first(x, min(j, n), n - j, 0.0))


def linear(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, rows = as_matmul(op_at), as_frame(frame_at).rows
    for unit in range(lo, hi):
        _multiply(op, rows, unit, op.groups, op.panel // op.groups, op.groups * op.group // _CHUNK)
        for row in range(rows):
            sums = floats(op.out + row * op.out_row)
            for j in range(UNIT * unit, UNIT * (unit + 1), LANES):
                store(sums, j, load(sums, j) * _GAIN)
        add_bias(op, rows, unit)
