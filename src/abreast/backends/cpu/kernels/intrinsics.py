"""The language of the kernels: pointers, records, atomics, and vectors of LANES floats with the usual operators.

The IR is portable. LLVM splits a vector to fit the CPU, and fuses a multiply and an add only in ``fma``.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.compiler.target import Target

TARGET = Target.host()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, WORDS, SHORTS, BITS = (ir.VectorType(element, LANES) for element in (F32, I32, I16, I1))
_Function = TypeVar("_Function", bound=Callable[..., Any])


def inline(function: _Function) -> _Function:
    """Marks a function that kernels call."""
    compiled: _Function = numba.njit(error_model="numpy", forceinline=True, _nrt=False, no_cpython_wrapper=True)(
        function
    )
    return compiled


def _vector_type(name: str, layout: Any) -> Any:
    kind = type(name, (types.Type,), {})
    register_model(kind)(lambda manager, instance: models.PrimitiveModel(manager, instance, layout))
    return kind(name)


VECTOR, MASK = _vector_type("Vector", FLOATS), _vector_type("Mask", BITS)
_INT, _FLOAT, _POINTER = types.int64, types.float32, types.CPointer(types.float32)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns ``emit(builder, *values)`` into a function for kernels. A number given for a vector fills every lane."""

    def define(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *given: Any) -> Any:
            def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
                values = cgutils.unpack_tuple(b, arguments[0], len(given))
                triples = zip(values, given, parameters, strict=True)
                value = emit(b, *(_convert(context, b, *triple) for triple in triples))
                return context.get_dummy_value() if result == types.void else value

            return result(types.StarArgTuple.from_types(given)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _convert(context: Any, b: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted == VECTOR and given != VECTOR:
        return broadcast(b, context.cast(b, value, given, _FLOAT))
    return context.cast(b, value, given, wanted)


# Pieces of IR.


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def at(b: Any, address: Any, layout: Any) -> Any:
    return b.inttoptr(address, layout.as_pointer())


def opaque(b: Any, value: Any) -> Any:
    """The same number, of which LLVM then knows nothing."""
    return b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False)


def broadcast(b: Any, value: Any) -> Any:
    layout = ir.VectorType(value.type, LANES)
    first = b.insert_element(ir.Constant(layout, ir.Undefined), value, I32(0))
    return b.shuffle_vector(first, first, ir.Constant(WORDS, None))


def words(value: int) -> Any:
    return WORDS([value] * LANES)


def multiply_add(b: Any, x: Any, y: Any, z: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def widen_half(b: Any, halves: Any) -> Any:
    if TARGET.converts_half:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    bits = b.zext(halves, WORDS)
    size = b.and_(bits, words(0x7FFF))
    shifted = b.shl(size, words(13))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), WORDS)
    wide = b.select(b.icmp_signed("<", size, words(0x0400)), subnormal, b.add(shifted, words(112 << 23)))
    wide = b.select(b.icmp_signed(">=", size, words(0x7C00)), b.or_(shifted, words(0x7F800000)), wide)
    return b.bitcast(b.or_(wide, b.shl(b.xor(bits, size), words(16))), FLOATS)


def _narrow_half(b: Any, values: Any) -> Any:
    """Rounds to the nearest half, ties to even."""
    if TARGET.converts_half:
        return b.bitcast(b.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), SHORTS)
    bits = b.bitcast(values, WORDS)
    size = b.and_(bits, words(0x7FFFFFFF))
    odd = b.and_(b.lshr(size, words(13)), words(1))
    normal = b.lshr(b.add(b.add(size, odd), words(0xFFF - (112 << 23))), words(13))
    # A float's last place at 0.5 is 2 ** -24, so the addition rounds a subnormal half into the low bits.
    subnormal = b.sub(b.bitcast(b.fadd(b.bitcast(size, FLOATS), FLOATS([0.5] * LANES)), WORDS), words(126 << 23))
    special = b.select(b.icmp_signed(">", size, words(0x7F800000)), words(0x7E00), words(0x7C00))
    half = b.select(b.icmp_signed("<", size, words(113 << 23)), subnormal, normal)
    half = b.select(b.icmp_signed(">=", size, words(143 << 23)), special, half)
    return b.trunc(b.or_(half, b.lshr(b.xor(bits, size), words(16))), SHORTS)


