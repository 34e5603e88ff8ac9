"""MXFP4 as gpt-oss has it: a stack of experts, by outputs and groups of 32 inputs, with neighbours in one byte."""

from collections.abc import Iterator, Mapping

import numpy as np

from abreast.checkpoint.quantized.matrix import Matrix, damaged, unpack
from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.sizes import ceil_div
from abreast.weights.source import Block, rows_per_block
from abreast.weights.view import Weight

_GROUP, _NAN = 32, 255


class Mxfp4Matrix(Matrix):
    """A scale's byte is the exponent of a float32. So the least, 2 ** -127, is read as 0."""

    dtype, separator = "f4", "_"

    def __init__(self, module: str, tensors: Mapping[str, Tensor], outputs: int, inputs: int, experts: int) -> None:
        super().__init__(module, tensors, inputs, _GROUP)
        groups = -1 if inputs % _GROUP else inputs // _GROUP
        self._codes = self._take("blocks", ("u8",), (experts, outputs, groups, _GROUP // 2))
        self._scales = self._take("scales", ("u8",), (experts, outputs, groups))

    def blocks(self, weight: Weight) -> Iterator[Block]:
        assert weight.expert is not None and weight.inputs.start % _GROUP == 0, "a view cuts a group"
        first, step = weight.inputs.start // _GROUP, 4 * rows_per_block(self._inputs)
        groups = slice(first, first + ceil_div(weight.columns, _GROUP))
        for start in range(0, len(weight.rows), step):
            stored, own = weight.part(start, start + step).stored_rows()
            pairs, powers = (read_part(it.item(weight.expert), stored)[own] for it in (self._codes, self._scales))
            if powers.max() == _NAN:
                raise damaged(self._scales)
            scales = np.left_shift(powers[:, groups], 23, dtype=np.uint32).view(np.float32)
            codes = unpack(pairs, 4)[:, weight.inputs.start : weight.inputs.stop]
            yield Block(start, 0, codes, scales)
