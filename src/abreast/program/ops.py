"""The ops. Each writes one new value, a matrix with a row for each token, and only the number of rows is unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from abreast.core.weights import Weight
from abreast.program.rope import Rotation

Function = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Value:
    id: int
    width: int


@dataclass(frozen=True)
class Op:
    @property
    def inputs(self) -> list[Value]:
        return [value for name, value in vars(self).items() if isinstance(value, Value) and name != "out"]

    @property
    def output(self) -> Value | None:
        return vars(self).get("out")

    @property
    def weights(self) -> list[Weight]:
        return [value for value in vars(self).values() if isinstance(value, Weight)]


@dataclass(frozen=True)
class Embed(Op):
    out: Value
    table: Weight
    by: Literal["tokens", "positions"]


@dataclass(frozen=True)
class Norm(Op):
    """RMS norm, or layer norm if ``centred``, of each run of columns as long as the gain."""

    out: Value
    x: Value
    gain: Weight
    bias: Weight | None
    eps: float
    centred: bool


@dataclass(frozen=True)
class Add(Op):
    out: Value
    x: Value
    y: Value


@dataclass(frozen=True)
class Linear(Op):
    out: Value
    x: Value
    weight: Weight
    bias: Weight | None


@dataclass(frozen=True)
class Activation(Op):
    """function(x), times y if there is one."""

    out: Value
    x: Value
    y: Value | None
    function: Function


@dataclass(frozen=True)
class Rope(Op):
    """Turns columns j and j + head_dim / 2 of each head by the token's position."""

    out: Value
    x: Value
    rotation: Rotation


@dataclass(frozen=True)
class Store(Op):
    """Writes keys and values to the tokens' slots in one layer's cache."""

    keys: Value
    values: Value
    layer: int


@dataclass(frozen=True)
class Attend(Op):
    """Causal attention over one layer's cache. Query head h reads KV head h // group."""

    out: Value
    x: Value
    layer: int
    group: int
    scale: float
    window: int | None
    """A token sees this many positions, its own included."""


@dataclass(frozen=True)
class Select(Op):
    """Takes the rows whose logits are wanted from the body into the head."""

    out: Value
    x: Value


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Program:
    """The body runs once on all of a step's tokens. The head runs on a bounded chunk of rows at a time."""

    body: tuple[Op, ...]
    head: tuple[Op, ...]
    cache: CacheShape
    context: int
    """The most positions that the model knows."""
    ties: tuple[tuple[str, str], ...] = ()
    """Pairs of tensors that are one, so that a checkpoint may hold either."""

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.head

    @property
    def logits(self) -> Value:
        last = self.head[-1].output
        assert last is not None
        return last

    @property
    def vocabulary(self) -> int:
        """The rows of the embedding, padding included."""
        return next(op.table.shape[0] for op in self.body if isinstance(op, Embed) and op.by == "tokens")

    def weights(self) -> Iterator[Weight]:
        return (weight for op in self.ops for weight in op.weights)