def _larger(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines the lanes in a fixed tree of halves."""
    while (count := vector.type.count // 2) >= 1:
        picks = (ir.VectorType(I32, count)(list(range(start, start + count))) for start in (0, count))
        vector = combine(*(b.shuffle_vector(vector, vector, lanes) for lanes in picks))
    return b.extract_element(vector, I32(0))


def _lanes_at(b: Any, pointer: Any, index: Any) -> Any:
    return b.bitcast(b.gep(pointer, [index]), FLOATS.as_pointer())


def _store_strided(b: Any, address: Any, stride: Any, values: Any, count: Any) -> None:
    halves = cgutils.alloca_once(b, SHORTS)
    b.store(_narrow_half(b, values), halves)
    with cgutils.for_range(b, count) as loop:
        half = b.load(b.gep(b.bitcast(halves, I16.as_pointer()), [loop.index]))
        b.store(half, at(b, b.add(address, b.mul(loop.index, stride)), I16))


def _first(b: Any, count: Any) -> Any:
    return b.icmp_signed("<", WORDS(list(range(LANES))), broadcast(b, b.trunc(count, I32)))


def _call_address(b: Any, address: Any, *arguments: Any) -> None:
    b.call(at(b, address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments))), arguments)


def _compare_and_swap(b: Any, address: Any, old: Any, new: Any) -> Any:
    return b.extract_value(b.cmpxchg(at(b, address, I64), old, new, "acq_rel", "acquire"), 1)


def ask_for(b: Any, address: Any, once: bool = False) -> None:
    """Starts to fetch a line into the second level of the cache, or to be read ``once``. Any address will do."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), at(b, address, I8), I32(0), I32(0 if once else 2), I32(1))


def _pause(b: Any) -> None:
    if TARGET.x86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


# Memory.


def _pointer(element: Any, layout: Any) -> Any:
    return primitive(types.CPointer(element), _INT)(lambda b, address: at(b, address, layout))


def _low_storer(element: Any, shift: int = 0) -> Any:
    """Stores the low bits of each lane, from bit ``shift`` on."""
    layout = ir.VectorType(element, LANES)

    def emit(b: Any, address: Any, values: Any) -> None:
        b.store(b.trunc(b.lshr(b.bitcast(values, WORDS), words(shift)), layout), at(b, address, layout), align=1)

    return primitive(types.void, _INT, VECTOR)(emit)


def record(dtype: np.dtype[Any]) -> Any:
    """A function from an address to the record there."""
    layout = ir.ArrayType(I8, dtype.itemsize)
    return primitive(numba.from_dtype(dtype), _INT)(lambda b, address: at(b, address, layout))


floats, ints, longs = _pointer(_FLOAT, F32), _pointer(types.int32, I32), _pointer(_INT, I64)
shorts = _pointer(types.uint16, I16)
load = primitive(VECTOR, _POINTER, _INT)(lambda b, pointer, index: b.load(_lanes_at(b, pointer, index), align=4))
store = primitive(types.void, _POINTER, _INT, VECTOR)(
    lambda b, pointer, index, values: b.store(values, _lanes_at(b, pointer, index), align=4)
)
store_halves = primitive(types.void, _INT, VECTOR)(
    lambda b, address, values: b.store(_narrow_half(b, values), at(b, address, SHORTS), align=2)
)
store_low_bytes, store_second_bytes, store_low_shorts = _low_storer(I8), _low_storer(I8, 8), _low_storer(I16)
store_halves_strided = primitive(types.void, _INT, _INT, VECTOR, _INT)(_store_strided)
touch = primitive(types.void, _INT)(lambda b, address: b.load_atomic(at(b, address, I8), "monotonic", 1))
"""A real load, whose value is dropped. A CPU drops most of a long run of mere prefetches."""
prefetch = primitive(types.void, _INT)(ask_for)
from_half = primitive(_FLOAT, types.uint16)(
    lambda b, bits: b.extract_element(widen_half(b, broadcast(b, bits)), I32(0))
)
from_bits = primitive(_FLOAT, types.int32)(lambda b, bits: b.bitcast(bits, F32))

# Threads.

atomic_load = primitive(_INT, _INT)(lambda b, address: b.load_atomic(at(b, address, I64), "acquire", 8))
atomic_store = primitive(types.void, _INT, _INT)(
    lambda b, address, value: b.store_atomic(value, at(b, address, I64), "release", 8)
)
atomic_add = primitive(_INT, _INT, _INT)(
    lambda b, address, value: b.add(b.atomic_rmw("add", at(b, address, I64), value, "acq_rel"), value)
)
compare_and_swap = primitive(types.boolean, _INT, _INT, _INT)(_compare_and_swap)
pause = primitive(types.void)(_pause)
call_function = primitive(types.void, _INT)(_call_address)
call_kernel = primitive(types.void, *[_INT] * 6)(_call_address)

# Vectors.

splat = primitive(VECTOR, VECTOR)(lambda b, values: values)
fma = primitive(VECTOR, VECTOR, VECTOR, VECTOR)(multiply_add)
maximum = primitive(VECTOR, VECTOR, VECTOR)(_larger)
where = primitive(VECTOR, MASK, VECTOR, VECTOR)(lambda b, mask, yes, no: b.select(mask, yes, no))
first = primitive(MASK, _INT)(_first)
from_bitmap = primitive(MASK, types.uint16)(lambda b, bits: b.bitcast(bits, BITS))
any_lane = primitive(types.boolean, MASK)(lambda b, mask: b.icmp_unsigned("!=", b.bitcast(mask, I16), I16(0)))
total = primitive(_FLOAT, VECTOR)(lambda b, values: _fold(b, values, b.fadd))
largest = primitive(_FLOAT, VECTOR)(lambda b, values: _fold(b, values, lambda x, y: _larger(b, x, y)))
sqrt = primitive(_FLOAT, _FLOAT)(lambda b, value: call(b, "llvm.sqrt.f32", F32, value))
to_bits = primitive(types.int32, _FLOAT)(lambda b, value: b.bitcast(value, I32))
two_to_low_bits = primitive(VECTOR, VECTOR)(
    lambda b, values: b.bitcast(b.shl(b.add(b.bitcast(values, WORDS), words(127)), words(23)), FLOATS)
)


def partners(distance: int) -> Any:
    """A function that swaps the lanes whose numbers differ in that one bit."""
    order = WORDS([lane ^ distance for lane in range(LANES)])
    return primitive(VECTOR, VECTOR)(lambda b, values: b.shuffle_vector(values, values, order))


def _operator(function: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Any, keywords: Any) -> Any:
            return result(*arguments) if VECTOR in arguments else None

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return emit(b, *(_convert(context, b, *pair, VECTOR) for pair in zip(values, signature.args, strict=True)))

    infer_global(function)(Template)
    for pair in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(function, *pair)(generate)


_operator(operator.add, VECTOR, lambda b, x, y: b.fadd(x, y))
_operator(operator.sub, VECTOR, lambda b, x, y: b.fsub(x, y))
_operator(operator.mul, VECTOR, lambda b, x, y: b.fmul(x, y))
_operator(operator.truediv, VECTOR, lambda b, x, y: b.fdiv(x, y))
_operator(operator.lt, MASK, lambda b, x, y: b.fcmp_ordered("<", x, y))
_operator(operator.gt, MASK, lambda b, x, y: b.fcmp_ordered(">", x, y))
_operator(operator.ge, MASK, lambda b, x, y: b.fcmp_ordered(">=", x, y))
