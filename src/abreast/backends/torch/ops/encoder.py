"""The ops that take each sequence whole. Sequences of similar length run together, as one padded piece."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor

_MOST_SCORES = 1 << 24
"""In one call, unless those of a piece's first tokens are more."""


def _pieces(frame: Frame) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Each one's rows by sequences and tokens, which of those are real, their flat places, and their rows.

    The lengths in a piece have the same number of bits, so under half of it is padding, which repeats a first row.
    """
    if "whole sequences" not in frame.memo:
        starts, frame.memo["whole sequences"] = frame.inputs.step.starts.astype(np.int64), []
        lengths = np.diff(starts)
        for _, group in itertools.groupby(np.argsort(lengths), lambda it: int(lengths[it]).bit_length()):
            own = np.array(list(group))[:, None]
            real = (offsets := np.arange(lengths[own].max())) < lengths[own]
            rows = starts[own] + offsets * real
            arrays = rows, real, np.flatnonzero(real), rows[real]
            frame.memo["whole sequences"].append([torch.from_numpy(it).to(frame.weights.device) for it in arrays])
    return list(frame.memo["whole sequences"])


def _attention_scratch(op: ops.AttendWhole, rows: int, context: int, itemsize: int) -> int:
    """Padded copies of the operands and the result, and three of the scores in case torch has no fused kernel."""
    scores = min(max(_MOST_SCORES, 2 * rows * op.out.width), 2 * rows * context * op.out.width // op.head_dim)
    return 12 * rows * op.out.width * itemsize + 12 * scores


@kernel(ops.AttendWhole, _attention_scratch)
def _attend(frame: Frame, op: ops.AttendWhole) -> Tensor:
    out, heads = frame[op.queries].new_empty(frame[op.queries].shape), op.out.width // op.head_dim
    attend = torch.nn.functional.scaled_dot_product_attention
    for rows, real, places, owners in _pieces(frame):
        q, k, v = (frame[it][rows].view(*rows.shape, heads, -1).transpose(1, 2) for it in op.inputs)
        runs = torch.split(q, max(1, _MOST_SCORES // (heads * rows.numel())), 2)
        result = torch.cat([attend(run, k, v, real[:, None, None]).transpose(1, 2) for run in runs], 1)
        out[owners] = result.reshape(rows.numel(), -1)[places]
    return out


@kernel(ops.Pool, lambda op, rows, *_: 8 * rows * (4 * op.x.width + 2 * op.out.width))
def _pool(frame: Frame, op: ops.Pool) -> Tensor:
    out = frame[op.x].new_empty(len(frame[op.x]), op.out.width)
    for rows, real, places, owners in _pieces(frame):
        backwards, kept = rows.flip(1), real.flip(1)[..., None]
        x, positions = frame[op.x][backwards].float(), frame.inputs.positions[backwards][..., None]
        pooled = torch.cat([_running(mode, x, kept, positions) for mode in op.modes], -1)
        out[owners] = pooled.flip(1).flatten(0, 1)[places].to(out.dtype)
    return out


def _running(mode: str, x: Tensor, kept: Tensor, positions: Tensor) -> Tensor:
    """Over the tokens of each sequence, which come last to first, after its padding."""
    if mode == "cls":
        return x
    if mode == "max":
        return x.masked_fill(~kept, -torch.inf).cummax(1).values
    if mode == "lasttoken":
        return (x * (kept & (kept.cumsum(1) == 1))).sum(1, keepdim=True).expand_as(x)
    weights = kept * (positions + 1.0) if mode == "weightedmean" else kept.float()
    totals = weights.cumsum(1)
    return (x * weights).cumsum(1) / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)
