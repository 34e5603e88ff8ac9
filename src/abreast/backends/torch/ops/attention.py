"""The ops that write and read the KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from abreast.backends.torch.ops.dense import turn
from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.core.sizes import round_up
from abreast.core.step import PAGE
from abreast.program import ops
from abreast.program.op import Paged
from abreast.program.rope import Rotation

if TYPE_CHECKING:
    from torch import Tensor


_MOST_SCORES = 1 << 21
"""For one piece of attention, unless a single token's are more."""
MOST_KEYS = 4096
"""Gathered for one piece, unless a single sequence's are more."""


def hadamard_factors(frame: Frame, op: ops.Hadamard) -> Tensor:
    factors: Tensor = frame.weights.constant(tuple(op.factors().tolist()))
    return factors


@kernel(ops.Hadamard)
def _hadamard(frame: Frame, op: ops.Hadamard) -> Tensor:
    x = frame[op.x]
    runs = (x.view(len(x), -1, op.grain) * hadamard_factors(frame, op)).view(-1, op.run)
    return (runs @ frame.weights.constant(ops.Hadamard.signs(op.run))).view(x.shape).to(x.dtype)


@kernel(ops.Store)
def _store(frame: Frame, op: ops.Store) -> None:
    for index, value in enumerate((op.keys, op.values)):
        heads = frame[value].view(-1, op.cache.heads, op.cache.head_dim)
        if op.cache.dtype == "int8":  # a NaN or an infinity goes on in the scale
            scales = heads.abs().amax(-1, keepdim=True).float().clamp_min(1e-30) * (1 / 127)
            frame.caches[op.cache.scales][index].flatten(0, 1)[frame.slots(op.cache)] = scales
            heads = (heads / scales + 0.5).floor().to(torch.int8)
        frame.caches[op.cache][index].flatten(0, 1)[frame.slots(op.cache)] = heads


def attention_scratch(op: ops.Attend | ops.AttendLatent, rows: int, context: int, itemsize: int) -> int:
    """Four float32 copies of a piece's keys, values and scores."""
    keys = max(round_up(context, PAGE), MOST_KEYS)
    return 16 * (2 * keys * op.cache.heads * op.cache.head_dim + max(_MOST_SCORES, op.cache.heads * op.group * keys))


def _pieces(frame: Frame, group: int, heads: int) -> Iterator[tuple[Tensor, ...]]:
    """The rows, positions and page tables of sequences that attend together, with equally many tokens each.

    Decoding sequences of similar length share a piece. A long run of tokens is cut into several. In a CUDA graph,
    where no shape may follow from the step, all rows are one piece with the longest context.
    """
    step, device = frame.inputs.step, frame.weights.device
    if (whole := frame.inputs.whole_tables(group)) is not None:
        yield torch.arange(len(whole), device=device)[:, None], frame.inputs.positions[:, None], whole
        return
    pieces: list[tuple[list[int], list[range], int]] = []
    spans = [range(start, stop) for start, stop in itertools.pairwise(step.starts.tolist())]
    keys = [round_up(int(step.positions[span[-1]]) + 1, PAGE) for span in spans]
    for index in sorted(range(len(spans)), key=lambda index: (len(spans[index]), -keys[index])):
        span = spans[index]
        if len(span) == 1 and pieces and (len(pieces[-1][0]) + 1) * pieces[-1][2] <= MOST_KEYS:
            pieces[-1][0].append(index)
            pieces[-1][1].append(span)
        else:
            size = max(1, _MOST_SCORES // (heads * keys[index]))
            pieces += [([index], [span[start : start + size]], keys[index]) for start in range(0, len(span), size)]
    tables = torch.tensor(step.tables[group], dtype=torch.long, device=device)
    for sequences, runs, count in pieces:
        rows = torch.tensor([list(run) for run in runs], device=device)
        yield rows, frame.inputs.positions[rows], tables[sequences, : count // PAGE]


class KeyBias(NamedTuple):
    queries: Tensor
    heads: Tensor
    rotation: Rotation


def attended(
    frame: Frame,
    x: Tensor,
    cache: Paged,
    width: int,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
    key_bias: KeyBias | None = None,
) -> Tensor:
    """``x`` is by rows, KV heads, their queries and head_dim. The values are the first ``width`` columns of theirs."""
    (_, heads, group, _), window = x.shape, cache.window
    if (shape := (frame.program.group(cache), heads * group)) not in frame.memo:
        frame.memo[shape] = list(_pieces(frame, *shape))
    out = x.new_empty(len(x), heads * group * width)
    for rows, positions, tables in frame.memo[shape]:
        parts = frame.caches[cache][:, tables].flatten(2, 3).float()
        if cache.dtype == "int8":
            parts *= frame.caches[cache.scales][:, tables].flatten(2, 3)
        keys, values = parts[0], parts[-1, ..., :width]
        distance = positions[:, :, None] - torch.arange(keys.shape[1], device=x.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        # Slots before the window or past a sequence's end may hold NaN, which a weight of 0 would not hide.
        values.masked_fill_(hidden.all(1)[..., None, None], 0)
        scores = torch.einsum("sqhgd,skhd->shgqk", x[rows].float() * scale, keys)
        if key_bias:
            angles = (each[: keys.shape[1]] for each in frame.weights.angles[key_bias.rotation])
            turned = turn(key_bias.heads.expand(keys.shape[1], -1, -1), key_bias.rotation, *angles)
            scores += torch.einsum("sqhgd,khd->shgqk", key_bias.queries[rows].float() * scale, turned)
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:  # the share that the sink leaves to the keys
            weights.mul_((scores.logsumexp(-1, keepdim=True) - sinks.view(heads, group, 1, 1)).sigmoid())
        out[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values).flatten(2).to(x.dtype)
    return out


@kernel(ops.Attend, attention_scratch)
def _attend(frame: Frame, op: ops.Attend) -> Tensor:
    x, heads, dim, pad = frame[op.x], op.cache.heads, op.cache.head_dim, torch.nn.functional.pad
    own, others = slice(op.skip * dim, op.skip * dim + x.shape[1]), heads * op.group - x.shape[1] // dim

    def by_head(queries: Tensor) -> Tensor:
        """Zeros stand for the query heads of other ranks."""
        return (pad(queries, (own.start, others * dim - own.start)) if others else queries).view(
            -1, heads, op.group, dim
        )

    bias = None
    if op.key_bias and op.rotation and op.bias_queries:
        vector = frame.weights.vector(op.key_bias).float()
        bias = KeyBias(by_head(frame[op.bias_queries]), vector.view(1, heads, dim), op.rotation)
    sinks = pad(frame.weights.vector(op.sinks).float(), (op.skip, others - op.skip)) if op.sinks else None
    return attended(frame, by_head(x), op.cache, dim, op.scale, op.cap, sinks, bias)[:, own]
