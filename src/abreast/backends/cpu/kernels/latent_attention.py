"""Latent attention. A page is one f16 panel of head_dim inputs by PAGE slots: the latents, then the rotated keys.

That is what the tile takes for the scores. For the weighted sums it takes the latents transposed, which is done in the
first level of the cache, a unit of columns at a time, and once for all rows of a pass.
"""

from typing import Any

from llvmlite import ir
from numba import types

from abreast.backends.cpu.abi import ALL_CHUNKS, KEY_CHUNK, LANES, UNIT
from abreast.backends.cpu.kernels.attention_chunks import (
    CHUNK_PAGES,
    QUERIES_BYTES,
    SCORE_ROW,
    as_queries,
    divide,
    merge,
    weigh,
)
from abreast.backends.cpu.kernels.intrinsics import (
    I16,
    I32,
    SHORTS,
    at,
    atomic_add,
    atomic_store,
    floats,
    inline,
    ints,
    load,
    primitive,
    record,
    store,
    store_halves_strided,
)
from abreast.backends.cpu.kernels.maths import Pointer
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.kernels.tile import TILE_ROWS, offset, product
from abreast.backends.cpu.registry.latent_attention import ATTEND_LATENT, PASS_ROWS, STORE_LATENT
from abreast.core.step import PAGE

as_store, as_attend = record(STORE_LATENT.dtype), record(ATTEND_LATENT.dtype)
_multiply = product("f16")
_SQUARE = 2 * PAGE * LANES
"""The bytes of LANES inputs in a page."""
_PANEL = CHUNK_PAGES * _SQUARE
"""The bytes of LANES columns of a chunk's latents."""


