"""The tile for Intel's AMX: out[a multiple of ROWS, UNIT] (+)= x as bytes @ two panels.

One AMX product gives the exact integer sums over a step, for 16 rows and a panel. They are then scaled and added just
as in ``fixed_tile.py``, so a row has the same bits from either tile. That scaling, not AMX, is what bounds the speed.
"""

import struct
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES, STEP_HEADER
from abreast.backends.cpu.forms import Form
from abreast.backends.cpu.kernels.fixed_panel import LINE, Operands, Scales, read_four
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I1,
    I8,
    I64,
    TARGET,
    WORDS,
    ask_for,
    at,
    broadcast,
    call,
    multiply_add,
    opaque,
    primitive,
)
from abreast.backends.cpu.kernels.products import PAIRS, finished
from abreast.backends.cpu.kernels.tile import offset, resumed_sums

ROWS = 16
BLOCK_INPUTS = 1024
"""The most in one call. Unpacked, a panel's take 16 KiB and their scales up to 4, which stay in the first cache."""
_LEAD = 2
"""A step's codes are unpacked so many steps before its product."""
_LAG = 4
"""A step's sums are scaled so many steps after its product began, since they come late and by way of memory."""
_RING = 4
_PALETTE = 1


def takes(form: Form) -> bool:
    """Steps of 16 inputs gain nothing, since each step's sums must be scaled."""
    return TARGET.has("amx-int8") and form.input_bytes == 1 and bool(form.kind.group) and (form.step or 0) > 16


def amx(b: Any, name: str, *arguments: Any) -> None:
    call(b, f"llvm.x86.{name}", ir.VoidType(), *(I8(it) if isinstance(it, int) else it for it in arguments))


def on_stack(b: Any, size: int) -> Any:
    """Numba's ``alloca_once`` would clear it, a byte at a time, which takes LLVM minutes to compile."""
    with b.goto_entry_block():
        room = b.alloca(ir.ArrayType(I8, size))
    room.align = LINE
    return b.ptrtoint(room, I64)


def configure(b: Any, shapes: list[tuple[int, int]]) -> None:
    """Gives AMX's first registers their rows, and their bytes a row."""
    rows, row_bytes = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    config, place = struct.pack("<B15x16H16B", _PALETTE, *row_bytes, *rows), on_stack(b, LINE)
    b.store(WORDS(list(struct.unpack(f"<{LANES}i", config))), at(b, place, WORDS))
    amx(b, "ldtilecfg", at(b, place, I8))


