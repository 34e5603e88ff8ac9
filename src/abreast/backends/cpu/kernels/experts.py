"""Mixtures of experts. A step's rows are sorted by expert, so that each expert's are a matrix for the usual kernels."""

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.kernels.intrinsics import call_kernel, floats, fma, ints, load, longs, splat, store
from abreast.backends.cpu.kernels.maths import exp
from abreast.backends.cpu.kernels.records import OP_BYTES, as_frame, as_op


def route(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """``y`` holds the scores of ``count`` experts, of which each token takes ``group``. One thread does all rows."""
    op, frame = as_op(op_at), as_frame(frame_at)
    count, top = op.count, op.group
    starts, places, shares = ints(frame.expert_starts), ints(frame.places), floats(frame.shares)
    work = frame.scratch + thread * frame.scratch_row
    weights, taken = floats(work), ints(work + 4 * (count + LANES))
    for expert in range(count + 1):
        starts[expert] = 0
    for row in range(frame.rows):
        scores, highest = floats(op.y + row * op.y_row), 0
        for expert in range(count):
            taken[expert] = 0
        for turn in range(top):
            best = -1
            for expert in range(count):
                if not taken[expert] and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            taken[best], highest = 1, highest if turn else best
        for j in range(0, count, LANES):
            store(weights, j, exp(load(scores, j) - scores[highest]))
        whole, slot = 0.0, row * top
        for expert in range(count):
            whole += weights[expert] if taken[expert] or not op.variant else 0.0
        for expert in range(count):
            if taken[expert]:
                places[slot], shares[slot] = expert, weights[expert] / whole
                starts[expert + 1] += 1
                slot += 1
    for expert in range(count):
        taken[expert] = starts[expert]
        starts[expert + 1] += starts[expert]
    for slot in range(frame.rows * top):
        expert = places[slot]
        places[slot] = taken[expert]
        ints(frame.owners)[taken[expert]] = expert
        taken[expert] += 1


def dispatch(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, places = as_op(op_at), ints(as_frame(frame_at).places)
    for slot in range(lo, hi):
        x, out = floats(op.x + slot // op.group * op.x_row), floats(op.out + places[slot] * op.out_row)
        for j in range(0, op.width, LANES):
            store(out, j, load(x, j))


def linear(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """Calls the ``inner`` kernel for each of ``count`` experts from ``first`` that has rows, on a copy of the op."""
    op, frame = as_op(op_at), as_frame(frame_at)
    copy, starts = frame.scratch + thread * frame.scratch_row, ints(frame.expert_starts)
    for word in range(OP_BYTES // 8):
        longs(copy)[word] = longs(op_at)[word]
    own, own_frame = as_op(copy), as_frame(copy + OP_BYTES)
    for expert in range(op.first, op.first + op.count):
        own_frame.rows = starts[expert + 1] - starts[expert]
        if own_frame.rows:
            own.x, own.out = op.x + starts[expert] * op.x_row, op.out + starts[expert] * op.out_row
            own.weight = op.weight + (expert - op.first) * op.stride
            call_kernel(op.inner, copy, copy + OP_BYTES, lo, hi, thread)


def mix(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    op, frame = as_op(op_at), as_frame(frame_at)
    places, shares = ints(frame.places), floats(frame.shares)
    for row in range(lo, hi):
        for j in range(0, op.width, LANES):
            total = splat(0.0)
            for slot in range(row * op.group, (row + 1) * op.group):
                total = fma(load(floats(op.x + places[slot] * op.x_row), j), shares[slot], total)
            store(floats(op.out + row * op.out_row), j, total)
