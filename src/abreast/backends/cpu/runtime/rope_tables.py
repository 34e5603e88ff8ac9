"""Fills RoPE's tables as positions first come up, so that a usual step computes no angle."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from abreast.backends.cpu.abi import KEY_CHUNK
from abreast.core.step import PAGE, Array
from abreast.program.rope import Rotation

_BLOCK = KEY_CHUNK


def table_width(rotation: Rotation) -> int:
    return 2 * rotation.width if rotation.paired else rotation.width


@dataclass(frozen=True)
class ByPage:
    """Names a table whose rows are f32 panels, each for a page of positions. Their inputs are the cosines, the sines
    and a 1.
    """

    rotation: Rotation

    @property
    def width(self) -> int:
        return PAGE * (self.rotation.width + 1)


class RopeTables:
    """A row holds the cosines of a position, and then its sines.

    For a paired rotation it has them by column: each one twice, and the first of two sines negated.
    """

    def __init__(self, buffers: Mapping[Hashable, Array]) -> None:
        self._tables = {key: it for key, it in buffers.items() if isinstance(key, Rotation)}
        self._by_page = {key: it for key, it in buffers.items() if isinstance(key, ByPage)}
        self._paged_blocks = 0
        self._filled: set[int] = set()

    def cover(self, positions: Array) -> None:
        for block in {position // _BLOCK for position in positions.tolist()} - self._filled:
            for rotation, table in self._tables.items():
                rows = table[block * _BLOCK :][:_BLOCK, : table_width(rotation)]
                rows[:] = _cos_sin(rotation, block, len(rows), rotation.paired)
            self._filled.add(block)
        while self._by_page and self._paged_blocks <= positions.max() // _BLOCK:  # these are of keys, and so all
            for key, table in self._by_page.items():
                rows = table[self._paged_blocks * _BLOCK // PAGE :][: _BLOCK // PAGE, : key.width]
                inputs = np.c_[_cos_sin(key.rotation, self._paged_blocks, _BLOCK, False), np.ones(_BLOCK)]
                rows[:] = inputs.reshape(len(rows), PAGE, -1).swapaxes(1, 2).reshape(rows.shape)
            self._paged_blocks += 1


def _cos_sin(rotation: Rotation, block: int, count: int, by_column: bool) -> Array:
    places = np.arange(block * _BLOCK, block * _BLOCK + count, dtype=np.float32)
    # The angle is rounded to float32, as in transformers.
    angles = (places[:, None] * np.array(rotation.frequencies, np.float32)).astype(np.float64)
    if by_column:
        angles = np.stack((-angles, angles), -1).reshape(count, -1)
    return np.asarray(np.concatenate((np.cos(angles), np.sin(angles)), 1) * rotation.gains(places)[:, None])
