"""GPTQ's layout: inputs by outputs, with codes packed along the inputs and zeros along the outputs."""

from collections.abc import Mapping

import numpy as np

from abreast.checkpoint.quantized.matrix import LinearMatrix, unpack, words_of
from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.sizes import ceil_div
from abreast.core.step import Array

_ONES = {4: 0x11111111, 8: 0x01010101}


class GptqMatrix(LinearMatrix):
    def __init__(
        self,
        module: str,
        tensors: Mapping[str, Tensor],
        outputs: int,
        inputs: int,
        *,
        group: int,
        bits: int,
        version: int,
        shuffled: bool,
    ) -> None:
        super().__init__(module, tensors, inputs, group)
        self.dtype, self._bits, self._version = f"i{bits}", bits, version
        self._codes = self._take("qweight", ("i32",), (ceil_div(inputs * bits, 32), outputs))
        self._zeros = self._take("qzeros", ("i32",), (self._groups, ceil_div(outputs * bits, 32)))
        self._take_scales("scales", (self._groups, outputs))
        if self._has("g_idx") or (shuffled and self._groups > 1):
            self._take_index("g_idx")

    @property
    def settings(self) -> str:
        return f"{super().settings} v{self._version}"

    def _read(self, rows: range) -> tuple[Array, Array, Array]:
        words, own = words_of(rows, 32 // self._bits)
        zeros = read_part(self._zeros, columns=words).view(np.uint32)
        if self._version == 1:  # it takes one off every zero of a word at once, so a zero of 0 borrows from the next
            zeros = zeros + np.uint32(_ONES[self._bits])
        codes = unpack(read_part(self._codes, columns=rows).T, self._bits)
        return codes, read_part(self._scales, columns=rows).T, unpack(zeros, self._bits)[:, own].T