@dataclass
class _AmxTile:
    b: Any
    form: Form
    given: Operands

    def __post_init__(self) -> None:
        b, kind = self.b, self.form.kind
        assert kind.group and self.form.step
        self._group, self._step = kind.group, self.form.step
        self._steps = b.mul(self.given.groups, I64(self._group // self._step))
        self._codes = on_stack(b, BLOCK_INPUTS * LANES)
        self._scales = on_stack(b, BLOCK_INPUTS // self._step * 2 * LINE)
        """For each step, a line of scales and one of offsets."""
        self._ring = on_stack(b, _RING * ROWS * LINE)

    def emit(self, tiles: Any, out: Any, out_row: Any, resume: Any) -> None:
        b, given = self.b, self.given
        configure(b, [(ROWS, LINE), (ROWS, self._step), (self._step // 4, LINE)] * 2)
        with cgutils.for_range(b, I64(2)) as panel:
            self._unpack_scales(panel.index)
            codes = offset(b, given.codes, panel.index, given.w_panel)
            with cgutils.for_range(b, tiles) as tile:
                first = b.mul(tile.index, I64(ROWS))
                place = offset(b, offset(b, out, first, out_row), panel.index, LINE)
                ahead = offset(b, given.ahead, b.mul(tile.index, self._steps), given.pace)
                packed = b.select(b.icmp_signed("==", tile.index, I64(0)), codes, I64(0))
                with resumed_sums(b, ROWS, range(1), place, out_row, resume) as self._results:
                    x = offset(b, given.x, first, given.x_row)
                    self._sum(x, packed, offset(b, ahead, panel.index, given.w_panel))
        amx(b, "tilerelease")

    def _unpack_codes(self, codes: Any, step: Any) -> None:
        """Into signed bytes, whose order is already AMX's."""
        b, form, chunks = self.b, self.form, self._step // self.form.chunk
        for chunk in (offset(b, I64(part), step, chunks) for part in range(chunks)):
            packed = offset(b, codes, chunk, LANES * form.chunk * form.kind.bits // 8)
            first = offset(b, self._codes, chunk, LANES * form.chunk)
            for word in range(form.chunk // 4):
                b.store(read_four(b, form, packed, word, lowered=True), at(b, offset(b, first, word, LINE), PAIRS))

    def _unpack_scales(self, panel: Any) -> None:
        b, form, given = self.b, self.form, self.given
        headers, steps = offset(b, given.headers, panel, given.w_panel), self._group // self._step
        with cgutils.for_range(b, given.groups) as group:
            scales = Scales(b, form, offset(b, headers, group.index, given.header_bytes), given)
            with cgutils.for_range(b, I64(steps)) as step:
                place = offset(b, self._scales, offset(b, step.index, group.index, steps), 2 * LINE)
                scale, own = scales.of_step(step.index)
                b.store(scale, at(b, place, FLOATS))
                if form.kind.minima:  # a group that has one offset is one step
                    b.store(own or scales.of_group(), at(b, offset(b, place, 1, LINE), FLOATS))

    def _sum(self, x: Any, packed: Any, ahead: Any) -> None:
        """The first tile unpacks the ``packed`` codes as it goes, so that memory is read at an even pace."""
        b, given = self.b, self.given
        with cgutils.for_range(b, b.add(self._steps, I64(_LEAD + _LAG))) as loop:
            with b.if_then(b.and_(self._is_step(loop.index), b.icmp_signed("!=", packed, I64(0)))):
                self._unpack_codes(packed, loop.index)
            step = b.sub(loop.index, I64(_LEAD))
            with b.if_else(b.trunc(step, I1)) as branches:
                for branch, first in zip(branches, (3, 0), strict=True):
                    with branch:
                        self._multiply(x, step, first)
            with b.if_then(self._is_step(done := b.sub(step, I64(_LAG)))):
                header = offset(b, b.add(x, given.x_headers), done, STEP_HEADER)
                self._add_step(header, done, offset(b, ahead, done, given.pace))

    def _multiply(self, x: Any, step: Any, first: int) -> None:
        """AMX does not rename its registers. So steps take turns with two sets, which begin at ``first``."""
        b, given, (sums, inputs, weights) = self.b, self.given, range(first, first + 3)
        with b.if_then(self._is_step(before := b.sub(step, I64(2)))):
            amx(b, "tilestored64", sums, at(b, self._sums_of(before), I8), I64(LINE))
        with b.if_then(self._is_step(step)):
            amx(b, "tilezero", sums)
            amx(b, "tileloadd64", inputs, at(b, offset(b, b.add(x, given.x_codes), step, self._step), I8), given.x_row)
            amx(b, "tileloadd64", weights, at(b, offset(b, self._codes, step, self._step * LANES), I8), I64(LINE))
            amx(b, "tdpbssd", sums, inputs, weights)

    def _is_step(self, index: Any) -> Any:
        return self.b.icmp_unsigned("<", index, self._steps)

    def _sums_of(self, step: Any) -> Any:
        return offset(self.b, self._ring, self.b.and_(step, I64(_RING - 1)), ROWS * LINE)

    def _add_step(self, header: Any, step: Any, ahead: Any) -> None:
        b, place = self.b, offset(self.b, self._scales, step, 2 * LINE)
        scale, step_offset = (b.load(at(b, offset(b, place, line, LINE), FLOATS)) for line in range(2))
        sums = opaque(b, self._sums_of(step))
        lines = self._step * LANES * self.form.kind.bits // 8 // LINE + 1
        for (row, _), result in self._results.items():
            for line in range(row * lines // ROWS, (row + 1) * lines // ROWS):
                ask_for(b, offset(b, ahead, line, LINE))
            if row % 2 == 0:  # or LLVM would keep an address for each row, in memory
                header = opaque(b, offset(b, header, 2 if row else 0, self.given.x_row))
            own = offset(b, header, row % 2, self.given.x_row)
            total = b.sitofp(b.load(at(b, offset(b, sums, row, LINE), WORDS)), FLOATS)
            value = multiply_add(b, b.fmul(total, broadcast(b, b.load(at(b, own, F32)))), scale, b.load(result))
            if self.form.kind.minima:
                value = multiply_add(b, broadcast(b, b.load(at(b, offset(b, own, 2, 4), F32))), step_offset, value)
            b.store(finished(b, value), result)


def amx_product(form: Form) -> Any:
    """``(rows, out, out_row, resume, *Operands)``. ``ahead`` moves on by ``pace`` for each step of each ROWS rows."""

    def emit(b: Any, rows: Any, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        _AmxTile(b, form, Operands(*operands)).emit(b.udiv(rows, I64(ROWS)), out, out_row, resume)

    return primitive(types.void, *[types.int64] * (3 + len(Operands._fields)), types.float32)(emit)
