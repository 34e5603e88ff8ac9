"""Rounds floating weights to the fixed-point forms, whose products a CPU runs two or four times as fast as float32's.

Each group of inputs has a scale, in the weights and in the activations alike, and its sum is an exact integer.

- q16 stands for 16-bit floats. Its scale is a power of two, so most bfloat16 values stay exact. Its activations have 16
  bits too. Both are scaled by their length, which keeps a sum within 32 bits.
- q8 and q4 stand for int8 and int4 at load, and meet 8-bit activations. An outlier would leave the rest of its group
  too few of those bits, so both sides are first rotated by a Hadamard matrix, which spreads it and keeps the product.

Each group is rounded by itself, so any shard gets the same codes.
"""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import xxhash

from abreast.backends.cpu.abi import FIXED, FLIPS, HADAMARD, LANES, LEVELS, LONGEST_FIXED_GROUP, WEIGHT_LENGTH
from abreast.backends.cpu.compiler.target import Target
from abreast.checkpoint.quantized.at_load import quantize
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.program.op import Axis, Split
from abreast.program.program import Program
from abreast.weights.source import STORAGE, Block, Grouping, WeightSource, sum_down, whole_rows
from abreast.weights.view import Weight

_LEAST_SCALE = np.float32(2.0**-70)
"""Under it, the squares of a group's weights underflow."""
_SIGNS = np.array([[-1 if FLIPS >> index & 1 else 1] for index in range(HADAMARD)], np.float32)
_NEAREST = np.abs(np.arange(-128, 128)[:, None] - LEVELS).argmin(1).astype(np.uint8)
_NEAREST_LEVEL = np.array(LEVELS, np.float32)[_NEAREST]
_FITS = 3


def forms(target: Target, dtype: str = "auto") -> dict[str, str]:
    """For each type of weight, the form that is faster on this CPU, if there is one. ``dtype`` is the option."""
    if dtype == "float32":
        return {}
    pairs = {"bf16": "q16", "f16": "q16"} if target.has("avx2") else {}
    return pairs | ({"i8": "q8", "i4": "q4"} if target.multiplies_bytes else {})


def method_of(program: Program, source: WeightSource) -> str:
    """As ``Info.method``. Work folders of evaluations store these words."""
    in_bytes = any(source.dtype(weight) in ("q8", "q4") for weight in program.weights())
    return "cpu, 8-bit activations" if in_bytes else "cpu"


