"""Weights as the kernels read them.

A matrix lies in panels of LANES output columns. The first panels of all units come first, and then the second ones: a
thread reads two long streams, which memory serves fastest. A panel holds its columns side by side:

- floats, for each input in turn. In bf16, a 32-bit lane holds two inputs, so a shift and a mask widen both;
- quantized, for each group in turn: its words of scale and zero, then its codes. A 16-bit lane holds two inputs of 8
  bits, signed in i8, and a 32-bit lane eight inputs of 4;
- fixed-point, first each group's scale, and then all codes. A 32-bit lane holds as many inputs as fit. Of eight that
  meet bytes, the first four take the low halves of its bytes. Of eight that meet 16 bits, the even ones take its low
  half.

A vector is small, and is widened to f32.
"""

from typing import NamedTuple

import numpy as np

from abreast.backends.cpu.abi import FIXED, LANES, UNIT
from abreast.core.sizes import MIB, ceil_div, round_up
from abreast.core.step import Array
from abreast.weights.source import (
    QUANTIZED,
    STORAGE,
    Block,
    WeightSource,
    code_bytes,
    exponents,
    from_float32,
    group_words,
    to_float32,
)
from abreast.weights.view import Weight

PIECE_BYTES = 8 * MIB


class Piece(NamedTuple):
    """Some units of a weight: what is packed, checked and streamed at a time. It is laid out like a whole one."""

    weight: Weight
    units: range
    panel: int
    """Bytes."""

    @property
    def half(self) -> int:
        return len(self.units) * self.panel

    @property
    def offsets(self) -> tuple[int, int]:
        """Of its two halves, in the whole weight."""
        return self.units.start * self.panel, (units_of(self.weight) + self.units.start) * self.panel


def units_of(weight: Weight) -> int:
    return ceil_div(len(weight.rows), UNIT)


def word_bytes(weight: Weight, source: WeightSource) -> int:
    """Before each group's codes, or in a fixed-point form before all."""
    if (dtype := source.dtype(weight)) in FIXED:
        return LANES * round_up(FIXED[dtype].scale_bytes * source.grouping(weight).count(weight.columns), 4)
    return 4 * LANES * (1 + source.grouping(weight).wide)


def panel_bytes(weight: Weight, source: WeightSource) -> int:
    dtype = source.dtype(weight)
    if not weight.is_matrix:
        return 4 * LANES
    if dtype in STORAGE:
        return LANES * round_up(weight.columns, 2) * STORAGE[dtype].itemsize
    grouping = source.grouping(weight)
    if dtype in FIXED:
        return word_bytes(weight, source) + LANES * round_up(weight.columns, grouping.size) * FIXED[dtype].bits // 8
    return grouping.count(weight.columns) * (word_bytes(weight, source) + LANES * grouping.size * QUANTIZED[dtype] // 8)


def packed_bytes(weight: Weight, source: WeightSource) -> int:
    return 2 * units_of(weight) * panel_bytes(weight, source)


def pieces(weight: Weight, source: WeightSource) -> list[Piece]:
    panel, units = panel_bytes(weight, source), range(units_of(weight))
    step = len(units) if not weight.is_matrix else max(1, PIECE_BYTES // (2 * panel))
    return [Piece(weight, units[start : start + step], panel) for start in range(0, len(units), step)]


def pack(piece: Piece, source: WeightSource, memory: Array) -> Array:
    """At the start of ``memory``. Returns its two halves."""
    weight = piece.weight.part(piece.units.start * UNIT, piece.units.stop * UNIT)
    dtype, halves = source.dtype(weight), memory[: 2 * piece.half].reshape(2, -1)
    if not weight.is_matrix:
        halves[:] = 0
    for block in source.blocks(weight):
        if not weight.is_matrix:
            halves.reshape(-1).view(np.float32)[block.row :][: len(block.values)] = to_float32(block.values[:, 0])
            continue
        units = halves.reshape(2, -1, piece.panel)[:, block.row // UNIT :][:, : ceil_div(len(block.values), UNIT)]
        if dtype in QUANTIZED:
            _pack_groups(units, block, weight, source)
        elif dtype in FIXED:
            _pack_fixed(units, block, word_bytes(weight, source), dtype)
        else:
            _pack_floats(units, block, paired=dtype == "bf16")
    return halves


def _panels(values: Array) -> Array:
    """From outputs by anything to halves, units, that anything, and lanes."""
    if spare := -len(values) % UNIT:
        values = np.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1))
    return np.moveaxis(values.reshape(-1, 2, LANES, *values.shape[1:]), (1, 2), (0, -1))


def _pack_floats(units: Array, block: Block, paired: bool) -> None:
    values, column = block.values, block.column
    if values.shape[1] % 2:
        values = np.pad(values, ((0, 0), (0, 1)))
    if paired:
        values, column = np.ascontiguousarray(values).view(np.uint32), column // 2
    units.view(values.dtype).reshape(*units.shape[:2], -1, LANES)[:, :, column : column + values.shape[1]] = _panels(
        values
    )


def _pack_groups(units: Array, block: Block, weight: Weight, source: WeightSource) -> None:
    dtype, grouping, start = source.dtype(weight), source.grouping(weight), word_bytes(weight, source)
    groups = units.reshape(*units.shape[:2], grouping.count(weight.columns), -1)
    codes = code_bytes(block, grouping, dtype)
    codes = (codes ^ 0x80 if dtype == "i8" else codes).view(np.uint32 if dtype == "i4" else np.uint16)
    parts = (
        (groups[..., :start], group_words(block, grouping, dtype)),
        (groups[..., start:], codes.reshape(len(codes), groups.shape[2], -1)),
    )
    for place, values in parts:
        place.view(values.dtype).reshape(*groups.shape[:3], -1, LANES)[:] = _panels(values)


def _pack_fixed(units: Array, block: Block, start: int, dtype: str) -> None:
    assert block.scales is not None
    form, values = FIXED[dtype], np.ascontiguousarray(block.values)
    scales = exponents(block.scales) if form.exponent_unit else from_float32(block.scales, "bf16")
    scales = np.pad(scales, ((0, 0), (0, -scales.shape[1] % (4 // form.scale_bytes))))
    if form.levels and form.input_bytes == 2:
        values = values.reshape(-1, 2, 4).swapaxes(1, 2).reshape(values.shape)
    codes: Array = values.view(np.uint32)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if form.levels else codes
    for place, values in ((units[..., :start], scales), (units[..., start:], codes)):
        place.view(values.dtype).reshape(*units.shape[:2], -1, LANES)[:] = _panels(values)
