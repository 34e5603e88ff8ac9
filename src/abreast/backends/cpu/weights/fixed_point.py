"""Rounds floating weights to the fixed-point forms, whose products a CPU runs two or four times as fast as float32's.

Each group of inputs has a scale, in the weights and in the activations alike, and its sum is an exact integer.

- q16 stands for 16-bit floats. Its scale is a power of two, so most bfloat16 values stay exact. Its activations have 16
  bits too. Both are scaled by their length, which keeps a sum within 32 bits.
- q8 and q4 stand for int8 and int4 at load, and meet 8-bit activations. An outlier would leave the rest of its group
  too few of those bits, so both sides are first rotated by a Hadamard matrix, which spreads it and keeps the product.
- n4 is q4 with levels a quarter as large, for a CPU that has only products of two bytes to a 16-bit lane.

Each group is rounded by itself, so any shard gets the same codes.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
import xxhash

from abreast.backends.cpu.abi import FLIPS, HADAMARD, LANES, LONGEST_FIXED_GROUP, WEIGHT_LENGTH
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.forms import BYTES_STEP, FORMS, ROUNDED
from abreast.checkpoint.quantized.at_load import quantize
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.program.kv_dtype import method_suffix
from abreast.program.op import Axis, Split
from abreast.program.program import Program
from abreast.weights.source import QUANTIZED, STORAGE, Block, Grouping, WeightSource, sum_down, whole_rows
from abreast.weights.view import Weight

_LEAST_SCALE = np.float32(2.0**-70)
"""Under it, the squares of a group's weights underflow."""
_SIGNS = np.array([[-1 if FLIPS >> index & 1 else 1] for index in range(HADAMARD)], np.float32)
_FITS = 3


def forms(target: Target, dtype: str = "auto") -> dict[str, str]:
    """For each type of weight, the form that is faster on this CPU, if there is one. ``dtype`` is the option.

    A checkpoint's own codes are under "stored" and their type.
    """
    if dtype == "float32":
        return {}
    pairs = {"bf16": "q16", "f16": "q16"} if target.has("avx2") else {}
    if not (target.multiplies_bytes or target.has("avx2")):
        return pairs
    at_load = {"i8": "q8", "i4": "q4"} if target.multiplies_bytes else {"i4": "n4"}
    # AWQ, GPTQ and compressed-tensors keep 16 bits. Bytes would cost SmolLM2 a KL of 0.002.
    with_bytes = {name: FORMS[f"{name}+bytes"] for name, kind in QUANTIZED.items() if kind.group}
    stored = (name for name, form in with_bytes.items() if form.narrow or target.multiplies_bytes)
    return pairs | at_load | {f"stored {name}": f"{name}+bytes" for name in stored}


def method_of(program: Program, source: WeightSource) -> str:
    """As ``Info.method``. Work folders of evaluations store these words."""
    used = FORMS.keys() & map(source.dtype, program.weights())
    if "n4" in used:  # its weights round otherwise than q4's
        return f"cpu, 8-bit activations, narrow levels{method_suffix(program)}"
    in_bytes = any(FORMS[name].input_bytes == 1 for name in used)
    return ("cpu, 8-bit activations" if in_bytes else "cpu") + method_suffix(program)


