"""Paged attention over an int8 KV cache, with both products in integers.

A head's part of a page is a panel of keys, panels of values, and a line of scales for each of the two. A query
is rounded to bytes like a key. Within a chunk of keys, each weight of the softmax is multiplied by its value's scale,
and rounded to an unsigned byte, with one scale for the query's chunk. Units and chunks are those of ``attention.py``.
"""

import math
from typing import Any

import numpy as np

from abreast.backends.cpu.abi import ALL_CHUNKS, INT8_ROWS, KEY_CHUNK, LANES, UNIT
from abreast.backends.cpu.kernels.attention_chunks import (
    CHUNK_PAGES,
    QUERIES_BYTES,
    SCORE_ROW,
    as_queries,
    cap_scores,
    finish,
    merge,
    query_heads,
)
from abreast.backends.cpu.kernels.fixed_panel import LINE
from abreast.backends.cpu.kernels.int8_tiles import (
    CODE_BYTES,
    HAS_AMX,
    SQUARE,
    add_values,
    amx_scores,
    amx_values,
    begin_amx,
    end_amx,
    load_sums,
    score_pages,
    store_codes,
    store_every_fourth_byte,
)
from abreast.backends.cpu.kernels.intrinsics import (
    first,
    floats,
    fma,
    inline,
    ints,
    largest,
    load,
    longs,
    maximum,
    prefetch,
    record,
    splat,
    store,
    store_low_bytes,
    total,
    two_to_low_bits,
    where,
)
from abreast.backends.cpu.kernels.maths import ROUNDER, Pointer, Vector, load_first
from abreast.backends.cpu.kernels.records import as_frame
from abreast.backends.cpu.kernels.tile import TILE_ROWS, cached_product
from abreast.backends.cpu.registry.attention import ATTEND_INT8, STORE
from abreast.core.step import PAGE

as_store, as_attend = record(STORE.dtype), record(ATTEND_INT8.dtype)
_FEWEST_AMX_ROWS = 12
"""With fewer, attention waits for memory, and gathering the values for AMX would only cost."""
_LEAST, _LOWEST, _HIDDEN = np.float32(1e-30), -3e38, -math.inf
_LOG2_E = 1 / math.log(2)
_WEIGHT_ROW = CODE_BYTES * KEY_CHUNK + LINE
_PANEL = CHUNK_PAGES * SQUARE
"""The bytes of LANES columns of a chunk's values."""


@inline
def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@inline
def _scale_of(x: Pointer, dim: int) -> tuple[float, float]:
    """And 0, or NaN if ``x`` is not finite."""
    highest, poison = splat(_LEAST), splat(0.0)
    for j in range(0, dim, LANES):
        values = load_first(x, j, dim - j, 0.0)
        highest, poison = maximum(maximum(values, 0.0 - values), highest), fma(values, 0.0, poison)
    return largest(highest) * np.float32(1 / 127), total(poison)


