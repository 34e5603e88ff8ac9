"""Fills RoPE's tables as positions first come up, so that a usual step computes no angle."""

from collections.abc import Mapping

import numpy as np

from abreast.core.step import Array
from abreast.program.rope import Rotation

_BLOCK = 256


class RopeTables:
    """A row holds the cosines of a position, and then its sines."""

    def __init__(self, tables: Mapping[Rotation, Array]) -> None:
        self._tables = tables
        self._filled: set[int] = set()

    def cover(self, positions: Array) -> None:
        for block in {position // _BLOCK for position in positions.tolist()} - self._filled:
            for rotation, table in self._tables.items():
                rows = table[block * _BLOCK :][:_BLOCK, : rotation.width]
                places = np.arange(block * _BLOCK, block * _BLOCK + len(rows), dtype=np.float32)
                # The angle is rounded to float32, as in transformers.
                angles = (places[:, None] * np.array(rotation.frequencies, np.float32)).astype(np.float64)
                rows[:] = np.concatenate((np.cos(angles), np.sin(angles)), 1) * rotation.gain
            self._filled.add(block)
