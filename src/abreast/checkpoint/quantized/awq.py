"""AutoAWQ's GEMM layout: inputs by outputs, with eight outputs to a word in the order 0, 2, 4, 6, 1, 3, 5, 7."""

from collections.abc import Mapping

import numpy as np

from abreast.checkpoint.quantized.matrix import LinearMatrix, words_of
from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.step import Array

_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)[:, None]


class AwqMatrix(LinearMatrix):
    dtype = "i4"

    def __init__(self, module: str, tensors: Mapping[str, Tensor], outputs: int, inputs: int, group: int) -> None:
        super().__init__(module, tensors, inputs, group)
        self._codes = self._take("qweight", ("i32",), (inputs, outputs // 8 if outputs % 8 == 0 else -1))
        self._zeros = self._take("qzeros", ("i32",), (self._groups, outputs // 8))
        self._take_scales("scales", (self._groups, outputs))

    def _read(self, rows: range) -> tuple[Array, Array, Array]:
        words, own = words_of(rows, 8)
        codes, zeros = (_by_output(read_part(each, columns=words))[own] for each in (self._codes, self._zeros))
        return codes, read_part(self._scales, columns=rows).T, zeros


def _by_output(words: Array) -> Array:
    out = np.empty((words.shape[1], 8, len(words)), np.uint8)
    for outputs, column in zip(out, np.ascontiguousarray(words.T), strict=True):
        outputs[:] = column >> _SHIFTS
    out &= 15
    return out.reshape(-1, len(words))
