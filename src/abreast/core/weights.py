"""How a program names a weight, and how a backend reads it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from abreast.core.step import Array

STORAGE: dict[str, np.dtype[Any]] = {"bf16": np.dtype("<u2"), "f16": np.dtype("<f2"), "f32": np.dtype("<f4")}
"""NumPy has no bfloat16, so those are carried as their bits."""


@dataclass(frozen=True)
class Weight:
    """Some rows of a checkpoint's tensor, seen as a matrix of outputs by inputs. A vector is one column."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, as it is stored."""
    rows: range
    transposed: bool = False
    """Stored as inputs by outputs."""

    @classmethod
    def whole(cls, name: str, *shape: int, transposed: bool = False) -> "Weight":
        return cls(name, shape, range(shape[1 if transposed else 0]), transposed)

    @property
    def columns(self) -> int:
        return 1 if len(self.shape) == 1 else self.shape[0 if self.transposed else 1]

    def part(self, start: int, stop: int) -> "Weight":
        return replace(self, rows=self.rows[start:stop])


class Block(NamedTuple):
    """A piece of a weight. Its corner lies on multiples of 32."""

    row: int
    column: int
    values: Array


def rows_per_block(columns: int) -> int:
    """About as many as stay in a core's own cache while they are checked and packed."""
    return 32 * max(1, 4096 // columns)


class WeightSource(Protocol):
    def dtype(self, weight: Weight) -> str:
        """A key of STORAGE."""

    def identity(self, weight: Weight) -> Hashable:
        """Equal for tied weights, which are then held once."""

    def blocks(self, weight: Weight) -> Iterator[Block]:
        """The weight in pieces of bounded size. Each is valid until the next is asked for."""


def to_float32(values: Array) -> Array:
    if values.dtype == STORAGE["bf16"]:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def from_float32(values: Array, dtype: str) -> Array:
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(STORAGE[dtype])
