"""Paged attention, for prefill and decoding alike. All query heads of a KV head share each load of its keys."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from abreast.backends.cuda.abi import SCRATCH_BYTES, Layout, Tiling
from abreast.backends.cuda.buffers import views
from abreast.backends.cuda.kernels.attention_tasks import MOST_SPLITS, WORDS, Division, divide, earliest_key
from abreast.backends.cuda.kernels.rows import rotated_heads
from abreast.backends.torch.ops import Frame, fused
from abreast.backends.torch.table import Batch, Variant, kernel
from abreast.core.step import PAGE
from abreast.program.ops import Attend, AttendLatent

_KEY_TILE_BYTES = 16384
"""Two tiles each of keys and values then fit, with the queries, in the 99 KiB of the smaller Ampere and Ada GPUs."""
_LONG_PROMPT = 255
"""The most tokens of one sequence for which gathering its keys for torch's attention cannot pay."""
_ANY_PROMPT = 1 << 30
_LOWEST = tl.constexpr(-1e30)
_HIDDEN = tl.constexpr(float("-inf"))
_LOG2_E = tl.constexpr(math.log2(math.e))
_PAGE = tl.constexpr(PAGE)


class Tile(NamedTuple):
    keys: int
    warps: int
    stages: int
    """Triton gives half of them to the page table, so it takes 5 to load one tile of keys while another is in use."""
    fill: int = 2
    """The programs for each processor that splitting aims at."""


