"""One matmul for dense and quantized weights, and for experts.

A program owns a tile of the output, and sums along the input in order. Where scales are words, a tile lies within one
group, so its codes less their zero are exact in 16 bits, and the scale is applied once, to the sum. Other formats have
steps of 16 or 32 inputs, too few for a tile. Their weights are widened in registers, to the type of the activations.

The weights are the left operand, since Hopper's tensor cores take only that one from registers, and want 64 rows of it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda.abi import FEW_ROWS, SCRATCH_BYTES, Tiling
from abreast.backends.cuda.buffers import views
from abreast.backends.cuda.kernels import widening
from abreast.backends.cuda.kernels.widening import levels_and_scales, weights_in_steps
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.quantized import Quantized
from abreast.backends.torch.table import MATMUL, Batch, Variant, kernel, run_linears
from abreast.program.ops import HeadLinear, Linear

_MOST_SPLITS = tl.constexpr(8)
_COLUMNS = 1024


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int = 4
    stages: int = 3
    fill: int = 2
    """The programs for each processor that splitting the sum aims at."""


def _default(tiling: Tiling, rows: float) -> Tile:
    """``rows`` are those of one expert, on average."""
    few = rows <= FEW_ROWS and not tiling.fixed
    if tiling.scalar:
        return Tile(16, 64, 32) if few else Tile(64, 64, 32, 8)
    if few:  # bound by memory, so as many bytes as may be are in flight
        return Tile(16, 64, 128, stages=4 if tiling.shared > 64 << 10 else 2, fill=4)
    return Tile(64, 64, 64) if tiling.fixed else Tile(64, 128, 64, 8)


def tile_variants(launch: Callable[..., None], tiling: Tiling, rows: float) -> dict[str, Variant]:
    """Another ``fill`` needs no compiling."""
    tile = _default(tiling, rows)
    tiles = [tile._replace(fill=fill) for fill in (0, 2, 4) if rows <= 64 and fill != tile.fill]
    if tiling.scalar:
        tiles += [Tile(16, 32, 16), Tile(32, 64, 16)]
    elif rows <= FEW_ROWS:
        tiles += [Tile(16, 64, 256, fill=4), Tile(16, 128, 128)]
    elif rows <= 32:
        tiles += [Tile(32, 64, 128, stages=4, fill=4)]
    elif rows <= 64:
        tiles += [Tile(64, 64, 128)]
    else:
        tiles += [Tile(128, 128, 128, 8)]
    return {repr(it): Variant(functools.partial(launch, tile=it)) for it in tiles}


def _variants(frame: Frame, *layers: Linear) -> dict[str, Variant]:
    rows, quantized = len(frame[layers[0].x]), isinstance(frame.weights[layers[0].weight], Quantized)
    found = tile_variants(linears, views(frame).tiling, rows) if quantized or rows <= 64 else {}
    return found | ({"widened, then cuBLAS": Variant(widened_linears)} if quantized and rows > 64 else {})


def matmul_batches(op: Linear | HeadLinear, processors: int) -> list[Batch]:
    return [Batch(1, 1), Batch(1, FEW_ROWS), Batch(1, FEW_ROWS + 21)]


_SETTINGS = {"batches": matmul_batches, "variants": _variants}


@kernel(MATMUL, Linear, when=lambda table, op: not table.source.form(op.weight), **_SETTINGS)
@kernel("quantized matmul", Linear, when=lambda table, op: bool(table.source.form(op.weight)), **_SETTINGS)
def linears(frame: Frame, *layers: Linear, tile: Tile | None = None) -> None:
    run_linears(frame, *layers, multiply=functools.partial(matmul, tiling=views(frame).tiling, tile=tile))


def widened_linears(frame: Frame, *layers: Linear) -> None:
    run_linears(frame, *layers, multiply=functools.partial(widening.widened_matmul, tiling=views(frame).tiling))


def matmul(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, tiling: Tiling, tile: Tile | None = None
) -> Tensor:
    return grouped_matmul(x, [weight], [] if bias is None else [bias], tiling, tile)


def grouped_matmul(
    x: Tensor, weights: Sequence[Tensor | Quantized], biases: Sequence[Tensor], tiling: Tiling, tile: Tile | None,
    starts: Tensor | None = None, owners: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The products with one weight, or side by side with two of one shape and form.

    With ``starts``, the experts' matrices and biases lie end to end, and expert e has the rows from starts[e] on. With
    ``owners``, those name the rows of ``x``.
    """
    weights = [weight.to(x.device, non_blocking=True) for weight in weights]
    if isinstance(weights[0], Quantized) and weights[0].order is not None:
        x = x[:, weights[0].order]
    count, experts = len(x if owners is None else owners), 1 if starts is None else len(starts) - 1
    tile, held = tile or _default(tiling, count / experts), [widening.codes_and_words(it) for it in weights]
    (codes, words), inputs = held[0], widening.fitting_inputs(weights[0], tile.inputs)
    width = len(codes) // experts
    tiles = triton.cdiv(count, tile.rows) if starts is None else count // tile.rows + min(experts, count)
    columns, out = len(weights) * triton.cdiv(width, tile.outputs), x.new_empty(count, len(weights) * width)
    most = min(_MOST_SPLITS.value, x.shape[1] // (4 * inputs), SCRATCH_BYTES // (4 * out.numel()))
    splits = tiling.splits(tiles * columns, most, tile.fill)
    # What is absent gets a pointer that is never read.
    parts = x.new_empty((splits, *out.shape) if splits > 1 else 1, dtype=torch.float32)
    offsets = biases or [x]
    _matmul[tiles, columns, splits](
        x, codes, words, offsets[0], *held[-1], offsets[-1], x if starts is None else starts,
        x if owners is None else owners, out, parts, count, x.stride(0), codes.stride(0), words.stride(0), WIDTH=width,
        DEPTH=x.shape[1], WEIGHTS=len(weights), BIASED=bool(biases), GATHER=owners is not None,
        EXPERTS=0 if starts is None else experts, SLOTS=triton.next_power_of_2(experts), ROWS=tile.rows,
        OUTPUTS=tile.outputs, INPUTS=inputs, num_warps=tile.warps, num_stages=tile.stages,
        **widening.form_of(weights[0], tiling),
    )  # fmt: skip
    if splits > 1:
        _join[(triton.cdiv(out.numel(), _COLUMNS),)](parts, out, splits, count, WIDTH=out.shape[1], COLUMNS=_COLUMNS)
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


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x: tl.tensor, codes: tl.tensor, words: tl.tensor, bias: tl.tensor, other_codes: tl.tensor, other_words: tl.tensor,
    other_bias: tl.tensor, starts: tl.tensor, owners: tl.tensor, out: tl.tensor, parts: tl.tensor, count: tl.tensor,
    x_row: tl.tensor, codes_row: tl.tensor, words_row: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    WEIGHTS: tl.constexpr, BIASED: tl.constexpr, GATHER: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORM: tl.constexpr, GROUP: tl.constexpr,
    WIDE: tl.constexpr, ZERO_STEP: tl.constexpr, PTX: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    STEP: tl.constexpr, HEADER: tl.constexpr, MINIMA: tl.constexpr, MIDDLE: tl.constexpr, TABLE: tl.constexpr,
    UNIT: tl.constexpr, E2M1: tl.constexpr,
) -> None:  # fmt: skip
    which, column = tl.program_id(1) % WEIGHTS, tl.program_id(1) // WEIGHTS * OUTPUTS + tl.arange(0, OUTPUTS)
    if which == 1:
        codes, words, bias = other_codes, other_words, other_bias
    line = tl.minimum(column, WIDTH - 1).to(tl.int64)  # spare columns repeat the last, so that loads need no mask
    if EXPERTS:
        expert, first, last = _own_rows(starts, EXPERTS, SLOTS, ROWS)
        if first == last:
            return
        line += expert * WIDTH
    else:
        first, last = tl.program_id(0) * ROWS, count
    row = first + tl.arange(0, ROWS)
    source = tl.load(owners + row, row < last, other=0) if GATHER else row
    x_at, codes_at = x + (source.to(tl.int64) * x_row)[:, None], codes + (line * codes_row)[:, None]
    words_at, share = words + line * words_row, tl.cdiv((DEPTH + INPUTS - 1) // INPUTS, tl.num_programs(2))

    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    begin = tl.program_id(2) * share
    for tile in range(begin, tl.minimum(begin + share, (DEPTH + INPUTS - 1) // INPUTS)):
        start = tile * INPUTS
        j = (start + tl.arange(0, INPUTS))[None, :]
        inside = j < DEPTH
        inputs = tl.trans(tl.load(x_at + j, (row < last)[:, None] & inside, other=0.0))
        if FORM == "dense":
            sums = tl.dot(tl.load(codes_at + j, inside, other=0.0), inputs, sums, input_precision="ieee")
        elif FORM == "steps":
            weights = weights_in_steps(
                codes_at, words_at[:, None], start, DEPTH, GROUP, OUTPUTS, INPUTS, LOW, HIGH, STEP, HEADER, MINIMA,
                MIDDLE, TABLE, UNIT, E2M1,
            )  # fmt: skip
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
        else:
            levels, scales = levels_and_scales(
                codes_at, words_at, start, x, FORM, GROUP, WIDE, ZERO_STEP, PTX, OUTPUTS, INPUTS
            )
            sums += tl.dot(levels, inputs, input_precision="ieee") * scales[:, None]

    if BIASED:
        sums += tl.where(tl.program_id(2) == 0, tl.load(bias + line).to(tl.float32), 0.0)[:, None]
    at = (row.to(tl.int64) * (WEIGHTS * WIDTH))[None, :] + (which * WIDTH + column)[:, None]
    kept = (row < last)[None, :] & (column < WIDTH)[:, None]
    if tl.num_programs(2) > 1:
        tl.store(parts + tl.program_id(2) * count * (WEIGHTS * WIDTH) + at, sums, kept)
    else:
        tl.store(out + at, sums.to(out.dtype.element_ty), kept)


@triton.jit(do_not_specialize=["splits", "count"])
def _join(
    parts: tl.tensor, out: tl.tensor, splits: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    j, size = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), count * WIDTH
    sums = tl.zeros([COLUMNS], tl.float32)
    for split in tl.static_range(_MOST_SPLITS):  # all loads are in flight at once
        sums += tl.load(parts + split * size + j, j < tl.where(split < splits, size, 0), other=0.0)
    tl.store(out + j, sums.to(out.dtype.element_ty), j < size)
