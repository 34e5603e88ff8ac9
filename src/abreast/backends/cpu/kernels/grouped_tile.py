"""The register tile for quantized weights: out[rows, UNIT] (+)= quantized x @ two panels, a group at a time.

Within a group, int16 activations meet the codes and the sum is an exact integer. Groups are added in order, in float32,
each lane for its own output. So here too, no tile shape changes a bit.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    SHORTS,
    VECTOR,
    WORDS,
    at,
    broadcast,
    multiply_add,
    primitive,
    widen_half,
    words,
)
from abreast.backends.cpu.kernels.products import PAIRS, add_pair_products
from abreast.backends.cpu.kernels.tile import ask_for_weights, each_shape, offset

CHUNK = 8
"""Inputs in one iteration of the inner loop."""
_WORD_BYTES = 4 * LANES


@dataclass
class _GroupedTile:
    b: Any
    dtype: str
    rows: int
    panels: range

    def emit(
        self,
        out: Any,
        out_row: Any,
        resume: Any,
        x: Any,
        x_row: Any,
        totals: Any,
        w: Any,
        w_panel: Any,
        groups: Any,
        chunks: Any,
        word_bytes: Any,
        ahead: Any,
        a_step: Any,
        zero_step: Any,
        passing: Any,
    ) -> None:
        b, cells = self.b, [(row, panel) for row in range(self.rows) for panel in self.panels]
        places = {
            cell: at(b, offset(b, offset(b, out, cell[0], out_row), cell[1], _WORD_BYTES), FLOATS) for cell in cells
        }
        nothing = ir.Constant(FLOATS if self.dtype == "f8" else WORDS, None)
        self._sums = {cell: cgutils.alloca_once_value(b, nothing) for cell in cells}
        with b.if_then(b.icmp_signed("==", resume, I64(0))):
            for place in places.values():
                b.store(ir.Constant(FLOATS, None), place, align=4)
        code_bytes, x_bytes = (
            LANES * CHUNK // (2 if self.dtype == "i4" else 1),
            CHUNK * (4 if self.dtype == "f8" else 2),
        )
        scale_mask = broadcast(b, b.select(b.icmp_signed("==", word_bytes, I64(_WORD_BYTES)), I32(-256), I32(-1)))
        with cgutils.for_range(b, groups) as group:
            start, before = (
                offset(b, w, group.index, offset(b, word_bytes, chunks, code_bytes)),
                b.mul(group.index, chunks),
            )
            for total in self._sums.values():
                b.store(nothing, total)
            with cgutils.for_range(b, chunks) as chunk:
                iteration = b.add(before, chunk.index)
                lines = [offset(b, offset(b, ahead, iteration, a_step), part, 64) for part in range(code_bytes // 64)]
                wanted = [offset(b, line, panel, w_panel) for panel in self.panels for line in lines]
                ask_for_weights(b, self.rows, passing, wanted)
                codes = offset(b, b.add(start, word_bytes), chunk.index, code_bytes)
                for pair in range(CHUNK // 2):
                    self._pair(offset(b, x, iteration, x_bytes), x_row, codes, w_panel, pair)
            for panel in self.panels:
                first = offset(b, start, panel, w_panel)
                scale = b.bitcast(b.and_(b.load(at(b, first, WORDS), align=4), scale_mask), FLOATS)
                zero = b.load(at(b, offset(b, b.add(first, word_bytes), -1, _WORD_BYTES), WORDS), align=4)
                middle = FLOATS([128.0 * (self.dtype == "i8")] * LANES)  # its codes are held signed
                less = multiply_add(
                    b, b.sitofp(b.and_(zero, words(0xFF)), FLOATS), broadcast(b, b.fneg(zero_step)), middle
                )
                for row in range(self.rows):
                    value = b.load(self._sums[row, panel])
                    if self.dtype != "f8":
                        total = b.load(at(b, offset(b, offset(b, totals, row, x_row), group.index, 4), F32))
                        value = multiply_add(b, less, broadcast(b, total), b.sitofp(value, FLOATS))
                    place = places[row, panel]
                    b.store(multiply_add(b, value, scale, b.load(place, align=4)), place, align=4)

    def _pair(self, x: Any, x_row: Any, codes: Any, w_panel: Any, pair: int) -> None:
        b = self.b
        for odd in (0, 1) if self.dtype == "f8" else (0,):
            weights = {panel: self._weights(offset(b, codes, panel, w_panel), pair, odd) for panel in self.panels}
            for row in range(self.rows):
                inputs = offset(b, x, row, x_row)
                if self.dtype == "f8":
                    value = broadcast(b, b.load(at(b, offset(b, inputs, 2 * pair + odd, 4), F32)))
                else:
                    value = b.bitcast(broadcast(b, b.load(at(b, offset(b, inputs, pair, 4), I32))), PAIRS)
                for panel, weight in weights.items():
                    total = b.load(self._sums[row, panel])
                    if self.dtype == "f8":
                        total = multiply_add(b, value, weight, total)
                    else:
                        total = add_pair_products(b, total, value, weight)
                    b.store(total, self._sums[row, panel])
            if self.rows > 2:  # keeps LLVM from hoisting the next pair's loads, for which no register is left
                b.fence("acquire", "singlethread")

    def _weights(self, codes: Any, pair: int, odd: int) -> Any:
        b = self.b
        if self.dtype == "i4":  # the pair is the inputs j and j + 4, and narrowing orders the activations to match
            shifted = b.lshr(b.load(at(b, codes, PAIRS), align=4), PAIRS([4 * pair] * 2 * LANES))
            return b.and_(shifted, PAIRS([15] * 2 * LANES))
        address = offset(b, codes, pair, 2 * LANES)
        if self.dtype == "i8":
            return b.sext(b.load(at(b, address, ir.VectorType(I8, 2 * LANES)), align=4), PAIRS)
        # With its sign in place and the rest one bit lower, a float8 is the float16 of 1/256 of its value.
        lanes = b.load(at(b, address, SHORTS), align=4)
        high = lanes if odd else b.shl(lanes, SHORTS([8] * LANES))
        return widen_half(b, b.and_(b.ashr(high, SHORTS([1] * LANES)), SHORTS([0xBF80 - 0x10000] * LANES)))


def grouped_product(dtype: str) -> Any:
    """``(rows, out, out_row, resume, x, x_row, totals, w, w_panel, groups, chunks, word_bytes, ahead, ahead_step,
    zero_step, passing)``"""

    def emit(b: Any, rows: Any, *operands: Any) -> None:
        each_shape(b, rows, True, lambda count, panels: _GroupedTile(b, dtype, count, panels).emit(*operands))

    return primitive(types.void, *[types.int64] * 14, types.float32, types.int64)(emit)


def _store_codes(b: Any, address: Any, values: Any, interleaved: Any) -> None:
    codes = b.trunc(b.bitcast(values, WORDS), SHORTS)
    order = [start + j + half for start in range(0, LANES, CHUNK) for j in range(4) for half in (0, 4)]
    b.store(b.select(interleaved, b.shuffle_vector(codes, codes, WORDS(order)), codes), at(b, address, SHORTS), align=2)


store_codes = primitive(types.void, types.int64, VECTOR, types.boolean)(_store_codes)
"""The low 16 bits of each lane."""
