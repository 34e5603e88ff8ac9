"""Sends tokens to their experts and mixes the results, without telling the host who went where."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.torch.experts import Routing
from abreast.program.ops import Route

_COLUMNS = 1024


def route(op: Route, x: Tensor, scores: Tensor) -> tuple[Tensor, Routing]:
    (tokens, experts), top = scores.shape, op.out.depth
    chosen, places, owners = (x.new_empty(tokens, top, dtype=torch.int32) for _ in range(3))
    shares, starts = x.new_empty(tokens, top, dtype=torch.float32), x.new_empty(experts + 1, dtype=torch.int32)
    _choose[(tokens,)](
        scores, chosen, shares, scores.stride(0), EXPERTS=experts, TOP=top, NORMALISE=op.normalise,
        SLOTS=triton.next_power_of_2(experts), num_warps=1,
    )  # fmt: skip
    _place[(experts + 1,)](chosen, places, owners, starts, tokens * top, TOP=top, TILE=_COLUMNS)
    return x.index_select(0, owners.view(-1)), Routing(places, shares, starts)


@triton.jit
def _choose(
    scores: tl.tensor, chosen: tl.tensor, shares: tl.tensor, scores_row: tl.tensor, EXPERTS: tl.constexpr,
    TOP: tl.constexpr, NORMALISE: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    token, each = tl.program_id(0), tl.arange(0, SLOTS)
    score = tl.load(scores + token * scores_row + each, each < EXPERTS, other=float("-inf")).to(tl.float32)
    # A token whose scores are NaN must still get real experts, since nothing later checks them.
    order, taken = tl.where(score == score, score, float("-inf")), each < 0
    for _ in range(TOP):
        free = (each < EXPERTS) & ~taken
        best = tl.max(tl.where(free, order, float("-inf")), 0)
        taken = taken | (each == tl.min(tl.where(free & (order == best), each, SLOTS), 0))
    weights = tl.exp(score - tl.max(order, 0))
    if NORMALISE:
        weights = tl.where(taken, weights, 0.0)
    at = token * TOP + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(chosen + at, each, taken)
    tl.store(shares + at, weights / tl.sum(weights, 0), taken)


@triton.jit(do_not_specialize=["count"])
def _place(
    chosen: tl.tensor, places: tl.tensor, owners: tl.tensor, starts: tl.tensor, count: tl.tensor, TOP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort, with a program for each expert, and one more for the end of the last."""
    expert, reached = tl.program_id(0), count * 0
    for tile in range(0, count, TILE):
        i = tile + tl.arange(0, TILE)
        reached += tl.sum((tl.load(chosen + i, i < count, other=1 << 30) < expert).to(tl.int32), 0)
    tl.store(starts + expert, reached)
    for tile in range(0, count, TILE):
        i = tile + tl.arange(0, TILE)
        own = tl.load(chosen + i, i < count, other=-1) == expert
        place = reached + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + i, place, own)
        tl.store(owners + place, i // TOP, own)
        reached += tl.sum(own.to(tl.int32), 0)


def mix(x: Tensor, routing: Routing) -> Tensor:
    (tokens, top), width = routing.places.shape, x.shape[1]
    out = x.new_empty(tokens, width)
    _mix[tokens, triton.cdiv(width, _COLUMNS)](
        x, routing.places, routing.shares, out, x.stride(0), WIDTH=width, TOP=top, COLUMNS=_COLUMNS
    )
    return out


@triton.jit
def _mix(
    x: tl.tensor, places: tl.tensor, shares: tl.tensor, out: tl.tensor, x_row: tl.tensor, WIDTH: tl.constexpr,
    TOP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for choice in range(TOP):
        row = tl.load(places + token * TOP + choice).to(tl.int64)
        sums += tl.load(x + row * x_row + j, j < WIDTH, other=0.0).to(tl.float32) * tl.load(
            shares + token * TOP + choice
        )
    tl.store(out + token * WIDTH + j, sums.to(out.dtype.element_ty), j < WIDTH)