@primitive(types.void, types.int64, types.int64)
def _transpose(b: Any, to: Any, source: Any) -> None:
    """A square of 16 by 16 halves, as four of 8 by 8. Shuffles stay within 128 bits, where any CPU has them."""

    def shuffle(one: Any, other: Any, lanes: list[int]) -> Any:
        return b.shuffle_vector(one, other, ir.VectorType(I32, LANES)(lanes))

    interleavings = [[half + start + j // 2 + LANES * (j % 2) for half in (0, 8) for j in range(8)] for start in (0, 4)]
    for side in (0, 1):
        runs = [b.load(at(b, offset(b, source, 2 * i + side, 16), ir.VectorType(I16, 8)), align=2) for i in range(16)]
        rows = [shuffle(runs[i], runs[i + 8], list(range(LANES))) for i in range(8)]
        for _ in range(3):
            rows = [shuffle(rows[i], rows[i + 4], lanes) for i in range(4) for lanes in interleavings]
        for i, row in enumerate(rows):
            b.store(row, at(b, offset(b, to, 8 * side + i, 2 * LANES), SHORTS), align=2)


@inline
def _put(slot: int, x: Pointer, width: int) -> None:
    for j in range(0, width, LANES):
        store_halves_strided(slot + 2 * PAGE * j, 2 * PAGE, load(x, j), min(LANES, width - j))


def write(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_store(op_at), as_frame(frame_at)
    slots = ints(frame.slots + 4 * op.table * frame.rows)
    for row in range(lo, hi):
        slot = op.cache + slots[row] // PAGE * op.page_bytes + 2 * (slots[row] % PAGE)
        _put(slot, floats(op.x + row * op.x_row), op.latent)
        _put(slot + 2 * PAGE * op.latent, floats(op.rotated + row * op.rotated_row), op.head_dim - op.latent)


@inline
def _scale_query(op: Any, query: Pointer, row: int, head: int) -> None:
    rest = op.head_dim - op.latent
    x, rotated = floats(op.x + row * op.x_row), floats(op.rotated + row * op.rotated_row)
    for j in range(0, op.latent, LANES):
        store(query, j, load(x, head * op.latent + j) * op.scale)
    for j in range(0, rest, LANES):
        store(query, op.latent + j, load(rotated, head * rest + j) * op.scale)


@inline
def _score(op: Any, rows: int, queries: int, stride: int, table: Pointer, span: int, known: int, scores: int) -> None:
    """Two pages at a time, for all rows. Meanwhile the tiles together ask for the next two, up to page ``known``."""
    last, tiles = (span - 1) // PAGE, (rows + TILE_ROWS - 1) // TILE_ROWS
    pace = (64 + tiles - 1) // tiles
    for page in range(0, last + 1, 2):
        this, second = (op.cache + table[page] * op.page_bytes, op.cache + table[min(page + 1, last)] * op.page_bytes)
        ahead = op.cache + table[min(page + 2, known)] * op.page_bytes
        apart, row = op.cache + table[min(page + 3, known)] * op.page_bytes - ahead, 0
        for left in range(tiles, 0, -1):
            count = (rows - row + left - 1) // left
            _multiply(
                count, scores + row * SCORE_ROW + 4 * PAGE * page, SCORE_ROW, 0, queries + row * stride, stride,
                this, second - this, op.head_dim, ahead, apart, pace,
            )  # fmt: skip
            row, ahead = row + count, ahead + pace * (op.head_dim // 2)


@inline
def _sum(op: Any, rows: int, weights: int, table: Pointer, span: int, panels: int, out: int, stride: int) -> None:
    """Of the latents, by the rows' weights. ``panels`` is room for a unit of the chunk's columns."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    for j in range(0, op.latent, UNIT):
        for page in range((span + PAGE - 1) // PAGE):
            source = op.cache + table[page] * op.page_bytes + 2 * PAGE * j
            for panel in range(2):
                _transpose(panels + panel * _PANEL + page * _SQUARE, source + panel * _SQUARE)
        row = 0
        for left in range(tiles, 0, -1):
            count = (rows - row + left - 1) // left
            _multiply(
                count, out + row * stride + 4 * j, stride, 0, weights + row * SCORE_ROW, SCORE_ROW,
                panels, _PANEL, span, panels, 0, 0,
            )  # fmt: skip
            row += count


def attend(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A unit is a group of heads for one block of a sequence's tokens. Its rows are those tokens times those heads.

    As in ``attention.attend``, each chunk of keys has a result of its own, and may be a unit of its own.
    """
    op, frame = as_attend(op_at), as_frame(frame_at)
    tables = frame.tables + op.table * frame.sequences * frame.table_row
    width = (op.latent + UNIT - 1) // UNIT * UNIT
    stride, query_row = 4 * (width + LANES), 4 * ((op.head_dim + UNIT - 1) // UNIT * UNIT + LANES)
    panels = frame.scratch + thread * frame.scratch_row
    scores = panels + 2 * _PANEL
    queries = scores + PASS_ROWS * SCORE_ROW
    parts = queries + PASS_ROWS * query_row
    sums = parts + PASS_ROWS * stride
    for unit in range(lo, hi):
        index, group = unit // op.groups, unit % op.groups
        head = op.heads * group // op.groups
        heads, block = op.heads * (group + 1) // op.groups - head, as_queries(frame.blocks + index * QUERIES_BYTES)
        rows, position, alone = block.count * heads, ints(frame.positions)[block.row], block.chunk == ALL_CHUNKS
        last_page = (position + block.count - 1) // PAGE
        end, out = last_page // CHUNK_PAGES + 1, op.out + block.row * op.out_row + 4 * head * op.latent
        partials = op.partials + group * op.partials_row + block.partial * heads * stride

        for row in range(0, rows, PASS_ROWS):
            count = min(PASS_ROWS, rows - row)
            for r in range(count):
                token, own = (row + r) // heads, (row + r) % heads
                _scale_query(op, floats(queries + r * query_row), block.row + token, head + own)
                floats(sums + r * stride)[width + 1] = 0.0
            for chunk in range(0 if alone else block.chunk, end if alone else block.chunk + 1):
                table = ints(tables + block.sequence * frame.table_row + 4 * chunk * CHUNK_PAGES)
                seen = position + 1 - chunk * KEY_CHUNK
                span = max(1, min(KEY_CHUNK, seen + (row + count - 1) // heads))
                results = parts if alone else partials + (chunk * rows + row) * stride
                _score(op, count, queries, query_row, table, span, last_page - chunk * CHUNK_PAGES, scores)
                for r in range(count):
                    state = floats(results + r * stride + 4 * width)
                    weigh(floats(scores + r * SCORE_ROW), 0, seen + (row + r) // heads, span, state)
                _sum(op, count, scores, table, span, panels, results, stride)
                for r in range(count if alone else 0):
                    merge(floats(sums + r * stride), floats(parts + r * stride), width)
            for r in range(count if alone else 0):
                place = out + (row + r) // heads * op.out_row + 4 * op.latent * ((row + r) % heads)
                divide(floats(place), floats(sums + r * stride), op.latent, width)

        arrivals = op.arrivals + group * op.arrivals_row + 8 * (index - block.chunk)
        if not alone and atomic_add(arrivals, 1) == end:
            atomic_store(arrivals, 0)
            for row in range(rows):
                floats(sums)[width + 1] = 0.0
                for chunk in range(end):
                    merge(floats(sums), floats(partials + (chunk * rows + row) * stride), width)
                place = out + row // heads * op.out_row + 4 * op.latent * (row % heads)
                divide(floats(place), floats(sums), op.latent, width)
