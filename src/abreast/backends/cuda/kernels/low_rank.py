"""LoRA adapters, in two launches: the thin product, and then the wide one, which is added in place.

A program takes a tile of rows and one slot, and ends at once if none of those rows has that slot. The thin product's
sum is split in a way that follows from the layer alone, so a row's bits do not depend on its batch.
"""

import torch
import triton
import triton.language as tl

from abreast.backends.torch.ops import Frame
from abreast.backends.torch.ops.low_rank import slots_of_rows
from abreast.backends.torch.table import Batch, kernel
from abreast.program.ops import LowRank

_ROWS, _RANKS, _INPUTS, _OUTPUTS = 16, 16, 128, 256
_MOST_SPLITS = 8


@kernel("LoRA", LowRank, batches=lambda op, processors: [Batch(1, 1), Batch(3, 7)])
def low_rank(frame: Frame, op: LowRank) -> None:
    y = frame.values[op.out] = frame[op.y]
    if (slots := slots_of_rows(frame)) is None:
        return
    x, (down, up), rank = frame[op.x], frame.weights.adapters[op.layer], op.layer.rank
    splits, grid = max(1, min(_MOST_SPLITS, op.x.width // (4 * _INPUTS))), (triton.cdiv(len(x), _ROWS), len(down))
    thin = x.new_empty(len(x), splits, rank, dtype=torch.float32)
    sizes = {"RANK": rank, "SPLITS": splits, "ROWS": _ROWS, "RANKS": _RANKS}
    _thin[(*grid, splits * triton.cdiv(rank, _RANKS))](
        x, down, slots, thin, len(x), x.stride(0), DEPTH=op.x.width, INPUTS=_INPUTS, **sizes
    )
    _wide[(*grid, triton.cdiv(op.y.width, _OUTPUTS))](
        thin, up, slots, y, len(x), y.stride(0), WIDTH=op.y.width, OUTPUTS=_OUTPUTS, **sizes
    )


@triton.jit
def _own_rows(slots: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's rows, and which of them have this program's slot."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return row.to(tl.int64), tl.load(slots + row, row < count, other=0) == tl.program_id(1) + 1


@triton.jit(do_not_specialize=["count"])
def _thin(
    x: tl.tensor, down: tl.tensor, slots: tl.tensor, thin: tl.tensor, count: tl.tensor, x_row: tl.tensor,
    DEPTH: tl.constexpr, INPUTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:  # fmt: skip
    row, own = _own_rows(slots, count, ROWS)
    if tl.sum(own.to(tl.int32), 0) == 0:
        return
    split, r = tl.program_id(2) % SPLITS, tl.program_id(2) // SPLITS * RANKS + tl.arange(0, RANKS)
    down_at = down + ((tl.program_id(1) * RANK + r).to(tl.int64) * DEPTH)[:, None]
    sums = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(0, DEPTH, SPLITS * INPUTS):
        j = (start + split * INPUTS + tl.arange(0, INPUTS))[None, :]
        inputs = tl.load(x + (row * x_row)[:, None] + j, own[:, None] & (j < DEPTH), other=0.0)
        weights = tl.load(down_at + j, (r < RANK)[:, None] & (j < DEPTH), other=0.0)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
    tl.store(thin + ((row * SPLITS + split) * RANK)[:, None] + r[None, :], sums, own[:, None] & (r < RANK)[None, :])


@triton.jit(do_not_specialize=["count"])
def _wide(
    thin: tl.tensor, up: tl.tensor, slots: tl.tensor, y: tl.tensor, count: tl.tensor, y_row: tl.tensor,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:  # fmt: skip
    row, own = _own_rows(slots, count, ROWS)
    if tl.sum(own.to(tl.int32), 0) == 0:
        return
    j = (tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for start in range(0, RANK, RANKS):
        r = start + tl.arange(0, RANKS)
        inputs = tl.zeros([ROWS, RANKS], tl.float32)
        for split in range(SPLITS):
            at = thin + ((row * SPLITS + split) * RANK)[:, None] + r[None, :]
            inputs += tl.load(at, own[:, None] & (r < RANK)[None, :], other=0.0)
        up_at = up + ((tl.program_id(1) * RANK + r).to(tl.int64) * WIDTH)[:, None]
        weights = tl.load(up_at + j, (r < RANK)[:, None] & (j < WIDTH), other=0.0)
        sums = tl.dot(inputs.to(weights.dtype), weights, sums, input_precision="ieee")
    y_at, kept = y + (row * y_row)[:, None] + j, own[:, None] & (j < WIDTH)
    tl.store(y_at, (tl.load(y_at, kept, other=0.0).to(tl.float32) + sums).to(y.dtype.element_ty), kept)
