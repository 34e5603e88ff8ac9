"""The ops that have no state and no experts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from abreast.core.step import Array
from abreast.program import formula
from abreast.program.op import Access, Axis, Op, Operands, Split, Value
from abreast.program.rope import Rotation
from abreast.weights.view import Weight


@dataclass(frozen=True)
class Embed(Op, axis=Axis.ROWS, split=Split.IDS, access=Access.NONE):
    """The row of an id that lies outside the table's own rows is left undefined."""

    out: Value
    table: Weight
    by: Literal["tokens", "positions", "types"]
    offset: int = 0
    """Added to each id."""

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.table][given[self.by] + self.offset - self.table.rows.start])


@dataclass(frozen=True)
class Columns(Op, axis=Axis.ROWS, split=Split.NONE, access=Access.NONE):
    """A view of the columns of ``x`` from ``start`` on. Nothing is copied."""

    out: Value
    x: Value
    start: int

    def evaluate(self, given: Operands) -> Array:
        return np.take(given[self.x], range(self.start, self.start + self.out.width), 1)


@dataclass(frozen=True)
class Elementwise(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    """A formula of numbers, values and vectors. Each of the last two has the result's width, or one column."""

    out: Value
    operands: tuple[Value | Weight | float, ...]
    formula: str

    def is_broadcast(self, operand: Value | Weight | float) -> bool:
        """Whether it is a value or a vector whose one column serves a whole row."""
        if isinstance(operand, Value):
            return operand.width < self.out.width
        return isinstance(operand, Weight) and len(operand.rows) < self.out.width

    def evaluate(self, given: Operands) -> Array:
        operands = (given[each] if isinstance(each, Value | Weight) else each for each in self.operands)
        return np.asarray(formula.compiled(self.formula, formula.FUNCTIONS)(*operands))


@dataclass(frozen=True)
class Norm(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    """RMS norm, or layer norm if ``centred``, of each ``run`` of columns."""

    out: Value
    x: Value
    gain: Weight | None
    """As long as a run, and then shared by all runs, or as long as a row. So is the bias."""
    bias: Weight | None
    eps: float
    centred: bool
    run: int

    @property
    def grain(self) -> int:
        return self.run

    @property
    def gain_step(self) -> int:
        """From one run's place in the gain and the bias to the next run's."""
        return self.run if any(len(vector.rows) > self.run for vector in self.weights) else 0

    def evaluate(self, given: Operands) -> Array:
        x = given[self.x].reshape(-1, self.run)
        x = x - x.mean(1, keepdims=True) if self.centred else x
        x = np.reshape(x / np.sqrt(np.square(x).mean(1, keepdims=True) + self.eps), (-1, self.x.width))
        gain, bias = np.resize(given.get(self.gain, 1), self.x.width), np.resize(given.get(self.bias, 0), self.x.width)
        return np.asarray(x * gain + bias)


@dataclass(frozen=True)
class Linear(Op, axis=Axis.OUTPUTS, split=Split.OUTPUTS, access=Access.NONE):
    out: Value
    x: Value
    weight: Weight
    bias: Weight | None

    def evaluate(self, given: Operands) -> Array:
        # einsum, since a matmul would start the threads of NumPy's BLAS.
        return np.asarray(np.einsum("ti,oi->to", given[self.x], given[self.weight]) + given.get(self.bias, 0))


@dataclass(frozen=True)
class Rope(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    """In each head, rotates the pairs of the first ``rotation.width`` columns by the position. The rest are copied."""

    out: Value
    x: Value
    rotation: Rotation
    head_dim: int

    @property
    def grain(self) -> int:
        return self.head_dim

    def evaluate(self, given: Operands) -> Array:
        heads = np.reshape(given[self.x], (-1, self.x.width // self.head_dim, self.head_dim))
        return self.rotation.apply(heads, given["positions"]).reshape(-1, self.x.width)


@dataclass(frozen=True)
class Select(Op, axis=Axis.GATHERED_ROWS, split=Split.NONE, access=Access.NONE):
    """Takes the rows whose logits are wanted from the body into the head."""

    out: Value
    x: Value

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.x])
