"""The op of LoRA adapters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.program.ops import LowRank

if TYPE_CHECKING:
    from torch import Tensor


def slots_of_rows(frame: Frame) -> Tensor | None:
    """Those of the body's rows, or of the head's. None if no token of the step has an adapter."""
    slots = frame.inputs.adapters
    if len(slots) == 0:
        return None
    return slots if frame.selected is None else slots[frame.selected]


@kernel(LowRank, lambda op, rows, *_: 8 * rows * op.layer.rank * max(op.layer.slots, 4))
def _low_rank(frame: Frame, op: LowRank) -> Tensor:
    """Every row meets every slot, so that no shape depends on the step. The other slots' parts are then zeroed."""
    if (slots := slots_of_rows(frame)) is None:
        return frame[op.y]
    down, up = frame.weights.adapters[op.layer]
    own = slots[:, None] == torch.arange(1, len(down) + 1, device=slots.device)
    thin = torch.nn.functional.linear(frame[op.x], down.flatten(0, 1)).view(*own.shape, -1)
    return frame[op.y].add_(thin.masked_fill_(~own[..., None], 0).flatten(1) @ up.flatten(0, 1))
