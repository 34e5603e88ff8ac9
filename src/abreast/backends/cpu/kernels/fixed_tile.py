"""The register tile for fixed-point weights: out[rows, UNIT] (+)= quantized x @ two panels, a group at a time.

A group's sum is an exact integer. Groups are scaled and added in order, in float32, each lane for its own output. So
here too, no tile shape changes a bit.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import GROUP_HEADER, LANES, Form
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    SHORTS,
    TARGET,
    WORDS,
    at,
    broadcast,
    multiply_add,
    primitive,
    words,
)
from abreast.backends.cpu.kernels.products import (
    BYTES_ARE_SIGNED,
    PAIRS,
    SUMS_IN_HALVES,
    add_byte_products,
    add_half_products,
    add_pair_products,
    joined_halves,
    look_up,
)
from abreast.backends.cpu.kernels.tile import TILE_ROWS, ask_for_weights, each_shape, offset, resumed_sums

ROW_BYTES = 16
"""Of each row's codes, in one iteration of the inner loop."""
_WORDS = ROW_BYTES // 4
_LINE = 4 * LANES
_BYTES = ir.VectorType(I8, LANES)


@dataclass
class _FixedTile:
    b: Any
    form: Form
    rows: int
    panels: range

    @property
    def _in_halves(self) -> bool:
        return self.form.narrow and SUMS_IN_HALVES

    def emit(self, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        x, x_row, headers, w, w_panel, scales, groups, iterations, ahead, a_step, passing = operands
        b, parts = self.b, 8 * self.form.input_bytes // self.form.bits  # the words of inputs that meet one of codes
        with resumed_sums(b, self.rows, self.panels, out, out_row, resume) as results:
            self._sums = {cell: cgutils.alloca_once(b, PAIRS if self._in_halves else WORDS) for cell in results}
            with cgutils.for_range(b, groups) as group:
                header = [
                    offset(b, offset(b, headers, row, x_row), group.index, GROUP_HEADER) for row in range(self.rows)
                ]
                for (row, _), total in self._sums.items():
                    b.store(b.bitcast(self._start(header[row]), total.type.pointee), total)
                with cgutils.for_range(b, iterations) as loop:
                    iteration = offset(b, loop.index, group.index, iterations)
                    for word in range(_WORDS):
                        line, part = divmod(word, parts)
                        if part == 0:
                            first = offset(b, offset(b, ahead, iteration, a_step), line, _LINE)
                            wanted = [offset(b, first, panel, w_panel) for panel in self.panels]
                            ask_for_weights(b, self.rows, passing, wanted)
                        inputs = offset(b, offset(b, x, iteration, ROW_BYTES), word, 4)
                        codes = offset(b, offset(b, w, iteration, _WORDS // parts * _LINE), line, _LINE)
                        self._word(inputs, x_row, codes, w_panel, part)
                for panel in self.panels:
                    scale = self._scale(offset(b, scales, panel, w_panel), group.index)
                    for row in range(self.rows):
                        total, result = b.load(self._sums[row, panel]), results[row, panel]
                        total = b.sitofp(joined_halves(b, total) if self._in_halves else total, FLOATS)
                        value = b.fmul(total, broadcast(b, b.load(at(b, header[row], F32))))
                        b.store(multiply_add(b, value, scale, b.load(result)), result)

    def _scale(self, scales: Any, group: Any) -> Any:
        b, unit = self.b, self.form.exponent_unit
        place = at(b, offset(b, scales, group, self.form.scale_bytes * LANES), _BYTES if unit else SHORTS)
        scale = b.bitcast(b.shl(b.zext(b.load(place, align=2), WORDS), words(23 if unit else 16)), FLOATS)
        return b.fmul(scale, FLOATS([unit] * LANES)) if unit else scale

    def _start(self, header: Any) -> Any:
        """Takes off what the weights' lift adds."""
        if self.form.input_bytes == 2 or BYTES_ARE_SIGNED:
            return words(0)
        return broadcast(self.b, self.b.load(at(self.b, self.b.add(header, I64(4)), I32)))

    def _word(self, x: Any, x_row: Any, codes: Any, w_panel: Any, part: int) -> None:
        b = self.b
        weights = {panel: self._weights(offset(b, codes, panel, w_panel), part) for panel in self.panels}
        for row in range(self.rows):
            value = broadcast(b, b.load(at(b, offset(b, x, row, x_row), I32)))
            for panel, weight in weights.items():
                total = b.load(self._sums[row, panel])
                if self.form.input_bytes == 2:
                    total = add_pair_products(b, total, b.bitcast(value, PAIRS), b.bitcast(weight, PAIRS))
                else:
                    total = (add_half_products if self._in_halves else add_byte_products)(b, total, value, weight)
                b.store(total, self._sums[row, panel])
        if self.rows > 2:  # keeps LLVM from hoisting the next word's loads, for which no register is left
            b.fence("acquire", "singlethread")

    def _weights(self, codes: Any, part: int) -> Any:
        b, form = self.b, self.form
        lanes = b.load(at(b, codes, WORDS), align=4)
        if form.levels and form.input_bytes == 2:  # a level in the high byte, and in the low one level 0, which is 0
            moved = b.shl(lanes, words(8 - 4 * part)) if part < 3 else b.lshr(lanes, words(4))
            return look_up(b, list(form.levels), b.and_(moved, words(0x0F000F00)))
        if form.levels:
            places = b.and_(b.lshr(lanes, words(4 * part)), words(0x0F0F0F0F))
            return look_up(b, [level if BYTES_ARE_SIGNED else level + form.lift for level in form.levels], places)
        return b.xor(lanes, words(0x80808080 - 2**32)) if form.bits == 8 and BYTES_ARE_SIGNED else lanes


def most_rows(form: Form) -> int:
    """The mask and the table of levels take two registers, which AVX2 has only with a row less."""
    return TILE_ROWS - (bool(form.levels) and TARGET.has("avx2") and not TARGET.has("avx512f"))


def fixed_product(form: Form) -> Any:
    """``(rows, out, out_row, resume, x, x_row, headers, w, w_panel, scales, groups, iterations, ahead, ahead_step,
    passing)``"""

    def emit(b: Any, rows: Any, *operands: Any) -> None:
        each_shape(
            b, rows, True, lambda count, panels: _FixedTile(b, form, count, panels).emit(*operands), most_rows(form)
        )

    return primitive(types.void, *[types.int64] * 15)(emit)
