"""The ops by which the ranks of one stage exchange a value."""

from dataclasses import dataclass
from typing import Literal

from abreast.core.sizes import ceil_div
from abreast.program.op import Access, Axis, Cut, Op, Operands, Split, Value

INT8_BLOCK = 32
"""The columns of one token that share a float32 scale in a compressed gather."""


@dataclass(frozen=True)
class Gather(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    """Joins the ranks' parts of a value. Only the sharding pass emits it."""

    out: Value
    x: Value
    parts: Cut
    """The columns of each rank; or with ``by``, the ids whose whole rows it has."""
    by: Literal["tokens", "positions"] | None = None
    root: int | None = None
    """The one rank that gets the value. On the others, ``out`` has no columns."""
    compress: bool = False

    @property
    def width(self) -> int:
        return self.x.width if self.by else self.parts[-1].stop

    def row_bytes(self, part: range, itemsize: int) -> int:
        """What a rank sends for each row."""
        if self.compress:
            return ceil_div(len(part), INT8_BLOCK) * (INT8_BLOCK + 4)
        return itemsize * (self.width if self.by else len(part))

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("one rank cannot evaluate a gather; the ranks test their transport together")


@dataclass(frozen=True)
class AllReduce(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    """Adds up the ranks' terms of a value, perhaps in place. All get the same bits. Only the sharding pass emits it."""

    out: Value
    x: Value

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("one rank cannot evaluate an all-reduce; the ranks test their transport together")
