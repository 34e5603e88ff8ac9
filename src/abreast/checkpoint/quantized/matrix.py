"""What the readers share: a quantized linear layer, made of several tensors."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.errors import CheckpointError
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.weights.source import (
    CODES_PER_BLOCK,
    GROUP_GRAIN,
    LARGEST_GROUP,
    STORAGE,
    Block,
    Grouping,
    dequantize,
    rows_per_block,
    to_float32,
)
from abreast.weights.view import Weight

FLOATS = tuple(STORAGE)


class Misfit(Exception):
    """A layer's tensors are not what the config implies. The audit collects these."""

    def __init__(self, tensor: Tensor | None, problem: str) -> None:
        self.tensor, self.problem = tensor, problem


def unpack(words: Array, bits: int) -> Array:
    """Along the last axis, lowest bits first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    spread: Array = data.astype("<u2")
    spread |= spread << 4
    spread &= 0x0F0F
    return spread.view(np.uint8)


class Matrix(ABC):
    """Making one checks its tensors. It reads nothing but the index of the groups."""

    dtype: str
    separator = "."
    """Between the name of the module and that of one of its tensors."""

    def __init__(self, module: str, tensors: Mapping[str, Tensor], inputs: int, group: int) -> None:
        self.tensors: list[Tensor] = []
        self._module, self._all = module, tensors
        self._inputs = inputs
        self._group = inputs if group <= 0 else min(group, inputs)
        self._groups = ceil_div(inputs, self._group)
        self._index: Tensor | None = None
        self._digest: str | None = None
        self._wide = False

    def _has(self, suffix: str) -> bool:
        return f"{self._module}{self.separator}{suffix}" in self._all

    def _take(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = f"{self._module}{self.separator}{suffix}"
        if (tensor := self._all.get(name)) is None:
            raise Misfit(None, name)
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            wanted = f"{' or '.join(dtypes)} {list(shapes[0])}"
            raise Misfit(tensor, f"{name} as {tensor.dtype} {list(tensor.shape)} where config.json implies {wanted}")
        self.tensors.append(tensor)
        return tensor

    def _take_scales(self, suffix: str, *shapes: tuple[int, ...]) -> None:
        self._scales = self._take(suffix, FLOATS, *shapes)
        self._wide = self._scales.dtype == "f32"

    def _take_index(self, suffix: str) -> None:
        """The group of each input, where they were quantized out of order."""
        tensor = self._take(suffix, ("i32", "i64"), (self._inputs,))
        index, plain = read_part(tensor)[:, 0], np.arange(self._inputs) // self._group
        if np.array_equal(index, plain) or (index == -1).all():
            return
        if not np.array_equal(np.sort(index), plain):
            raise Misfit(tensor, f"{tensor.name}, which does not make groups of {self._group} inputs")
        self._index, self._digest = tensor, hashlib.sha256(index.tobytes()).hexdigest()

    @property
    def settings(self) -> str:
        """All that the config adds to the tensors' meaning."""
        return f"{type(self).__name__} {self.dtype} {self._group}"

    @functools.cached_property
    def grouping(self) -> Grouping:
        """A group that is longer than kernels take becomes several with the same scale."""
        if self._groups == 1:
            size = round_up(ceil_div(self._inputs, ceil_div(self._inputs, LARGEST_GROUP)), GROUP_GRAIN)
        else:
            size = max(n for n in range(GROUP_GRAIN, LARGEST_GROUP + 1, GROUP_GRAIN) if self._group % n == 0)
        return Grouping(size, self._wide, 1.0, self._digest)

    def order(self) -> Array | None:
        return None if self._index is None else np.argsort(read_part(self._index)[:, 0], kind="stable")

    @abstractmethod
    def blocks(self, weight: Weight) -> Iterator[Block]:
        """Its codes, in whole rows of the view."""

    def floats(self, weight: Weight) -> Iterator[Block]:
        """Dequantized, so the view may cut groups, or have the layer's inputs as its rows."""
        whole = weight.stored.T if weight.swapped else weight.stored
        outputs = replace(whole, rows=weight.inputs) if weight.swapped else replace(weight, inputs=whole.inputs)
        inputs, own = weight.stored_rows() if weight.swapped else (weight.inputs, slice(None))
        order, step = self.order(), rows_per_block(self._inputs)
        for start in range(0, len(outputs.rows), step):
            for block in self.blocks(outputs.part(start, start + step)):
                values = dequantize(block, self.grouping, self.dtype)
                values = (values if order is None else values[:, np.argsort(order)])[:, inputs.start : inputs.stop]
                first = start + block.row
                yield Block(0, first, values.T[own]) if weight.swapped else Block(first, 0, values)


class LinearMatrix(Matrix):
    """One linear layer, whose scales are stored as floats."""

    def blocks(self, weight: Weight) -> Iterator[Block]:
        order, inputs, size = self.order(), weight.inputs, self.grouping.size
        assert inputs.start % size == 0 and (order is None or len(inputs) == self._inputs), "a view cuts a group"
        groups = np.arange(inputs.start, inputs.stop, size) // self._group
        step = 32 * max(1, CODES_PER_BLOCK // 32 // self._inputs * len(weight.pattern) // weight.period)
        for start in range(0, len(weight.rows), step):
            stored, own = weight.part(start, start + step).stored_rows()
            codes, scales, zeros = self._read(stored)
            scales = to_float32(scales)
            if not np.isfinite(scales).all():
                raise damaged(self._scales)
            codes = codes[own, inputs.start : inputs.stop] if order is None else codes[own].take(order, 1)
            yield Block(start, 0, codes, scales[own][:, groups], np.broadcast_to(zeros, scales.shape)[own][:, groups])

    @abstractmethod
    def _read(self, rows: range) -> tuple[Array, Array, Array]:
        """Codes by outputs and inputs; scales as stored, and zeros, by outputs and groups."""


def damaged(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"{tensor.name} in {tensor.path} holds NaN or infinity, so the model could only write nonsense. "
        "Download the file again; if you saved it yourself, save it again in bfloat16."
    )


def words_of(rows: range, per_word: int) -> tuple[range, slice]:
    """The words that hold these outputs, and where the outputs lie once those are unpacked."""
    first = rows.start % per_word
    return range(rows.start // per_word, ceil_div(rows.stop, per_word)), slice(first, first + len(rows))
