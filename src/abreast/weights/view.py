"""How a program names a weight: as a view of a checkpoint's tensor."""

import itertools
import math
from collections.abc import Hashable, Sequence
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
    """Which matrix or vector of a tensor that stacks several."""
    pattern: tuple[int, ...] = (0,)
    period: int = 1
    """Row i is the stored row ``i // len(pattern) * period + pattern[i % len(pattern)]``. ``rows`` counts those."""
    plus: float = 0.0
    """Added to each value of a vector, in float32."""
    read_as: tuple[int, ...] | None = None
    """The shape that the tensor's values are taken to have, where that is not the stored one."""
    swapped: bool = False
    """The view's rows are the inputs of the layer that the checkpoint stores."""
    precise: bool = False
    """A source gives it in float32, and a backend keeps a vector so."""

    @classmethod
    def whole(
        cls,
        name: str,
        *shape: int,
        transposed: bool = False,
        expert: int | None = None,
        read_as: tuple[int, ...] | None = None,
    ) -> "Weight":
        assert read_as is None or math.prod(read_as) == math.prod(shape)
        layout = (read_as or shape)[0 if expert is None else 1 :]
        rows, columns = (*layout, 1)[:2]
        if transposed:
            rows, columns = columns, rows
        return cls(name, shape, range(rows), range(columns), transposed, expert, read_as=read_as)

    @classmethod
    def vector(cls, name: str, *shape: int) -> "Weight":
        """All values of a tensor of any shape, in their stored order."""
        return cls.whole(name, *shape, read_as=None if len(shape) == 1 else (math.prod(shape),))

    @property
    def columns(self) -> int:
        return len(self.inputs)

    @property
    def layout(self) -> tuple[int, ...]:
        """The shape of the one matrix or vector, as it is stored."""
        return (self.read_as or self.shape)[0 if self.expert is None else 1 :]

    @property
    def is_matrix(self) -> bool:
        return len(self.layout) > 1

    @property
    def is_regrouped(self) -> bool:
        return (self.pattern, self.period) != ((0,), 1)

    @property
    def stored(self) -> "Weight":
        """The whole matrix or vector of which this is a view."""
        whole = Weight.whole(
            self.name, *self.shape, transposed=self.transposed, expert=self.expert, read_as=self.read_as
        )
        return replace(whole, swapped=True) if self.swapped else whole

    @property
    def T(self) -> "Weight":
        """With outputs and inputs exchanged. Of a quantized matrix, a source gives this in float32."""
        assert self.is_matrix and not self.is_regrouped
        turned = replace(self, transposed=not self.transposed, swapped=not self.swapped)
        return replace(turned, rows=self.inputs, inputs=self.rows)

    def under(self, name: str) -> Hashable:
        """A key that is equal for the same view of the tensor with that name."""
        order = self.pattern, self.period, self.read_as, self.swapped
        return name, self.rows, self.inputs, self.expert, order, self.plus, self.precise

    def part(self, start: int, stop: int) -> "Weight":
        return replace(self, rows=self.rows[start:stop])

    def of_inputs(self, start: int, stop: int) -> "Weight":
        return replace(self, inputs=self.inputs[start:stop])

    def added(self, constant: float) -> "Weight":
        assert not self.is_matrix
        return replace(self, plus=self.plus + constant, precise=self.precise or bool(constant))

    def in_float32(self) -> "Weight":
        return replace(self, precise=True)

    def regrouped(self, pattern: Sequence[int], period: int) -> "Weight":
        """Of every ``period`` rows, those in ``pattern``, in that order."""
        assert len(self.rows) % period == 0 and all(0 <= place < period for place in pattern)
        both = math.lcm(period, len(self.pattern))  # after this many rows, the old pattern and the new both repeat
        taken = (np.arange(0, both, period)[:, None] + pattern).ravel()
        return replace(
            self,
            rows=range(len(self.rows) // period * len(pattern)),
            pattern=tuple(self._in_storage(self.rows.start + taken).tolist()),
            period=both // len(self.pattern) * self.period,
        )

    def split(self, widths: Sequence[int]) -> list["Weight"]:
        """The layers that one tensor stores side by side. If they are fused by head, ``widths`` are those of one."""
        bounds, period = itertools.pairwise(itertools.accumulate(widths, initial=0)), sum(widths)
        if period == len(self.rows):
            return [self.part(start, stop) for start, stop in bounds]
        return [self.regrouped(range(start, stop), period) for start, stop in bounds]

    def paired(self, head_dim: int, start: int, width: int) -> "Weight":
        """For a RoPE that turns neighbours in ``width`` rows of each head: all first ones, and then all second ones."""
        order, stop = list(range(head_dim)), start + width
        order[start:stop] = *range(start, stop, 2), *range(start + 1, stop, 2)
        return self.regrouped(order, head_dim)

    def repeated(self, times: int) -> "Weight":
        """Each row that many times in a run."""
        return self.regrouped((0,) * times, 1)

    def stored_rows(self) -> tuple[range, Array | slice]:
        """The run of stored rows to read, and the index that takes the view's rows from it."""
        if not self.is_regrouped:
            return self.rows, slice(None)
        rows = self._in_storage(np.arange(self.rows.start, self.rows.stop))
        return range(rows.min(), rows.max() + 1), rows - rows.min()

    def _in_storage(self, rows: Array) -> Array:
        repeat, place = np.divmod(rows, len(self.pattern))
        stored: Array = repeat * self.period + np.array(self.pattern)[place]
        return stored


class TensorNames(NamedTuple):
    """What a family knows of its checkpoints' tensors, besides the weights that its ops name."""

    ties: tuple[tuple[str, str], ...] = ()
    """Pairs of tensors that are one, so that a checkpoint may hold either."""
    prefixes: tuple[tuple[str, str], ...] = ()
    """How a stored name may begin, and what the program has in place of that. The first that fits counts."""
    unused: tuple[str, ...] = ()
    """Shell patterns for tensors that are neither loaded nor planned for."""
