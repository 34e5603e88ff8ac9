"""The ops of latent attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast.backends.torch.ops.attention import attended, attention_scratch
from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor

    from abreast.backends.torch.weights import Multiply


@kernel(ops.HeadLinear)
def head_linear(frame: Frame, op: ops.HeadLinear, multiply: Multiply | None = None) -> Tensor:
    x, joined = frame[op.x].view(-1, len(op.heads), op.heads[0].columns), frame.weights.joined.get(op.heads[0])
    if isinstance(joined, torch.Tensor):
        return torch.einsum("thi,hoi->tho", x, joined.view(len(op.heads), op.grain, -1)).flatten(1).contiguous()
    multiply, parts = multiply or frame.weights.multiply, zip(x.unbind(1), op.heads, strict=True)
    return torch.cat([multiply(own, frame.weights[matrix], None) for own, matrix in parts], 1)


@kernel(ops.StoreLatent)
def _store(frame: Frame, op: ops.StoreLatent) -> None:
    slots = frame.caches[op.cache].view(-1, op.cache.head_dim)
    slots[frame.slots(op.cache)] = torch.cat((frame[op.latent], frame[op.rotated]), 1)


def _scratch(op: ops.AttendLatent, rows: int, context: int, itemsize: int) -> int:
    """That of any attention, and the joined queries."""
    return attention_scratch(op, rows, context, itemsize) + itemsize * rows * op.group * op.cache.head_dim


@kernel(ops.AttendLatent, _scratch)
def _attend(frame: Frame, op: ops.AttendLatent) -> Tensor:
    queries = torch.cat([frame[part].view(-1, 1, op.group, part.width // op.group) for part in op.inputs], -1)
    return attended(frame, queries, op.cache, op.grain, op.scale)
