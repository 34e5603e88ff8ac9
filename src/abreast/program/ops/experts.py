"""The ops of a mixture of experts."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Op, Operands, Routing, Split, Value
from abreast.weights.view import Weight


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
    factor: float = 1.0
    scales: Weight | None = None
    """The shares are at last multiplied by ``factor``, and each by its expert's entry here."""

    def evaluate(self, given: Operands) -> tuple[Array, Array]:
        scores = given[self.scores]
        powers = np.exp(scores)
        shares = powers / (powers.sum(1, keepdims=True) if self.scoring == "softmax" else 1 + powers)
        merits = (shares + given[self.bias] if self.bias else scores).reshape(len(scores), self.groups, -1).copy()
        best = np.sort(merits)[..., -2 if self.bias else -1 :].sum(-1)
        np.put_along_axis(merits, np.argsort(-best, kind="stable")[:, self.kept_groups :, None], -np.inf, 1)
        chosen = np.argsort(-merits.reshape(scores.shape), kind="stable")[:, : self.out.depth]
        shares = np.take_along_axis(shares, chosen, 1)
        shares = shares / shares.sum(1, keepdims=True) if self.normalise else shares
        return chosen, shares * self.factor * (given[self.scales][chosen] if self.scales else 1)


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
    biases: tuple[Weight, ...] = ()
    """A vector for each expert, or none."""

    def evaluate(self, given: Operands) -> Array:
        owners = given[self.routing][0].ravel()
        rows = zip(given[self.x], owners, strict=True)
        products = np.array([np.einsum("i,oi->o", row, given[self.experts[expert]]) for row, expert in rows])
        return products + [given[self.biases[expert]] for expert in owners] if self.biases else products


@dataclass(frozen=True)
class Mix(Op, axis=Axis.GATHERED_ROWS, split=Split.COLUMNS, access=Access.NONE):
    """Adds each token's rows, each times its share, in the order of the experts' ids."""

    out: Value
    x: Value
    routing: Routing

    def evaluate(self, given: Operands) -> Array:
        shares = given[self.routing][1]
        return np.asarray(np.einsum("tec,te->tc", given[self.x].reshape(*shares.shape, -1), shares))