class FixedPoint(WeightSource):
    def __init__(
        self, source: WeightSource, forms: dict[str, str], shifts: Mapping[Weight, Array] | None = None
    ) -> None:
        """``forms`` is by the name of the tensor. A stored matrix's columns are divided by 2 ** ``shifts`` first."""
        self._shifts = shifts or {}
        self._source, self._floats, self.forms, self.origin = source, source.unrounded(), forms, source.origin

    @classmethod
    def of(cls, source: WeightSource, program: Program, by_dtype: dict[str, str]) -> "FixedPoint":
        """For linear layers, and an embedding that is tied to one. A checkpoint's own codes are kept."""
        floats, forms = source.unrounded(), dict[str, str]()
        for weight in (weight for op in program.ops if op.axis is Axis.OUTPUTS for weight in op.matrices):
            if source.dtype(weight) in by_dtype and floats.dtype(weight) in STORAGE:
                forms[weight.name] = by_dtype[source.dtype(weight)]
        ends = {source.identity(it): it.name for op in program.head for it in op.matrices if it.name in forms}
        tables = (weight for op in program.body if op.split is Split.IDS for weight in op.matrices)
        return cls(source, forms | {it.name: forms[name] for it in tables if (name := ends.get(source.identity(it)))})

    def dtype(self, weight: Weight) -> str:
        return (None if weight.precise else self.forms.get(weight.name)) or self._source.dtype(weight)

    def identity(self, weight: Weight) -> Hashable:
        return self._source.identity(weight)

    def grouping(self, weight: Weight) -> Grouping:
        dtype, columns = self.dtype(weight), weight.columns
        if dtype == "q16":
            return Grouping(round_up(ceil_div(columns, ceil_div(columns, LONGEST_FIXED_GROUP)), LANES))
        return Grouping(HADAMARD) if dtype in FIXED else self._source.grouping(weight)

    def order(self, weight: Weight) -> Array | None:
        return self._source.order(weight)

    def fingerprint(self) -> str:
        shifts = b"".join(each.tobytes() for each in self._shifts.values())
        return f"{self._source.fingerprint()} {xxhash.xxh3_64_hexdigest(shifts)}"

    def read_rows(self, table: Weight, ids: Array) -> Array:
        return self._source.read_rows(table, ids)

    def stamp(self) -> str | None:
        return self._source.stamp()

    def blocks(self, weight: Weight) -> Iterator[Block]:
        """Their codes fill whole groups. Those of q8 are counted from -128, and those of q4 are places in LEVELS."""
        dtype, shifts = self.dtype(weight), self._shifts.get(weight.stored)
        if dtype not in FIXED and shifts is None:
            yield from self._source.blocks(weight)
            return
        size = self.grouping(weight).size if dtype in FIXED else 1
        for row, values in whole_rows(self._floats, weight, size):
            if shifts is not None:
                values[:, : weight.columns] *= np.ldexp(
                    np.float32(1), -shifts[weight.inputs.start : weight.inputs.stop]
                )
            if dtype not in FIXED:  # int8 or int4 at load, on a CPU that has no byte products
                yield Block(row, 0, *quantize(values, dtype))
                continue
            with np.errstate(over="ignore", invalid="ignore"):  # an infinite scale is reported as an overflow
                codes, scales = _ROUNDINGS[dtype](values.reshape(-1, size))
            yield Block(row, 0, codes.reshape(len(values), -1), scales.reshape(len(values), -1))


def _by_length(groups: Array) -> tuple[Array, Array]:
    least = np.maximum(np.sqrt(np.square(groups).sum(1)) / np.float32(WEIGHT_LENGTH), _LEAST_SCALE)
    scales = ((least.view(np.uint32) + 0x7FFFFF) & 0x7F800000).view(np.float32)
    groups *= (1 / scales)[:, None]
    return np.rint(groups, out=groups).astype(np.int16), scales


def _rotated(groups: Array) -> Array:
    """With the groups side by side."""
    x: Array = np.multiply(groups.T, _SIGNS / HADAMARD, order="C")
    for level in range(HADAMARD.bit_length() - 1):
        one, other = x.reshape(1 << level, 2, -1).swapaxes(0, 1)
        difference = one - other
        one += other
        other[:] = difference
    return x


def _to_bytes(groups: Array) -> tuple[Array, Array]:
    x = _rotated(groups)
    scales = _in_bfloat16(np.maximum(np.abs(x).max(0) / 127, _LEAST_SCALE))
    return _bytes(x, scales).T, scales


def _to_levels(groups: Array) -> tuple[Array, Array]:
    """A group's extreme starts at the lowest level. The scale and the codes are then fitted to each other in turn."""
    x = _rotated(groups)
    low, high = x.min(0), x.max(0)
    scales = np.maximum(np.maximum(high, -low) / 127, _LEAST_SCALE) * np.where(high > -low, np.float32(-1), 1)
    for _ in range(_FITS):
        rounded = _bytes(x, np.where(scales == 0, 1, scales))
        levels = _NEAREST_LEVEL.take(rounded)
        scales = sum_down(levels * x) / sum_down(levels * levels)
    return _NEAREST.take(rounded).T, _in_bfloat16(scales)


def _bytes(x: Array, scales: Array) -> Array:
    codes: Array = x * (1 / scales)
    codes += 128.5
    return np.clip(codes, 0, 255, out=codes).astype(np.uint8)


def _in_bfloat16(scales: Array) -> Array:
    rounded: Array = (scales.view(np.uint32) + 0x8000) & 0xFFFF0000
    return rounded.view(np.float32)


_ROUNDINGS = {"q16": _by_length, "q8": _to_bytes, "q4": _to_levels}