def write(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A NaN or an infinity in a key or a value goes on in the key's scale."""
    op, frame = as_store(op_at), as_frame(frame_at)
    dim, slots = op.head_dim, ints(frame.slots + 4 * op.table * frame.rows)
    work = frame.scratch + thread * frame.scratch_row
    for row in range(lo, hi):
        page, slot = op.cache + slots[row] // PAGE * op.page_bytes, slots[row] % PAGE
        for head in range(op.width // dim):
            k = floats(op.keys + row * op.keys_row + 4 * head * dim)
            v = floats(op.values + row * op.values_row + 4 * head * dim)
            (k_scale, k_poison), (v_scale, v_poison) = _scale_of(k, dim), _scale_of(v, dim)
            keys = page + head * op.head_bytes
            values = keys + PAGE * _round_up(dim, LANES)
            scales = floats(values + PAGE * _round_up(dim, UNIT))
            scales[slot], scales[PAGE + slot] = k_scale + k_poison + v_poison, v_scale
            for j in range(0, dim, LANES):
                store_low_bytes(work, fma(load_first(k, j, dim - j, 0.0), 1 / k_scale, ROUNDER))
                for four in range(4):
                    ints(keys + PAGE * j + four * LINE)[slot] = ints(work)[four]
                place = values + PAGE * j + slot // 4 * LINE + slot % 4
                store_every_fourth_byte(place, fma(load_first(v, j, dim - j, 0.0), 1 / v_scale, ROUNDER))


@inline
def _round_query(op: Any, q: Pointer, codes: int) -> None:
    """The two words before the codes get their scale, and what a sum over them starts from."""
    dim, sums = op.head_dim, splat(0.0)
    scale, poison = _scale_of(q, dim)
    for j in range(0, _round_up(dim, LINE), LANES):
        rounded = fma(load_first(q, min(j, dim), dim - j, 0.0), 1 / scale, ROUNDER)
        store_codes(codes + CODE_BYTES * j, rounded)
        sums = sums + (rounded - ROUNDER)
    floats(codes - 8)[0], ints(codes - 4)[0] = scale * op.scale + poison, -128 * int(total(sums))


@inline
def _meet_bias(op: Any, q: Pointer, bias: Pointer, out: Pointer) -> None:
    """The product of a query and the turned bias is that of ``out`` and the cosines, the sines and 1."""
    half, rest = op.half, 0.0
    for pair in range(half):
        i, j = (2 * pair, 2 * pair + 1) if op.paired else (pair, pair + half)
        out[pair] = (q[i] * bias[i] + q[j] * bias[j]) * op.scale
        out[half + pair] = (q[j] * bias[i] - q[i] * bias[j]) * op.scale
    for j in range(2 * half, op.head_dim):
        rest += q[j] * bias[j]
    out[2 * half] = rest * op.scale


@inline
def _rough_exp(x: Vector) -> Vector:
    """Within 1e-4 of the true value, for x up to 0. It is 0 below -30, which keeps slow subnormals out."""
    rounded = fma(x, _LOG2_E, ROUNDER)
    f = fma(x, _LOG2_E, ROUNDER - rounded)
    series = fma(fma(fma(f, 0.0551716, 0.2426111), f, 0.6932610), f, 0.9999281)
    return where(x < -30.0, 0.0, series * two_to_low_bits(rounded))


@inline
def _scale_vector(scores: int, scales: int, j: int, factor: float) -> Vector:
    values = load_sums(scores + 4 * j) * load(floats(scales), j) * factor
    store(floats(scores), j, values)
    return values


@inline
def _scale_scores(scores: int, scales: int, span: int, factor: float) -> Vector:
    """From integers to floats. Returns the highest of each lane."""
    highest = splat(_LOWEST)
    for j in range(0, span, 4 * LANES):
        one = maximum(_scale_vector(scores, scales, j, factor), _scale_vector(scores, scales, j + 16, factor))
        two = maximum(_scale_vector(scores, scales, j + 32, factor), _scale_vector(scores, scales, j + 48, factor))
        highest = maximum(maximum(one, two), highest)
    return highest


@inline
def _hide(scores: Pointer, scales: Pointer, kept: Pointer, start: int, stop: int, span: int) -> Vector:
    """All but start to stop. ``kept`` gets the values' scales, without what other slots hold, which may be NaN."""
    highest = splat(_LOWEST)
    for j in range(0, span, LANES):
        before, within = first(start - j), first(stop - j)
        values = where(before, _HIDDEN, where(within, load(scores, j), _HIDDEN))
        store(scores, j, values)
        store(kept, j, where(before, 0.0, where(within, load(scales, j), 0.0)))
        highest = maximum(values, highest)
    return highest


@inline
def _store_four(to: Pointer, j: int, a: Vector, b: Vector, c: Vector, d: Vector) -> None:
    store(to, j, a)
    store(to, j + 16, b)
    store(to, j + 32, c)
    store(to, j + 48, d)


@inline
def _weigh(scores: Pointer, scales: Pointer, span: int, state: Pointer) -> None:
    """``state`` has the highest score. It gets the total of the weights, and their largest with the values' scales."""
    top, weights, highest = state[0], splat(0.0), splat(_LEAST)
    for j in range(0, span, 4 * LANES):
        a, b = _rough_exp(load(scores, j) - top), _rough_exp(load(scores, j + 16) - top)
        c, d = _rough_exp(load(scores, j + 32) - top), _rough_exp(load(scores, j + 48) - top)
        weights = weights + ((a + b) + (c + d))
        a, b, c, d = a * load(scales, j), b * load(scales, j + 16), c * load(scales, j + 32), d * load(scales, j + 48)
        _store_four(scores, j, a, b, c, d)
        highest = maximum(maximum(maximum(a, b), maximum(c, d)), highest)
    state[1], state[2] = total(weights), largest(highest)


@inline
def _round_weights(weights: Pointer, span: int, highest: float, codes: int) -> None:
    gain = np.float32(255) / highest
    for j in range(0, span, 4 * LANES):
        store_codes(codes + CODE_BYTES * j, fma(load(weights, j), gain, ROUNDER))
        store_codes(codes + CODE_BYTES * (j + 16), fma(load(weights, j + 16), gain, ROUNDER))
        store_codes(codes + CODE_BYTES * (j + 32), fma(load(weights, j + 32), gain, ROUNDER))
        store_codes(codes + CODE_BYTES * (j + 48), fma(load(weights, j + 48), gain, ROUNDER))


@inline
def _list_pages(op: Any, head: int, table: int, last: int, pages: Pointer) -> None:
    """A chunk's addresses. The ``last`` entry of the table stands for those after it."""
    for page in range(CHUNK_PAGES):
        pages[page] = op.cache + head * op.head_bytes + ints(table)[min(page, last)] * op.page_bytes


@inline
def _gather_values(pages: Pointer, start: int, width: int, panels: int) -> None:
    """AMX sums over the keys of four pages at once, which must then lie end to end."""
    for page in range(CHUNK_PAGES):
        for panel in range(width // LANES):
            source, to = floats(pages[page] + start + panel * SQUARE), floats(panels + panel * _PANEL + page * SQUARE)
            _store_four(to, 0, load(source, 0), load(source, 16), load(source, 32), load(source, 48))


def attend(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_attend(op_at), as_frame(frame_at)
    dim, tables = op.head_dim, frame.tables + op.table * frame.sequences * frame.table_row
    width, padded, key_bytes = _round_up(dim, UNIT), _round_up(dim, LINE), PAGE * _round_up(dim, LANES)
    stride, query_row = 4 * (width + LANES), CODE_BYTES * padded + LINE
    listed = frame.scratch + thread * frame.scratch_row
    pages, later_listed = longs(listed), listed + 8 * CHUNK_PAGES
    key_scales = later_listed + 8 * CHUNK_PAGES
    value_scales = key_scales + 4 * KEY_CHUNK
    kept = value_scales + 4 * KEY_CHUNK
    scores = kept + 4 * KEY_CHUNK
    weights = scores + INT8_ROWS * SCORE_ROW
    parts = weights + INT8_ROWS * _WEIGHT_ROW
    panels = parts + INT8_ROWS * stride
    bias_scores = panels + KEY_CHUNK * width
    queries = bias_scores + INT8_ROWS * SCORE_ROW + LINE
    for unit in range(lo, hi):
        head = unit // frame.block_count
        query, group = query_heads(op, head)
        block = as_queries(frame.blocks + unit % frame.block_count * QUERIES_BYTES)
        rows, position, alone = block.count * group, ints(frame.positions)[block.row], block.chunk == ALL_CHUNKS
        begin, end = max(0, position + 1 - op.window) // KEY_CHUNK, (position + block.count - 1) // KEY_CHUNK + 1
        if not alone and block.chunk < begin:
            continue
        sums = queries + (rows + INT8_ROWS) * query_row
        bias_queries = sums + rows * stride
        partials = op.partials + head * op.partials_row + block.partial * op.group * stride
        for row in range(rows):
            token, column = block.row + row // group, 4 * dim * (query + row % group)
            _round_query(op, floats(op.x + token * op.x_row + column), queries + row * query_row)
            floats(sums + row * stride)[width + 1] = 0.0
            if op.key_bias:
                q = floats(op.bias_queries + token * op.bias_queries_row + column)
                _meet_bias(op, q, floats(op.key_bias + 4 * dim * head), floats(bias_queries + row * stride))

        by_amx = HAS_AMX and rows >= _FEWEST_AMX_ROWS
        if by_amx:
            begin_amx()
        for chunk in range(begin if alone else block.chunk, end if alone else block.chunk + 1):
            table = tables + block.sequence * frame.table_row + 4 * chunk * CHUNK_PAGES
            last, seen = (position + block.count - 1) // PAGE - chunk * CHUNK_PAGES, position + 1 - chunk * KEY_CHUNK
            _list_pages(op, head, table, last, pages)
            # The keys that this thread will most likely want next: those of the next chunk, or of the next unit.
            if chunk + 1 < end:
                _list_pages(op, head, table + 4 * CHUNK_PAGES, last - CHUNK_PAGES, longs(later_listed))
            else:
                after = as_queries(frame.blocks + (unit + 1) % frame.block_count * QUERIES_BYTES)
                table = tables + after.sequence * frame.table_row
                _list_pages(op, (unit + 1) // frame.block_count, table, frame.table_row // 4 - 1, longs(later_listed))
            if by_amx:
                _gather_values(pages, key_bytes, width, panels)
            asked, lines = 0, op.head_bytes // LINE
            pace = (CHUNK_PAGES * lines + rows - 1) // rows if by_amx else 0

            for row in range(0, rows, INT8_ROWS if by_amx else TILE_ROWS):
                count, x = min(rows - row, INT8_ROWS if by_amx else TILE_ROWS), queries + row * query_row
                span = _round_up(max(1, min(KEY_CHUNK, seen + (row + count - 1) // group)), LINE)
                out = parts if alone else partials + (chunk * rows + row) * stride
                for page in range(0, span // PAGE, 2):
                    place, one, two = scores + 4 * PAGE * page, pages[page], pages[page + 1]
                    if by_amx:
                        amx_scores(place, SCORE_ROW, x, query_row, padded // LINE, one, two)
                    else:
                        prefetch(one + key_bytes + PAGE * width)
                        prefetch(one + key_bytes + PAGE * width + LINE)
                        prefetch(two + key_bytes + PAGE * width)
                        prefetch(two + key_bytes + PAGE * width + LINE)
                        score_pages(count, place, SCORE_ROW, x, query_row, key_bytes // SQUARE, one, two, key_bytes)
                for page in range(0, span // PAGE if op.key_bias else 0, 2):
                    turns = op.turns + (chunk * CHUNK_PAGES + page) * op.turns_row
                    for r in range(0, count, TILE_ROWS):
                        cached_product(
                            min(TILE_ROWS, count - r), bias_scores + r * SCORE_ROW + 4 * PAGE * page, SCORE_ROW,
                            bias_queries + (row + r) * stride, stride, turns, op.turns_row, 2 * op.half + 1,
                        )  # fmt: skip
                for page in range(0 if row else CHUNK_PAGES):
                    scales = floats(pages[page] + key_bytes + PAGE * width)
                    store(floats(key_scales), PAGE * page, load(scales, 0))
                    store(floats(value_scales), PAGE * page, load(scales, PAGE))

                for r in range(count):
                    own, stop = floats(scores + r * SCORE_ROW), seen + (row + r) // group
                    state, scales = floats(out + r * stride + 4 * width), floats(value_scales)
                    highest = _scale_scores(scores + r * SCORE_ROW, key_scales, span, floats(x + r * query_row - 8)[0])
                    if op.key_bias or op.cap > 0 or stop < span or stop > op.window:
                        for j in range(0, span if op.key_bias else 0, LANES):
                            store(own, j, load(own, j) + load(floats(bias_scores + r * SCORE_ROW), j))
                        cap_scores(own, span if op.cap > 0 else 0, op.cap)
                        highest = _hide(own, scales, floats(kept), max(0, stop - op.window), stop, span)
                        scales = floats(kept)
                    state[0] = largest(highest)
                    for line in range(asked, min(asked + pace, CHUNK_PAGES * lines)):
                        prefetch(longs(later_listed)[line % CHUNK_PAGES] + line // CHUNK_PAGES * LINE)
                    asked += pace
                    _weigh(own, scales, span, state)
                    _round_weights(own, span, state[2], weights + r * _WEIGHT_ROW)

                for j in range(0, width, UNIT):
                    if by_amx:
                        panel = panels + j // LANES * _PANEL
                        amx_values(parts + 4 * j, stride, weights, _WEIGHT_ROW, span // LINE, panel, panel + _PANEL)
                    else:
                        add_values(
                            count, parts + 4 * j, stride, weights, _WEIGHT_ROW, span // PAGE,
                            listed, key_bytes + PAGE * j, later_listed, PAGE * j,
                        )  # fmt: skip
                for r in range(count):
                    part = floats(out + r * stride)
                    scale = part[width + 2] * np.float32(1 / 255)
                    for j in range(0, width, UNIT):
                        store(part, j, load_sums(parts + r * stride + 4 * j) * scale)
                        store(part, j + LANES, load_sums(parts + r * stride + 4 * j + LINE) * scale)
                    if alone:
                        merge(floats(sums + (row + r) * stride), part, width)
        if by_amx:
            end_amx()
        finish(op, frame, unit, sums, begin, end)
