"""Paged attention, for prefill and decoding alike. All query heads of a KV head share each load of its keys."""

import torch
import triton
import triton.language as tl

from abreast.backends.cuda.abi import BLOCK, Layout
from abreast.backends.cuda.buffers import views
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.table import Batch, kernel
from abreast.core.step import PAGE
from abreast.program.ops import Attend, AttendLatent

_MOST_SPLITS = 32
_KEY_TILE_BYTES = 16384
"""The tiles in flight then fit, with the queries, in the 99 KiB of the smaller Ampere and Ada GPUs."""
_LOWEST = tl.constexpr(-1e30)
_HIDDEN = tl.constexpr(float("-inf"))
_PAGE = tl.constexpr(PAGE)


def _batches(op: Attend | AttendLatent, processors: int) -> list[Batch]:
    return [Batch(1, 1), Batch(processors + 1, 1), Batch(2, 37)]


@kernel("attention", Attend, batches=_batches)
@kernel("attention", AttendLatent, batches=_batches)
def attend(frame: Frame, op: Attend | AttendLatent) -> None:
    """In decoding, keys are split among programs when there are few sequences."""
    x, step, cache, kv_heads, dim = frame[op.x], views(frame), frame.caches[op.cache], op.cache.heads, op.grain
    blocks = step.blocks[Layout.of(op, frame.program)].view(-1, BLOCK.itemsize // 4)
    heads, dims, rest = x.shape[1] // dim, max(16, triton.next_power_of_2(dim)), op.cache.head_dim - dim
    splits = step.tiling.splits(len(blocks) * kv_heads, _MOST_SPLITS) if step.decoding else 1
    keys = _KEY_TILE_BYTES // (dims * x.element_size())
    out = frame.values[op.out] = x.new_empty(x.shape)
    parts = x.new_empty(len(x), heads, splits, dim + 2, dtype=torch.float32) if splits > 1 else out
    # What is absent gets a pointer that is never read.
    rotated = x if isinstance(op, Attend) else frame[op.rotated]
    cap, skip, sinks = (op.cap, op.skip, op.sinks) if isinstance(op, Attend) else (None, 0, None)
    _attend[len(blocks), kv_heads, splits](
        x, rotated, parts, cache[0], cache[-1], frame.weights.vector(sinks) if sinks else x, step.words, blocks,
        step.positions, x.stride(0), rotated.stride(0), op.scale, cap or 0.0, HEADS=heads, KV_HEADS=kv_heads,
        GROUP=op.group, SKIP=skip, DIM=dim, REST=rest, WINDOW=op.cache.window or 0, CAPPED=bool(cap), SINKS=bool(sinks),
        SPLIT=splits > 1, QUERIES=step.tiling.query_tile(step.decoding, dim), DIMS=dims,
        RESTS=max(16, triton.next_power_of_2(rest)), KEYS=max(16, min(64, keys)), num_warps=4,
        num_stages=3 if keys >= 16 else 1,
    )  # fmt: skip
    if splits > 1:
        _join[(len(x) * heads,)](parts, out, splits, DIM=dim, DIMS=dims, SPLITS=_MOST_SPLITS)


@triton.jit
def _attend(
    x: tl.tensor, rotated: tl.tensor, out: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    words: tl.tensor, blocks: tl.tensor, positions: tl.tensor, x_row: tl.tensor, rotated_row: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SKIP: tl.constexpr, DIM: tl.constexpr, REST: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr,
    SINKS: tl.constexpr, SPLIT: tl.constexpr, QUERIES: tl.constexpr, DIMS: tl.constexpr, RESTS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of keys begin at multiples of KEYS, and one that a query cannot see leaves its sums exactly as they were.

    So, unsplit, a token's result depends on its position alone. In latent attention, a key is its DIM values and then
    the REST, which meets the ``rotated`` part of a query.
    """
    block, kv_head = blocks + 4 * tl.program_id(0), tl.program_id(1)
    row, count, table, first = tl.load(block), tl.load(block + 1), tl.load(block + 2), tl.load(block + 3)
    queries, d = first + tl.arange(0, QUERIES), tl.arange(0, DIMS)
    token, head = queries // GROUP, kv_head * GROUP + queries % GROUP - SKIP
    real = (token < count) & (head >= 0) & (head < HEADS)
    rows, inside = (row + token).to(tl.int64), real[:, None] & (d < DIM)[None, :]
    q = tl.load(x + (rows * x_row + head * DIM)[:, None] + d[None, :], inside, other=0.0)
    if REST:
        e = tl.arange(0, RESTS)[None, :]
        rest_at = rotated + (rows * rotated_row + head * REST)[:, None] + e
        q_rest = tl.load(rest_at, real[:, None] & (e < REST), other=0.0)

    origin = tl.load(positions + row)
    position, stop = origin + token, origin + tl.minimum(count, tl.cdiv(first + QUERIES, GROUP))
    earliest = stop * 0
    if WINDOW:
        earliest = tl.maximum(origin + first // GROUP + 1 - WINDOW, 0)
    start = earliest // KEYS * KEYS
    if SPLIT:
        share = tl.cdiv(tl.cdiv(stop - start, KEYS), tl.num_programs(2)) * KEYS
        start += tl.program_id(2) * share
        stop = tl.minimum(stop, start + share)

    highest, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    if SINKS:  # noqa: SIM102  (the outer test is made while compiling)
        if tl.program_id(2) == 0:  # of the programs that split the keys, the first starts from the sink
            highest, total = tl.load(sinks + head, real, other=0.0).to(tl.float32), total + 1
    sums = tl.zeros([QUERIES, DIMS], tl.float32)
    for tile in range(start, stop, KEYS):
        key = tile + tl.arange(0, KEYS)
        written = (key >= earliest) & (key < stop)  # other slots may hold NaN, which a weight of 0 would not hide
        page = tl.load(words + table + key // _PAGE, written, other=0).to(tl.int64)
        slot = (((page * _PAGE + key % _PAGE) * KV_HEADS + kv_head) * (DIM + REST))[:, None]
        at, there = slot + d[None, :], written[:, None] & (d < DIM)[None, :]
        k = tl.load(keys + at, there, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = tl.load(keys + slot + DIM + e, written[:, None] & (e < REST), other=0.0)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores *= scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        distance = position[:, None] - key[None, :]
        seen = written[None, :] & (distance >= 0)
        if WINDOW:
            seen = seen & (distance < WINDOW)
        scores = tl.where(seen, scores, _HIDDEN)
        top = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - top[:, None]), tl.exp(highest - top)
        v = k if REST else tl.load(values + at, there, other=0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        highest, total = top, total * fade + tl.sum(weights, 1)

    if SPLIT:
        part = out + ((rows * HEADS + head) * tl.num_programs(2) + tl.program_id(2)) * (DIM + 2)
        tl.store(part[:, None] + d[None, :], sums, inside)
        tl.store(part + DIM, highest, real)
        tl.store(part + DIM + 1, total, real)
    else:
        result = (sums / tl.where(real, total, 1.0)[:, None]).to(out.dtype.element_ty)
        tl.store(out + ((rows * HEADS + head) * DIM)[:, None] + d[None, :], result, inside)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor, out: tl.tensor, splits: tl.tensor, DIM: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A part is its sums, its highest score and its total weight."""
    head, split, d = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, DIMS)
    part, real = parts + (head * splits + split) * (DIM + 2), split < splits
    highest = tl.load(part + DIM, real, other=_LOWEST)
    fade = tl.exp(highest - tl.max(highest, 0))
    total = tl.sum(tl.load(part + DIM + 1, real, other=0.0) * fade, 0)
    sums = tl.load(part[:, None] + d[None, :], real[:, None] & (d < DIM)[None, :], other=0.0)
    tl.store(out + head * DIM + d, (tl.sum(sums * fade[:, None], 0) / total).to(out.dtype.element_ty), d < DIM)
