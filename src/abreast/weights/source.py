"""How a backend reads a weight: in blocks of floats, or of codes with scales."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.weights.formats import QUANTIZED as QUANTIZED
from abreast.weights.view import Weight

STORAGE: dict[str, np.dtype[Any]] = {"bf16": np.dtype("<u2"), "f16": np.dtype("<f2"), "f32": np.dtype("<f4")}
"""NumPy has no bfloat16, so those are carried as their bits."""
CODES_PER_BLOCK = 1 << 22
GROUP_GRAIN, LARGEST_GROUP = 16, 512
"""A longer group's sum of int8 weights times int16 activations could overflow 32 bits."""
_LOOKED_UP = 1 << 19
"""The values of a table that are read at once. That is a few MiB, for which loading has left room."""
_JOINED = 8
"""The blocks of rows that are read at once from a tensor that is stored by inputs."""


class Grouping(NamedTuple):
    """What a matrix adds to its ``Format``. All but the size and the order are for scales that are held in a word."""

    size: int
    """The inputs in a group."""
    wide: bool = False
    """A scale takes all 32 bits. Otherwise its low 8 are 0, and are where a backend keeps the zero."""
    zero_step: float = 1.0
    """The weight is (code - zero * zero_step) * scale."""
    order: str | None = None
    """Equal for weights whose inputs come in the same order. None for the natural one."""

    def count(self, columns: int) -> int:
        return ceil_div(columns, self.size)


class Block(NamedTuple):
    """A piece of a weight. Its corner lies on multiples of 32. If it is quantized, it has whole rows of uint8 codes."""

    row: int
    column: int
    values: Array
    scales: Array | None = None
    """In float32, by outputs and groups. ``formats.py`` says what it and the rest mean."""
    zeros: Array | None = None
    multipliers: Array | None = None
    minima: Array | None = None


def rows_per_block(columns: int) -> int:
    """About as many as stay in a core's own cache while they are checked and packed."""
    return 32 * max(1, 4096 // columns)


class WeightSource(ABC):
    origin = "random weights"

    @abstractmethod
    def dtype(self, weight: Weight) -> str:
        """A key of STORAGE or of QUANTIZED."""

    @abstractmethod
    def identity(self, weight: Weight) -> Hashable:
        """Equal for tied weights, which are then held once."""

    @abstractmethod
    def blocks(self, weight: Weight) -> Iterator[Block]:
        """The weight in pieces of bounded size."""

    def read_rows(self, table: Weight, ids: Array) -> Array:
        """Those rows of a whole table of floats, in its own type."""
        return np.concatenate([block.values for row in ids.tolist() for block in self.blocks(table.part(row, row + 1))])

    def grouping(self, weight: Weight) -> Grouping:
        raise ValueError(f"{weight.name} is not quantized")

    def reads_codes(self, weight: Weight) -> bool:
        return self.dtype(weight) in QUANTIZED

    def form(self, weight: Weight) -> Hashable:
        """Equal for weights that one kernel can take as one matrix, once 16- and 32-bit ones have the same type."""
        dtype = self.dtype(weight)
        return (dtype, self.grouping(weight)) if dtype in QUANTIZED else None

    def order(self, weight: Weight) -> Array | None:
        """For a quantized weight: the input that each of its columns multiplies, unless that is the natural one."""
        return None

    def unrounded(self) -> "WeightSource":
        """What it quantizes as it reads, for a backend that has a rounding of its own."""
        return self

    def fingerprint(self) -> str:
        """The same for copies of one model, on any host."""
        return ""

    def stamp(self) -> str | None:
        """Changes whenever the files do. None if there are no files."""
        return None


def reading_bytes(weight: Weight, source: WeightSource) -> int:
    """The most that a source and a backend hold of one block, with their copies of it."""
    count, stored = len(weight.rows) * weight.columns, weight.layout[-1]
    block = min(count, max(rows_per_block(width) * width for width in (stored, weight.columns)))
    # A regrouped view reads the stored rows between its own too.
    between = 8 * weight.period * (block // len(weight.pattern) + 2 * stored) if weight.period > 1 else 0
    if weight.is_matrix and (weight.swapped or weight.precise):  # it may be dequantized, from whole stored rows
        return 64 * max(rows_per_block(width) * width for width in weight.layout) + between
    if source.dtype(weight) in STORAGE:
        return 12 * block + between
    joined = 8 * min(count, _JOINED * block) if weight.transposed else 0  # one in use, and the next
    codes = 8 * min(count * weight.period // len(weight.pattern), CODES_PER_BLOCK)
    return 64 * block + between + joined + (codes if source.reads_codes(weight) else 0)


def whole_rows(source: WeightSource, weight: Weight, multiple: int = 1) -> Iterator[tuple[int, Array]]:
    """Blocks of float32, each with its first row, and with zeros up to a multiple of columns."""
    # A tensor that is stored by inputs comes in blocks of columns, which must be joined.
    each, width = rows_per_block(weight.columns), round_up(weight.columns, multiple)
    step = each * (_JOINED if weight.transposed else 1)
    for start in range(0, len(weight.rows), step):
        part = weight.part(start, start + step)
        values = np.zeros((len(part.rows), width), np.float32)
        for row, column, stored, *_ in source.blocks(part):
            values[row : row + len(stored), column : column + stored.shape[1]] = to_float32(stored)
        for row in range(0, len(values), each):
            yield start + row, values[row : row + each]


def read_vector(source: WeightSource, vector: Weight) -> Array:
    """In float32."""
    return np.concatenate([rows[:, 0] for _, rows in whole_rows(source, vector)])


def table_rows(source: WeightSource, table: Weight, ids: Array) -> Iterator[tuple[int, Array]]:
    """Those rows in blocks of bounded size, each with its place among the ids."""
    step = max(1, _LOOKED_UP // table.columns)
    return ((start, source.read_rows(table, ids[start : start + step])) for start in range(0, len(ids), step))


def sum_down(x: Array) -> Array:
    """Each column's sum, in the order of the rows, however many columns there are."""
    total: Array = np.add.reduce(x) if x.shape[1] > 1 else np.add.accumulate(x)[-1]
    return total


def dequantize(block: Block, grouping: Grouping, dtype: str) -> Array:
    """The weights that a block's codes stand for, in float32. This is the definition of each quantized type."""
    assert block.scales is not None
    kind, (rows, columns) = QUANTIZED[dtype], block.values.shape
    values = kind.levels.take(np.pad(block.values, ((0, 0), (0, -columns % grouping.size))))
    values = values.reshape(*block.scales.shape, -1, kind.step or grouping.size)

    def by_step(items: Array | None) -> Array:
        return np.ones(1, np.float32) if items is None else items.reshape(*values.shape[:2], -1, 1).astype(np.float32)

    if kind.scales == "word":
        values -= by_step(block.zeros) * np.float32(grouping.zero_step)
    values *= by_step(block.scales) * np.float32(kind.unit) * by_step(block.multipliers)
    if kind.minima:
        values -= by_step(block.minima) * by_step(block.zeros)
    result: Array = values.reshape(rows, -1)[:, :columns]
    return result


def to_float32(values: Array) -> Array:
    if values.dtype == STORAGE["bf16"]:
        wide: Array = np.left_shift(values, 16, dtype=np.uint32)
        return wide.view(np.float32)
    return values.astype(np.float32)


def from_float32(values: Array, dtype: str) -> Array:
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(STORAGE[dtype])
