"""The ops of an encoder. They keep no state, so each sequence must lie whole in one step."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Op, Operands, Split, Value

PoolMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
POOL_MODES: tuple[PoolMode, ...] = get_args(PoolMode)
"""By the names that sentence-transformers gives them, and in its order."""


@dataclass(frozen=True)
class AttendWhole(Op, axis=Axis.SEQUENCES, split=Split.COLUMNS, access=Access.NONE):
    """Two-way attention: each token sees every token of its sequence."""

    out: Value
    queries: Value
    keys: Value
    values: Value
    head_dim: int
    longest: int
    """The most tokens in a sequence."""

    @property
    def grain(self) -> int:
        return self.head_dim

    def evaluate(self, given: Operands) -> Array:
        q, k, v = (given[it].reshape(-1, it.width // self.head_dim, self.head_dim) for it in self.inputs)
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k, dtype=np.float64) * self.head_dim**-0.5)
        return np.reshape(np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v), (len(q), -1))


@dataclass(frozen=True)
class Pool(Op, axis=Axis.SEQUENCES, split=Split.NONE, access=Access.NONE):
    """Each row pools the rows from itself to the end of its sequence, with the results of the modes side by side.

    So the head selects a sequence's first row, or the first after a prompt that is to be left out.
    """

    out: Value
    x: Value
    modes: tuple[PoolMode, ...]

    def evaluate(self, given: Operands) -> Array:
        x, weights = given[self.x][::-1], given["positions"][::-1, None] + 1
        sums, counts = x.cumsum(0), np.arange(1, len(x) + 1)[:, None]
        pooled = {
            "cls": x,
            "max": np.maximum.accumulate(x),
            "mean": sums / counts,
            "mean_sqrt_len_tokens": sums / np.sqrt(counts),
            "weightedmean": (x * weights).cumsum(0) / weights.cumsum(0),
            "lasttoken": np.broadcast_to(x[0], x.shape),
        }
        return np.concatenate([pooled[mode] for mode in self.modes], 1)[::-1]
