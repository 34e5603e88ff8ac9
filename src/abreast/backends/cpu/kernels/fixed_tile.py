"""The register tile for fixed-point weights: out[rows, UNIT] (+)= quantized x @ two panels, a group at a time.

A group's sum is an exact integer. Groups are scaled and added in order, in float32, each lane for its own output. So
here too, no tile shape changes a bit.
"""

from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import GROUP_HEADER, LANES, LEVELS
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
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
from abreast.backends.cpu.kernels.products import BYTES_ARE_SIGNED, PAIRS, add_byte_products, add_pair_products, look_up
from abreast.backends.cpu.kernels.tile import TILE_ROWS, ask_for_weights, each_shape, offset, resumed_sums

ROW_BYTES = 16
"""Of each row's codes, in one iteration of the inner loop."""
_WORDS = ROW_BYTES // 4
_LINE = 4 * LANES


@dataclass
class _FixedTile:
    b: Any
    dtype: str
    rows: int
    panels: range

    def emit(self, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        x, x_row, headers, w, w_panel, scales, groups, iterations, ahead, a_step, passing = operands
        b, lines = self.b, _WORDS // (2 if self.dtype == "q4" else 1)
        with resumed_sums(b, self.rows, self.panels, out, out_row, resume) as results:
            self._sums = {cell: cgutils.alloca_once(b, WORDS) for cell in results}
            with cgutils.for_range(b, groups) as group:
                header = [
                    offset(b, offset(b, headers, row, x_row), group.index, GROUP_HEADER) for row in range(self.rows)
                ]
                for (row, _), total in self._sums.items():
                    b.store(self._start(header[row]), total)
                with cgutils.for_range(b, iterations) as loop:
                    iteration = offset(b, loop.index, group.index, iterations)
                    for word in range(_WORDS):
                        line = word * lines // _WORDS
                        if word * lines % _WORDS == 0:
                            first = offset(b, offset(b, ahead, iteration, a_step), line, _LINE)
                            wanted = [offset(b, first, panel, w_panel) for panel in self.panels]
                            ask_for_weights(b, self.rows, passing, wanted)
                        inputs = offset(b, offset(b, x, iteration, ROW_BYTES), word, 4)
                        codes = offset(b, offset(b, w, iteration, lines * _LINE), line, _LINE)
                        self._word(inputs, x_row, codes, w_panel, word % 2)
                for panel in self.panels:
                    place = at(b, offset(b, offset(b, scales, panel, w_panel), group.index, 2 * LANES), SHORTS)
                    scale = b.bitcast(b.shl(b.zext(b.load(place, align=2), WORDS), words(16)), FLOATS)
                    for row in range(self.rows):
                        total, result = b.sitofp(b.load(self._sums[row, panel]), FLOATS), results[row, panel]
                        value = b.fmul(total, broadcast(b, b.load(at(b, header[row], F32))))
                        b.store(multiply_add(b, value, scale, b.load(result)), result)

    def _start(self, header: Any) -> Any:
        """Takes off what it adds that the weights' codes are counted from -128."""
        if self.dtype == "q16" or BYTES_ARE_SIGNED:
            return words(0)
        return broadcast(self.b, self.b.load(at(self.b, self.b.add(header, I64(4)), I32)))

    def _word(self, x: Any, x_row: Any, codes: Any, w_panel: Any, odd: int) -> None:
        b = self.b
        weights = {panel: self._weights(offset(b, codes, panel, w_panel), odd) for panel in self.panels}
        for row in range(self.rows):
            value = broadcast(b, b.load(at(b, offset(b, x, row, x_row), I32)))
            for panel, weight in weights.items():
                total = b.load(self._sums[row, panel])
                if self.dtype == "q16":
                    total = add_pair_products(b, total, b.bitcast(value, PAIRS), b.bitcast(weight, PAIRS))
                else:
                    total = add_byte_products(b, total, value, weight)
                b.store(total, self._sums[row, panel])
        if self.rows > 2:  # keeps LLVM from hoisting the next word's loads, for which no register is left
            b.fence("acquire", "singlethread")

    def _weights(self, codes: Any, odd: int) -> Any:
        b = self.b
        lanes = b.load(at(b, codes, WORDS), align=4)
        if self.dtype == "q4":
            places = b.and_(b.lshr(lanes, words(4 * odd)), words(0x0F0F0F0F))
            return look_up(b, [level if BYTES_ARE_SIGNED else level + 128 for level in LEVELS], places)
        return b.xor(lanes, words(0x80808080 - 2**32)) if self.dtype == "q8" and BYTES_ARE_SIGNED else lanes


def most_rows(dtype: str) -> int:
    """q4's mask and table take two registers, which AVX2 has only with a row less."""
    return TILE_ROWS - (dtype == "q4" and TARGET.has("avx2") and not TARGET.has("avx512f"))


def fixed_product(dtype: str) -> Any:
    """``(rows, out, out_row, resume, x, x_row, headers, w, w_panel, scales, groups, iterations, ahead, ahead_step,
    passing)``"""

    def emit(b: Any, rows: Any, *operands: Any) -> None:
        each_shape(
            b, rows, True, lambda count, panels: _FixedTile(b, dtype, count, panels).emit(*operands), most_rows(dtype)
        )

    return primitive(types.void, *[types.int64] * 15)(emit)
