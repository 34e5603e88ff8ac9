"""Paged attention in floats. Keys and values are always read back from the cache, whichever step wrote them.

A head's part of a page is a panel of keys (head_dim inputs by PAGE slots), then panels of values (PAGE slots by LANES
columns each). Both products are then the tile of the linear layers, and all query heads of a KV head share each load.
"""

from collections.abc import Callable
from typing import Any

from abreast.backends.cpu.abi import ALL_CHUNKS, KEY_CHUNK, LANES, UNIT
from abreast.backends.cpu.kernels.attention_chunks import (
    CHUNK_PAGES,
    QUERIES_BYTES,
    SCORE_ROW,
    as_queries,
    cap_scores,
    finish,
    merge,
    query_heads,
    weigh,
)
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    inline,
    ints,
    load,
    record,
    store,
    store_halves,
    store_halves_strided,
)
from abreast.backends.cpu.kernels.maths import Kernel, load_first
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.kernels.tile import INPUT_BYTES, TILE_ROWS, paged_product, product
from abreast.backends.cpu.registry.attention import ATTEND, STORE
from abreast.core.step import PAGE

as_store, as_attend = record(STORE.dtype), record(ATTEND.dtype)


def write(dtype: str) -> Kernel:
    size = INPUT_BYTES[dtype] // LANES

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_store(op_at), as_frame(frame_at)
        dim, slots = op.head_dim, ints(frame.slots + 4 * op.table * frame.rows)
        for row in range(lo, hi):
            page, slot = op.cache + slots[row] // PAGE * op.page_bytes, slots[row] % PAGE
            k, v = floats(op.keys + row * op.keys_row), floats(op.values + row * op.values_row)
            for head in range(op.width // dim):
                keys = page + head * op.head_bytes
                values = keys + size * PAGE * dim
                for j in range(0, dim, LANES):
                    key, count = keys + size * (j * PAGE + slot), min(LANES, dim - j)
                    value, some = values + size * (j * PAGE + slot * LANES), load_first(v, head * dim + j, count, 0.0)
                    if size == 2:
                        store_halves_strided(key, 2 * PAGE, load(k, head * dim + j), count)
                        store_halves(value, some)
                    else:
                        for column in range(count):
                            floats(key)[column * PAGE] = k[head * dim + j + column]
                        store(floats(value), 0, some)

    return kernel


def _scorer(dtype: str) -> Callable[..., None]:
    tile, input_bytes = product(dtype), INPUT_BYTES[dtype]

    @inline
    def score(op: Any, rows: int, queries: int, stride: int, keys: int, pages: int, span: int, scores: int) -> None:
        """Meanwhile it asks for the same pages' values."""
        table, last = ints(pages), (span - 1) // PAGE
        for page in range(0, last + 1, 2):
            this = keys + table[page] * op.page_bytes
            apart = (table[min(page + 1, last)] - table[page]) * op.page_bytes
            tile(
                rows, scores + 4 * PAGE * page, SCORE_ROW, 0, queries, stride,
                this, apart, op.head_dim, this + input_bytes * op.head_dim, apart, 2 * input_bytes,
            )  # fmt: skip
        for row in range(rows if op.cap > 0 else 0):
            cap_scores(floats(scores + row * SCORE_ROW), span, op.cap)

    return score


def attend(dtype: str) -> Kernel:
    """A unit is one KV head for one block of a sequence's tokens. Its rows are those tokens times the head's group.

    Each chunk of keys has a result of its own, and these are merged in order. So a block may also be cut into a unit
    for each chunk, of which the last to finish merges them all.
    """
    score, add_values, column = _scorer(dtype), paged_product(dtype), INPUT_BYTES[dtype]

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_attend(op_at), as_frame(frame_at)
        dim, tables = op.head_dim, frame.tables + op.table * frame.sequences * frame.table_row
        width = (dim + UNIT - 1) // UNIT * UNIT
        stride = 4 * (width + LANES)
        for unit in range(lo, hi):
            head = unit // frame.block_count
            query, group = query_heads(op, head)
            block = as_queries(frame.blocks + unit % frame.block_count * QUERIES_BYTES)
            rows, position = block.count * group, ints(frame.positions)[block.row]
            keys, alone = op.cache + head * op.head_bytes, block.chunk == ALL_CHUNKS
            begin, end = max(0, position + 1 - op.window) // KEY_CHUNK, (position + block.count - 1) // KEY_CHUNK + 1
            if not alone and block.chunk < begin:
                continue
            scores = frame.scratch + thread * frame.scratch_row
            parts = scores + TILE_ROWS * SCORE_ROW
            queries = parts + TILE_ROWS * stride
            sums = queries + rows * stride
            partials = op.partials + head * op.partials_row + block.partial * op.group * stride

            for row in range(rows):
                q = floats(op.x + (block.row + row // group) * op.x_row + 4 * dim * (query + row % group))
                for j in range(0, dim, LANES):
                    store(floats(queries + row * stride), j, load(q, j) * op.scale)
                floats(sums + row * stride)[width + 1] = 0.0

            tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
            for chunk in range(begin if alone else block.chunk, end if alone else block.chunk + 1):
                pages = tables + block.sequence * frame.table_row + 4 * chunk * CHUNK_PAGES
                # The keys that this thread will most likely want next: those of the next chunk, or of the next block.
                later, later_last = pages + 4 * CHUNK_PAGES, frame.table_row // 4 - 1 - (chunk + 1) * CHUNK_PAGES
                if chunk + 1 == end:
                    after = as_queries(frame.blocks + (unit + 1) % frame.block_count * QUERIES_BYTES)
                    later, later_last = tables + after.sequence * frame.table_row, frame.table_row // 4 - 1
                seen, row = position + 1 - chunk * KEY_CHUNK, 0
                for left in range(tiles, 0, -1):
                    count = (rows - row + left - 1) // left
                    span = max(1, min(KEY_CHUNK, seen + (row + count - 1) // group))
                    out = parts if alone else partials + (chunk * rows + row) * stride
                    # Pages before the window have been freed. A weight of 0 would not hide an infinity in one.
                    skipped = min(max(0, seen + row // group - op.window), span - 1) // PAGE
                    held, held_span = pages + 4 * skipped, span - skipped * PAGE
                    held_scores = scores + 4 * skipped * PAGE
                    score(op, count, queries + row * stride, stride, keys, held, held_span, held_scores)
                    for r in range(count):
                        stop, state = seen + (row + r) // group, floats(out + r * stride + 4 * width)
                        weigh(floats(scores + r * SCORE_ROW), max(0, stop - op.window), stop, span, state)
                    for j in range(0, dim, UNIT):
                        add_values(
                            count, out + 4 * j, stride, held_scores, SCORE_ROW, keys + column * (dim + j), held,
                            op.page_bytes, held_span, keys + column * j, later, later_last,
                        )  # fmt: skip
                    for r in range(count if alone else 0):
                        merge(floats(sums + (row + r) * stride), floats(out + r * stride), width)
                    row += count

            finish(op, frame, unit, sums, begin, end)

    return kernel
