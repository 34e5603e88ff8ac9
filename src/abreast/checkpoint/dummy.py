"""Random weights for a model of which only the config is at hand. They are the same in every run."""

import zlib
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from abreast.core.step import Array
from abreast.weights.source import Block, WeightSource, from_float32, rows_per_block, to_float32
from abreast.weights.view import Weight

_POOL = 1 << 17
_STRIDE = 7919  # odd, so that rows start at distinct places in the pool
_GAINS = ".weight", "scale", "scalar"
"""A vector whose name ends so is all ones."""


class DummyWeights(WeightSource):
    def __init__(self, dtype: str, ties: Sequence[tuple[str, str]]) -> None:
        self._dtype = dtype
        self._ties = dict(ties)
        self._pool = from_float32(np.random.default_rng(0).standard_normal(_POOL, np.float32) * 0.02, dtype)

    def dtype(self, weight: Weight) -> str:
        return "f32" if weight.precise else self._dtype

    def identity(self, weight: Weight) -> Hashable:
        return weight.under(self._ties.get(weight.name, weight.name))

    def fingerprint(self) -> str:
        return f"random {self._dtype}"

    def read_rows(self, table: Weight, ids: Array) -> Array:
        return self._rows(table, self._windows(table.columns), ids.astype(np.int64))

    def _windows(self, columns: int) -> Array:
        return sliding_window_view(np.resize(self._pool, _POOL + columns), columns)

    def _rows(self, weight: Weight, windows: Array, rows: Array) -> Array:
        salt = zlib.crc32(self._ties.get(weight.name, weight.name).encode())
        salt += weight.inputs.start + weight.pattern[0] + (weight.expert or 0)  # views of one tensor differ
        values: Array = windows[(salt + rows * _STRIDE) % _POOL]
        return values

    def blocks(self, weight: Weight) -> Iterator[Block]:
        if len(weight.shape) <= 1 and weight.name.endswith(_GAINS):
            yield Block(0, 0, from_float32(np.ones((len(weight.rows), 1), np.float32), self.dtype(weight)))
            return
        windows, step = self._windows(weight.columns), rows_per_block(weight.columns)
        for start in range(0, len(weight.rows), step):
            values = self._rows(weight, windows, np.array(weight.rows[start : start + step], np.int64))
            yield Block(start, 0, to_float32(values) + np.float32(weight.plus) if weight.precise else values)
