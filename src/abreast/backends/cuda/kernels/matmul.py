"""One matmul for dense and quantized weights, and for experts.

A program owns a tile of the output, and sums along the input in order. Where scales are words, a tile lies within one
group, so its codes less their zero are exact in 16 bits, and the scale is applied once, to the sum. Other formats have
steps of 16 or 32 inputs, too few for a tile. Their weights are widened in registers, to the type of the activations.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda.abi import FEW_ROWS, Tiling
from abreast.backends.cuda.buffers import views
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.ops import experts as plain
from abreast.backends.torch.table import MATMUL, Batch, kernel, run_linears
from abreast.backends.torch.weights import Quantized
from abreast.program.ops import Experts, Linear
from abreast.weights.codes import header_bytes
from abreast.weights.source import QUANTIZED, Grouping

_MOST_SPLITS = 8
_COLUMNS = 1024
_DENSE: dict[str, Any] = {"FORM": "dense", "TABLE": None}
_DENSE |= dict.fromkeys(("GROUP", "WIDE", "ZERO_STEP", "LOW", "HIGH", "STEP", "HEADER", "MINIMA", "MIDDLE", "UNIT"), 0)


@functools.cache
def _form(dtype: str, grouping: Grouping) -> dict[str, Any]:
    """The constants that describe a format to the kernel."""
    kind = QUANTIZED[dtype]
    if kind.scales == "word":
        return _DENSE | {"FORM": dtype, "GROUP": grouping.size, "WIDE": grouping.wide, "ZERO_STEP": grouping.zero_step}
    table = tuple(np.array([level + 128 for level in kind.table], np.uint8).view("<i4").tolist())
    return _DENSE | {
        **{"FORM": "widened", "GROUP": grouping.size, "STEP": kind.step or grouping.size, "UNIT": kind.unit},
        **{"LOW": kind.planes[0], "HIGH": sum(kind.planes[1:]), "MIDDLE": kind.middle, "TABLE": table or None},
        **{"HEADER": header_bytes(kind, grouping), "MINIMA": kind.minima},
    }


def _batches(op: Linear | Experts, processors: int) -> list[Batch]:
    few = max(1, FEW_ROWS * len(op.matrices) // op.depth)
    return [Batch(1, 1), Batch(1, few), Batch(1, few + 21)]


@kernel(MATMUL, Linear, when=lambda table, op: not table.source.form(op.weight), batches=_batches)
@kernel("quantized matmul", Linear, when=lambda table, op: bool(table.source.form(op.weight)), batches=_batches)
def linears(frame: Frame, *layers: Linear) -> None:
    run_linears(frame, *layers, multiply=functools.partial(matmul, tiling=views(frame).tiling))


@kernel("experts", Experts, batches=_batches, plain_needs_host=True)
def experts(frame: Frame, op: Experts) -> None:
    joined, tiling = frame.weights.joined.get(op.experts[0]), views(frame).tiling
    if joined is None:  # they are on the host, or each takes its inputs in an order of its own
        frame.values[op.out] = plain.experts(frame, op, functools.partial(matmul, tiling=tiling))
    else:
        biases = frame.weights.joined[op.biases[0]] if op.biases else None
        assert not isinstance(biases, Quantized)
        frame.values[op.out] = matmul(frame[op.x], joined, biases, tiling, frame.values[op.routing].starts)


def matmul(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, tiling: Tiling, starts: Tensor | None = None
) -> Tensor:
    """With ``starts``, the experts' matrices and biases lie end to end, and expert e has the rows from starts[e] on."""
    weight, experts = weight.to(x.device, non_blocking=True), 1 if starts is None else len(starts) - 1
    few = len(x) <= FEW_ROWS * experts and not tiling.fixed
    rows, outputs, inputs = (16, 64, 256) if few else (64, 64 if tiling.fixed else 128, 128)
    inputs //= x.element_size()
    if isinstance(weight, Tensor):
        codes, words, form = weight, weight, _DENSE
    else:
        codes, words, form, size = (
            weight.codes,
            weight.words,
            _form(weight.dtype, weight.grouping),
            weight.grouping.size,
        )
        inputs = inputs if form["FORM"] == "widened" else min(inputs, size & -size)
        x = x if weight.order is None else x[:, weight.order]
    width = len(codes) // experts
    tiles = triton.cdiv(len(x), rows) if starts is None else len(x) // rows + min(experts, len(x))
    programs = tiles * triton.cdiv(width, outputs)
    splits = tiling.splits(programs, min(_MOST_SPLITS, x.shape[1] // (4 * inputs))) if few else 1
    out = x.new_empty(len(x), width)
    parts = x.new_empty(splits, len(x), width, dtype=torch.float32) if splits > 1 else out
    offsets, last = x if bias is None else bias, splits > 1 and starts is None  # only a tile knows its expert
    _matmul[tiles, triton.cdiv(width, outputs), splits](
        x, codes, words, offsets, x if starts is None else starts, parts, len(x), x.stride(0), codes.stride(0),
        words.stride(0), WIDTH=width, DEPTH=x.shape[1], BIASED=bias is not None and not last, SPLIT=splits > 1,
        EXPERTS=0 if starts is None else experts, SLOTS=triton.next_power_of_2(experts), ROWS=rows, OUTPUTS=outputs,
        INPUTS=inputs, num_warps=4, num_stages=3, **form,
    )  # fmt: skip
    if splits > 1:
        _join[len(x), triton.cdiv(width, _COLUMNS)](
            parts, offsets, out, splits, WIDTH=width, BIASED=bias is not None and last, COLUMNS=_COLUMNS
        )
    return out


@triton.jit
def _own_rows(
    starts: tl.tensor, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Tiles are dealt to the experts in order. Returns this one's expert and its rows; a spare tile has none."""
    each, tile = tl.arange(0, SLOTS), tl.program_id(0)
    begins = tl.load(starts + each, each < EXPERTS, other=0)
    ends = tl.load(starts + each + 1, each < EXPERTS, other=0)
    tiles = tl.cdiv(ends - begins, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(own, begins + within * ROWS, 0), 0)
    return tl.sum(tl.where(own, each, 0), 0), first, tl.sum(tl.where(own, ends, 0), 0)


@triton.jit
def _codes(codes: tl.tensor, real: tl.tensor, start: tl.tensor, FORM: tl.constexpr, INPUTS: tl.constexpr) -> tl.tensor:
    """A tile's codes as numbers. ``codes`` points at each output's row, which is padded to whole groups."""
    if FORM == "i4":
        pairs = tl.load(codes + (start // 2 + tl.arange(0, INPUTS // 2))[None, :], real, other=0)
        values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    else:
        stored = tl.load(codes + (start + tl.arange(0, INPUTS))[None, :], real, other=0)
        if FORM == "f8":  # with its sign in place and the rest one bit lower, it is the float16 of 1/256 of it
            bits = (stored.to(tl.uint16) & 0x80) << 8 | (stored.to(tl.uint16) & 0x7F) << 7
            values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        else:
            values = stored.to(tl.float32)
    return values


@triton.jit
def _plane(
    codes: tl.tensor, real: tl.tensor, start: tl.tensor, PADDED: tl.constexpr, BITS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of numbers of so many bits."""
    byte = (start * BITS // 8 + tl.arange(0, INPUTS * BITS // 8))[None, :]
    held = tl.load(codes + byte, real & (byte < PADDED * BITS // 8), other=0).to(tl.int32)
    each = held[:, :, None] >> (tl.arange(0, 8 // BITS) * BITS)[None, None, :]
    return tl.reshape(each & ((1 << BITS) - 1), [OUTPUTS, INPUTS])


@triton.jit
def _half(at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    low, high = tl.load(at, wanted, other=0).to(tl.uint16), tl.load(at + 1, wanted, other=0).to(tl.uint16)
    return (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _weights(
    codes: tl.tensor, headers: tl.tensor, real: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, STEP: tl.constexpr,
    HEADER: tl.constexpr, MINIMA: tl.constexpr, MIDDLE: tl.constexpr, TABLE: tl.constexpr, UNIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of weights in float32, for any format whose scales are not words. It may span several steps."""
    PADDED: tl.constexpr = (DEPTH + GROUP - 1) // GROUP * GROUP
    numbers = _plane(codes, real, start, PADDED, LOW, OUTPUTS, INPUTS)
    if HIGH > 0:
        numbers |= _plane(codes + PADDED * LOW // 8, real, start, PADDED, HIGH, OUTPUTS, INPUTS) << LOW
    if TABLE is not None:  # four levels to a word, counted from -128
        lower, upper = tl.where(numbers < 4, TABLE[0], TABLE[1]), tl.where(numbers < 12, TABLE[2], TABLE[3])
        numbers = (tl.where(numbers < 8, lower, upper) >> (numbers & 3) * 8 & 255) - 128
    levels = tl.reshape((numbers - MIDDLE).to(tl.float32), [OUTPUTS, INPUTS // STEP, STEP])

    first = (start + tl.arange(0, INPUTS // STEP) * STEP)[None, :]
    header, wanted = headers + first // GROUP * HEADER, real & (first < PADDED)
    if HEADER == 1:
        scales = (tl.load(header, wanted, other=0).to(tl.int32) << 23).to(tl.float32, bitcast=True) * UNIT
    else:
        scales = _half(header, wanted) * UNIT
    if MINIMA:
        minima = _half(header + 2, wanted)
    if STEP < GROUP:
        at = header + (4 if MINIMA else 2) + first % GROUP // STEP
        multipliers = tl.load(at, wanted, other=0)
        if MINIMA and HEADER == 4 + GROUP // STEP:
            multipliers, minima = multipliers & 15, minima * (multipliers >> 4).to(tl.float32)
        elif MINIMA:
            minima *= tl.load(at + GROUP // STEP, wanted, other=0).to(tl.float32)
        scales *= multipliers.to(tl.int8, bitcast=True).to(tl.float32)
    weights = levels * scales[:, :, None]
    if MINIMA:
        weights -= minima[:, :, None]
    return tl.reshape(weights, [OUTPUTS, INPUTS])


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x: tl.tensor, codes: tl.tensor, words: tl.tensor, bias: tl.tensor, starts: tl.tensor, out: tl.tensor,
    count: tl.tensor, x_row: tl.tensor, codes_row: tl.tensor, words_row: tl.tensor, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, BIASED: tl.constexpr, SPLIT: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORM: tl.constexpr, GROUP: tl.constexpr,
    WIDE: tl.constexpr, ZERO_STEP: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, STEP: tl.constexpr,
    HEADER: tl.constexpr, MINIMA: tl.constexpr, MIDDLE: tl.constexpr, TABLE: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if EXPERTS:
        expert, first, last = _own_rows(starts, EXPERTS, SLOTS, ROWS)
        if first == last:
            return
        line = (expert * WIDTH + column).to(tl.int64)
    else:
        first, last, line = tl.program_id(0) * ROWS, count, column.to(tl.int64)
    row, real = first + tl.arange(0, ROWS), column < WIDTH
    x_at, codes_at = x + (row.to(tl.int64) * x_row)[:, None], codes + (line * codes_row)[:, None]
    share = tl.cdiv((DEPTH + INPUTS - 1) // INPUTS, tl.num_programs(2))

    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    begin = tl.program_id(2) * share
    for tile in range(begin, tl.minimum(begin + share, (DEPTH + INPUTS - 1) // INPUTS)):
        start = tile * INPUTS
        j = (start + tl.arange(0, INPUTS))[None, :]
        inputs = tl.load(x_at + j, (row < last)[:, None] & (j < DEPTH), other=0.0)
        if FORM == "dense":
            weights = tl.load(codes_at + j, real[:, None] & (j < DEPTH), other=0.0)
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        elif FORM == "widened":
            weights = _weights(
                codes_at, words + (line * words_row)[:, None], real[:, None], start, DEPTH, GROUP, OUTPUTS, INPUTS,
                LOW, HIGH, STEP, HEADER, MINIMA, MIDDLE, TABLE, UNIT,
            )  # fmt: skip
            sums = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), sums, input_precision="ieee")
        else:
            group = words + line * words_row + start // GROUP * (2 if WIDE else 1)
            word = tl.load(group, real, other=0)
            if WIDE:
                scale, zero = word, tl.load(group + 1, real, other=0)
            else:
                scale, zero = word & -256, word & 255
            steps = _codes(codes_at, real[:, None], start, FORM, INPUTS) - (zero.to(tl.float32) * ZERO_STEP)[:, None]
            product = tl.dot(inputs, tl.trans(steps.to(inputs.dtype)), input_precision="ieee")
            sums += product * scale.to(tl.float32, bitcast=True)[None, :]

    if BIASED:
        offsets = tl.load(bias + line, real, other=0.0).to(tl.float32)
        sums += tl.where(tl.program_id(2) == 0, offsets, 0.0)[None, :]
    place = row.to(tl.int64)
    if SPLIT:
        place += tl.program_id(2) * count
    at = out + (place * WIDTH)[:, None] + column[None, :]
    tl.store(at, sums.to(out.dtype.element_ty), (row < last)[:, None] & real[None, :])


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor, bias: tl.tensor, out: tl.tensor, splits: tl.tensor, WIDTH: tl.constexpr, BIASED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, j = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([COLUMNS], tl.float32)
    for split in range(splits):
        sums += tl.load(parts + (split * tl.num_programs(0) + row) * WIDTH + j, j < WIDTH, other=0.0)
    if BIASED:
        sums += tl.load(bias + j, j < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + j, sums.to(out.dtype.element_ty), j < WIDTH)
