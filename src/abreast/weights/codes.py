"""Quantized weights as bytes: what a group holds besides its codes, and the codes in their planes."""

import numpy as np

from abreast.core.step import Array
from abreast.weights.formats import Format
from abreast.weights.source import Block, Grouping, from_float32


def header_bytes(kind: Format, grouping: Grouping) -> int:
    """Of ``header_fields``, for one output and group."""
    if kind.scales == "word":
        return 8 if grouping.wide else 4
    floats = 1 if kind.scales == "exponent" else 4 if kind.minima else 2
    steps = grouping.size // kind.step if kind.step else 0
    return floats + steps * (2 if kind.minima and not kind.shares_a_byte else 1)


def group_bytes(kind: Format, grouping: Grouping) -> int:
    return header_bytes(kind, grouping) + grouping.size * kind.bits // 8


def header_fields(block: Block, kind: Format, grouping: Grouping) -> list[Array]:
    """Arrays by outputs, groups and items: the scale, the minimum, the multipliers and the zeros, of those it has.

    A word is the scale with the zero in its low bits. If it is wide, the zero takes a second word.
    """
    assert block.scales is not None
    scales = np.ascontiguousarray(block.scales)[..., None]
    if kind.scales == "word":
        assert block.zeros is not None
        bits, zeros = scales.view(np.int32), block.zeros.astype(np.int32)[..., None]
        return [np.concatenate((bits, zeros), -1) if grouping.wide else bits | zeros]
    if kind.scales == "exponent":
        return [(scales.view(np.uint32) >> 23).astype(np.uint8)]
    fields = [from_float32(scales, kind.scales)]
    if block.minima is not None:
        fields.append(from_float32(block.minima, "f16")[..., None])
    steps: list[Array] = [it.view(np.uint8) for it in (block.multipliers, block.zeros) if kind.step and it is not None]
    steps = [steps[0] | steps[1] << 4] if kind.shares_a_byte else steps
    return fields + [it.reshape(*scales.shape[:2], -1) for it in steps]


def whole_groups(block: Block, grouping: Grouping) -> Array:
    """The codes, padded with 0."""
    spare = -block.values.shape[1] % grouping.size
    return np.ascontiguousarray(np.pad(block.values, ((0, 0), (0, spare))) if spare else block.values)


def code_bytes(block: Block, kind: Format, grouping: Grouping) -> Array:
    """Each row's planes, one after the other. Within a plane the inputs come in order, from a byte's low bits up."""
    codes, planes = whole_groups(block, grouping), []
    if kind.bits == 8:
        return codes
    for shift, width in zip((0, kind.planes[0]), kind.planes, strict=False):
        runs = (codes >> shift & (1 << width) - 1 if len(kind.planes) > 1 else codes).view(f"<u{8 // width}")
        for doubling in range((8 // width).bit_length() - 1):
            runs = runs | runs >> ((8 - width) << doubling)
        planes.append(runs.astype(np.uint8))
    return np.concatenate(planes, 1)
