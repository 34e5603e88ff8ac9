"""Reads weights from safetensors files, a bounded block at a time. A memory map would count as resident memory."""

import io
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from abreast.checkpoint.tensors import Tensor
from abreast.core.errors import CheckpointError
from abreast.core.files import unreadable
from abreast.core.step import Array
from abreast.core.weights import STORAGE, Block, Weight, rows_per_block

_INFINITY = {"bf16": 0x7F80, "f16": 0x7C00, "f32": 0x7F800000}


class StoredWeights:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def dtype(self, weight: Weight) -> str:
        return self._tensors[weight.name].dtype

    def identity(self, weight: Weight) -> Hashable:
        return self._tensors[weight.name].name, weight.rows

    def blocks(self, weight: Weight) -> Iterator[Block]:
        tensor, rows = self._tensors[weight.name], weight.rows
        for start, values in _stored_rows(tensor, range(tensor.shape[0]) if weight.transposed else rows):
            if not _finite(values, tensor.dtype):
                raise CheckpointError(
                    f"{tensor.name} in {tensor.path} holds NaN or infinity, so the model could only write nonsense. "
                    "Download the file again; if you saved it yourself, save it again in bfloat16."
                )
            if weight.transposed:
                yield Block(0, start, values[:, rows.start : rows.stop].T)
            else:
                yield Block(start - rows.start, 0, values)


def same_contents(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in STORAGE or len(one.shape) != 2:
        return False
    rows = range(one.shape[0])
    pairs = zip(_stored_rows(one, rows), _stored_rows(other, rows), strict=True)
    return all(np.array_equal(a.view(np.uint16), b.view(np.uint16)) for (_, a), (_, b) in pairs)


def _stored_rows(tensor: Tensor, rows: range) -> Iterator[tuple[int, Array]]:
    columns = tensor.shape[1] if len(tensor.shape) > 1 else 1
    dtype = STORAGE[tensor.dtype]
    buffer = np.empty((min(len(rows), rows_per_block(columns)), columns), dtype)
    try:
        with io.BufferedReader(io.FileIO(tensor.path)) as file:
            file.seek(tensor.offset + rows.start * columns * dtype.itemsize)
            for start in range(rows.start, rows.stop, len(buffer) or 1):
                values = buffer[: rows.stop - start]
                if file.readinto(values.view(np.uint8).data) != values.nbytes:
                    raise CheckpointError(f"{tensor.path} shrank while it was being read. Let its writer finish.")
                yield start, values
    except OSError as error:
        raise unreadable(tensor.path, error) from None


def _finite(values: Array, dtype: str) -> bool:
    """On the bits, which needs no copy: the signed maximum sees the positive values, the unsigned the negative."""
    size = values.itemsize
    infinity, sign = _INFINITY[dtype], 1 << (8 * size - 1)
    return int(values.view(f"i{size}").max()) < infinity and int(values.view(f"u{size}").max()) < sign + infinity
