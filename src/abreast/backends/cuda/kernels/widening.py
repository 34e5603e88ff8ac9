"""Turns tiles of quantized codes into numbers, for the matmul, or for cuBLAS where there are many rows."""

import functools
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda.abi import SCRATCH_BYTES, Tiling
from abreast.backends.torch.quantized import Quantized
from abreast.weights.codes import header_bytes
from abreast.weights.source import QUANTIZED, Grouping

_DENSE: dict[str, Any] = {"FORM": "dense", "TABLE": None, "E2M1": False, "PTX": False}
_DENSE |= dict.fromkeys(("GROUP", "WIDE", "ZERO_STEP", "LOW", "HIGH", "STEP", "HEADER", "MINIMA", "MIDDLE", "UNIT"), 0)
_OUTPUTS, _INPUTS = 32, 128


@functools.cache
def _form(dtype: str, grouping: Grouping, ptx: bool) -> dict[str, Any]:
    kind = QUANTIZED[dtype]
    if kind.scales == "word":
        word = {"FORM": dtype, "GROUP": grouping.size, "WIDE": grouping.wide, "ZERO_STEP": grouping.zero_step}
        return _DENSE | word | {"PTX": ptx}
    table = tuple(np.array([level + 128 for level in kind.table], np.uint8).view("<i4").tolist())
    return _DENSE | {
        **{"FORM": "steps", "GROUP": grouping.size, "STEP": kind.step or grouping.size, "UNIT": kind.unit},
        **{"LOW": kind.planes[0], "HIGH": sum(kind.planes[1:]), "MIDDLE": kind.middle, "MINIMA": kind.minima},
        **{"HEADER": header_bytes(kind, grouping), "TABLE": table or None, "E2M1": dtype == "f4"},
    }


def form_of(weight: Tensor | Quantized, tiling: Tiling) -> dict[str, Any]:
    """The constants that describe a format to a kernel."""
    return _DENSE if isinstance(weight, Tensor) else _form(weight.dtype, weight.grouping, tiling.ptx)


def codes_and_words(weight: Tensor | Quantized) -> tuple[Tensor, Tensor]:
    if isinstance(weight, Tensor):
        return weight, weight
    return weight.codes.view(torch.int32) if weight.paired else weight.codes, weight.words


def fitting_inputs(weight: Tensor | Quantized, inputs: int) -> int:
    """Where scales are words, a tile must lie within one group. Otherwise it holds whole steps."""
    if isinstance(weight, Tensor):
        return inputs
    size = weight.grouping.size
    return min(inputs, size & -size) if weight.paired else max(inputs, QUANTIZED[weight.dtype].step or size)


