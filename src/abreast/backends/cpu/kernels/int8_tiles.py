"""The exact integer products of attention over an int8 KV cache. AMX and the register tile give the same sums.

A panel's line holds four inputs for each of LANES outputs, as signed bytes. The rows that meet it are bytes too: signed
for queries, and unsigned for weights. Without VNNI they are held in 16 bits, with the even ones of every four first.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.amx_tile import ROWS, amx, configure
from abreast.backends.cpu.kernels.fixed_panel import LINE
from abreast.backends.cpu.kernels.intrinsics import (
    FLOATS,
    I8,
    I32,
    I64,
    TARGET,
    VECTOR,
    WORDS,
    ask_for,
    at,
    broadcast,
    call,
    primitive,
    store_low_bytes,
    words,
)
from abreast.backends.cpu.kernels.products import PAIRS, QUADS, add_byte_products, add_pair_products, finished
from abreast.backends.cpu.kernels.quantized import store_even_and_odd
from abreast.backends.cpu.kernels.tile import Cells, each_shape, offset

HAS_AMX = TARGET.has("amx-int8")
_IN_BYTES = TARGET.x86 and TARGET.multiplies_bytes
CODE_BYTES = 1 if _IN_BYTES else 2
store_codes = store_low_bytes if _IN_BYTES else store_even_and_odd
SQUARE = LANES * LANES
"""The bytes that a panel has for LANES inputs."""
_INT = types.int64

load_sums = primitive(VECTOR, _INT)(lambda b, address: b.sitofp(b.load(at(b, address, WORDS), align=4), FLOATS))


@primitive(types.void, _INT, VECTOR)
def store_every_fourth_byte(b: Any, address: Any, values: Any) -> None:
    """The low byte of each lane. The bytes between are other tokens', which other threads may be writing."""
    mask = ir.VectorType(ir.IntType(1), LINE)([index % 4 == 0 for index in range(LINE)])
    call(b, "llvm.masked.store.v64i8.p0", ir.VoidType(), b.bitcast(values, QUADS), at(b, address, QUADS), I32(1), mask)


def _add_line(b: Any, sums: Cells, xs: list[Any], lines: dict[int, Any], signed: bool) -> None:
    """VNNI needs one side unsigned. So keys are raised by 128, which a sum takes off at its start."""
    for odd in range(CODE_BYTES):
        if _IN_BYTES:
            ws = {panel: b.xor(it, words(-0x7F7F7F80)) if signed else it for panel, it in lines.items()}
        else:
            eight, pairs = PAIRS([8] * 2 * LANES), {panel: b.bitcast(it, PAIRS) for panel, it in lines.items()}
            ws = {panel: b.ashr(it if odd else b.shl(it, eight), eight) for panel, it in pairs.items()}
        for row, place in enumerate(xs):
            x = broadcast(b, b.load(at(b, offset(b, place, odd, 4), I32)))
            for panel, w in ws.items():
                total = b.load(sums[row, panel])
                if _IN_BYTES:
                    total = add_byte_products(b, total, *((x, w) if signed else (w, x)))
                else:
                    total = add_pair_products(b, total, b.bitcast(x, PAIRS), w)
                b.store(finished(b, total), sums[row, panel])


