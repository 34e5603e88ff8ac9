"""The register tile behind every matrix product: out[rows, UNIT] (+)= x[rows, depth] @ two panels.

Each lane owns one output and sums along the depth in order. So no tile shape, and no cut of the depth into
resumed pieces, changes a bit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES, MOST_CACHED_ROWS, MOST_TILE_ROWS
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    SHORTS,
    TARGET,
    WORDS,
    ask_for,
    at,
    broadcast,
    multiply_add,
    primitive,
    widen_half,
    words,
)
from abreast.core.step import PAGE

Cells = dict[tuple[int, int], Any]
TILE_ROWS = min(MOST_TILE_ROWS, TARGET.accumulators)
CACHED_ROWS = min(MOST_CACHED_ROWS, TARGET.accumulators)
INPUT_BYTES = {"bf16": 2 * LANES, "f16": 2 * LANES, "f32": 4 * LANES}
"""What a panel holds for one input."""


def offset(b: Any, base: Any, index: Any, stride: Any) -> Any:
    index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
    return b.add(base, b.mul(index, stride))


def ask_for_weights(b: Any, rows: int, passing: Any, lines: list[Any]) -> None:
    """A tile of one or two rows has no other after it, so it alone reads its weights."""
    if rows > 2 or not TARGET.reads_faster_once:
        for line in lines:
            ask_for(b, line)
        return
    with b.if_else(b.icmp_signed("!=", passing, I64(0))) as branches:
        for branch, once in zip(branches, (True, False), strict=True):
            with branch:
                for line in lines:
                    ask_for(b, line, once)


@contextmanager
def resumed_sums(b: Any, rows: int, panels: range, out: Any, out_row: Any, resume: Any) -> Iterator[Cells]:
    """A register for each row and panel. It starts from 0, or if ``resume`` from ``out``, and ends up there."""
    places = {
        (row, panel): at(b, offset(b, offset(b, out, row, out_row), panel, 4 * LANES), FLOATS)
        for row in range(rows)
        for panel in panels
    }
    sums = {cell: cgutils.alloca_once_value(b, ir.Constant(FLOATS, None)) for cell in places}
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for cell, place in places.items():
            b.store(b.load(place, align=4), sums[cell])
    yield sums
    for cell, place in places.items():
        b.store(b.load(sums[cell]), place, align=4)


@dataclass
class _Tile:
    """Emits one shape of tile."""

    b: Any
    dtype: str
    rows: int
    panels: range
    _sums: Cells

    def sum(self, x: Any, x_row: Any, w: Any, w_panel: Any, depth: Any, ahead: Any, a_panel: Any, a_step: Any) -> None:
        """Two inputs an iteration. Each also asks for the cache line at any ``ahead``, which moves on by ``a_step``.

        It asks into the second level: keys and values lie on too few sets of the first to wait there.
        """
        b, pairs = self.b, self.b.lshr(depth, I64(1))
        pair_bytes = 2 * INPUT_BYTES[self.dtype]
        with cgutils.for_range(b, pairs) as loop:
            for panel in self.panels if ahead else ():
                line = offset(b, offset(b, ahead, panel, a_panel), loop.index, a_step)
                for part in range(pair_bytes // 64):
                    ask_for(b, offset(b, line, part, 64))
            for odd in (0, 1):
                self._input(offset(b, x, loop.index, 8), x_row, offset(b, w, loop.index, pair_bytes), w_panel, odd)
        with b.if_then(b.trunc(depth, ir.IntType(1))):
            self._input(offset(b, x, pairs, 8), x_row, offset(b, w, pairs, pair_bytes), w_panel, 0)

    def _input(self, x: Any, x_row: Any, w: Any, w_panel: Any, odd: int) -> None:
        b = self.b
        weights = {panel: self._weights(offset(b, w, panel, w_panel), odd) for panel in self.panels}
        for row in range(self.rows):
            value = broadcast(b, b.load(at(b, offset(b, offset(b, x, row, x_row), odd, 4), F32)))
            for panel, weight in weights.items():
                b.store(multiply_add(b, value, weight, b.load(self._sums[row, panel])), self._sums[row, panel])

    def _weights(self, pair: Any, odd: int) -> Any:
        b = self.b
        if self.dtype == "bf16":
            if not odd:
                # Keeps LLVM from holding this load for the odd input too, for which no register is left.
                lanes = b.load(at(b, pair, WORDS), align=4)
                b.fence("acquire", "singlethread")
                return b.bitcast(b.shl(lanes, words(16)), FLOATS)
            return b.bitcast(b.and_(b.load(at(b, pair, WORDS), align=4), words(-0x10000)), FLOATS)
        address = offset(b, pair, odd, INPUT_BYTES[self.dtype])
        if self.dtype == "f16":
            return widen_half(b, b.load(at(b, address, SHORTS), align=2))
        return b.load(at(b, address, FLOATS), align=4)


def each_shape(b: Any, rows: Any, widens: bool, emit: Callable[[int, range], None], most: int = TILE_ROWS) -> None:
    """Branches on the number of rows. Few rows take both panels at once, to have enough independent sums."""
    done = b.append_basic_block()
    switch = b.switch(rows, done)
    for count in range(1, most + 1):
        block = b.append_basic_block()
        switch.add_case(I64(count), block)
        b.position_at_end(block)
        together = 2 * count + widens <= TARGET.accumulators  # widening the weights takes a register too
        for panels in [range(2)] if together else [range(1), range(1, 2)]:
            emit(count, panels)
        b.branch(done)
    b.position_at_end(done)


def _float_tiles(
    b: Any, dtype: str, rows: Any, out: Any, out_row: Any, resume: Any, fill: Callable[..., None], most: int = TILE_ROWS
) -> None:

    def emit(count: int, panels: range) -> None:
        with resumed_sums(b, count, panels, out, out_row, resume) as sums:
            fill(_Tile(b, dtype, count, panels, sums))

    each_shape(b, rows, dtype == "bf16", emit, most)


def product(dtype: str) -> Any:
    """``(rows, out, out_row, resume, x, x_row, w, w_panel, depth, ahead, ahead_panel, ahead_step)``"""

    def emit(b: Any, rows: Any, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        _float_tiles(b, dtype, rows, out, out_row, resume, lambda tile: tile.sum(*operands))

    return primitive(types.void, *[types.int64] * 12)(emit)


@primitive(types.void, *[types.int64] * 8)
def cached_product(b: Any, rows: Any, out: Any, out_row: Any, *operands: Any) -> None:
    """``(rows, out, out_row, x, x_row, w, w_panel, depth)``, for f32 panels that are in the cache already."""
    _float_tiles(b, "f32", rows, out, out_row, I64(0), lambda tile: tile.sum(*operands, None, None, None), CACHED_ROWS)


def paged_product(dtype: str) -> Any:
    return primitive(types.void, *[types.int64] * 12)(lambda b, *arguments: _paged_product(b, dtype, *arguments))


def _paged_product(b: Any, dtype: str, rows: Any, out: Any, out_row: Any, *operands: Any) -> None:
    """A product whose panels go on, PAGE inputs at a time, in the pages that ``table`` lists.

    Meanwhile it asks for as much at ``ahead``, in the pages of ``ahead_table`` up to its entry ``ahead_last``.
    """
    x, x_row, w, table, page_bytes, depth, ahead, ahead_table, ahead_last = operands
    pages = b.udiv(b.add(depth, I64(PAGE - 1)), I64(PAGE))
    panel, pace = I64(PAGE * INPUT_BYTES[dtype]), 2 * INPUT_BYTES[dtype]

    def least(one: Any, other: Any) -> Any:
        return b.select(b.icmp_signed("<", one, other), one, other)

    def panels(base: Any, listed: Any, index: Any) -> Any:
        return offset(b, base, b.sext(b.load(at(b, offset(b, listed, index, 4), I32)), I64), page_bytes)

    def fill(tile: _Tile) -> None:
        with cgutils.for_range(b, pages) as loop:
            own, later = panels(w, table, loop.index), panels(ahead, ahead_table, least(loop.index, ahead_last))
            inputs = least(I64(PAGE), offset(b, depth, loop.index, -PAGE))
            tile.sum(offset(b, x, loop.index, 4 * PAGE), x_row, own, panel, inputs, later, panel, pace)

    _float_tiles(b, dtype, rows, out, out_row, I64(0), fill)
