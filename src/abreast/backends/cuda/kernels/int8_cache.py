"""What an int8 KV cache needs before attention: rotating queries and keys, and rounding keys and values."""

import triton
import triton.language as tl

from abreast.backends.cuda.kernels.rows import in_floats
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.ops.attention import hadamard_factors
from abreast.backends.torch.table import kernel
from abreast.program.ops import Hadamard, Store

_COLUMNS = 512


@kernel("int8 cache", Hadamard)
def hadamard(frame: Frame, op: Hadamard) -> None:
    x = frame[op.x]
    out = frame.values[op.out] = x.new_empty(x.shape)
    _hadamard[len(x), triton.cdiv(x.shape[1], _COLUMNS)](
        x, hadamard_factors(frame, op), out, x.stride(0), WIDTH=x.shape[1], DIM=op.grain, RUN=op.run,
        ROUNDS=op.run.bit_length() - 1, COLUMNS=_COLUMNS,
    )  # fmt: skip


@triton.jit
def _hadamard(
    x: tl.tensor, factors: tl.tensor, out: tl.tensor, x_row: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr,
    RUN: tl.constexpr, ROUNDS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each round puts the sums of neighbours in a run's first half, and their differences in its second."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    runs = tl.load(x + row * x_row + column, column < WIDTH, other=0.0).to(tl.float32) * tl.load(factors + column % DIM)
    for _ in tl.static_range(ROUNDS):
        even, odd = tl.split(tl.reshape(runs, [COLUMNS // RUN, RUN // 2, 2]))
        runs = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), [COLUMNS])
    tl.store(out + row * WIDTH + column, runs.to(out.dtype.element_ty), column < WIDTH)


@kernel("int8 cache", Store, when=lambda table, op: not in_floats(table, op))
def store(frame: Frame, op: Store) -> None:
    keys, values, dims = frame[op.keys], frame[op.values], triton.next_power_of_2(op.cache.head_dim)
    tile = max(1, _COLUMNS // dims)
    _store[len(keys), triton.cdiv(op.cache.heads, tile)](
        keys, values, *frame.caches[op.cache], *frame.caches[op.cache.scales], frame.slots(op.cache), keys.stride(0),
        values.stride(0), HEADS=op.cache.heads, DIM=op.cache.head_dim, TILE=tile, DIMS=dims,
    )  # fmt: skip


@triton.jit
def _round(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, slot: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    TILE: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """Exactly as the plain op does. A NaN or an infinity goes on in the scale."""
    head, d = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, DIMS)[None, :]
    real = (head < HEADS) & (d < DIM)
    wide = tl.load(x + head * DIM + d, real, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-30) * (1 / 127)
    tl.store(scales + slot * HEADS + head, scale + tl.sum(wide * 0.0, 1, keep_dims=True), head < HEADS)
    rounded = tl.floor(tl.div_rn(wide, tl.broadcast_to(scale, wide.shape)) + 0.5)
    tl.store(codes + (slot * HEADS + head) * DIM + d, rounded.to(tl.int8), real)


@triton.jit
def _store(
    k: tl.tensor, v: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    slots: tl.tensor, k_row: tl.tensor, v_row: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    _round(k + row * k_row, keys, key_scales, slot, HEADS, DIM, TILE, DIMS)
    _round(v + row * v_row, values, value_scales, slot, HEADS, DIM, TILE, DIMS)
