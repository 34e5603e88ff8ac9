"""Quantizes a 16-bit checkpoint as it is read. Each group is rounded by itself, so any shard gets the same codes."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from abreast.core.sizes import round_up
from abreast.core.step import Array
from abreast.weights.source import STORAGE, Block, Grouping, WeightSource, sum_down, whole_rows
from abreast.weights.view import Weight

_GROUPINGS = {"i8": Grouping(64), "i4": Grouping(64, zero_step=1 / 16)}
_REFITS = {"i8": 0, "i4": 3}


class QuantizedAtLoad(WeightSource):
    def __init__(self, source: WeightSource, dtypes: Mapping[str, str]) -> None:
        """``dtypes`` names the tensors to quantize. One that is stored quantized keeps its codes."""
        self._source, self._dtypes = source, dtypes
        self.origin = source.origin

    def dtype(self, weight: Weight) -> str:
        return self._dtypes[weight.name] if self._quantizes(weight) else self._source.dtype(weight)

    def _quantizes(self, weight: Weight) -> bool:
        return weight.name in self._dtypes and not weight.precise and self._source.dtype(weight) in STORAGE

    def identity(self, weight: Weight) -> Hashable:
        return self._source.identity(weight)

    def grouping(self, weight: Weight) -> Grouping:
        return _GROUPINGS[self._dtypes[weight.name]] if self._quantizes(weight) else self._source.grouping(weight)

    def order(self, weight: Weight) -> Array | None:
        return self._source.order(weight)

    def unrounded(self) -> WeightSource:
        return self._source

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} as {' and '.join(sorted(set(self._dtypes.values())))}"

    def read_rows(self, table: Weight, ids: Array) -> Array:
        return self._source.read_rows(table, ids)

    def stamp(self) -> str | None:
        return self._source.stamp()

    def blocks(self, weight: Weight) -> Iterator[Block]:
        if not self._quantizes(weight):
            yield from self._source.blocks(weight)
            return
        for row, values in whole_rows(self._source, weight):
            yield Block(row, 0, *quantize(values, self._dtypes[weight.name]))


def quantize(values: Array, dtype: str) -> tuple[Array, Array, Array]:
    """Codes, scales and zeros. Each group's range is first spanned, and then refitted to its codes by least squares."""
    grouping, top = _GROUPINGS[dtype], np.float32(2 ** int(dtype[1]) - 1)
    rows, columns = values.shape
    padded = np.pad(values, ((0, 0), (0, round_up(columns, grouping.size) - columns)))
    # With the groups side by side, every sum runs down the rows in order, however many groups there are.
    x = np.ascontiguousarray(padded.reshape(-1, grouping.size).T)
    low = np.minimum(x.min(0), 0)
    scale = np.maximum((np.maximum(x.max(0), 0) - low) / top, np.float32(1e-30))
    count, sum_x = np.float32(grouping.size), sum_down(x)
    for _ in range(_REFITS[dtype]):
        codes = _round(x, scale, -low / scale, top)
        sum_q = sum_down(codes)
        spread = count * sum_down(codes * codes) - sum_q * sum_q
        fitted = (count * sum_down(codes * x) - sum_q * sum_x) / np.maximum(spread, 1)
        bottom = (sum_x - fitted * sum_q) / count
        sound = (fitted > 1e-30) & (bottom <= 0) & (-bottom <= 255 * grouping.zero_step * fitted)
        scale, low = np.where(sound, fitted, scale), np.where(sound, bottom, low)
    scale = ((scale.view(np.uint32) + 0x80) & 0xFFFFFF00).view(np.float32)
    zeros = np.clip(np.rint(-low / scale / np.float32(grouping.zero_step)), 0, 255)
    codes = _round(x, scale, zeros * np.float32(grouping.zero_step), top).astype(np.uint8)
    return codes.T.reshape(rows, -1)[:, :columns], scale.reshape(rows, -1), zeros.astype(np.uint8).reshape(rows, -1)


def _round(x: Array, scale: Array, zero: Array, top: np.float32) -> Array:
    codes: Array = x * (1 / scale)
    codes += zero
    return np.clip(np.rint(codes, out=codes), 0, top, out=codes)
