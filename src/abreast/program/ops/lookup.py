"""The op that takes rows of a table which is too large to be worth holding."""

from dataclasses import dataclass

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Op, Operands, Split, Value
from abreast.weights.view import Weight


@dataclass(frozen=True)
class OnDemand:
    """A table that stays in the checkpoint. It is none of an op's ``weights``, so it is neither loaded nor planned."""

    weight: Weight

    def __str__(self) -> str:
        return self.weight.name


@dataclass(frozen=True)
class Lookup(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    """Each token's row of a table. The host reads those rows before a step runs, so this must be the first op."""

    out: Value
    table: OnDemand

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.table.weight][given["tokens"]])
