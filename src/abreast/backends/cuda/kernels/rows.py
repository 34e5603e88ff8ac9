"""The ops that work on one row at a time. Each rounds where the plain ops would, fused or not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.program.ops import Function, Norm

_HEADS = 8
_COLUMNS = 1024


def _blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def add_norm(op: Norm, x: Tensor, y: Tensor | None, gain: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The sum, or x itself if there is no y, and its norm."""
    out, total, columns = _blank(x), x if y is None else _blank(x), triton.next_power_of_2(len(gain))
    other = x if y is None else y
    _add_norm[len(x), x.shape[1] // len(gain)](
        x, other, gain, gain if bias is None else bias, total, out, x.stride(0), other.stride(0), op.eps,
        WIDTH=x.shape[1], RUN=len(gain), ADD=y is not None, CENTRED=op.centred, BIASED=bias is not None,
        COLUMNS=columns, num_warps=max(1, min(16, columns // 512)),
    )  # fmt: skip
    return total, out


@triton.jit
def _add_norm(
    x: tl.tensor, y: tl.tensor, gain: tl.tensor, bias: tl.tensor, total: tl.tensor, out: tl.tensor, x_row: tl.tensor,
    y_row: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr, ADD: tl.constexpr, CENTRED: tl.constexpr,
    BIASED: tl.constexpr, COLUMNS: tl.constexpr,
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
    wide = wide * (1 / tl.sqrt(spread + eps) + (spread - spread)) * tl.load(gain + j, real, other=0.0).to(tl.float32)
    if BIASED:
        wide += tl.load(bias + j, real, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, wide.to(run.dtype), real)


def rope_store(
    queries: Tensor | None,
    turns: tuple[Tensor, Tensor] | None,
    stored: tuple[Tensor, Tensor, Tensor] | None,
    slots: Tensor,
) -> Tensor:
    """Returns the queries turned. ``stored`` is the keys, which are turned too, the values, and their layer's cache."""
    k, v, cache = stored or (slots, slots, slots.expand(2, -1))  # what is absent gets a pointer that is never read
    dim = 2 * turns[0].shape[-1] if turns else cache.shape[-1]
    q, out, heads = (k, k, 0) if queries is None else (queries, _blank(queries), queries.shape[1] // dim)
    kv_heads = k.shape[1] // dim if stored else 0
    _rope_store[len(slots), triton.cdiv(heads, _HEADS) + triton.cdiv(kv_heads, _HEADS)](
        q, out, k, v, cache[0], cache[1], slots, *(turns or (slots, slots)),
        q.stride(0), k.stride(0), v.stride(0), HEADS=heads, KV_HEADS=kv_heads, DIM=dim, TURN=bool(turns),
        TILE=_HEADS, DIMS=triton.next_power_of_2(dim),
    )  # fmt: skip
    return out


@triton.jit
def _turned(
    at: tl.tensor, d: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr, TURN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """``at`` points at heads, and ``cos`` and ``sin`` at the token's angles."""
    own = tl.load(at + d, real, other=0.0)
    if TURN:
        half = DIM // 2
        partner = tl.load(at + tl.where(d < half, d + half, d - half), real, other=0.0).to(tl.float32)
        angle = d % half
        across = tl.where(d < half, -partner, partner) * tl.load(sin + angle)
        own = tl.fma(own.to(tl.float32), tl.broadcast_to(tl.load(cos + angle), own.shape), across).to(own.dtype)
    return own


@triton.jit
def _rope_store(
    q: tl.tensor, out: tl.tensor, k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, q_row: tl.tensor, k_row: tl.tensor, v_row: tl.tensor, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURN: tl.constexpr, TILE: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    row, tile, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)[None, :]
    angles, query_tiles = row * (DIM // 2), (HEADS + TILE - 1) // TILE
    if HEADS:  # noqa: SIM102  (the outer test is made while compiling)
        if tile < query_tiles:
            head = tile * TILE + tl.arange(0, TILE)[:, None]
            real = (head < HEADS) & (d < DIM)
            turned = _turned(q + row * q_row + head * DIM, d, real, cos + angles, sin + angles, DIM, TURN)
            tl.store(out + (row * HEADS + head) * DIM + d, turned, real)
    if KV_HEADS:  # noqa: SIM102
        if tile >= query_tiles:
            kv_head = (tile - query_tiles) * TILE + tl.arange(0, TILE)[:, None]
            kept = (kv_head < KV_HEADS) & (d < DIM)
            at = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * DIM + d
            key = _turned(k + row * k_row + kv_head * DIM, d, kept, cos + angles, sin + angles, DIM, TURN)
            tl.store(keys + at, key, kept)
            tl.store(values + at, tl.load(v + row * v_row + kv_head * DIM + d, kept), kept)


def activation(function: Function, x: Tensor, y: Tensor | None) -> Tensor:
    out, other = _blank(x), x if y is None else y
    _activation[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        x, other, out, x.stride(0), other.stride(0), WIDTH=x.shape[1], FUNCTION=function, GATED=y is not None,
        COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _activation(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, x_row: tl.tensor, y_row: tl.tensor, WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    value = tl.load(x + row * x_row + j, j < WIDTH, other=0.0).to(tl.float32)
    if FUNCTION == "silu":
        value *= tl.sigmoid(value)
    elif FUNCTION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    else:
        value = tl.where(value < 0, 0.0, value)
    if GATED:
        value *= tl.load(y + row * y_row + j, j < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + j, value.to(out.dtype.element_ty), j < WIDTH)
