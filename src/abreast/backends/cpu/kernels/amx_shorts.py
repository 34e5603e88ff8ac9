"""q16 on Intel's AMX, which multiplies only bytes: out[a multiple of ROWS, UNIT] = x @ two panels.

A 16-bit number is 256 times a signed byte, plus an unsigned one. So four products of bytes give a group's exact sum,
which is then scaled and added just as in ``fixed_tile.py``. A row has the same bits from either.
"""

from typing import Any

from llvmlite import ir
from numba import types

from abreast.backends.cpu.abi import LANES, LONGEST_FIXED_GROUP, STEP_HEADER, UNIT
from abreast.backends.cpu.kernels.amx_tile import ROWS, amx, configure, on_stack
from abreast.backends.cpu.kernels.fixed_panel import LINE, read_line
from abreast.backends.cpu.kernels.intrinsics import (
    FLOATS,
    I8,
    I32,
    I64,
    SHORTS,
    TARGET,
    VECTOR,
    WORDS,
    at,
    floats,
    fma,
    inline,
    load,
    prefetch,
    primitive,
    splat,
    store,
    words,
)
from abreast.backends.cpu.kernels.products import QUADS
from abreast.backends.cpu.kernels.tile import offset

AVAILABLE = TARGET.has("amx-int8")
FEWEST_ROWS = ROWS
STEP = LINE
"""The inputs of one product. A row of x has their high bytes in one line, and their low bytes in the next."""
_TILE = ROWS * LINE
_PANEL = 2 * LANES * LONGEST_FIXED_GROUP
"""The bytes of a panel's group, as two tiles for each step."""
_HIGH, _MIDDLE, _LOW, _X_HIGH, _X_LOW, _W_HIGH, _W_LOW = range(7)
"""AMX's registers. The first three are sums, which count 65536, 256 and 1 times."""
_INT = types.int64


@primitive(_INT)
def _begin(b: Any) -> Any:
    """Gives every register 16 rows of a line. Returns room for a group of both panels, and for two sets of sums."""
    configure(b, [(ROWS, LINE)] * 7)
    return on_stack(b, 2 * _PANEL + 6 * _TILE)


_end = primitive(types.void)(lambda b: amx(b, "tilerelease"))


@primitive(types.void, _INT, _INT)
def _split(b: Any, place: Any, codes: Any) -> None:
    """Two lines of pairs become a row of four high bytes for each output, and a tile later, one of low bytes."""
    lines = [b.bitcast(read_line(b, codes, line), QUADS) for line in range(2)]
    for tile, byte in enumerate((1, 0)):
        order = [line * LINE + 4 * lane + 2 * odd + byte for lane in range(LANES) for line in (0, 1) for odd in (0, 1)]
        row = b.shuffle_vector(*lines, ir.VectorType(I32, LINE)(order))
        b.store(row, at(b, offset(b, place, tile, _TILE), QUADS))


@primitive(types.void, _INT, _INT, _INT)
def _add_step(b: Any, x: Any, x_row: Any, w: Any) -> None:
    """A register is not loaded until its last product is done, so the next step first takes those that are free."""
    amx(b, "tileloadd64", _X_HIGH, at(b, x, I8), x_row)
    amx(b, "tileloadd64", _W_HIGH, at(b, w, I8), I64(LINE))
    amx(b, "tdpbssd", _HIGH, _X_HIGH, _W_HIGH)
    amx(b, "tileloadd64", _W_LOW, at(b, offset(b, w, 1, _TILE), I8), I64(LINE))
    amx(b, "tdpbsud", _MIDDLE, _X_HIGH, _W_LOW)
    amx(b, "tileloadd64", _X_LOW, at(b, offset(b, x, 1, LINE), I8), x_row)
    amx(b, "tdpbusd", _MIDDLE, _X_LOW, _W_HIGH)
    amx(b, "tdpbuud", _LOW, _X_LOW, _W_LOW)


@primitive(types.void, _INT)
def _take_sums(b: Any, place: Any) -> None:
    for register in (_HIGH, _MIDDLE, _LOW):
        amx(b, "tilestored64", register, at(b, offset(b, place, register, _TILE), I8), I64(LINE))
        amx(b, "tilezero", register)


