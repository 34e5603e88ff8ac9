"""Estimates the size of each channel of the keys and values, which the KV cache holds in float16 or int8.

A channel's estimate follows from its own head's weights and from norms, so every rank that has it finds the same.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Op, Value
from abreast.program.ops import Columns, Linear, LowRank, Norm, Rope, Store, StoreLatent
from abreast.program.program import Program
from abreast.weights.source import STORAGE, WeightSource, read_vector, whole_rows
from abreast.weights.view import Weight

_LEAST, _MOST = -10, 7
"""The exponents of the estimates that are left alone. float16 loses bits under 2 ** -14 and ends at 2 ** 16, and a sum
may be some hundred times the largest term, which is what is estimated."""
_TARGET = 4
"""The others are brought to 2 ** -_TARGET or 2 ** _TARGET, whichever is nearer."""
_MOST_SHIFT = 32
_NOISE = 2
"""In bits. In int8 a head's channels share a scale, and those that are further from its median are brought to that."""


def measure_kv_cache(program: Program, source: WeightSource) -> Iterator[tuple[Value, Array]]:
    """Each value that is stored, with the powers of two by which its channels should be divided."""
    makers = {op.output: op for op in program.body if op.output}
    stores = [op for op in program.body if isinstance(op, Store | StoreLatent)]
    for cache, value in ((op.cache, value) for op in stores for value in op.inputs):
        exponents = np.frexp(_sizes(value, makers, source))[1]
        if cache.dtype == "int8":
            heads = exponents.reshape(-1, cache.head_dim)
            shifts = (heads - np.rint(np.median(heads, 1, keepdims=True))).ravel()
            shifts[np.abs(shifts) <= _NOISE] = 0
        else:
            shifts = np.select([exponents < _LEAST, exponents > _MOST], [exponents + _TARGET, exponents - _TARGET])
        yield value, shifts.clip(-_MOST_SHIFT, _MOST_SHIFT).astype(np.int8)


def _sizes(value: Value, makers: Mapping[Value, Op], source: WeightSource) -> Array:
    """1 where nothing is known."""
    match op := makers[value]:
        case Norm():
            gain = _magnitudes(op.gain, source) if op.gain else np.ones(1, np.float32)
            return np.resize(np.maximum(gain, _magnitudes(op.bias, source)), value.width)
        case LowRank():
            return _sizes(op.y, makers, source)
        case Columns():
            return _sizes(op.x, makers, source)[op.start :][: value.width]
        case Rope():
            heads, (real, imaginary) = _sizes(op.x, makers, source).reshape(-1, op.head_dim), op.rotation.halves
            heads[:, real] = heads[:, imaginary] = np.maximum(heads[:, real], heads[:, imaginary])
            return heads.reshape(-1)
        case Linear() if source.dtype(op.weight) in STORAGE:
            inputs = _sizes(op.x, makers, source) if isinstance(makers[op.x], Norm) else 1
            terms = [(np.abs(rows) * inputs).max(1) for _, rows in whole_rows(source, op.weight)]
            return np.asarray(np.maximum(np.concatenate(terms), _magnitudes(op.bias, source)))
    return np.ones(value.width, np.float32)


def _magnitudes(vector: Weight | None, source: WeightSource) -> Array:
    return np.abs(read_vector(source, vector)) if vector else np.zeros(1, np.float32)
