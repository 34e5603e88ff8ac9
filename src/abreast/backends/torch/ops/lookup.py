"""The op whose rows the host has read before the step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast.backends.torch.ops.frame import Frame, kernel
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor


@kernel(ops.Lookup, lambda op, rows, _, itemsize: rows * op.out.width * itemsize)
def _lookup(frame: Frame, op: ops.Lookup) -> Tensor:
    return frame.weights.looked_up.rows[op.table.weight][: len(frame.inputs.tokens)]
