"""Reads weights from safetensors files, a bounded block at a time. A memory map would count as resident memory."""

import hashlib
import io
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from abreast.checkpoint.quantized.matrix import Matrix, damaged
from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.step import Array
from abreast.system.files import file_stamp, unreadable
from abreast.weights.source import STORAGE, Block, Grouping, WeightSource, rows_per_block
from abreast.weights.view import Weight

_INFINITY = {"bf16": 0x7F80, "f16": 0x7C00, "f32": 0x7F800000}
_STRETCH = 4096


class StoredWeights(WeightSource):
    def __init__(self, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> None:
        """Both are by the name of the weight."""
        self._tensors, self._matrices = tensors, matrices
        self._all = [*tensors.items(), *((name, it) for name, matrix in matrices.items() for it in matrix.tensors)]
        self.origin = str(self._all[0][1].path.parent)
        self._stamp = " ".join(file_stamp(path) for path in sorted({tensor.path for _, tensor in self._all}))

    def dtype(self, weight: Weight) -> str:
        return (self._matrices.get(weight.name) or self._tensors[weight.name]).dtype

    def identity(self, weight: Weight) -> Hashable:
        return (self._tensors.get(weight.name) or weight).name, weight.rows

    def grouping(self, weight: Weight) -> Grouping:
        return self._matrices[weight.name].grouping

    def order(self, weight: Weight) -> Array | None:
        return self._matrices[weight.name].order()

    def blocks(self, weight: Weight) -> Iterator[Block]:
        if weight.name in self._matrices:
            yield from self._matrices[weight.name].blocks(weight.rows)
            return
        tensor, rows = self._tensors[weight.name], weight.rows
        wanted = (range(tensor.shape[0]), rows) if weight.transposed else (rows, None)
        for start, values in _stored_rows(tensor, *wanted):
            if not _finite(values, tensor.dtype):
                raise damaged(tensor)
            yield Block(0, start, values.T) if weight.transposed else Block(start - rows.start, 0, values)

    def fingerprint(self) -> str:
        """Of three short stretches of each tensor. That tells checkpoints apart without reading them."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._all, key=lambda pair: (pair[0], pair[1].name)):
            digest.update(f"{name} {tensor.dtype}".encode())
            length = min(tensor.size, _STRETCH)
            try:
                with io.FileIO(tensor.path) as file:
                    for halves in range(3):
                        file.seek(tensor.offset + (tensor.size - length) * halves // 2)
                        digest.update(file.read(length))
            except OSError as error:
                raise unreadable(tensor.path, error) from None
        settings = {matrix.settings for matrix in self._matrices.values()}
        digest.update(repr(sorted(settings)).encode())
        return digest.hexdigest()[:12]

    def stamp(self) -> str:
        return self._stamp


def same_contents(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in STORAGE or len(one.shape) != 2:
        return False
    rows = range(one.shape[0])
    pairs = zip(_stored_rows(one, rows), _stored_rows(other, rows), strict=True)
    return all(np.array_equal(a.view(np.uint16), b.view(np.uint16)) for (_, a), (_, b) in pairs)


def _stored_rows(tensor: Tensor, rows: range, columns: range | None = None) -> Iterator[tuple[int, Array]]:
    step = rows_per_block(tensor.shape[1] if len(tensor.shape) > 1 else 1)
    for start in range(rows.start, rows.stop, step):
        yield start, read_part(tensor, range(start, min(start + step, rows.stop)), columns)


def _finite(values: Array, dtype: str) -> bool:
    """On the bits, which needs no copy: the signed maximum sees the positive values, the unsigned the negative."""
    size = values.itemsize
    infinity, sign = _INFINITY[dtype], 1 << (8 * size - 1)
    return int(values.view(f"i{size}").max()) < infinity and int(values.view(f"u{size}").max()) < sign + infinity
