"""The ops. Each writes one new value, a matrix with a row for each token, and only the number of rows is unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from abreast.core.sizes import ceil_div
from abreast.program.rope import Rotation
from abreast.weights.source import Weight

Function = Literal["silu", "gelu", "gelu_tanh", "relu"]
INT8_BLOCK = 32
"""The columns of one token that share a float32 scale in a compressed gather."""


@dataclass(frozen=True)
class Value:
    id: int
    width: int
    depth: int = 1
    """Rows for each token. Between ``Route`` and ``Mix``, there is one for each of its experts."""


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
    """The row of an id that lies outside the table's own rows is left undefined."""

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
    """Causal attention over one layer's cache. Query head h reads KV head (h + skip) // group."""

    out: Value
    x: Value
    layer: int
    group: int
    scale: float
    window: int | None
    """A token sees this many positions, its own included."""
    skip: int = 0
    """The query heads of the first KV head that other ranks hold."""
    cap: float | None = None
    """Scores become cap * tanh(score / cap)."""


@dataclass(frozen=True)
class Route(Op):
    """Sends each token to the ``out.depth`` experts that score highest. Ties go to the lowest id.

    ``out`` holds a copy of the token's row for each, sorted by expert. The routing stands until the next ``Route``.
    """

    out: Value
    x: Value
    scores: Value
    normalise: bool
    """The softmax is over the chosen experts, and not over all."""


@dataclass(frozen=True)
class Experts(Op):
    """A linear layer that has a matrix for each expert."""

    out: Value
    x: Value
    matrices: tuple[Weight, ...]

    @property
    def weights(self) -> list[Weight]:
        return list(self.matrices)


@dataclass(frozen=True)
class Mix(Op):
    """Adds each token's rows, each times its share of the softmax, in the order of the experts' ids."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Select(Op):
    """Takes the rows whose logits are wanted from the body into the head."""

    out: Value
    x: Value


@dataclass(frozen=True)
class Gather(Op):
    """Joins the ranks' parts of a value. Only the sharding pass emits it."""

    out: Value
    x: Value
    parts: tuple[range, ...]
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
