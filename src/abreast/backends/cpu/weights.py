"""Weights as the kernels read them.

A matrix keeps its stored precision, in panels of LANES output columns. A panel holds its columns side by side for
each input in turn. In bf16, a 32-bit lane holds two consecutive inputs, so a shift and a mask widen both. The first
panels of all units come first, and then the second ones: a thread reads two long streams, which memory serves fastest.
A vector is small, and is widened to f32.
"""

from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.memory import address, allocate, allocated_size
from abreast.core.notices import progress
from abreast.core.sizes import round_up
from abreast.core.step import Array
from abreast.core.weights import STORAGE, Weight, WeightSource, rows_per_block, to_float32

_MOST_READERS = 8


class PackedWeights:
    def __init__(self, weights: Iterable[Weight], source: WeightSource, threads: int) -> None:
        self._source = source
        self._readers = min(threads, _MOST_READERS)
        self._places: dict[Hashable, tuple[Weight, int]] = {}
        self._end = 0
        for weight in weights:
            if source.identity(weight) not in self._places:
                self._places[source.identity(weight)] = weight, self._end
                self._end += self._size(weight)

    @property
    def size(self) -> int:
        return allocated_size(self._end)

    @property
    def loading_bytes(self) -> int:
        """Each reader holds a block, and up to two copies of it while padding and turning it."""
        widths = {weight.shape[-1] for weight, _ in self._places.values() if len(weight.shape) == 2}
        return self._readers * 3 * 4 * max(rows_per_block(width) * width for width in widths)

    def address(self, weight: Weight | None) -> int:
        return 0 if weight is None else self._base + self._places[self._source.identity(weight)][1]

    def load(self) -> None:
        self._memory = allocate(self._end)
        self._base = address(self._memory)
        readers = ThreadPoolExecutor(self._readers)
        try:
            with progress("loading weights", self._end, unit="B", unit_scale=True, delay=2, leave=False) as bar:
                for size in readers.map(lambda place: self._fill(*place), self._places.values()):
                    bar.update(size)
        finally:
            readers.shutdown(cancel_futures=True)

    def _size(self, weight: Weight) -> int:
        rows = round_up(len(weight.rows), UNIT)
        if len(weight.shape) == 1:
            return 4 * rows
        return rows * round_up(weight.columns, 2) * STORAGE[self._source.dtype(weight)].itemsize

    def _fill(self, weight: Weight, offset: int) -> int:
        memory = self._memory[offset : offset + self._size(weight)]
        dtype = self._source.dtype(weight)
        for row, column, values in self._source.blocks(weight):
            if len(weight.shape) == 1:
                memory.view(np.float32)[row : row + len(values)] = to_float32(values[:, 0])
            else:
                _pack(memory, round_up(weight.columns, 2), row, column, values, paired=dtype == "bf16")
        return len(memory)


def _pack(memory: Array, depth: int, row: int, column: int, values: Array, paired: bool) -> None:
    spare_rows, spare_columns = -values.shape[0] % UNIT, -values.shape[1] % 2
    if spare_rows or spare_columns:
        values = np.pad(values, ((0, spare_rows), (0, spare_columns)))
    if paired:
        values, depth, column = np.ascontiguousarray(values).view(np.uint32), depth // 2, column // 2
    panels = values.reshape(-1, 2, LANES, values.shape[1]).transpose(1, 0, 3, 2)
    packed = memory.view(values.dtype).reshape(2, -1, depth, LANES)
    packed[:, row // UNIT : (row + len(values)) // UNIT, column : column + values.shape[1]] = panels
