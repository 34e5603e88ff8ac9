"""Rotations by Sylvester's Hadamard matrix."""

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import (
    floats,
    fma,
    from_bitmap,
    inline,
    load,
    partners,
    record,
    store,
    where,
)
from abreast.backends.cpu.kernels.maths import Vector
from abreast.backends.cpu.registry import attention

as_hadamard = record(attention.HADAMARD.dtype)
_SWAP_1, _SWAP_2, _SWAP_4, _SWAP_8 = map(partners, (1, 2, 4, 8))


@inline
def signs(bits: int) -> Vector:
    return where(from_bitmap(bits), -1.0, 1.0)


@inline
def _rotate_lanes(x: Vector, run: int) -> Vector:
    x = fma(x, signs(0xAAAA), _SWAP_1(x)) if run > 1 else x
    x = fma(x, signs(0xCCCC), _SWAP_2(x)) if run > 2 else x
    x = fma(x, signs(0xF0F0), _SWAP_4(x)) if run > 4 else x
    return fma(x, signs(0xFF00), _SWAP_8(x)) if run > 8 else x


@inline
def rotate(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """The matrix is its own inverse, but for a factor of HADAMARD."""
    a, b, c, d = a + b, a - b, c + d, c - d
    a, b, c, d = a + c, b + d, a - c, b - d
    return _rotate_lanes(a, LANES), _rotate_lanes(b, LANES), _rotate_lanes(c, LANES), _rotate_lanes(d, LANES)


def heads(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_hadamard(op_at)
    factors, width, run = floats(op.factors), op.width, op.run
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row)
        for j in range(0, width, LANES):
            store(out, j, _rotate_lanes(load(x, j) * load(factors, j), run))
        apart = LANES
        while apart < run:
            for j in range(0, width, LANES):
                if not j & apart:
                    one, other = load(out, j), load(out, j + apart)
                    store(out, j, one + other)
                    store(out, j + apart, one - other)
            apart *= 2
