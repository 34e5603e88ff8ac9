"""The ops. Only the number of tokens is unknown until a step runs."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from abreast.core.sizes import ceil_div, split
from abreast.core.step import Array
from abreast.program import formula
from abreast.program.op import Access, Axis, Cut, Op, Operands, Paged, Routing, Split, Value
from abreast.program.rope import Rotation
from abreast.weights.view import Weight

INT8_BLOCK = 32
"""The columns of one token that share a float32 scale in a compressed gather."""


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


def _heads(query_heads: int, group: int, ranks: int) -> Cut:
    """Each rank's heads, of which one serves ``group`` query heads."""
    return tuple(range(own.start // group, ceil_div(own.stop, group)) for own in split(query_heads, ranks))


def _columns(heads: Cut, head_dim: int) -> Cut:
    return tuple(range(own.start * head_dim, own.stop * head_dim) for own in heads)


@dataclass(frozen=True)
class Store(Op, axis=Axis.ROWS, split=Split.HEADS, access=Access.WRITES):
    """Writes keys and values to the tokens' slots in one layer's KV cache."""

    keys: Value
    values: Value
    cache: Paged
    group: int
    """The query heads that read each KV head. A rank holds the KV heads that its own query heads read."""

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        heads = _heads(self.cache.heads * self.group, self.group, ranks)
        return dict.fromkeys(self.inputs, _columns(heads, self.cache.head_dim))

    def on_rank(self, rank: int, ranks: int) -> "Store":
        own = _heads(self.cache.heads * self.group, self.group, ranks)[rank]
        return replace(self, cache=replace(self.cache, heads=len(own)))

    def evaluate(self, given: Operands) -> None:
        given[self.cache] = [given[each].reshape(-1, self.cache.heads, self.cache.head_dim) for each in self.inputs]


@dataclass(frozen=True)
class Attend(Op, axis=Axis.QUERIES, split=Split.HEADS, access=Access.READS):
    """Causal attention over one layer's KV cache. Query head h reads KV head (h + skip) // group."""

    out: Value
    x: Value
    cache: Paged
    group: int
    scale: float
    cap: float | None = None
    """Scores become cap * tanh(score / cap)."""
    skip: int = 0
    """The query heads of the first KV head that other ranks hold."""

    @property
    def grain(self) -> int:
        return self.cache.head_dim

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        return dict.fromkeys((self.x, self.out), _columns(_heads(self.x.width // self.grain, 1, ranks), self.grain))

    def on_rank(self, rank: int, ranks: int) -> "Attend":
        queries, own = (_heads(self.x.width // self.grain, group, ranks)[rank] for group in (1, self.group))
        group, skip = (len(queries), 0) if len(own) == 1 else (self.group, queries.start % self.group)
        return replace(self, cache=replace(self.cache, heads=len(own)), group=group, skip=skip)

    def evaluate(self, given: Operands) -> Array:
        queries = given[self.x].reshape(-1, self.x.width // self.grain, self.grain)
        keys, values = (each[:, (np.arange(queries.shape[1]) + self.skip) // self.group] for each in given[self.cache])
        scores = np.einsum("qhd,khd->hqk", queries, keys) * self.scale
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        weights = np.triu(np.tril(np.exp(scores)), 1 - (self.cache.window or len(keys)))
        return np.reshape(np.einsum("hqk,khd->qhd", weights / weights.sum(-1)[..., None], values), (len(keys), -1))


@dataclass(frozen=True)
class Route(Op, axis=Axis.SERIAL, split=Split.REPLICATED, access=Access.NONE):
    """Sends each token to the experts that score highest. Ties go to the lowest id."""

    out: Routing
    scores: Value
    normalise: bool
    """The shares of a token's chosen experts add up to 1."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """What makes a share of a score."""
    bias: Weight | None = None
    """With one, experts are chosen by share plus bias."""
    groups: int = 1
    kept_groups: int = 1
    """Experts lie in equal groups, and only the best are open: by their best score, or with a bias their best two."""

    def evaluate(self, given: Operands) -> tuple[Array, Array]:
        scores = given[self.scores]
        powers = np.exp(scores)
        shares = powers / (powers.sum(1, keepdims=True) if self.scoring == "softmax" else 1 + powers)
        merits = (shares + given[self.bias] if self.bias else scores).reshape(len(scores), self.groups, -1).copy()
        best = np.sort(merits)[..., -2 if self.bias else -1 :].sum(-1)
        np.put_along_axis(merits, np.argsort(-best, kind="stable")[:, self.kept_groups :, None], -np.inf, 1)
        chosen = np.argsort(-merits.reshape(scores.shape), kind="stable")[:, : self.out.depth]
        shares = np.take_along_axis(shares, chosen, 1)
        return chosen, shares / shares.sum(1, keepdims=True) if self.normalise else shares


@dataclass(frozen=True)
class Dispatch(Op, axis=Axis.GATHERED_ROWS, split=Split.NONE, access=Access.NONE):
    """A copy of each token's row for each of its experts. Backends sort these rows by expert."""

    out: Value
    x: Value
    routing: Routing

    def evaluate(self, given: Operands) -> Array:
        return np.repeat(given[self.x], self.routing.depth, 0)


@dataclass(frozen=True)
class Experts(Op, axis=Axis.OUTPUTS, split=Split.OUTPUTS, access=Access.NONE):
    """A linear layer that has a matrix for each expert."""

    out: Value
    x: Value
    routing: Routing
    experts: tuple[Weight, ...]

    def evaluate(self, given: Operands) -> Array:
        rows = zip(given[self.x], given[self.routing][0].flat, strict=True)
        return np.array([np.einsum("i,oi->o", row, given[self.experts[expert]]) for row, expert in rows])


@dataclass(frozen=True)
class Mix(Op, axis=Axis.GATHERED_ROWS, split=Split.COLUMNS, access=Access.NONE):
    """Adds each token's rows, each times its share, in the order of the experts' ids."""

    out: Value
    x: Value
    routing: Routing

    def evaluate(self, given: Operands) -> Array:
        shares = given[self.routing][1]
        return np.asarray(np.einsum("tec,te->tc", given[self.x].reshape(*shares.shape, -1), shares))


@dataclass(frozen=True)
class Select(Op, axis=Axis.GATHERED_ROWS, split=Split.NONE, access=Access.NONE):
    """Takes the rows whose logits are wanted from the body into the head."""

    out: Value
    x: Value

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.x])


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
