"""The pass behind ``kv_cache_dtype``.

A head's key is rounded to int8 with one scale, so the error of a score is in proportion to |q| |k|. The pass makes that
product small, and leaves the scores as they were. It reads only vectors, and whole ones, so all ranks find the same.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from abreast.core.errors import ConfigError
from abreast.core.step import Array
from abreast.program.op import Op, Paged, PagedLatent, Value
from abreast.program.ops import Attend, Hadamard, Linear, Norm, Rope, Store
from abreast.program.program import Program
from abreast.program.rope import Rotation
from abreast.weights.source import WeightSource, read_vector
from abreast.weights.view import Weight

_LARGE_BIAS = 3.0
"""The root mean square of a head's bias from which it is taken out of the keys. The rest of a key has 1 to 2. Adding
it to the scores again takes a product in floats, which a small bias is not worth."""
_MOST_SHIFT = 32


def check_kv_cache_dtype(program: Program, dtype: str) -> None:
    if dtype != "auto" and any(isinstance(cache, PagedLatent) for cache in program.caches):
        raise ConfigError(
            f"kv_cache_dtype={dtype!r} is not supported for latent attention, whose KV cache is compressed already. "
            "Leave it out. For a cache in float32, use backend='torch' with dtype='float32'."
        )


def with_kv_cache_dtype(program: Program, source: WeightSource, dtype: str) -> Program:
    if dtype == "auto":
        return program
    body = tuple(op.changed(Paged, lambda it: replace(it, dtype=dtype)) if op.state else op for op in program.body)
    program = replace(program, body=body)
    return _for_int8(program, source) if dtype == "int8" else program


def method_suffix(program: Program) -> str:
    """For ``Info.method``. Work folders of evaluations store these words."""
    return "" if program.kv_cache_dtype == "auto" else f", {program.kv_cache_dtype} KV cache"


def _for_int8(program: Program, source: WeightSource) -> Program:
    makers, ids = {op.output: op for op in program.body}, program.new_ids()
    readers = Counter(value for op in program.ops for value in op.inputs)
    stores = {op.cache: op for op in program.body if isinstance(op, Store)}
    queries = {op.cache: op.x for op in reversed(program.body) if isinstance(op, Attend)}
    biased: dict[Paged, tuple[Linear, Rotation]] = {}
    shifts: dict[Paged, Array] = {}
    for cache, store in stores.items():
        maker, rotation = _before_rope(store.keys, makers, cache.head_dim)
        if isinstance(maker, Linear) and maker.bias and readers[maker.out] == readers[store.keys] == 1:
            heads = _vector(maker.bias, source).reshape(-1, cache.head_dim)
            if np.square(heads).mean(1).max() > _LARGE_BIAS**2:
                biased[cache] = maker, rotation
        of_queries, of_keys = (_gains(it, makers, cache.head_dim, source) for it in (queries[cache], store.keys))
        # |q| |k| is least when each column is as large in the one as in the other.
        even = np.nan_to_num(np.log2(of_queries / of_keys) / 2)
        shifts[cache] = np.rint(even - np.median(even)).clip(-_MOST_SHIFT, _MOST_SHIFT).astype(np.int8)

    body: list[Op] = []

    def rotated(x: Value, exponents: Array) -> Value:
        body.append(Hadamard(out := replace(x, id=next(ids)), x, exponents.tobytes()))
        return out

    unbiased = {layer.out for layer, _ in biased.values()}
    for op in program.body:
        if isinstance(op, Linear) and op.out in unbiased:
            op = replace(op, bias=None)
        elif isinstance(op, Store):
            op = replace(op, keys=rotated(op.keys, shifts[op.cache]))
        elif isinstance(op, Attend):
            if op.cache in biased:
                layer, rotation = biased[op.cache]
                op = replace(op, key_bias=layer.bias, rotation=rotation, bias_queries=op.x)
            op = replace(op, x=rotated(op.x, -shifts[op.cache]))
        body.append(op)
    return replace(program, body=tuple(body))


def _before_rope(value: Value, makers: Mapping[Value | None, Op], head_dim: int) -> tuple[Op, Rotation]:
    op = makers[value]
    if isinstance(op, Rope) and op.head_dim == head_dim:
        return makers[op.x], op.rotation
    return op, Rotation(())


def _gains(value: Value, makers: Mapping[Value | None, Op], head_dim: int, source: WeightSource) -> Array:
    """The size of each column of a head, as far as a norm of queries or keys tells it."""
    maker, rotation = _before_rope(value, makers, head_dim)
    if not (isinstance(maker, Norm) and maker.gain and len(maker.gain.rows) % head_dim == 0):
        return np.ones(head_dim)
    squares, (real, imaginary) = np.square(_vector(maker.gain, source)).reshape(-1, head_dim).mean(0), rotation.halves
    squares[real] = squares[imaginary] = (squares[real] + squares[imaginary]) / 2
    return np.asarray(np.sqrt(squares) + 1e-6)


def _vector(weight: Weight, source: WeightSource) -> Array:
    return read_vector(source, weight).astype(np.float64)
