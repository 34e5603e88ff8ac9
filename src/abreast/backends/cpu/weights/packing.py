"""Weights as the kernels read them.

A matrix lies in panels of LANES output columns. The first panels of all units come first, and then the second ones: a
thread reads two long streams, which memory serves fastest. A panel holds its columns side by side:

- floats, for each input in turn. In bf16, a 32-bit lane holds two inputs, so a shift and a mask widen both;
- float8, for each group in turn: its words of scale, then its codes. A 16-bit lane holds two inputs;
- integers, first the header of each group, and then all codes, a chunk of inputs at a time and within it by planes.
  Four inputs take the same bits of a 32-bit lane's four bytes, and the next four the bits above those.

A vector is small, and is widened to f32.
"""

from typing import NamedTuple

import numpy as np

from abreast.backends.cpu.abi import LANES, UNIT
from abreast.backends.cpu.forms import FORMS, Form
from abreast.core.sizes import MIB, ceil_div, round_up
from abreast.core.step import Array
from abreast.weights import codes as coded
from abreast.weights.source import QUANTIZED, STORAGE, Block, Grouping, WeightSource, to_float32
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


def header_bytes(weight: Weight, source: WeightSource) -> int:
    """Of one group of a panel."""
    dtype = source.dtype(weight)
    return LANES * coded.header_bytes(
        FORMS[dtype].kind if dtype in FORMS else QUANTIZED[dtype], source.grouping(weight)
    )


def word_bytes(weight: Weight, source: WeightSource) -> int:
    """Before the codes of a panel of integers."""
    return round_up(source.grouping(weight).count(weight.columns) * header_bytes(weight, source), 4 * LANES)


def panel_bytes(weight: Weight, source: WeightSource) -> int:
    dtype = source.dtype(weight)
    if not weight.is_matrix:
        return 4 * LANES
    if dtype in STORAGE:
        return LANES * round_up(weight.columns, 2) * STORAGE[dtype].itemsize
    grouping = source.grouping(weight)
    if dtype in FORMS:
        return (
            word_bytes(weight, source) + LANES * round_up(weight.columns, grouping.size) * FORMS[dtype].kind.bits // 8
        )
    return grouping.count(weight.columns) * (header_bytes(weight, source) + LANES * grouping.size)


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
        if dtype in FORMS:
            _pack_integers(units, block, FORMS[dtype], source.grouping(weight), word_bytes(weight, source))
        elif dtype in QUANTIZED:
            _pack_float8(units, block, source.grouping(weight))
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


def _pack_fields(groups: Array, fields: list[Array]) -> None:
    """``groups`` is by halves, units, groups and bytes, and each field by outputs, groups and items."""
    for field in fields:
        size = LANES * field.shape[2] * field.itemsize
        groups[..., :size].view(field.dtype).reshape(*groups.shape[:3], -1, LANES)[:] = _panels(field)
        groups = groups[..., size:]


def _pack_float8(units: Array, block: Block, grouping: Grouping) -> None:
    (words,) = coded.header_fields(block, QUANTIZED["f8"], grouping)
    pairs = coded.whole_groups(block, grouping).view(np.uint16).reshape(*words.shape[:2], -1)
    _pack_fields(units.reshape(*units.shape[:2], words.shape[1], -1), [words, pairs])


def _pack_integers(units: Array, block: Block, form: Form, grouping: Grouping, start: int) -> None:
    fields, kind = coded.header_fields(block, form.kind, grouping), form.kind
    groups, size = fields[0].shape[1], LANES * coded.header_bytes(kind, grouping)
    _pack_fields(units[..., : groups * size].reshape(*units.shape[:2], groups, size), fields)
    units[..., groups * size : start] = 0
    lanes: Array = coded.whole_groups(block, grouping).view(np.uint32)
    if kind.bits < 8:
        planes = []
        for shift, width in zip((0, kind.planes[0]), kind.planes, strict=False):
            fours = lanes >> shift & 0x01010101 * ((1 << width) - 1) if len(kind.planes) > 1 else lanes
            for doubling in range((8 // width).bit_length() - 1):
                fours = fours[:, ::2] | fours[:, 1::2] << (width << doubling)
            planes.append(fours.reshape(len(lanes), -1, form.chunk * width // 32))
        lanes = (np.concatenate(planes, 2) if len(planes) > 1 else planes[0]).reshape(len(lanes), -1)
    units[..., start:].view(np.uint32).reshape(*units.shape[:2], -1, LANES)[:] = _panels(lanes)
