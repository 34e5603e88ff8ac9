"""The register tile for every form of integer weights: out[rows, UNIT] (+)= rounded x @ two panels.

The sum over a step of inputs is an exact integer. Steps are scaled and added in order, in float32, each lane for its
own output. So here too, no tile shape changes a bit.
"""

from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES, STEP_HEADER
from abreast.backends.cpu.forms import Form
from abreast.backends.cpu.kernels.fixed_panel import LINE, Operands, Scales, pairs, read_four, read_line
from abreast.backends.cpu.kernels.intrinsics import (
    F32,
    FLOATS,
    I32,
    I64,
    TARGET,
    WORDS,
    at,
    broadcast,
    multiply_add,
    opaque,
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
    finished,
    joined_halves,
)
from abreast.backends.cpu.kernels.tile import TILE_ROWS, ask_for_weights, each_shape, offset, resumed_sums


def _address_part(b: Any, value: Any) -> Any:
    """An input's address is its row's plus a place that all rows share, and one instruction takes both. Left to itself,
    LLVM works out each row's from the one before, which adds a tenth to the loop's instructions. AVX-512's tile
    has too many rows to keep an address for each, and is slower with them.
    """
    return value if TARGET.has("avx512f") else opaque(b, value)


@dataclass
class _FixedTile:
    b: Any
    form: Form
    rows: int
    panels: range
    given: Operands

    def __post_init__(self) -> None:
        form = self.form
        self._in_halves = form.narrow and SUMS_IN_HALVES
        self._signed = BYTES_ARE_SIGNED and form.input_bytes == 1 and form.lift == 128
        self._chunk_bytes = LANES * form.chunk * form.kind.bits // 8

    def emit(self, out: Any, out_row: Any, resume: Any) -> None:
        b, form, given = self.b, self.form, self.given
        group = I64(form.kind.group) if form.kind.group else given.group
        together = max(1, form.chunk // (form.step or form.chunk))  # the steps that share the lines of one chunk
        run = I64(together * form.step) if form.step else group
        runs, chunks = b.udiv(group, run) if form.step else I64(1), b.udiv(run, I64(form.chunk))
        each = form.chunk * form.input_bytes // 4 // together
        self._x = [_address_part(b, offset(b, given.x, row, given.x_row)) for row in range(self.rows)]
        with resumed_sums(b, self.rows, self.panels, out, out_row, resume) as self._results:
            self._sums = {cell: cgutils.alloca_once(b, PAIRS if self._in_halves else WORDS) for cell in self._results}
            with cgutils.for_range(b, given.groups) as outer:
                header = offset(b, given.headers, outer.index, given.header_bytes)
                # Where a group is one step, its scales are read after the sums, and so take no register meanwhile.
                scales = None if form.step == form.kind.group else self._scales(header)
                with cgutils.for_range(b, runs) as middle:
                    number = offset(b, middle.index, outer.index, runs)
                    for part in range(together):
                        x_header = offset(b, given.x_headers, offset(b, I64(part), number, together), STEP_HEADER)
                        self._start(x_header := _address_part(b, x_header))
                        with cgutils.for_range(b, chunks) as inner:
                            chunk = offset(b, inner.index, number, chunks)
                            x = _address_part(b, offset(b, given.x_codes, chunk, form.chunk * form.input_bytes))
                            for word in range(part * each, (part + 1) * each):
                                self._word(x, chunk, word)
                        step = offset(b, I64(part), middle.index, together)
                        for panel, own in (scales or self._scales(header)).items():
                            self._add_step(panel, x_header, *own.of_step(step))
                last = offset(b, given.x_headers, offset(b, b.sub(runs, I64(1)), outer.index, runs), STEP_HEADER)
                for panel, own in self._scales(header).items():
                    self._add_offset(panel, _address_part(b, last), own.of_group())

    def _scales(self, header: Any) -> dict[int, Scales]:
        b, given = self.b, self.given
        return {it: Scales(b, self.form, offset(b, header, it, given.w_panel), given) for it in self.panels}

    def _of_row(self, x_header: Any, row: int, field: int, layout: Any) -> Any:
        """A step's header has its scale, what its sum starts from, and the sum of its inputs."""
        b = self.b
        return broadcast(b, b.load(at(b, offset(b, b.add(self._x[row], x_header), field, 4), layout)))

    def _start(self, x_header: Any) -> None:
        for (row, _), total in self._sums.items():
            start = self._of_row(x_header, row, 1, I32) if self.form.lift and not self._signed else words(0)
            self.b.store(self.b.bitcast(start, total.type.pointee), total)

    def _add_step(self, panel: int, x_header: Any, scale: Any, step_offset: Any) -> None:
        b = self.b
        for row in range(self.rows):
            total, result = b.load(self._sums[row, panel]), self._results[row, panel]
            total = b.sitofp(joined_halves(b, total) if self._in_halves else total, FLOATS)
            value = b.fmul(total, self._of_row(x_header, row, 0, F32))
            value = multiply_add(b, value, scale, b.load(result))
            if step_offset is not None:
                value = multiply_add(b, self._of_row(x_header, row, 2, F32), step_offset, value)
            b.store(finished(b, value), result)

    def _add_offset(self, panel: int, x_header: Any, value: Any) -> None:
        b = self.b
        for row in [] if value is None else range(self.rows):
            result = self._results[row, panel]
            b.store(multiply_add(b, self._of_row(x_header, row, 2, F32), value, b.load(result)), result)

    def _word(self, x: Any, chunk: Any, word: int) -> None:
        """Adds the products with 32 bits of each row's inputs."""
        b, form, given = self.b, self.form, self.given
        lines, count = self._chunk_bytes // LINE, form.chunk * form.input_bytes // 4
        for line in range(-(-word * lines // count), -(-(word + 1) * lines // count)):
            first = offset(b, offset(b, given.ahead, chunk, given.pace), line, LINE)
            ask_for_weights(b, self.rows, given.passing, [offset(b, first, it, given.w_panel) for it in self.panels])
        codes = offset(b, given.codes, chunk, self._chunk_bytes)
        weights = {panel: self._weights(offset(b, codes, panel, given.w_panel), word) for panel in self.panels}
        for row in range(self.rows):
            value = broadcast(b, b.load(at(b, offset(b, b.add(self._x[row], x), word, 4), I32)))
            for panel, weight in weights.items():
                total = b.load(self._sums[row, panel])
                if form.input_bytes == 2:
                    total = add_pair_products(b, total, b.bitcast(value, PAIRS), weight)
                else:
                    add = add_half_products if self._in_halves else add_byte_products
                    total = add(b, total, value, b.bitcast(weight, WORDS))
                b.store(finished(b, total), self._sums[row, panel])
        if self.rows > 2:  # keeps LLVM from hoisting the next word's loads, for which no register is left
            b.fence("acquire", "singlethread")

    def _weights(self, codes: Any, word: int) -> Any:
        """Against 16 bits, the even bytes of four weights meet one word, and the odd ones the next."""
        b, form = self.b, self.form
        if form.kind.bits == 16:
            return read_line(b, codes, word)
        four = read_four(b, form, codes, word // form.input_bytes, self._signed)
        if form.input_bytes == 1:
            return four
        return b.lshr(four, pairs(8)) if word % 2 else b.and_(four, pairs(0xFF))


def most_rows(form: Form) -> int:
    """A table of levels, or a minimum, takes registers that AVX2 has only with a row less."""
    return TILE_ROWS - (bool(form.kind.table or form.kind.minima) and TARGET.has("avx2") and not TARGET.has("avx512f"))


def fixed_product(form: Form) -> Any:
    """``(rows, out, out_row, resume, *Operands)``"""

    def emit(b: Any, rows: Any, out: Any, out_row: Any, resume: Any, *operands: Any) -> None:
        def shape(count: int, panels: range) -> None:
            _FixedTile(b, form, count, panels, Operands(*operands)).emit(out, out_row, resume)

        each_shape(b, rows, True, shape, most_rows(form))

    return primitive(types.void, *[types.int64] * (3 + len(Operands._fields)), types.float32)(emit)
