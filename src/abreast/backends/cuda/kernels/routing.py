"""Sends tokens to their experts and mixes the results, without telling the host who went where."""

import torch
import triton
import triton.language as tl

from abreast.backends.torch.ops import Frame
from abreast.backends.torch.ops.experts import Routes
from abreast.backends.torch.table import kernel
from abreast.program.ops import Mix, Route

_COLUMNS = 1024
_NEVER = tl.constexpr(float("-inf"))


@kernel("routing", Route)
def route(frame: Frame, op: Route) -> None:
    scores = frame[op.scores]
    (tokens, experts), top = scores.shape, op.out.depth
    chosen, places, owners = (scores.new_empty(tokens, top, dtype=torch.int32) for _ in range(3))
    shares, starts = chosen.new_empty(tokens, top, dtype=torch.float32), chosen.new_empty(experts + 1)
    bias, scales = (frame.weights.vector(vector) if vector else scores for vector in (op.bias, op.scales))
    _choose[(tokens,)](
        scores, bias, scales, chosen, shares, scores.stride(0), EXPERTS=experts, TOP=top, NORMALISE=op.normalise,
        SIGMOID={"softmax": False, "sigmoid": True}[op.scoring], BIASED=bool(op.bias), GROUPS=op.groups,
        KEPT=op.kept_groups, FACTOR=op.factor, SCALED=bool(op.scales), SLOTS=triton.next_power_of_2(experts),
        num_warps=1,
    )  # fmt: skip
    _place[(experts + 1,)](chosen, places, owners, starts, tokens * top, TOP=top, TILE=_COLUMNS)
    frame.values[op.out] = Routes(owners.view(-1), places, shares, starts)


@triton.jit
def _best(merits: tl.tensor, among: tl.tensor, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """A mask of the highest COUNT. Ties go to the lowest id."""
    each = tl.arange(0, SLOTS)
    # A token whose scores are NaN must still get real experts, since nothing later checks them.
    merits, taken = tl.where(merits == merits, merits, _NEVER), each < 0
    for _ in range(COUNT):
        free = among & ~taken
        best = tl.max(tl.where(free, merits, _NEVER), 0)
        taken = taken | (each == tl.min(tl.where(free & (merits == best), each, SLOTS), 0))
    return taken


@triton.jit
def _choose(
    scores: tl.tensor, bias: tl.tensor, scales: tl.tensor, chosen: tl.tensor, shares: tl.tensor, scores_row: tl.tensor,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, NORMALISE: tl.constexpr, SIGMOID: tl.constexpr, BIASED: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, FACTOR: tl.constexpr, SCALED: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    token, each = tl.program_id(0), tl.arange(0, SLOTS)
    real = each < EXPERTS
    merits = tl.load(scores + token * scores_row + each, real, other=_NEVER).to(tl.float32)
    if SIGMOID:
        share = tl.sigmoid(merits)
    else:
        share = tl.exp(merits - tl.max(merits, 0))
        share = share / tl.sum(share, 0)
    if BIASED:
        merits = share + tl.load(bias + each, real, other=0.0).to(tl.float32)
    if KEPT < GROUPS:  # each expert gets its group's merit, so the best of them fill whole groups
        of_group = tl.zeros([SLOTS], tl.float32)
        for group in range(GROUPS):
            own = each // (EXPERTS // GROUPS) == group
            best = _best(merits, own, 2 if BIASED else 1, SLOTS)
            of_group = tl.where(own, tl.sum(tl.where(best, merits, 0.0), 0), of_group)
        merits = tl.where(_best(of_group, real, KEPT * (EXPERTS // GROUPS), SLOTS), merits, _NEVER)
    taken = _best(merits, real, TOP, SLOTS)
    if NORMALISE:
        share = share / tl.sum(tl.where(taken, share, 0.0), 0)
    share *= FACTOR
    if SCALED:
        share *= tl.load(scales + each, real, other=0.0).to(tl.float32)
    at = token * TOP + tl.cumsum(taken.to(tl.int32), 0) - 1
    tl.store(chosen + at, each, taken)
    tl.store(shares + at, share, taken)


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


@kernel("routing", Mix)
def mix(frame: Frame, op: Mix) -> None:
    x, routes = frame[op.x], frame.values[op.routing]
    out = frame.values[op.out] = x.new_empty(len(routes.places), op.out.width)
    _mix[len(out), triton.cdiv(op.out.width, _COLUMNS)](
        x, routes.places, routes.shares, out, x.stride(0), WIDTH=op.out.width, TOP=op.x.depth, COLUMNS=_COLUMNS
    )


@triton.jit
def _mix(
    x: tl.tensor, places: tl.tensor, shares: tl.tensor, out: tl.tensor, x_row: tl.tensor, WIDTH: tl.constexpr,
    TOP: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for choice in range(TOP):
        row = tl.load(places + token * TOP + choice).to(tl.int64)
        share = tl.load(shares + token * TOP + choice)
        sums += tl.load(x + row * x_row + j, j < WIDTH, other=0.0).to(tl.float32) * share
    tl.store(out + token * WIDTH + j, sums.to(out.dtype.element_ty), j < WIDTH)