class FixedPoint(WeightSource):
    def __init__(
        self, source: WeightSource, forms: dict[str, str], shifts: Mapping[Weight, Array] | None = None
    ) -> None:
        """``forms`` is by the name of the tensor. A stored matrix's columns are divided by 2 ** ``shifts`` first."""
        self._shifts = shifts or {}
        self._source, self._floats, self.forms, self.origin = source, source.unrounded(), forms, source.origin

    @classmethod
    def of(cls, source: WeightSource, program: Program, by_dtype: dict[str, str]) -> "FixedPoint":
        """For linear layers, and an embedding that is tied to one. A checkpoint's own codes are kept.

        So are the floats of a single row, such as a gate, from which the sizes of its columns cannot be told.
        """
        floats, forms, program = source.unrounded(), dict[str, str](), program.whole or program
        for weight in (weight for op in program.ops if op.axis is Axis.OUTPUTS for weight in op.matrices):
            dtype = source.dtype(weight)
            if floats.dtype(weight) in STORAGE:
                forms |= {weight.name: by_dtype[dtype]} if dtype in by_dtype and not weight.precise else {}
            elif (form := by_dtype.get(f"stored {dtype}")) and source.grouping(weight).size % BYTES_STEP == 0:
                forms[weight.name] = form
        ends = {source.identity(it): it.name for op in program.head for it in op.matrices if it.name in forms}
        tables = (weight for op in program.body if op.split is Split.IDS for weight in op.matrices)
        return cls(source, forms | {it.name: forms[name] for it in tables if (name := ends.get(source.identity(it)))})

    def dtype(self, weight: Weight) -> str:
        """A view in float32 stays so, whatever other views of its tensor become, unless the tensor is stored so."""
        dtype = self._source.dtype(weight)
        form = self.forms.get(weight.name, dtype)
        if dtype == "f32" and (form != "q16" or weight.precise or self._source.dtype(weight.stored) != "f32"):
            return dtype
        return form

    def reads_codes(self, weight: Weight) -> bool:
        return self.dtype(weight) not in ROUNDED and self._source.reads_codes(weight)

    def identity(self, weight: Weight) -> Hashable:
        return self._source.identity(weight)

    def grouping(self, weight: Weight) -> Grouping:
        dtype, columns = self.dtype(weight), weight.columns
        if dtype not in ROUNDED:
            return self._source.grouping(weight)
        return Grouping(
            ROUNDED[dtype].kind.group or round_up(ceil_div(columns, ceil_div(columns, LONGEST_FIXED_GROUP)), LANES)
        )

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
        """Their codes fill whole groups. Those of q8 are counted from -128, and those of 4 bits index the levels."""
        dtype, shifts = self.dtype(weight), self._shifts.get(weight.stored)
        if dtype not in ROUNDED and shifts is None:
            yield from self._source.blocks(weight)
            return
        size = self.grouping(weight).size if dtype in ROUNDED else 1
        for row, values in whole_rows(self._floats, weight, size):
            if shifts is not None:
                values[:, : weight.columns] *= np.ldexp(
                    np.float32(1), -shifts[weight.inputs.start : weight.inputs.stop]
                )
            if dtype not in ROUNDED:  # int8 or int4 at load, on a CPU that has no byte products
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


def through_q8(values: Array) -> Array:
    """What a matrix's codes and scales in q8 stand for."""
    rows, columns = values.shape
    codes, scales = _to_bytes(np.pad(values, ((0, 0), (0, -columns % HADAMARD))).reshape(-1, HADAMARD))
    back = HADAMARD * _rotated(np.eye(HADAMARD, dtype=np.float32))
    restored: Array = ((codes - np.float32(128)) * scales[:, None]) @ back
    return restored.reshape(rows, -1)[:, :columns]


@functools.cache
def _nearest(table: tuple[int, ...], stretch: int) -> tuple[Array, Array]:
    """For each byte, counted from -128: the place of the nearest level, and that level."""
    levels = np.array(table, np.float32) * stretch
    places = np.abs(np.arange(-128, 128)[:, None] - levels).argmin(1).astype(np.uint8)
    return places, levels[places]


def _to_levels(table: tuple[int, ...], groups: Array) -> tuple[Array, Array]:
    """A group's extreme starts at the lowest level. The scale and the codes are then fitted to each other in turn."""
    x, stretch = _rotated(groups), round(-128 / table[0])
    nearest, nearest_level = _nearest(table, stretch)
    low, high = x.min(0), x.max(0)
    scales = np.maximum(np.maximum(high, -low) / 127, _LEAST_SCALE) * np.where(high > -low, np.float32(-1), 1)
    for _ in range(_FITS):
        rounded = _bytes(x, np.where(scales == 0, 1, scales))
        levels = nearest_level.take(rounded)
        scales = sum_down(levels * x) / np.maximum(sum_down(levels * levels), 1)
    return nearest.take(rounded).T, _in_bfloat16(scales * stretch)


def _bytes(x: Array, scales: Array) -> Array:
    codes: Array = x * (1 / scales)
    codes += 128.5
    return np.clip(codes, 0, 255, out=codes).astype(np.uint8)


def _in_bfloat16(scales: Array) -> Array:
    rounded: Array = (scales.view(np.uint32) + 0x8000) & 0xFFFF0000
    return rounded.view(np.float32)


_ROUNDINGS: dict[str, Callable[[Array], tuple[Array, Array]]] = {"q16": _by_length, "q8": _to_bytes}
_ROUNDINGS |= {name: functools.partial(_to_levels, ROUNDED[name].kind.table) for name in ("q4", "n4")}
