"""The ops that write and read the KV cache."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Cut, Op, Operands, Paged, Split, Value
from abreast.program.ops.heads import column_cut, head_cut
from abreast.program.rope import Rotation
from abreast.weights.view import Weight


@dataclass(frozen=True)
class Hadamard(Op, axis=Axis.ROWS, split=Split.COLUMNS, access=Access.NONE):
    """Scales each head's columns, and rotates runs of them by Sylvester's Hadamard matrix, which spreads an outlier.

    Queries and keys keep their products if their ``shifts`` are opposite.
    """

    out: Value
    x: Value
    shifts: bytes
    """For each column of a head, an exponent of two, as int8."""

    @property
    def grain(self) -> int:
        return len(self.shifts)

    @property
    def run(self) -> int:
        return math.gcd(self.grain, 64)

    def factors(self) -> Array:
        """With the one that makes the matrix orthonormal."""
        return np.ldexp(np.float32(self.run**-0.5), np.frombuffer(self.shifts, np.int8))

    @staticmethod
    @functools.cache
    def signs(run: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple((-1) ** (row & column).bit_count() for column in range(run)) for row in range(run))

    def evaluate(self, given: Operands) -> Array:
        runs = (given[self.x].reshape(-1, self.grain) * self.factors()).reshape(-1, self.run)
        return np.reshape(runs @ np.array(self.signs(self.run)), (-1, self.x.width))


@dataclass(frozen=True)
class Store(Op, axis=Axis.ROWS, split=Split.HEADS, access=Access.WRITES):
    """Writes keys and values to the tokens' slots in one layer's KV cache."""

    keys: Value
    values: Value
    cache: Paged
    group: int
    """The query heads that read each KV head. A rank holds the KV heads that its own query heads read."""

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        heads = head_cut(self.cache.heads * self.group, ranks, self.group)
        return dict.fromkeys(self.inputs, column_cut(heads, self.cache.head_dim))

    def on_rank(self, rank: int, ranks: int) -> "Store":
        own = head_cut(self.cache.heads * self.group, ranks, self.group)[rank]
        return replace(self, cache=replace(self.cache, heads=len(own)))

    def evaluate(self, given: Operands) -> None:
        given[self.cache] = [given[each].reshape(-1, self.cache.heads, self.cache.head_dim) for each in self.inputs]


@dataclass(frozen=True)
class Attend(Op, axis=Axis.QUERIES, split=Split.HEADS, access=Access.READS):
    """Causal attention over one layer's KV cache. Query head h reads KV head (h + skip) // group.

    Several of them may read one layer, if their ``group`` is that of its ``Store``.
    """

    out: Value
    x: Value
    cache: Paged
    group: int
    scale: float
    cap: float | None = None
    """Scores become cap * tanh(score / cap)."""
    skip: int = 0
    """The query heads of the first KV head that other ranks hold."""
    sinks: Weight | None = None
    """For each query head, one more score in the softmax. It is neither scaled nor capped, and its value is 0."""
    key_bias: Weight | None = None
    """What the stored keys lack. It is turned by ``rotation`` at each key's position, and meets ``bias_queries``."""
    rotation: Rotation | None = None
    bias_queries: Value | None = None

    @property
    def grain(self) -> int:
        return self.cache.head_dim

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        heads = head_cut(self.x.width // self.grain, ranks)
        return dict.fromkeys((*self.inputs, self.out), column_cut(heads, self.grain))

    def on_rank(self, rank: int, ranks: int) -> "Attend":
        queries, own = (head_cut(self.x.width // self.grain, ranks, group)[rank] for group in (1, self.group))
        group, skip = (len(queries), 0) if len(own) == 1 else (self.group, queries.start % self.group)
        sinks = self.sinks and self.sinks.part(queries.start, queries.stop)
        bias = self.key_bias and self.key_bias.part(own.start * self.grain, own.stop * self.grain)
        cache = replace(self.cache, heads=len(own))
        return replace(self, cache=cache, group=group, skip=skip, sinks=sinks, key_bias=bias)

    def evaluate(self, given: Operands) -> Array:
        queries = given[self.x].reshape(-1, self.x.width // self.grain, self.grain)
        heads = (np.arange(queries.shape[1]) + self.skip) // self.group
        keys, values = (each[:, heads] for each in given[self.cache])
        scores = np.einsum("qhd,khd->hqk", queries, keys, dtype=np.float64) * self.scale
        if self.key_bias and self.rotation:
            bias = np.broadcast_to(given[self.key_bias].reshape(-1, self.grain)[heads], keys.shape)
            turned = self.rotation.apply(bias, np.arange(len(keys)))
            scores += np.einsum("qhd,khd->hqk", given[self.bias_queries].reshape(queries.shape), turned) * self.scale
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        weights = np.triu(np.tril(np.exp(scores)), 1 - (self.cache.window or len(keys)))
        totals = weights.sum(-1) + (np.exp(given[self.sinks])[:, None] if self.sinks else 0)
        return np.reshape(np.einsum("hqk,khd->qhd", weights / totals[..., None], values), (len(keys), -1))