def _tile(b: Any, given: tuple[Any, ...], signed: bool, square: Callable[[Any, int], tuple[Any, Any]]) -> None:
    """``square(index, panel)`` gives the address of LANES inputs, and that of as many bytes to ask for meanwhile."""
    rows, out, out_row, x, x_row, squares = given

    def emit(count: int, panels: range) -> None:
        sums, firsts = Cells(), [offset(b, x, row, x_row) for row in range(count)]
        for row, first in enumerate(firsts):
            start = broadcast(b, b.load(at(b, b.sub(first, I64(4)), I32))) if signed and _IN_BYTES else words(0)
            sums |= {(row, panel): cgutils.alloca_once_value(b, start) for panel in panels}
        with cgutils.for_range(b, squares) as loop:
            places = {panel: square(loop.index, panel) for panel in panels}
            with cgutils.for_range(b, I64(SQUARE // LINE)) as line:
                lines = {}
                for panel, (w, ahead) in places.items():
                    lines[panel] = b.load(at(b, offset(b, w, line.index, LINE), WORDS), align=4)
                    ask_for(b, offset(b, ahead, line.index, LINE))
                done = offset(b, line.index, loop.index, SQUARE // LINE)
                _add_line(b, sums, [offset(b, first, done, 4 * CODE_BYTES) for first in firsts], lines, signed)
        for (row, panel), total in sums.items():
            b.store(b.load(total), at(b, offset(b, offset(b, out, row, out_row), panel, LINE), WORDS), align=4)

    each_shape(b, rows, True, emit)


@primitive(types.void, *[_INT] * 9)
def score_pages(b: Any, *operands: Any) -> None:
    """``(rows, out, out_row, x, x_row, squares, keys, other_keys, ahead)``, for two pages.

    It asks for what lies ``ahead`` of each key. The word before a row of ``x`` is -128 times the row's sum.
    """
    *keys, ahead = operands[6:]

    def square(index: Any, panel: int) -> tuple[Any, Any]:
        return (place := offset(b, keys[panel], index, SQUARE)), b.add(place, ahead)

    _tile(b, operands[:6], True, square)


@primitive(types.void, *[_INT] * 10)
def add_values(b: Any, *operands: Any) -> None:
    """``(rows, out, out_row, x, x_row, count, pages, start, later_pages, later_start)``, for two panels.

    Those lie ``start`` bytes after each address that ``pages`` lists. It asks for as much in the later pages.
    """
    pages, start, later_pages, later_start = operands[6:]

    def square(index: Any, panel: int) -> tuple[Any, Any]:
        own, later = (b.load(at(b, offset(b, listed, index, 8), I64)) for listed in (pages, later_pages))
        return offset(b, b.add(own, start), panel, SQUARE), offset(b, b.add(later, later_start), panel, SQUARE)

    _tile(b, operands[:6], False, square)


def _on_amx(*parameters: Any) -> Callable[[Callable[..., None]], Any]:
    return lambda emit: primitive(types.void, *parameters)(emit if HAS_AMX else lambda *_: None)


begin_amx = _on_amx()(lambda b: configure(b, [(ROWS, LINE)] * 8))
end_amx = _on_amx()(lambda b: amx(b, "tilerelease"))


def _amx_product(instruction: str) -> Any:
    """``(out, out_row, x, x_row, steps, panel, other_panel)``, for two tiles of rows. A step is LINE inputs."""

    def emit(b: Any, out: Any, out_row: Any, x: Any, x_row: Any, steps: Any, *panels: Any) -> None:
        cells = list(itertools.product(range(2), range(2)))
        for sums in range(4):
            amx(b, "tilezero", sums)
        with cgutils.for_range(b, steps) as step:
            for sums, (half, panel) in enumerate(cells):
                if not panel:
                    rows = offset(b, offset(b, x, half * ROWS, x_row), step.index, LINE)
                    amx(b, "tileloadd64", 4 + half, at(b, rows, I8), x_row)
                if not half:  # the hint keeps a panel, which is read once, from pushing the rest out of the first cache
                    lines = offset(b, panels[panel], step.index, LANES * LINE)
                    amx(b, "tileloaddt164", 6 + panel, at(b, lines, I8), I64(LINE))
                amx(b, instruction, sums, 4 + half, 6 + panel)
        for sums, (half, panel) in enumerate(cells):
            place = offset(b, offset(b, out, half * ROWS, out_row), panel, LINE)
            amx(b, "tilestored64", sums, at(b, place, I8), out_row)

    return _on_amx(*[_INT] * 7)(emit)


amx_scores, amx_values = _amx_product("tdpbssd"), _amx_product("tdpbusd")
