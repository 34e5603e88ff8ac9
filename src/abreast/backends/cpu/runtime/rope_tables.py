"""Fills RoPE's tables as positions first come up, so that a usual step computes no angle."""

from collections.abc import Mapping

import numpy as np

from abreast.core.step import Array
from abreast.program.rope import Rotation

_BLOCK = 256


def table_width(rotation: Rotation) -> int:
    return 2 * rotation.width if rotation.paired else rotation.width


class RopeTables:
    """A row holds the cosines of a position, and then its sines.

    For a paired rotation it has them by column: each one twice, and the first of two sines negated.
    """

    def __init__(self, tables: Mapping[Rotation, Array]) -> None:
        self._tables = tables
        self._filled: set[int] = set()

    def cover(self, positions: Array) -> None:
        for block in {position // _BLOCK for position in positions.tolist()} - self._filled:
            for rotation, table in self._tables.items():
                rows = table[block * _BLOCK :][:_BLOCK, : table_width(rotation)]
                places = np.arange(block * _BLOCK, block * _BLOCK + len(rows), dtype=np.float32)
                # The angle is rounded to float32, as in transformers.
                angles = (places[:, None] * np.array(rotation.frequencies, np.float32)).astype(np.float64)
                if rotation.paired:
                    angles = np.stack((-angles, angles), -1).reshape(len(rows), -1)
                rows[:] = np.concatenate((np.cos(angles), np.sin(angles)), 1) * rotation.gains(places)[:, None]
            self._filled.add(block)