def _padded(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


def _default(tiling: Tiling, decoding: bool, op: Attend | AttendLatent) -> Tile:
    dims = _padded(op.grain)
    if tiling.scalar:
        return Tile(16 if dims > 32 else 64, 8, 1)
    sums = tiling.query_tile(decoding, op.grain) * dims
    if isinstance(op, Attend) and op.key_bias:  # a turned bias and its queries take many registers
        return Tile(16, 8, 1)
    warps = 8 if sums > 8192 else 4  # at most 64 sums in a thread
    keys = min(64, _KEY_TILE_BYTES // (dims * tiling.itemsize))
    if sums >= 8192:  # beside that many, a whole tile overflows Ampere's registers or its shared memory
        keys //= 2
    return Tile(max(16, keys), warps, 5 if tiling.shared > 64 << 10 else 2)


def _variants(frame: Frame, op: Attend | AttendLatent) -> dict[str, Variant]:
    step = views(frame)
    tile = _default(step.tiling, step.decoding, op)
    tiles = [tile._replace(fill=4)] if step.decoding else []
    tiles += [tile._replace(stages=3), tile._replace(keys=max(16, tile.keys // 2)), tile._replace(keys=2 * tile.keys)]
    found = {repr(it): Variant(functools.partial(attend, tile=it)) for it in tiles if it != tile}
    if not step.decoding and isinstance(op, Attend) and fused.can_attend(op):
        found["torch's fused attention"] = Variant(_long_prompts_by_torch, needs_host=True)
    return found


def _long_prompts_by_torch(frame: Frame, op: Attend) -> None:
    attend(frame, op, most_tokens=_LONG_PROMPT)
    fused.attend_prompts(frame, op, _LONG_PROMPT)


def _batches(op: Attend | AttendLatent, processors: int) -> list[Batch]:
    return [Batch(1, 1), Batch(processors + 1, 1), Batch(2, 37)]


@kernel("attention", Attend, batches=_batches, variants=_variants)
@kernel("attention", AttendLatent, batches=_batches, variants=_variants)
def attend(frame: Frame, op: Attend | AttendLatent, tile: Tile | None = None, most_tokens: int = _ANY_PROMPT) -> None:
    x, step, cache, kv_heads, dim = frame[op.x], views(frame), frame.caches[op.cache], op.cache.heads, op.grain
    tiling, layout, rest = step.tiling, Layout.of(op, frame.program), op.cache.head_dim - dim
    tile, queries = tile or _default(tiling, step.decoding, op), tiling.query_tile(step.decoding, dim)
    part = kv_heads, queries, dim + 4  # its sums, its highest score and its total weight, in whole vectors
    shares = (
        0 if tiling.fixed else min(tile.fill * tiling.processors // kv_heads, SCRATCH_BYTES // 8 // math.prod(part))
    )
    division = Division(op.group, op.cache.window or 0, queries, tile.keys, shares, most_tokens)
    if (layout, division) not in frame.memo:
        frame.memo[layout, division] = divide(step.blocks[layout], step.positions, division)
    tasks, joins = frame.memo[layout, division]

    out = frame.values[op.out] = x.new_empty(x.shape)
    parts = x.new_empty(max(1, 2 * shares), *part, dtype=torch.float32)
    # What is absent gets a pointer that is never read.
    rotated = x if isinstance(op, Attend) else frame[op.rotated]
    cap, skip, sinks = (op.cap, op.skip, op.sinks) if isinstance(op, Attend) else (None, 0, None)
    scales = frame.caches[op.cache.scales] if op.cache.dtype == "int8" else cache
    bias, angles, turning = x, (x, x), {"HALF": -1, "PAIRED": False}
    if isinstance(op, Attend) and op.key_bias and op.rotation and op.bias_queries:
        rotated, bias = frame[op.bias_queries], frame.weights.vector(op.key_bias)
        angles = frame.weights.angles[op.rotation] if op.rotation.width else angles
        turning = {"HALF": op.rotation.width // 2, "PAIRED": op.rotation.paired}
    sizes = {"HEADS": x.shape[1] // dim, "KV_HEADS": kv_heads, "GROUP": op.group, "SKIP": skip, "DIM": dim}
    sizes |= {"QUERIES": queries, "DIMS": _padded(dim)}
    _attend[(len(tasks) * kv_heads,)](
        x, rotated, out, parts, cache[0], cache[-1], frame.weights.vector(sinks) if sinks else x, step.words, tasks,
        scales[0], scales[-1], bias, *angles, x.stride(0), rotated.stride(0), op.scale, cap or 0.0,
        SCALED=scales is not cache, REST=rest, WINDOW=division.window, CAPPED=bool(cap),
        SINKS=bool(sinks), UNMASKED=not (step.decoding or tiling.fixed or tiling.scalar or bias is not x),
        RESTS=_padded(rest),
        KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages, **sizes, **turning,
    )  # fmt: skip
    if len(joins):
        _join[len(joins), kv_heads, min(op.group, 16) if step.decoding else 16](
            parts, out, joins, SPLITS=MOST_SPLITS, num_warps=max(4, min(16, _padded(dim) // 32)), **sizes
        )


@triton.jit
def _add_tile(
    sums: tl.tensor, highest: tl.tensor, total: tl.tensor, q: tl.tensor, q_rest: tl.tensor, keys: tl.tensor,
    values: tl.tensor, table: tl.tensor, tile: tl.tensor, earliest: tl.tensor, stop: tl.tensor, position: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, bias: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr, REST: tl.constexpr,
    WINDOW: tl.constexpr, CAPPED: tl.constexpr, DIMS: tl.constexpr, RESTS: tl.constexpr, KEYS: tl.constexpr,
    SCALED: tl.constexpr, HALF: tl.constexpr, PAIRED: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One step of the running softmax, whose scores are in powers of 2. Unless MASKED, each query sees all its keys."""
    key, d, written = tile + tl.arange(0, KEYS), tl.arange(0, DIMS)[None, :], tl.full([KEYS], True, tl.int1)
    if MASKED:
        written = (key >= earliest) & (key < stop)  # other slots may hold NaN, which a weight of 0 would not hide
    page = tl.load(table + key // _PAGE, written, other=0).to(tl.int64)
    slot, there = ((page * _PAGE + key % _PAGE) * (KV_HEADS * (DIM + REST)))[:, None], written[:, None] & (d < DIM)
    k = tl.load(keys + slot + d, there, other=0.0).to(q.dtype)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if SCALED:
        scores *= tl.load(key_scales + (page * _PAGE + key % _PAGE) * KV_HEADS, written, other=0.0)[None, :]
    if HALF >= 0:
        angles = tl.where(written, key, 0)[:, None] * HALF
        turned = rotated_heads(bias + 0 * angles, d, there, cos + angles, sin + angles, HALF, PAIRED)
        scores = tl.dot(q_rest, tl.trans(turned), scores, input_precision="ieee")
    if REST:
        e = tl.arange(0, RESTS)[None, :]
        k_rest = tl.load(keys + slot + DIM + e, written[:, None] & (e < REST), other=0.0)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    if CAPPED:
        scores = cap * _LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1)
    else:
        scores *= scale * _LOG2_E
    if MASKED:
        distance = position[:, None] - key[None, :]
        seen = written[None, :] & (distance >= 0)
        if WINDOW:
            seen = seen & (distance < WINDOW)
        scores = tl.where(seen, scores, _HIDDEN)
    top = tl.maximum(highest, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - top[:, None]), tl.exp2(highest - top)
    v = k if REST else tl.load(values + slot + d, there, other=0.0)
    if SCALED:
        of_values = tl.load(value_scales + (page * _PAGE + key % _PAGE) * KV_HEADS, written, other=0.0)
        v = (v.to(tl.float32) * of_values[:, None]).to(q.dtype)
    sums = tl.dot(weights.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
    return sums, top, total * fade + tl.sum(weights, 1)


@triton.jit
def _attend(
    x: tl.tensor, rotated: tl.tensor, out: tl.tensor, parts: tl.tensor, keys: tl.tensor, values: tl.tensor,
    sinks: tl.tensor, words: tl.tensor, tasks: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    bias: tl.tensor, cos: tl.tensor, sin: tl.tensor, x_row: tl.tensor, rotated_row: tl.tensor, scale: tl.tensor,
    cap: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SKIP: tl.constexpr,
    DIM: tl.constexpr, REST: tl.constexpr, WINDOW: tl.constexpr, CAPPED: tl.constexpr, SINKS: tl.constexpr,
    UNMASKED: tl.constexpr, QUERIES: tl.constexpr, DIMS: tl.constexpr, RESTS: tl.constexpr, KEYS: tl.constexpr,
    SCALED: tl.constexpr, HALF: tl.constexpr, PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles of keys begin at multiples of KEYS, and one that a query cannot see leaves its sums exactly as they were.

    So, unsplit and without the UNMASKED loop, a token's result depends on its position alone. In latent attention, a
    key is its DIM values and then the REST, which meets the ``rotated`` part of a query. Unless HALF is
    negative, ``rotated`` instead holds the queries that meet the keys' ``bias``, of which HALF pairs turn.
    """
    task, kv_head = tasks + tl.program_id(0) // KV_HEADS * WORDS, tl.program_id(0) % KV_HEADS
    row, count, table, first = tl.load(task), tl.load(task + 1), words + tl.load(task + 2), tl.load(task + 3)
    origin, start, stop, part = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6), tl.load(task + 7)
    if count == 0:
        return
    queries, d = first + tl.arange(0, QUERIES), tl.arange(0, DIMS)
    token, head = queries // GROUP, kv_head * GROUP + queries % GROUP - SKIP
    real = (token < count) & (head >= 0) & (head < HEADS)
    rows, inside = (row + token).to(tl.int64), real[:, None] & (d < DIM)[None, :]
    q = tl.load(x + (rows * x_row + head * DIM)[:, None] + d[None, :], inside, other=0.0)
    q_rest = q
    if REST:
        e = tl.arange(0, RESTS)[None, :]
        rest_at = rotated + (rows * rotated_row + head * REST)[:, None] + e
        q_rest = tl.load(rest_at, real[:, None] & (e < REST), other=0.0)
    if HALF >= 0:
        q_rest = tl.load(rotated + (rows * rotated_row + head * DIM)[:, None] + d[None, :], inside, other=0.0)

    earliest, position = earliest_key(origin, first, GROUP, WINDOW), origin + token
    highest, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    if SINKS:  # noqa: SIM102  (the outer test is made while compiling)
        if start <= earliest:  # of the tasks that split the keys, the first starts from the sink
            highest, total = tl.load(sinks + head, real, other=0.0).to(tl.float32) * _LOG2_E, total + 1
    sums = tl.zeros([QUERIES, DIMS], tl.float32)
    keys, values = keys + kv_head * (DIM + REST), values + kv_head * (DIM + REST)
    key_scales, value_scales, bias = key_scales + kv_head, value_scales + kv_head, bias + kv_head * DIM
    low, skipped = start, start * 0
    if UNMASKED:  # the tiles that the last query's window has reached, and that the first query has passed
        low = tl.maximum(start, tl.cdiv(earliest_key(origin, first + QUERIES - 1, GROUP, WINDOW), KEYS) * KEYS)
        skipped = tl.maximum(tl.minimum(stop, origin + first // GROUP + 1) // KEYS * KEYS - low, 0)
        for tile in range(low, low + skipped, KEYS):
            sums, highest, total = _add_tile(
                sums, highest, total, q, q_rest, keys, values, table, tl.multiple_of(tile, KEYS), earliest, stop,
                position, key_scales, value_scales, bias, cos, sin, scale, cap, KV_HEADS, DIM, REST, WINDOW, CAPPED,
                DIMS, RESTS, KEYS, SCALED, HALF, PAIRED, False,
            )  # fmt: skip
    for place in range(start, stop - skipped, KEYS):
        tile = tl.multiple_of(tl.where(place < low, place, place + skipped), KEYS)
        sums, highest, total = _add_tile(
            sums, highest, total, q, q_rest, keys, values, table, tile, earliest, stop, position, key_scales,
            value_scales, bias, cos, sin, scale, cap, KV_HEADS, DIM, REST, WINDOW, CAPPED, DIMS, RESTS, KEYS, SCALED,
            HALF, PAIRED, True,
        )  # fmt: skip

    if part >= 0:
        own = parts + ((part * KV_HEADS + kv_head) * QUERIES + tl.arange(0, QUERIES)) * (DIM + 4)
        tl.store(own[:, None] + d[None, :], sums, inside)
        tl.store(own + DIM, highest, real)
        tl.store(own + DIM + 1, total, real)
    else:
        result = (sums / tl.where(real, total, 1.0)[:, None]).to(out.dtype.element_ty)
        tl.store(out + ((rows * HEADS + head) * DIM)[:, None] + d[None, :], result, inside)


@triton.jit
def _join(
    parts: tl.tensor, out: tl.tensor, joins: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SKIP: tl.constexpr, DIM: tl.constexpr, QUERIES: tl.constexpr, DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    join, kv_head, split, d = (
        joins + tl.program_id(0) * WORDS,
        tl.program_id(1),
        tl.arange(0, SPLITS),
        tl.arange(0, DIMS),
    )
    row, count, first = tl.load(join), tl.load(join + 1), tl.load(join + 3)
    part, real = (tl.load(join + 4) + split) * KV_HEADS + kv_head, split < tl.load(join + 5)
    for query in range(tl.program_id(2), tl.minimum(QUERIES, count * GROUP - first), tl.num_programs(2)):
        token, head = (first + query) // GROUP, kv_head * GROUP + (first + query) % GROUP - SKIP
        if (head >= 0) & (head < HEADS):
            own = parts + (part * QUERIES + query) * (DIM + 4)
            highest = tl.load(own + DIM, real, other=_LOWEST)
            fade = tl.exp2(highest - tl.max(highest, 0))
            total = tl.sum(tl.load(own + DIM + 1, real, other=0.0) * fade, 0)
            sums = tl.load(own[:, None] + d[None, :], real[:, None] & (d < DIM)[None, :], other=0.0)
            result = (tl.sum(sums * fade[:, None], 0) / total).to(out.dtype.element_ty)
            tl.store(out + ((row + token).to(tl.int64) * HEADS + head) * DIM + d, result, d < DIM)
