"""Reads weights from safetensors files, a bounded block at a time. A memory map would count as resident memory."""

import functools
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from abreast.checkpoint.quantized.matrix import Matrix, damaged
from abreast.checkpoint.tensors import Tensor, opened, read_part, read_rows
from abreast.core.step import Array
from abreast.weights.source import QUANTIZED, STORAGE, Block, Grouping, WeightSource, rows_per_block, to_float32
from abreast.weights.view import Weight

_INFINITY = {"bf16": 0x7F80, "f16": 0x7C00, "f32": 0x7F800000}
_STRETCH = 4096


class StoredWeights(WeightSource):
    def __init__(self, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> None:
        """Both are by the name of the weight."""
        self._tensors, self._matrices = tensors, matrices
        self._all = [*tensors.items(), *((name, it) for name, matrix in matrices.items() for it in matrix.tensors)]
        self.origin = str(self._all[0][1].path.parent)
        self._stamp = stamp_of_files(tensor for _, tensor in self._all)

    def dtype(self, weight: Weight) -> str:
        if weight.precise or (weight.swapped and weight.name in self._matrices):
            return "f32"
        return (self._matrices.get(weight.name) or self._tensors[weight.name]).dtype

    def identity(self, weight: Weight) -> Hashable:
        return weight.under((self._tensors.get(weight.name) or weight).name)

    def grouping(self, weight: Weight) -> Grouping:
        return self._matrices[weight.name].grouping

    def order(self, weight: Weight) -> Array | None:
        return self._matrices[weight.name].order() if self.dtype(weight) in QUANTIZED else None

    def blocks(self, weight: Weight) -> Iterator[Block]:
        if matrix := self._matrices.get(weight.name):
            yield from matrix.blocks(weight) if self.dtype(weight) in QUANTIZED else matrix.floats(weight)
            return
        tensor = replace(self._tensors[weight.name], shape=weight.read_as or weight.shape)
        if weight.expert is not None:
            tensor = tensor.item(weight.expert)
        step = rows_per_block(tensor.shape[-1] if weight.is_matrix else 1)
        for start in range(0, weight.columns if weight.transposed else len(weight.rows), step):
            part = weight.of_inputs(start, start + step) if weight.transposed else weight.part(start, start + step)
            stored, own = part.stored_rows()
            values = read_part(tensor, *((part.inputs, stored) if weight.transposed else (stored, part.inputs)))
            if not all_finite(values, tensor.dtype):
                raise damaged(tensor)
            values = to_float32(values) + np.float32(weight.plus) if weight.precise else values
            yield Block(0, start, values.T[own]) if weight.transposed else Block(start, 0, values[own])

    def read_rows(self, table: Weight, ids: Array) -> Array:
        if matrix := self._matrices.get(table.name):
            return np.concatenate([it.values for row in ids.tolist() for it in matrix.floats(table.part(row, row + 1))])
        return read_rows(replace(self._tensors[table.name], shape=table.shape), ids)

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = sample_digest(self._all)
        settings = {matrix.settings for matrix in self._matrices.values()}
        digest.update(repr(sorted(settings)).encode())
        return digest.hexdigest()[:12]

    def stamp(self) -> str:
        return self._stamp


def stamp_of_files(tensors: Iterable[Tensor]) -> str:
    return " ".join(sorted({f"{tensor.path.name}:{tensor.stamp}" for tensor in tensors}))


def sample_digest(tensors: Iterable[tuple[str, Tensor]]) -> "hashlib._Hash":
    """Of three short stretches of each tensor. That tells checkpoints apart without reading them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors, key=lambda pair: (pair[0], pair[1].name)):
        digest.update(f"{name} {tensor.dtype}".encode())
        length = min(tensor.size, _STRETCH)
        with opened(tensor) as file:
            for halves in range(3):
                file.seek(tensor.offset + (tensor.size - length) * halves // 2)
                digest.update(file.read(length))
    return digest


def same_contents(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in STORAGE or len(one.shape) != 2:
        return False
    rows, step = range(one.shape[0]), rows_per_block(one.shape[1])
    parts = (rows[start : start + step] for start in rows[::step])
    return all(read_part(one, part).tobytes() == read_part(other, part).tobytes() for part in parts)


def all_finite(values: Array, dtype: str) -> bool:
    """On the bits, which needs no copy: the signed maximum sees the positive values, the unsigned the negative."""
    size = values.itemsize
    infinity, sign = _INFINITY[dtype], 1 << (8 * size - 1)
    return int(values.view(f"i{size}").max()) < infinity and int(values.view(f"u{size}").max()) < sign + infinity
