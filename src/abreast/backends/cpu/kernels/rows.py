"""Kernels whose units are rows. They may write into the padding at a row's end."""

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import (
    first,
    floats,
    fma,
    inline,
    ints,
    load,
    partners,
    record,
    splat,
    sqrt,
    store,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import FUNCTIONS, Kernel, Pointer, Vector, load_first, store_first
from abreast.backends.cpu.kernels.records import PICK_BYTES, as_frame, as_pick
from abreast.backends.cpu.registry.rows import ELEMENTWISE, NORM, RESCALE, ROPE, SELECT
from abreast.program import formula

as_elementwise, as_select, as_norm, as_rope = (record(it.dtype) for it in (ELEMENTWISE, SELECT, NORM, ROPE))
as_rescale = record(RESCALE.dtype)
_neighbours = partners(1)


def elementwise(text: str) -> Kernel:
    """For one formula, in which an operand that is broadcast is named with ``[0]``.

    It is given operands up to the full count, and LLVM drops the loads of those that it ignores.
    """
    listed, expression = text.split(":")
    names = listed.split(", ")
    names += [f"_{index}" for index in range(len(names), formula.MOST_OPERANDS)]
    read_a, read_b, read_c, read_d, read_e, read_f = (_first_column if "[0]" in name else _columns for name in names)
    parameters = ", ".join(names).replace("[0]", "")
    function = inline(formula.compiled(f"{parameters}: {formula.without_negation(expression)}", FUNCTIONS))

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op = as_elementwise(op_at)
        width, a_step, b_step, c_step = op.width, op.a_step, op.b_step, op.c_step
        d_step, e_step, f_step = op.d_step, op.e_step, op.f_step
        for row in range(lo, hi):
            a, b, c = floats(op.a + row * op.a_row), floats(op.b + row * op.b_row), floats(op.c + row * op.c_row)
            d, e, f = floats(op.d + row * op.d_row), floats(op.e + row * op.e_row), floats(op.f + row * op.f_row)
            a0, b0, c0, d0, e0, f0, out = a[0], b[0], c[0], d[0], e[0], f[0], floats(op.out + row * op.out_row)
            for j in range(0, width, LANES):
                u, v, w = read_a(a, j * a_step, a0), read_b(b, j * b_step, b0), read_c(c, j * c_step, c0)
                x, y, z = read_d(d, j * d_step, d0), read_e(e, j * e_step, e0), read_f(f, j * f_step, f0)
                store(out, j, function(u, v, w, x, y, z))

    return kernel


@inline
def _columns(row: Pointer, index: int, leading: float) -> Vector:
    return load(row, index)


@inline
def _first_column(row: Pointer, index: int, leading: float) -> Vector:
    """It was read before the loop over the columns, so what follows from it alone is computed once a row."""
    return splat(leading)


def select(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, picks = as_select(op_at), as_frame(frame_at).picks
    for row in range(lo, hi):
        x, out = floats(op.x + as_pick(picks + row * PICK_BYTES).row * op.x_row), floats(op.out + row * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))


def rescale(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_rescale(op_at)
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row)
        factors = floats(op.factors + (ints(op.owners)[row] * op.factors_row if op.owners else 0))
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j) * load(factors, j))


def norm(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op = as_norm(op_at)
    n, has_gain, has_bias = op.run, op.gain != 0, op.bias != 0
    for row in range(lo, hi):
        # Left to right, so that a run's last vector spills only into a run that is still to be written.
        for run in range(op.width // n):
            x, out = floats(op.x + row * op.x_row + 4 * n * run), floats(op.out + row * op.out_row + 4 * n * run)
            sums = squares = splat(0.0)
            if op.centred:
                for j in range(0, n, LANES):
                    sums = sums + load_first(x, j, n - j, 0.0)
            mean = total(sums) / n
            for j in range(0, n, LANES):
                centred = where(first(n - j), load(x, j) - mean, 0.0)
                squares = fma(centred, centred, squares)
            spread = total(squares) / n
            # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
            scale = 1.0 / sqrt(spread + op.eps) + 0.0 * spread
            gain, bias = floats(op.gain + 4 * run * op.gain_step), floats(op.bias + 4 * run * op.gain_step)
            for j in range(0, n, LANES):
                value = (load(x, j) - mean) * scale
                value = value * load(gain, j) if has_gain else value
                store(out, j, value + load(bias, j) if has_bias else value)


def rope(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, positions = as_rope(op_at), ints(as_frame(frame_at).positions)
    half, dim = op.half, op.head_dim
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row)
        table = floats(op.table + positions[row] * op.table_row)
        for head in range(op.width // dim):
            for j in range(0, half, LANES):
                at = head * dim + j
                real, imaginary, cos, sin = load(x, at), load(x, at + half), load(table, j), load(table, half + j)
                store_first(out, at, half - j, real * cos - imaginary * sin)
                store_first(out, at + half, half - j, imaginary * cos + real * sin)
            for j in range(2 * half, dim, LANES):
                store_first(out, head * dim + j, dim - j, load(x, head * dim + j))


def paired_rope(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, positions = as_rope(op_at), ints(as_frame(frame_at).positions)
    turned, dim = 2 * op.half, op.head_dim
    for row in range(lo, hi):
        x, out = floats(op.x + row * op.x_row), floats(op.out + row * op.out_row)
        table = floats(op.table + positions[row] * op.table_row)
        for head in range(op.width // dim):
            # Left to right, so that a last vector spills only into columns that are still to be written.
            for j in range(0, turned, LANES):
                own = load(x, head * dim + j)
                store(out, head * dim + j, own * load(table, j) + _neighbours(own) * load(table, turned + j))
            for j in range(turned, dim, LANES):
                store(out, head * dim + j, load(x, head * dim + j))
