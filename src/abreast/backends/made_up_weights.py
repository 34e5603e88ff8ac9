"""Weights for the self-test, which needs no checkpoint but must meet each kernel in the model's own formats."""

import zlib
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from abreast.core.step import Array
from abreast.weights.formats import Format
from abreast.weights.source import QUANTIZED, Block, Grouping, WeightSource, from_float32, rows_per_block
from abreast.weights.view import Weight

INPUT = "made-up input"
"""How the name of a table begins that stands for an op's input."""
_POOL = 4093  # a prime, so that rows differ


class MadeUpWeights(WeightSource):
    """Stored in the same forms as those of a real source. Every value is exact in each number type."""

    def __init__(self, real: WeightSource) -> None:
        self._real = real

    def dtype(self, weight: Weight) -> str:
        return "f32" if weight.name.startswith(INPUT) else self._real.dtype(weight)

    def identity(self, weight: Weight) -> Hashable:
        return weight

    def grouping(self, weight: Weight) -> Grouping:
        return self._real.grouping(weight)

    def order(self, weight: Weight) -> Array | None:
        shuffled = self.dtype(weight) in QUANTIZED and self.grouping(weight).order
        return np.arange(weight.columns)[::-1].copy() if shuffled else None

    def unrounded(self) -> WeightSource:
        return MadeUpWeights(self._real.unrounded())

    def values(self, weight: Weight) -> Array:
        """Eighths from -1 to 7/8, times a power of two that keeps a product near the size of its inputs."""
        pool = (np.arange(_POOL, dtype=np.int64) ** 2 * 2654435761 >> 13 & 15).astype(np.float32) - 8
        if (kind := QUANTIZED.get(self.dtype(weight))) and kind.group:
            _, levels, unit = _spread_levels(kind)
            pool = levels[pool.astype(np.int64)] * unit
        salt = zlib.crc32(weight.name.encode()) + (weight.expert or 0) + weight.pattern[0]  # views of one tensor differ
        rows = (salt + 131 * np.array(weight.rows)) % _POOL
        values: Array = sliding_window_view(np.resize(pool, _POOL + weight.columns), weight.columns)[rows]
        return values * self._scale(weight)

    @staticmethod
    def _scale(weight: Weight) -> np.float32:
        return np.float32(0.125 if weight.name.startswith(INPUT) else 2.0 ** -(2 + weight.columns.bit_length() // 2))

    def blocks(self, weight: Weight) -> Iterator[Block]:
        dtype, order, step = self.dtype(weight), self.order(weight), rows_per_block(weight.columns)
        for row in range(0, len(weight.rows), step):
            values = self.values(weight.part(row, row + step))
            if dtype not in QUANTIZED:
                yield Block(row, 0, from_float32(values, dtype))
                continue
            grouping = self.grouping(weight)
            whole = (values if order is None else values[:, order]) / self._scale(weight)
            if QUANTIZED[dtype].group:
                yield _in_steps(row, whole, self._scale(weight), QUANTIZED[dtype], grouping)
                continue
            if dtype == "f8":  # the float16 of 1/256 of it has the same bits, one place further from the sign
                bits = (whole / 256).astype(np.float16).view(np.uint16)
                codes, zero = (bits >> 8 & 0x80 | bits >> 7 & 0x7F).astype(np.uint8), 0
            else:
                codes, zero = (whole + 8).astype(np.uint8), int(8 / grouping.zero_step)
            groups = len(values), grouping.count(weight.columns)
            yield Block(row, 0, codes, np.full(groups, self._scale(weight)), np.full(groups, zero, np.uint8))


class RepeatedRows(MadeUpWeights):
    """Only the first rows of a matrix are made on the host. The device repeats them, which is far quicker."""

    rows = 127  # a prime, so that tiles differ


def _spread_levels(kind: Format) -> tuple[Array, Array, np.float32]:
    """16 codes from the first to the last, their levels about 0, and the power of two that brings those within 8."""
    codes = (np.arange(16) * ((1 << kind.bits) - 1) // 15).astype(np.uint8)
    levels = kind.levels[codes] - np.float32(1 << kind.bits - 1 if kind.minima else 0)
    return codes, levels, np.float32(2.0 ** (3 - np.ceil(np.log2(np.abs(levels).max()))))


def _in_steps(row: int, whole: Array, scale: np.float32, kind: Format, grouping: Grouping) -> Block:
    """For a format with a group of its own. Its multipliers and zeros are 2."""
    codes, levels, unit = _spread_levels(kind)
    rising, groups = np.argsort(levels), (len(whole), grouping.count(whole.shape[1]))
    codes, scale = codes[rising][np.searchsorted(levels[rising] * unit, whole)], scale * unit / (2 if kind.step else 1)
    twos = np.full((groups[0], groups[1] * grouping.size // kind.step), 2, np.int8) if kind.step else None
    zeros, minima = (twos, np.full(groups, scale * (1 << kind.bits - 1), np.float32)) if kind.minima else (None, None)
    return Block(row, 0, codes, np.full(groups, scale / kind.unit, np.float32), zeros, twos, minima)
