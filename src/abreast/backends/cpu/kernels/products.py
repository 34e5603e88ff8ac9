"""The integer products that the tiles are made of, in each CPU's own instructions."""

from typing import Any

from llvmlite import ir

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import I8, I16, I32, TARGET, WORDS, broadcast, call
from abreast.core.sizes import split

PAIRS, QUADS = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)
BYTES_ARE_SIGNED = TARGET.has("dotprod")
"""Those of the weights, in ``add_byte_products``. The activations' always are."""
SUMS_IN_HALVES = TARGET.has("avx2") and not TARGET.multiplies_bytes
"""A narrow form's bytes are multiplied by ``add_half_products``."""


def _lanes(b: Any, vector: Any, indices: range, other: Any = None) -> Any:
    return b.shuffle_vector(vector, other or vector, ir.VectorType(I32, len(indices))(list(indices)))


def _in_parts(b: Any, name: str, element: Any, count: int, *operands: Any) -> Any:
    """Calls an instruction that gives so many elements, on each part of the operands in turn."""
    if operands[0].type.count * operands[0].type.element.width == count * element.width:
        return call(b, name, ir.VectorType(element, count), *operands)
    halves = [[_lanes(b, it, part) for part in split(it.type.count, 2)] for it in operands]
    low, high = (_in_parts(b, name, element, count, *half) for half in zip(*halves, strict=True))
    return _lanes(b, low, range(2 * low.type.count), high)


def finished(b: Any, vector: Any) -> Any:
    """Keeps all work on a vector before what follows. In a long run of code LLVM would put some off, and spill its
    operands meanwhile. On AVX2 a vector takes two registers.
    """
    if TARGET.has("avx512f"):
        return b.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0,~{memory}", [vector], side_effect=True)
    if not TARGET.has("avx2"):
        return vector
    parts = [_lanes(b, vector, part) for part in split(vector.type.count, 2)]
    kind = ir.FunctionType(ir.LiteralStructType([it.type for it in parts]), [it.type for it in parts])
    both = b.asm(kind, "", "=x,=x,0,1,~{memory}", parts, side_effect=True)
    return _lanes(b, b.extract_value(both, 0), range(vector.type.count), b.extract_value(both, 1))


def add_pair_products(b: Any, total: Any, x: Any, w: Any) -> Any:
    """Adds to each lane its two products of 16-bit numbers. Every lane of ``x`` holds the same pair.

    LLVM joins the products and the sum: into vpdpwssd with VNNI, and into smlal on Arm.
    """
    if TARGET.has("avx512bw"):
        return b.add(total, _in_parts(b, "llvm.x86.avx512.pmaddw.d.512", I32, 16, x, w))
    if TARGET.has("avx2"):
        return b.add(total, _in_parts(b, "llvm.x86.avx2.pmadd.wd", I32, 8, x, w))
    for start in (0, 1):
        one, other = broadcast(b, b.extract_element(x, I32(start))), _lanes(b, w, range(start, 2 * LANES, 2))
        total = b.add(total, b.mul(b.sext(one, WORDS), b.sext(other, WORDS)))
    return total


def add_byte_products(b: Any, total: Any, x: Any, w: Any) -> Any:
    """Adds to each lane its four products of bytes."""
    if TARGET.has("avx512vnni"):
        return _in_parts(b, "llvm.x86.avx512.vpdpbusd.512", I32, 16, total, w, x)
    if TARGET.has("avxvnni"):
        return _in_parts(b, "llvm.x86.avx512.vpdpbusd.256", I32, 8, total, w, x)
    x, w = b.bitcast(x, QUADS), b.bitcast(w, QUADS)
    if TARGET.has("dotprod"):
        return _in_parts(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, w, x)
    for start in range(4):
        one, other = (_lanes(b, it, range(start, 4 * LANES, 4)) for it in (x, w))
        total = b.add(total, b.mul(b.sext(one, WORDS), b.zext(other, WORDS)))
    return total


def add_half_products(b: Any, total: Any, x: Any, w: Any) -> Any:
    """Adds to each half of a lane its two products of bytes, modulo 2 ** 16. Those two must not pass 2 ** 15."""
    name, count = ("avx512.pmaddubs.w.512", 32) if TARGET.has("avx512bw") else ("avx2.pmadd.ub.sw", 16)
    products = _in_parts(b, f"llvm.x86.{name}", I16, count, b.bitcast(w, QUADS), b.bitcast(x, QUADS))
    return b.add(total, products)


def joined_halves(b: Any, total: Any) -> Any:
    return add_pair_products(b, WORDS([0] * LANES), total, PAIRS([1] * 2 * LANES))


def look_up(b: Any, table: list[int], places: Any) -> Any:
    """Each byte, which is under 16, becomes that entry of the table."""
    places, entries = b.bitcast(places, QUADS), QUADS([entry - 256 * (entry > 127) for entry in table] * 4)
    if TARGET.has("avx512bw"):
        found = _in_parts(b, "llvm.x86.avx512.pshuf.b.512", I8, 64, entries, places)
    elif TARGET.has("avx2"):
        found = _in_parts(b, "llvm.x86.avx2.pshuf.b", I8, 32, entries, places)
    elif TARGET.arm:
        found = _in_parts(b, "llvm.aarch64.neon.tbl1.v16i8", I8, 16, entries, places)
    else:
        found = places
        for index in range(QUADS.count):
            entry = b.extract_element(entries, b.extract_element(places, I32(index)))
            found = b.insert_element(found, entry, I32(index))
    return b.bitcast(found, WORDS)
