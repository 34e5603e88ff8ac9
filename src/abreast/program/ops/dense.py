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
    by: Literal["tokens", "positions"]

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.table][given[self.by] - self.table.rows.start])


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
    """A formula of numbers, and of values that have the result's shape."""

    out: Value
    operands: tuple[Value | float, ...]
    formula: str

    def evaluate(self, given: Operands) -> Array:
        operands = (given[each] if isinstance(each, Value) else each for each in self.operands)
        return np.asarray(formula.compiled(self.formula, formula.FUNCTIONS)(*operands))


@dataclass(frozen=True)
class Norm(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    """RMS norm, or layer norm if ``centred``, of each run of columns as long as the gain."""

    out: Value
    x: Value
    gain: Weight
    bias: Weight | None
    eps: float
    centred: bool

    @property
    def grain(self) -> int:
        return len(self.gain.rows)

    def evaluate(self, given: Operands) -> Array:
        x = given[self.x].reshape(-1, self.grain)
        x = x - x.mean(1, keepdims=True) if self.centred else x
        x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + self.eps) * given[self.gain] + given.get(self.bias, 0)
        return np.reshape(x, (-1, self.x.width))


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
    """In each head, rotates columns j and j + rotation.width / 2 by the token's position. Later columns are copied."""

    out: Value
    x: Value
    rotation: Rotation
    head_dim: int

    @property
    def grain(self) -> int:
        return self.head_dim

    def evaluate(self, given: Operands) -> Array:
        half, heads = self.rotation.width // 2, given[self.x].reshape(-1, self.x.width // self.head_dim, self.head_dim)
        angles = given["positions"][:, None, None] * np.array(self.rotation.frequencies)
        pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles) * self.rotation.gain
        return np.concatenate((pairs.real, pairs.imag, heads[..., 2 * half :]), -1).reshape(-1, self.x.width)


@dataclass(frozen=True)
class Select(Op, axis=Axis.GATHERED_ROWS, split=Split.NONE, access=Access.NONE):
    """Takes the rows whose logits are wanted from the body into the head."""

    out: Value
    x: Value

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.x])