def widened_matmul(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """Each weight is widened once, where the matmul kernel does so for every tile of rows."""
    weight = weight.to(x.device, non_blocking=True)
    assert isinstance(weight, Quantized)
    x, (codes, words) = x if weight.order is None else x[:, weight.order], codes_and_words(weight)
    depth, inputs = x.shape[1], fitting_inputs(weight, _INPUTS)
    fitting = max(1, SCRATCH_BYTES // (depth * x.element_size()) // 256) * 256
    step = min(len(codes), triton.cdiv(len(codes), 256 * triton.cdiv(len(codes), fitting)) * 256)  # equal pieces
    out, wide = x.new_empty(len(x), len(codes)), x.new_empty(step, depth)
    for start in range(0, len(codes), step):
        own = slice(start, min(start + step, len(codes)))
        piece = wide[: own.stop - start]
        _widen[triton.cdiv(depth, inputs), triton.cdiv(len(piece), _OUTPUTS)](
            codes[own], words[own], piece, len(piece), codes.stride(0), words.stride(0), DEPTH=depth,
            OUTPUTS=_OUTPUTS, INPUTS=inputs, **form_of(weight, tiling),
        )  # fmt: skip
        if bias is None:
            torch.mm(x, piece.T, out=out[:, own])
        else:
            torch.addmm(bias[own], x, piece.T, out=out[:, own])
    return out


@triton.jit
def _halves(pairs: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Each word as two numbers of 16 bits. For the portable form, LLVM spends two instructions on moving nothing."""
    if PTX:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    else:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return tl.interleave(low, high)


@triton.jit
def levels_and_scales(
    codes: tl.tensor, words: tl.tensor, start: tl.tensor, like: tl.tensor, FORM: tl.constexpr, GROUP: tl.constexpr,
    WIDE: tl.constexpr, ZERO_STEP: tl.constexpr, PTX: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's codes less their zero, which is exact in the type that ``like`` points at, and each output's scale.

    No code is converted. One shift of a word brings two neighbours into its halves, and bit operations make both
    floats. Only 8-bit integers, which bfloat16's mantissa is too short for, pass through float16.
    """
    group = words + start // GROUP * (2 if WIDE else 1)
    word = tl.load(group)
    if WIDE:
        scale, zero = word, tl.load(group + 1)
    else:
        scale, zero = word & -256, word & 255
    BITS: tl.constexpr = 4 if FORM == "i4" else 8
    BFLOAT: tl.constexpr = like.dtype.element_ty == tl.bfloat16 and FORM != "i8"
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT else tl.float16
    MANTISSA: tl.constexpr = 7 if BFLOAT else 10
    BIAS: tl.constexpr = (1 << 14 - MANTISSA) - 1
    held = tl.load(codes + (start // (32 // BITS) + tl.arange(0, INPUTS * BITS // 32))[None, :])[:, :, None]
    shifts = (tl.arange(0, 16 // BITS) * BITS)[None, None, :]
    if FORM == "f8":  # the sign stays on top, and the rest moves to where its exponent ends; only the bias then differs
        pairs = tl.reshape(held << 8 - shifts, [OUTPUTS, INPUTS // 2])
        pairs = pairs & -0x7FFF8000 | pairs >> 11 - MANTISSA & 0x7F007F00 >> 11 - MANTISSA
        levels = _halves(pairs, PTX).to(HALF, bitcast=True) * tl.full([], 2.0 ** (BIAS - 7), tl.float32).to(HALF)
    else:  # a code is added to the float whose last place is worth 1
        pairs = tl.reshape(held >> shifts, [OUTPUTS, INPUTS // 2])
        pairs = pairs & ((1 << BITS) - 1) * 0x10001 | (BIAS + MANTISSA << MANTISSA) * 0x10001
        levels = _halves(pairs, PTX).to(HALF, bitcast=True)
        if like.dtype.element_ty != HALF:
            levels = levels.to(tl.float32) - (zero.to(tl.float32) * ZERO_STEP + (1 << MANTISSA))[:, None]
        elif ZERO_STEP == 1:
            levels -= (zero + (1 << MANTISSA)).to(tl.float32).to(HALF)[:, None]
        else:
            levels -= tl.full([], 1 << MANTISSA, tl.float32).to(HALF)
            levels -= (zero.to(tl.float32) * ZERO_STEP).to(HALF)[:, None]
    return levels.to(like.dtype.element_ty), scale.to(tl.float32, bitcast=True)


@triton.jit
def _plane(
    codes: tl.tensor, start: tl.tensor, PADDED: tl.constexpr, BITS: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of numbers of so many bits."""
    byte = (start * BITS // 8 + tl.arange(0, INPUTS * BITS // 8))[None, :]
    held = tl.load(codes + byte, byte < PADDED * BITS // 8, other=0).to(tl.int32)
    each = held[:, :, None] >> (tl.arange(0, 8 // BITS) * BITS)[None, None, :]
    return tl.reshape(each & ((1 << BITS) - 1), [OUTPUTS, INPUTS])


@triton.jit
def _half(at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    low, high = tl.load(at, wanted, other=0).to(tl.uint16), tl.load(at + 1, wanted, other=0).to(tl.uint16)
    return (low | high << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def weights_in_steps(
    codes: tl.tensor, headers: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, STEP: tl.constexpr,
    HEADER: tl.constexpr, MINIMA: tl.constexpr, MIDDLE: tl.constexpr, TABLE: tl.constexpr, UNIT: tl.constexpr,
    E2M1: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of weights in float32, for any format whose scales are not words. It may span several steps."""
    PADDED: tl.constexpr = (DEPTH + GROUP - 1) // GROUP * GROUP
    numbers = _plane(codes, start, PADDED, LOW, OUTPUTS, INPUTS)
    if HIGH > 0:
        numbers |= _plane(codes + PADDED * LOW // 8, start, PADDED, HIGH, OUTPUTS, INPUTS) << LOW
    if E2M1:  # a float of 4 bits, whose level is twice its value
        levels = ((numbers & 8) << 28 | (numbers & 7) << 22).to(tl.float32, bitcast=True) * 2.0**127
    else:
        if TABLE is not None:  # four levels to a word, counted from -128
            lower, upper = tl.where(numbers < 4, TABLE[0], TABLE[1]), tl.where(numbers < 12, TABLE[2], TABLE[3])
            numbers = (tl.where(numbers < 8, lower, upper) >> (numbers & 3) * 8 & 255) - 128
        levels = (numbers - MIDDLE).to(tl.float32)
    levels = tl.reshape(levels, [OUTPUTS, INPUTS // STEP, STEP])

    first = (start + tl.arange(0, INPUTS // STEP) * STEP)[None, :]
    header, wanted = headers + first // GROUP * HEADER, first < PADDED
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
def _widen(
    codes: tl.tensor, words: tl.tensor, out: tl.tensor, count: tl.tensor, codes_row: tl.tensor, words_row: tl.tensor,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORM: tl.constexpr, GROUP: tl.constexpr,
    WIDE: tl.constexpr, ZERO_STEP: tl.constexpr, PTX: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    STEP: tl.constexpr, HEADER: tl.constexpr, MINIMA: tl.constexpr, MIDDLE: tl.constexpr, TABLE: tl.constexpr,
    UNIT: tl.constexpr, E2M1: tl.constexpr,
) -> None:  # fmt: skip
    start, row = tl.program_id(0) * INPUTS, tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    line, j = tl.minimum(row, count - 1), (start + tl.arange(0, INPUTS))[None, :]
    codes_at, words_at = codes + (line * codes_row)[:, None], words + line * words_row
    if FORM == "steps":
        weights = weights_in_steps(
            codes_at, words_at[:, None], start, DEPTH, GROUP, OUTPUTS, INPUTS, LOW, HIGH, STEP, HEADER, MINIMA, MIDDLE,
            TABLE, UNIT, E2M1,
        )  # fmt: skip
    else:
        levels, scales = levels_and_scales(
            codes_at, words_at, start, out, FORM, GROUP, WIDE, ZERO_STEP, PTX, OUTPUTS, INPUTS
        )
        weights = levels.to(tl.float32) * scales[:, None]
    tl.store(out + (row * DEPTH)[:, None] + j, weights.to(out.dtype.element_ty), (row < count)[:, None] & (j < DEPTH))
