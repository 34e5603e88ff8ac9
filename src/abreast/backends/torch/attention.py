"""Paged attention in plain torch ops, a bounded piece at a time."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from abreast.backends.torch.sizes import MOST_KEYS, MOST_SCORES
from abreast.core.sizes import ceil_div
from abreast.core.step import PAGE, Step
from abreast.program.ops import Attend


@dataclass(frozen=True)
class Piece:
    """Sequences that attend together, with equally many tokens each."""

    rows: Tensor
    positions: Tensor
    tables: Tensor


def pieces(step: Step, heads: int, device: torch.device) -> list[Piece]:
    """Decoding sequences of like length share a piece. A long run of tokens is cut into several."""
    groups: list[tuple[list[int], list[range], int]] = []
    spans = [range(start, stop) for start, stop in itertools.pairwise(step.starts.tolist())]
    keys = [PAGE * ceil_div(int(step.positions[span[-1]]) + 1, PAGE) for span in spans]
    for index in sorted(range(len(spans)), key=lambda index: (len(spans[index]), -keys[index])):
        span = spans[index]
        if len(span) == 1 and groups and (len(groups[-1][0]) + 1) * groups[-1][2] <= MOST_KEYS:
            groups[-1][0].append(index)
            groups[-1][1].append(span)
        else:
            size = max(1, MOST_SCORES // (heads * keys[index]))
            groups += [([index], [span[start : start + size]], keys[index]) for start in range(0, len(span), size)]
    positions, tables = (
        torch.tensor(values, dtype=torch.long, device=device) for values in (step.positions, step.tables)
    )
    result = []
    for sequences, runs, count in groups:
        rows = torch.tensor([list(run) for run in runs], device=device)
        result.append(Piece(rows, positions[rows], tables[sequences, : count // PAGE]))
    return result


def attend(op: Attend, x: Tensor, cache: Tensor, parts: list[Piece]) -> Tensor:
    """``cache`` is one layer's: keys and values, by pages, slots, heads and head_dim."""
    heads, dim = cache.shape[-2:]
    own = slice(op.skip * dim, op.skip * dim + x.shape[1])
    if x.shape[1] < heads * op.group * dim:  # zeros stand for the query heads of other ranks
        x = functional.pad(x, (own.start, heads * op.group * dim - own.stop))
    out = torch.empty_like(x)
    for piece in parts:
        keys, values = cache[:, piece.tables].flatten(2, 3).float()
        distance = piece.positions[:, :, None] - torch.arange(keys.shape[1], device=x.device)
        hidden = (distance < 0) | (distance >= op.window) if op.window else distance < 0
        # Slots past a sequence's end may hold NaN, which a weight of 0 would not hide.
        values.masked_fill_(distance[:, -1, :, None, None] < 0, 0)
        queries = x[piece.rows].float().view(*piece.rows.shape, heads, op.group, dim) * op.scale
        scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys)
        if op.cap:
            scores.div_(op.cap).tanh_().mul_(op.cap)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        out[piece.rows] = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), values).flatten(2).to(x.dtype)
    return out[:, own]