@primitive(VECTOR, _INT)
def _joined(b: Any, place: Any) -> Any:
    """A row of the three sums. Its terms may wrap round, since their total fits 32 bits."""
    high, middle, low = (b.load(at(b, offset(b, place, register, _TILE), WORDS)) for register in range(3))
    return b.sitofp(b.add(b.shl(b.add(b.shl(high, words(8)), middle), words(8)), low), FLOATS)


@primitive(VECTOR, _INT)
def _scales(b: Any, header: Any) -> Any:
    return b.bitcast(b.shl(b.zext(b.load(at(b, header, SHORTS), align=1), WORDS), words(16)), FLOATS)


@inline
def _scale_and_add(op: Any, unit: int, group: int, block: int, sums: int) -> None:
    """A block is a tile of rows in one of the two panels."""
    first, panel = block // 2 * ROWS, block % 2
    scales = _scales(op.weight + op.panel * unit + op.half * panel + group * op.header_bytes)
    out, out_row = op.out + first * op.out_row + 4 * (UNIT * unit + LANES * panel), op.out_row
    header, x_row = op.x + first * op.x_row + group * STEP_HEADER, op.x_row
    for row in range(ROWS):
        place = floats(out + row * out_row)
        value = _joined(sums + row * LINE) * floats(header + row * x_row)[0]
        store(place, 0, fma(value, scales, load(place, 0) if group else splat(0.0)))


@inline
def multiply(op: Any, rows: int, unit: int) -> int:
    """Multiplies as many of a unit's rows as fill AMX's tiles, and counts them."""
    blocks, steps = rows // ROWS * 2, op.group // STEP
    if rows < FEWEST_ROWS or op.group % STEP:
        return 0
    weights, size, x_row, out_row = _begin(), 2 * LANES * op.group, op.x_row, op.out_row
    # The next group is asked for evenly: its first half while this one is split, and the rest during its products.
    ring, pace = weights + 2 * _PANEL, (size // LINE + blocks * steps - 1) // (blocks * steps) * LINE
    for group in range(op.groups):
        codes = op.weight + op.panel * unit + op.word_bytes + group * size
        for panel in range(2):
            for four in range(op.group // 4):
                place = weights + panel * _PANEL + four // ROWS * 2 * _TILE + four % ROWS * LINE
                _split(place, codes + panel * op.half + 2 * LINE * four)
                prefetch(codes + size + four % 2 * op.half + panel * size // 4 + four // 2 * LINE)
        planes = op.x + op.codes + 2 * op.group * (op.groups + group)
        for block in range(blocks):
            # Each of a tile's two blocks asks for half of the next tile's rows, in x and in the result.
            coming = (block // 2 + 1) * ROWS + block % 2 * ROWS // 2
            out = op.out + coming * out_row + 4 * UNIT * unit
            for step in range(steps):
                x = planes + block // 2 * ROWS * x_row + 2 * LINE * step
                _add_step(x, x_row, weights + block % 2 * _PANEL + 2 * _TILE * step)
                ahead = codes + size + size // 2 + (block * steps + step) * pace // 2
                for line in range(ahead, ahead + pace // 2, LINE):
                    prefetch(line)
                    prefetch(line + op.half)
                for row in range(ROWS // 2 if block + 2 < blocks else 0):
                    prefetch(planes + (coming + row) * x_row + 2 * LINE * step)
                    prefetch(planes + (coming + row) * x_row + 2 * LINE * step + LINE)
            for row in range(0 if group or block + 2 >= blocks else ROWS // 2):
                prefetch(out + row * out_row)
                prefetch(out + row * out_row + LINE)
            # Sums come late and by way of memory, so those of the block before are scaled meanwhile.
            if block:
                _scale_and_add(op, unit, group, block - 1, ring + (block - 1) % 2 * 3 * _TILE)
            _take_sums(ring + block % 2 * 3 * _TILE)
        _scale_and_add(op, unit, group, blocks - 1, ring + 3 * _TILE)
    _end()
    return blocks // 2 * ROWS
