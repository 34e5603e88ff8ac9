"""Reads weights from safetensors files, a bounded block at a time. A memory map would count as resident memory."""

import hashlib
import io
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from abreast.checkpoint.tensors import Tensor
from abreast.core.errors import CheckpointError
from abreast.core.files import unreadable
from abreast.core.step import Array
from abreast.core.weights import STORAGE, Block, Weight, rows_per_block

_INFINITY = {"bf16": 0x7F80, "f16": 0x7C00, "f32": 0x7F800000}
_STRETCH = 4096


class StoredWeights:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def dtype(self, weight: Weight) -> str:
        return self._tensors[weight.name].dtype

    def identity(self, weight: Weight) -> Hashable:
        return self._tensors[weight.name].name, weight.rows

    def blocks(self, weight: Weight) -> Iterator[Block]:
        tensor, rows = self._tensors[weight.name], weight.rows
        wanted = (range(tensor.shape[0]), rows) if weight.transposed else (rows, None)
        for start, values in _stored_rows(tensor, *wanted):
            if not _finite(values, tensor.dtype):
                raise CheckpointError(
                    f"{tensor.name} in {tensor.path} holds NaN or infinity, so the model could only write nonsense. "
                    "Download the file again; if you saved it yourself, save it again in bfloat16."
                )
            if weight.transposed:
                yield Block(0, start, values.T)
            else:
                yield Block(start - rows.start, 0, values)

    def fingerprint(self) -> str:
        """Of three short stretches of each tensor. That tells checkpoints apart without reading them."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._tensors.items()):
            digest.update(f"{name} {tensor.dtype}".encode())
            length = min(tensor.size, _STRETCH)
            try:
                with io.FileIO(tensor.path) as file:
                    for halves in range(3):
                        file.seek(tensor.offset + (tensor.size - length) * halves // 2)
                        digest.update(file.read(length))
            except OSError as error:
                raise unreadable(tensor.path, error) from None
        return digest.hexdigest()[:12]


def same_contents(one: Tensor, other: Tensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in STORAGE or len(one.shape) != 2:
        return False
    rows = range(one.shape[0])
    pairs = zip(_stored_rows(one, rows), _stored_rows(other, rows), strict=True)
    return all(np.array_equal(a.view(np.uint16), b.view(np.uint16)) for (_, a), (_, b) in pairs)


def _stored_rows(tensor: Tensor, rows: range, columns: range | None = None) -> Iterator[tuple[int, Array]]:
    width, dtype = tensor.shape[1] if len(tensor.shape) > 1 else 1, STORAGE[tensor.dtype]
    columns = columns or range(width)
    buffer = np.empty((min(len(rows), rows_per_block(width)), len(columns)), dtype)
    try:
        with io.BufferedReader(io.FileIO(tensor.path), 1) as file:
            for start in range(rows.start, rows.stop, len(buffer) or 1):
                values = buffer[: rows.stop - start]
                for row, run in enumerate([values] if len(columns) == width else values, start):
                    file.seek(tensor.offset + (row * width + columns.start) * dtype.itemsize)
                    if file.readinto(run.view(np.uint8).data) != run.nbytes:
                        raise CheckpointError(f"{tensor.path} shrank while it was being read. Let its writer finish.")
                yield start, values
    except OSError as error:
        raise unreadable(tensor.path, error) from None


def _finite(values: Array, dtype: str) -> bool:
    """On the bits, which needs no copy: the signed maximum sees the positive values, the unsigned the negative."""
    size = values.itemsize
    infinity, sign = _INFINITY[dtype], 1 << (8 * size - 1)
    return int(values.view(f"i{size}").max()) < infinity and int(values.view(f"u{size}").max()) < sign + infinity
