"""How a program names a weight: as a view of a checkpoint's tensor."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from abreast.core.step import Array


@dataclass(frozen=True)
class Weight:
    """Seen as a matrix of outputs (rows) by inputs (columns). A vector is one column."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, as it is stored."""
    rows: range
    inputs: range
    transposed: bool = False
    """Stored as inputs by outputs."""
    expert: int | None = None
    """Which matrix of a tensor that stacks several."""
    pattern: tuple[int, ...] = (0,)
    period: int = 1
    """Of every ``period`` stored rows, the view has those in ``pattern``, in that order. ``rows`` counts those."""
    plus: float = 0.0
    """Added to each value of a vector, in float32."""

    @classmethod
    def whole(cls, name: str, *shape: int, transposed: bool = False, expert: int | None = None) -> "Weight":
        rows, columns = (*shape, 1)[:2] if expert is None else shape[1:]
        if transposed:
            rows, columns = columns, rows
        return cls(name, shape, range(rows), range(columns), transposed, expert)

    @property
    def columns(self) -> int:
        return len(self.inputs)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    @property
    def stored(self) -> "Weight":
        """The whole matrix or vector of which this is a view."""
        return Weight.whole(self.name, *self.shape, transposed=self.transposed, expert=self.expert)

    def under(self, name: str) -> Hashable:
        """A key that is equal for the same view of the tensor with that name."""
        return name, self.rows, self.inputs, self.expert, self.pattern, self.period, self.plus

    def part(self, start: int, stop: int) -> "Weight":
        return replace(self, rows=self.rows[start:stop])

    def of_inputs(self, start: int, stop: int) -> "Weight":
        return replace(self, inputs=self.inputs[start:stop])

    def added(self, constant: float) -> "Weight":
        assert not self.is_matrix
        return replace(self, plus=self.plus + constant)

    def regrouped(self, pattern: tuple[int, ...], period: int) -> "Weight":
        """For projections that are fused by head or interleaved, and for RoPE's pairs. Call it before ``part``."""
        assert self.period == 1 and self.rows.start == 0 and len(self.rows) % period == 0
        return replace(self, rows=range(len(self.rows) // period * len(pattern)), pattern=pattern, period=period)

    def stored_rows(self) -> tuple[range, Array | slice]:
        """The run of stored rows to read, and the index that takes the view's rows from it."""
        if self.period == 1:
            return self.rows, slice(None)
        repeat, place = np.divmod(self.rows, len(self.pattern))
        rows = repeat * self.period + np.array(self.pattern)[place]
        return range(rows.min(), rows.max() + 1), rows - rows.min()


class TensorNames(NamedTuple):
    """What a family knows of its checkpoints' tensors, besides the weights that its ops name."""

    ties: tuple[tuple[str, str], ...] = ()
    """Pairs of tensors that are one, so that a checkpoint may hold either."""
    prefixes: tuple[tuple[str, str], ...] = ()
    """How a stored name may begin, and what the program has in place of that. The first that fits counts."""
    unused: tuple[str, ...] = ()
    """Shell patterns for tensors that are neither loaded nor planned for."""
