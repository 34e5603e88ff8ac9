"""Kernels for a checkpoint's own codes, besides the tile: rounding a layer's inputs, and reading a table's rows."""

from typing import Any

import numpy as np
from numba import types

from abreast.backends.cpu.abi import LANES, STEP_HEADER, UNIT
from abreast.backends.cpu.forms import FORMS
from abreast.backends.cpu.kernels.intrinsics import (
    SHORTS,
    VECTOR,
    WORDS,
    at,
    floats,
    fma,
    from_bitmap,
    from_bits,
    from_half,
    inline,
    ints,
    largest,
    maximum,
    primitive,
    shorts,
    splat,
    store_low_bytes,
    total,
    where,
)
from abreast.backends.cpu.kernels.maths import ROUNDER, Kernel, Pointer, Vector, load_first
from abreast.backends.cpu.kernels.products import SUMS_IN_HALVES
from abreast.backends.cpu.kernels.records import as_embed, as_frame, as_quantize

_LEAST = np.float32(1e-30)


@primitive(types.void, types.int64, VECTOR)
def store_even_and_odd(b: Any, address: Any, values: Any) -> None:
    """The low 16 bits of each lane. Of every four, the even ones come first."""
    codes = b.trunc(b.bitcast(values, WORDS), SHORTS)
    order = [start + place for start in range(0, LANES, 4) for place in (0, 2, 1, 3)]
    b.store(b.shuffle_vector(codes, codes, WORDS(order)), at(b, address, SHORTS), align=2)


@inline
def halves(x: Vector) -> tuple[float, float]:
    """The sums of the inputs that meet in the low half of a lane, and in the high one."""
    low = from_bitmap(0x3333)
    return total(where(low, x, 0.0)), total(where(low, 0.0, x))


@inline
def ordered_row(op: Any, frame: Any, row: int, thread: int) -> Pointer:
    x = floats(op.x + row * op.x_row)
    if not op.order:
        return x
    order = ints(op.order + (ints(op.owners)[row] * op.order_stride if op.owners else 0))
    ordered = floats(frame.scratch + thread * frame.scratch_row)
    for j in range(op.depth):
        ordered[j] = x[order[j]]
    return ordered


def to_integers(size: str) -> Kernel:
    """Of so many bytes. A NaN or an infinity goes on in its step's scale."""
    in_bytes = size == "1"
    top = np.float32(127 if in_bytes else 32767)

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_quantize(op_at), as_frame(frame_at)
        n, step = op.depth, op.step
        steps = op.groups * (op.group // step)
        for row in range(lo, hi):
            x, out = ordered_row(op, frame, row, thread), op.out + row * op.out_row
            for index in range(steps):
                highest, poison = splat(_LEAST), splat(0.0)
                for j in range(index * step, min(n, (index + 1) * step), LANES):
                    values = load_first(x, j, n - j, 0.0)
                    highest, poison = maximum(maximum(values, 0.0 - values), highest), fma(values, 0.0, poison)
                floats(out + index * STEP_HEADER)[0] = largest(highest) / top + total(poison)
            whole, left = np.float32(0), op.summed
            for index in range(steps):
                header, sums = out + index * STEP_HEADER, splat(0.0)
                scale = floats(header)[0]
                gain = splat(np.float32(1) / scale)
                for j in range(index * step, (index + 1) * step, LANES):
                    rounded = fma(load_first(x, min(j, n), n - j, 0.0), gain, ROUNDER)
                    if in_bytes:
                        store_low_bytes(out + op.codes + j, rounded)
                    else:
                        store_even_and_odd(out + op.codes + 2 * j, rounded)
                    sums = sums + (rounded - ROUNDER)
                if SUMS_IN_HALVES and op.narrow:
                    low, high = halves(sums)
                    shorts(header)[2], shorts(header)[3], both = -op.lift * int(low), -op.lift * int(high), low + high
                else:
                    both = total(sums)
                    ints(header)[1] = -op.lift * int(both)
                floats(header)[2] = whole = whole + both * scale
                whole, left = (whole, left - 1) if left > 1 else (np.float32(0), op.summed)

    return kernel


@inline
def _byte(address: int, index: int) -> int:
    return shorts(address)[index >> 1] >> 8 * (index & 1) & 0xFF  # type: ignore[no-any-return]


def embed(dtype: str) -> Kernel:
    """Reads one lane of a panel, so that a tied head and embedding are held once."""
    form = FORMS[dtype]
    kind, chunk = form.kind, form.chunk
    bits, low, high, levels = kind.bits, kind.planes[0], sum(kind.planes[1:]), kind.levels * np.float32(kind.unit)
    in_words, in_exponents, minima = kind.scales == "word", kind.scales == "exponent", kind.minima
    step, shared, first_step = kind.step or 0, kind.shares_a_byte, (4 if kind.minima else 2) * LANES

    @inline
    def plane(lines: int, lane: int, j: int, width: int) -> int:
        place = j // 4 * width
        return _byte(lines, (place // 8 * LANES + lane) * 4 + j % 4) >> place % 8 & (1 << width) - 1

    def kernel(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
        op, frame = as_embed(op_at), as_frame(frame_at)
        ids, size = (
            ints(frame.positions if op.by_position else frame.types if op.by_type else frame.tokens),
            step or op.group,
        )
        for row in range(lo, hi):
            index = ids[row] - op.first
            if not 0 <= index < op.count:
                continue
            panel = op.weight + index // LANES % 2 * op.half + index // UNIT * op.panel
            lane, out = index % LANES, floats(op.out + row * op.out_row)
            for part in range((op.width + size - 1) // size):
                start = part * size
                header, zero, minimum = panel + start // op.group * op.header_bytes, np.float32(0), np.float32(0)
                if in_words:
                    word, last = ints(header)[lane], ints(header + op.header_bytes - 4 * LANES)[lane]
                    scale = from_bits(word if op.header_bytes > 4 * LANES else word & -256)
                    zero = np.float32((last & 0xFF) * op.zero_step)
                else:
                    scale = from_bits(_byte(header, lane) << 23) if in_exponents else from_half(shorts(header)[lane])
                if minima:
                    minimum = from_half(shorts(header)[LANES + lane])
                if step:
                    place = first_step + start % op.group // size * LANES + lane
                    held = _byte(header, place)
                    scale *= np.float32(held & 15 if shared else (held ^ 0x80) - 0x80)
                    if minima:
                        minimum *= np.float32(held >> 4 if shared else _byte(header, place + op.group // size * LANES))
                for j in range(start, min(op.width, start + size)):
                    lines = panel + op.word_bytes + j // chunk * (LANES * chunk * bits // 8)
                    code = plane(lines, lane, j % chunk, low)
                    if high:
                        code |= plane(lines + LANES * chunk * low // 8, lane, j % chunk, high) << low
                    out[j] = (levels[code] - zero) * scale - minimum

    return kernel
