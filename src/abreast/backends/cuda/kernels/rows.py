"""The ops that work on one row at a time. Each rounds where the plain ops would, fused or not."""

import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.torch.ops import Frame, fused
from abreast.backends.torch.ops.dense import cos_sin
from abreast.backends.torch.table import KernelTable, Variant, kernel
from abreast.program.ops import Elementwise, Norm, Rope, Store

_HEADS = 8


def _is_add(table: KernelTable, add: Elementwise, norm: Norm) -> bool:
    widths = [value.width for value in add.inputs]
    return add.formula == "x, y: x + y" and widths == [add.out.width] * 2 and norm.x == add.out


def _variants(frame: Frame, add: Elementwise, op: Norm) -> dict[str, Variant]:
    return {"torch's fused norm": Variant(fused.add_norm)} if fused.can_add_norm(op) else {}


@kernel("norm", Elementwise, Norm, when=_is_add, variants=_variants)
def add_norm(frame: Frame, add: Elementwise | None, op: Norm) -> None:
    x, y = (frame[value] for value in (add.inputs if add else (op.x, op.x)))
    out = total = frame.values[op.out] = x.new_empty(x.shape)
    if add:
        total = frame.values[add.out] = x.new_empty(x.shape)
    # What is absent gets a pointer that is never read.
    gain, bias = (frame.weights.vector(vector) if vector else x for vector in (op.gain, op.bias))
    columns = triton.next_power_of_2(op.grain)
    _add_norm[len(x), x.shape[1] // op.grain](
        x, y, gain, bias, total, out, x.stride(0), y.stride(0), op.eps, WIDTH=x.shape[1], RUN=op.grain, ADD=bool(add),
        CENTRED=op.centred, GAINED=bool(op.gain), BIASED=bool(op.bias), GAIN_STEP=op.gain_step, COLUMNS=columns,
        num_warps=max(1, min(16, columns // 512)),
    )  # fmt: skip


kernel("norm", Norm)(lambda frame, op: add_norm(frame, None, op))


@triton.jit
def _add_norm(
    x: tl.tensor, y: tl.tensor, gain: tl.tensor, bias: tl.tensor, total: tl.tensor, out: tl.tensor, x_row: tl.tensor,
    y_row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr, ADD: tl.constexpr, CENTRED: tl.constexpr,
    GAINED: tl.constexpr, BIASED: tl.constexpr, GAIN_STEP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    column, real = tl.program_id(1) * RUN + j, j < RUN
    run = tl.load(x + row * x_row + column, real, other=0.0)
    if ADD:
        run = (run.to(tl.float32) + tl.load(y + row * y_row + column, real, other=0.0).to(tl.float32)).to(run.dtype)
        tl.store(total + row * WIDTH + column, run, real)
    wide = run.to(tl.float32)
    if CENTRED:
        wide = tl.where(real, wide - tl.sum(wide, 0) / RUN, 0.0)
    spread = tl.sum(wide * wide, 0) / RUN
    # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
    wide = wide * (1 / tl.sqrt(spread + eps) + (spread - spread))
    own = tl.program_id(1) * GAIN_STEP + j
    if GAINED:
        wide *= tl.load(gain + own, real, other=0.0).to(tl.float32)
    if BIASED:
        wide += tl.load(bias + own, real, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, wide.to(run.dtype), real)


def in_floats(table: KernelTable, store: Store) -> bool:
    return store.cache.dtype != "int8"


def _only_stored(table: KernelTable, q: Rope, k: Rope, store: Store) -> bool:
    """The rotated keys go straight to the KV cache, so nothing else may read them."""
    alike = q.rotation == k.rotation and q.head_dim == k.head_dim == store.cache.head_dim
    return (
        alike
        and in_floats(table, store)
        and store.keys == k.out
        and table.readers[k.out] == 1
        and q.out not in (k.x, store.values)
    )


@kernel("rope", Rope, Rope, Store, when=_only_stored)
def rope_store(frame: Frame, q: Rope | None, k: Rope | None, store: Store | None) -> None:
    """Rotates the queries; stores the keys, rotated if there is a ``k``, and the values. Either half may be absent."""
    # What is absent gets a pointer that is never read.
    x = out = keys = values = slots = cos = sin = unused = frame.inputs.positions
    cache: tuple[Tensor, ...] = unused, unused
    heads = kv_heads = 0
    if q:
        x, (cos, sin), dim, heads = frame[q.x], cos_sin(frame, q.rotation), q.head_dim, q.x.width // q.head_dim
        out = frame.values[q.out] = x.new_empty(x.shape)
    if store:
        keys, values, slots = frame[k.x if k else store.keys], frame[store.values], frame.slots(store.cache)
        cache, dim, kv_heads = frame.caches[store.cache].unbind(), store.cache.head_dim, store.cache.heads
    _rope_store[len(unused), triton.cdiv(heads, _HEADS) + triton.cdiv(kv_heads, _HEADS)](
        x, out, keys, values, *cache, slots, cos, sin, x.stride(0), keys.stride(0), values.stride(0), HEADS=heads,
        KV_HEADS=kv_heads, DIM=dim, HALF=q.rotation.width // 2 if q else 0, TILE=_HEADS,
        DIMS=triton.next_power_of_2(dim), PAIRED=bool(q and q.rotation.paired),
    )  # fmt: skip


kernel("rope", Rope)(lambda frame, op: rope_store(frame, op, None, None))
kernel("rope", Store, when=in_floats)(lambda frame, op: rope_store(frame, None, None, op))


@triton.jit
def rotated_heads(
    at: tl.tensor, d: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """``at`` points at heads, and ``cos`` and ``sin`` at the token's angles. Columns from 2 * HALF on are copied."""
    own = tl.load(at + d, real, other=0.0)
    if HALF:
        if PAIRED:
            leads, angle, other = d % 2 == 0, d // 2 % HALF, d ^ 1
        else:
            leads, angle, other = d < HALF, d % HALF, tl.where(d < HALF, d + HALF, d - HALF)
        turns = d < 2 * HALF
        partner = tl.load(at + other, real & turns, other=0.0).to(tl.float32)
        across = tl.where(leads, -partner, partner) * tl.load(sin + angle)
        rotated = tl.fma(own.to(tl.float32), tl.broadcast_to(tl.load(cos + angle), own.shape), across)
        own = tl.where(turns, rotated.to(own.dtype), own)
    return own


@triton.jit
def _rope_store(
    q: tl.tensor, out: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, q_row: tl.tensor, k_row: tl.tensor, v_row: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, DIMS: tl.constexpr,
    PAIRED: tl.constexpr,
) -> None:  # fmt: skip
    row, tile, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)[None, :]
    angles, query_tiles = row * HALF, (HEADS + TILE - 1) // TILE
    if HEADS:  # noqa: SIM102  (the outer test is made while compiling)
        if tile < query_tiles:
            head = tile * TILE + tl.arange(0, TILE)[:, None]
            real = (head < HEADS) & (d < DIM)
            rotated = rotated_heads(q + row * q_row + head * DIM, d, real, cos + angles, sin + angles, HALF, PAIRED)
            tl.store(out + (row * HEADS + head) * DIM + d, rotated, real)
    if KV_HEADS:  # noqa: SIM102
        if tile >= query_tiles:
            kv_head = (tile - query_tiles) * TILE + tl.arange(0, TILE)[:, None]
            kept = (kv_head < KV_HEADS) & (d < DIM)
            at = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * DIM + d
            key = rotated_heads(k + row * k_row + kv_head * DIM, d, kept, cos + angles, sin + angles, HALF, PAIRED)
            tl.store(keys + at, key, kept)
            tl.store(values + at, tl.load(v + row * v_row + kv_head * DIM + d, kept), kept)
