"""Latent attention (DeepSeek-AI, 2024), in the form that never expands keys and values.

A head's key is K c joined to a rotated key that all heads share, and its value is V c, where c is the token's latent.
So the query is multiplied by the transpose of K, the heads attend to the latents themselves, and V comes last. Prefill
takes this form too, since the expanded one rounds differently.
"""

from dataclasses import dataclass, replace

import numpy as np

from abreast.core.sizes import split
from abreast.core.step import Array
from abreast.program.op import Access, Axis, Cut, Op, Operands, PagedLatent, Split, Value
from abreast.program.ops.heads import column_cut, head_cut
from abreast.weights.view import Weight


def _by_heads(values: tuple[Value, ...], heads: int, ranks: int) -> dict[Value, Cut]:
    return {value: column_cut(head_cut(heads, ranks), value.width // heads) for value in values}


@dataclass(frozen=True)
class HeadLinear(Op, axis=Axis.OUTPUTS, split=Split.HEADS, access=Access.NONE):
    """Multiplies each head's columns by a matrix of its own. The matrices have one shape and one type."""

    out: Value
    x: Value
    heads: tuple[Weight, ...]

    @property
    def grain(self) -> int:
        return len(self.heads[0].rows)

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        return _by_heads((self.x, self.out), len(self.heads), ranks)

    def on_rank(self, rank: int, ranks: int) -> "HeadLinear":
        own = split(len(self.heads), ranks)[rank]
        return replace(self, heads=self.heads[own.start : own.stop])

    def evaluate(self, given: Operands) -> Array:
        parts = zip(np.split(given[self.x], len(self.heads), 1), self.heads, strict=True)
        return np.concatenate([np.einsum("ti,oi->to", x, given[matrix]) for x, matrix in parts], 1)


@dataclass(frozen=True)
class StoreLatent(Op, axis=Axis.ROWS, split=Split.HEADS, access=Access.WRITES):
    """Writes each token's latent and rotated key to its slot. Every rank makes and holds both whole."""

    latent: Value
    rotated: Value
    cache: PagedLatent

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        return {value: (range(value.width),) * ranks for value in self.inputs}

    def on_rank(self, rank: int, ranks: int) -> "StoreLatent":
        return self

    def evaluate(self, given: Operands) -> None:
        given[self.cache] = given[self.latent], given[self.rotated]


@dataclass(frozen=True)
class AttendLatent(Op, axis=Axis.QUERIES, split=Split.HEADS, access=Access.READS):
    """Causal attention whose values are the latents. A head's columns of ``x`` meet the latents too."""

    out: Value
    x: Value
    rotated: Value
    """The part of each head's query that meets the rotated keys."""
    cache: PagedLatent
    scale: float

    @property
    def grain(self) -> int:
        return self.cache.latent

    @property
    def group(self) -> int:
        """The query heads, all of which read the one KV head."""
        return self.x.width // self.grain

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        return _by_heads((self.x, self.rotated, self.out), self.group, ranks)

    def on_rank(self, rank: int, ranks: int) -> "AttendLatent":
        return self

    def evaluate(self, given: Operands) -> Array:
        latents, tokens = given[self.cache][0], len(given[self.x])
        parts = zip((self.x, self.rotated), given[self.cache], strict=True)
        scores = sum(np.einsum("qhd,kd->hqk", given[q].reshape(tokens, self.group, -1), keys) for q, keys in parts)
        weights = np.tril(np.exp(scores * self.scale, dtype=np.float64))
        return np.reshape(np.einsum("hqk,kd->qhd", weights / weights.sum(-1)[..., None], latents), (tokens, -1))
