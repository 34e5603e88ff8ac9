"""The layouts of compressed-tensors, and plain FP8: outputs by inputs, signed, and packed along the inputs or not."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from abreast.checkpoint.quantized.matrix import LinearMatrix, Misfit, damaged, unpack, words_of
from abreast.checkpoint.tensors import Tensor, read_part
from abreast.core.sizes import ceil_div
from abreast.core.step import Array


@dataclass(frozen=True)
class Arguments:
    dtype: str
    group: int
    """0 for all inputs."""
    block_rows: int
    """The outputs that share a scale. 0 for all."""
    symmetric: bool = True
    shuffled: bool = False


class CompressedMatrix(LinearMatrix):
    def __init__(self, module: str, tensors: Mapping[str, Tensor], outputs: int, inputs: int, how: Arguments) -> None:
        super().__init__(module, tensors, inputs, how.group)
        self.dtype, self._bits = how.dtype, int(how.dtype[1])
        self._block_rows = how.block_rows or outputs
        self._packed = self._has("weight_packed") and how.dtype != "f8"
        if self._packed:
            self._codes = self._take("weight_packed", ("i32",), (outputs, ceil_div(inputs * self._bits, 32)))
            shape = self._take("weight_shape", ("i64", "i32"), (2,))
            if read_part(shape)[:, 0].tolist() != [outputs, inputs]:
                raise Misfit(shape, f"{shape.name}, which is not the {[outputs, inputs]} that config.json implies")
        else:
            self._codes = self._take("weight", ("f8_e4m3" if how.dtype == "f8" else "i8",), (outputs, inputs))
        grid = ceil_div(outputs, self._block_rows), self._groups
        shapes = [grid, *[(grid[0],)] * (self._groups == 1), *[()] * (grid == (1, 1))]
        # Despite its name, the inverse is multiplied too.
        self._take_scales("weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale", *shapes)
        self._zeros = None
        if not how.symmetric:
            packed = ceil_div(outputs * self._bits, 32), self._groups
            stored = tensors.get(f"{module}.weight_zero_point")
            dtype = "i32" if stored and stored.dtype == "i32" else "i8"
            self._zeros = self._take("weight_zero_point", (dtype,), *([packed] if dtype == "i32" else shapes))
        if self._has("weight_g_idx") or how.shuffled:
            self._take_index("weight_g_idx")

    def _read(self, rows: range) -> tuple[Array, Array, Array]:
        middle = 0 if self.dtype == "f8" else 1 << (self._bits - 1)
        codes = read_part(self._codes, rows)
        codes = unpack(codes, self._bits) if self._packed else codes.view(np.uint8) + np.uint8(middle)
        if self.dtype == "f8" and (codes & 0x7F).max() == 0x7F:
            raise damaged(self._codes)
        if self.dtype == "i4" and not self._packed and codes.max() > 15:
            raise damaged(self._codes)
        if self._zeros is None:
            zeros = np.array(middle, np.uint8)
        elif self._zeros.dtype == "i32":
            words, own = words_of(rows, 32 // self._bits)
            zeros = unpack(read_part(self._zeros, words).T, self._bits)[:, own].T
        else:
            zeros = self._by_output(self._zeros, rows).view(np.uint8) + np.uint8(middle)
        return codes, self._by_output(self._scales, rows), zeros

    def _by_output(self, tensor: Tensor, rows: range) -> Array:
        blocks = np.array(rows) // self._block_rows
        values: Array = read_part(tensor, range(blocks[0], blocks[-1] + 1))[blocks - blocks[0]]
        return values
