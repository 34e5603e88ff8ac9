"""The ops that write and read the KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.core.sizes import round_up
from abreast.core.step import PAGE
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor


_MOST_SCORES = 1 << 21
"""For one piece of attention, unless a single token's are more."""
_MOST_KEYS = 4096
"""Gathered for one piece, unless a single sequence's are more."""


@kernel(ops.Store)
def _store(frame: Frame, op: ops.Store) -> None:
    for part, value in zip(frame.caches[op.cache].flatten(1, 2), (op.keys, op.values), strict=True):
        part[frame.slots(op.cache)] = frame[value].view(-1, *part.shape[1:])


def _attention_scratch(op: ops.Attend, rows: int, context: int, itemsize: int) -> int:
    """Four float32 copies of a piece's keys, values and scores."""
    keys = max(round_up(context, PAGE), _MOST_KEYS)
    return 16 * (2 * keys * op.cache.heads * op.cache.head_dim + max(_MOST_SCORES, op.cache.heads * op.group * keys))


def _pieces(frame: Frame, group: int, heads: int) -> Iterator[tuple[Tensor, ...]]:
    """The rows, positions and page tables of sequences that attend together, with equally many tokens each.

    Decoding sequences of similar length share a piece. A long run of tokens is cut into several.
    """
    step, device = frame.inputs.step, frame.weights.device
    pieces: list[tuple[list[int], list[range], int]] = []
    spans = [range(start, stop) for start, stop in itertools.pairwise(step.starts.tolist())]
    keys = [round_up(int(step.positions[span[-1]]) + 1, PAGE) for span in spans]
    for index in sorted(range(len(spans)), key=lambda index: (len(spans[index]), -keys[index])):
        span = spans[index]
        if len(span) == 1 and pieces and (len(pieces[-1][0]) + 1) * pieces[-1][2] <= _MOST_KEYS:
            pieces[-1][0].append(index)
            pieces[-1][1].append(span)
        else:
            size = max(1, _MOST_SCORES // (heads * keys[index]))
            pieces += [([index], [span[start : start + size]], keys[index]) for start in range(0, len(span), size)]
    tables = torch.tensor(step.tables[group], dtype=torch.long, device=device)
    for sequences, runs, count in pieces:
        rows = torch.tensor([list(run) for run in runs], device=device)
        yield rows, frame.inputs.positions[rows], tables[sequences, : count // PAGE]


@kernel(ops.Attend, _attention_scratch)
def _attend(frame: Frame, op: ops.Attend) -> Tensor:
    x, heads, dim, window = frame[op.x], op.cache.heads, op.cache.head_dim, op.cache.window
    own = slice(op.skip * dim, op.skip * dim + x.shape[1])
    if x.shape[1] < heads * op.group * dim:  # zeros stand for the query heads of other ranks
        x = torch.nn.functional.pad(x, (own.start, heads * op.group * dim - own.stop))
    if (shape := (frame.program.group(op.cache), heads * op.group)) not in frame.memo:
        frame.memo[shape] = list(_pieces(frame, *shape))
    out, sinks = x.new_empty(x.shape), None
    if op.sinks:
        padding = op.skip, heads * op.group - op.skip - len(op.sinks.rows)
        sinks = torch.nn.functional.pad(frame.weights.vector(op.sinks).float(), padding).view(heads, op.group, 1, 1)
    for rows, positions, tables in frame.memo[shape]:
        keys, values = frame.caches[op.cache][:, tables].flatten(2, 3).float()
        distance = positions[:, :, None] - torch.arange(keys.shape[1], device=x.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        # Slots before the window or past a sequence's end may hold NaN, which a weight of 0 would not hide.
        values.masked_fill_(hidden.all(1)[..., None, None], 0)
        queries = x[rows].float().view(*rows.shape, heads, op.group, dim) * op.scale
        scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys)
        if op.cap:
            scores.div_(op.cap).tanh_().mul_(op.cap)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:  # the share that the sink leaves to the keys
            weights.mul_((scores.logsumexp(-1, keepdim=True) - sinks).sigmoid())
        out[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values).flatten(2).to(x.dtype)
    return out[:, own]
