"""The ops that carry a recurrent state. A program takes some columns of one sequence through all its tokens.

Each token's arithmetic is the same wherever a step begins, and whatever else the step holds.
"""

import triton
import triton.language as tl

from abreast.backends.cuda.buffers import views
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.table import Batch, kernel
from abreast.core.step import NULL_STATE
from abreast.program.ops.recurrent import UNIT_LENGTH_EPS, Conv, GatedDelta, Scan, SelectiveScan, Wkv, state_row

_NULL = tl.constexpr(NULL_STATE)
_EPS = tl.constexpr(UNIT_LENGTH_EPS)
_NO_EXPONENT = tl.constexpr(-1e30)
_CONV_TILE, _CONV_TOKENS = 1024, 32
_SCAN_COLUMNS, _SCAN_TILE = 16, 2048
"""One warp holds that many floats of a state in its registers, so that a sum down the keys waits for no other warp."""
_WKV_COLUMNS = 64


def _batches(op: Conv | Scan | Wkv, processors: int) -> list[Batch]:
    return [Batch(3, 1), Batch(2, _CONV_TOKENS + 2 if isinstance(op, Conv) else 3)]


@kernel("conv", Conv, when=lambda table, op: op.function in (None, "silu"), batches=_batches)
def conv(frame: Frame, op: Conv) -> None:
    x, step, width = frame[op.x], views(frame), op.x.width
    out = frame.values[op.out] = x.new_empty(x.shape)
    # What is absent gets a pointer that is never read.
    taps, bias = frame.weights.joined[op.taps[0]] if op.taps else x, frame.weights.vector(op.bias) if op.bias else x
    tokens = 1 if step.decoding else _CONV_TOKENS
    _conv[len(step.first_rows) - 1, triton.cdiv(width, _CONV_TILE // tokens)](
        x, taps, bias, out, frame.states[op.state], step.first_rows, step.state_in, step.state_out, x.stride(0),
        WIDTH=width, PADDED=state_row(width), KEPT=op.kept, SHIFT=not op.taps, BIASED=bool(op.bias),
        SILU=bool(op.function), TOKENS=tokens, COLUMNS=_CONV_TILE // tokens,
    )  # fmt: skip


@triton.jit
def _conv(
    x: tl.tensor, taps: tl.tensor, bias: tl.tensor, out: tl.tensor, states: tl.tensor, first_rows: tl.tensor,
    state_in: tl.tensor, state_out: tl.tensor, x_row: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    KEPT: tl.constexpr, SHIFT: tl.constexpr, BIASED: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, j = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, stop, slot = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1), tl.load(state_in + sequence)
    before, held = states + slot.to(tl.int64) * KEPT * PADDED + j, j < tl.where(slot == _NULL, 0, WIDTH)
    for first in range(start, stop, TOKENS):
        rows = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        real, slots = (rows < stop) & (j < WIDTH), tl.load(state_out + rows, rows < stop, other=_NULL).to(tl.int64)
        sums = tl.zeros([TOKENS, COLUMNS], tl.float32)
        if BIASED:
            sums += tl.load(bias + j, j < WIDTH, other=0.0).to(tl.float32)
        # Oldest first, so that a state which is updated in place is read before it is overwritten.
        for tap in tl.static_range(KEPT + 1):
            source = rows - KEPT + tap
            new = tl.load(x + source * x_row + j, real & (source >= start), other=0.0).to(tl.float32)
            old = tl.load(before + (source - start + KEPT) * PADDED, held & (source < start), other=0.0)
            value = tl.where(source < start, old, new)
            if not SHIFT:
                weight = tl.load(taps + tap * WIDTH + j, j < WIDTH, other=0.0).to(tl.float32)
                sums = tl.fma(value, tl.broadcast_to(weight, value.shape), sums)
            elif tap == 0:
                sums = value
            if tap > 0:
                tl.debug_barrier()
                tl.store(states + (slots * KEPT + tap - 1) * PADDED + j, value, real & (slots != _NULL))
        if SILU:
            sums = sums * tl.sigmoid(sums)
        tl.store(out + rows * WIDTH + j, sums.to(out.dtype.element_ty), real)


@kernel("scan", GatedDelta, batches=_batches)
@kernel("scan", SelectiveScan, batches=_batches)
def scan(frame: Frame, op: Scan) -> None:
    inputs, step = [frame[it] for it in (op.queries, op.keys, op.values, op.steps, op.gates[-1])], views(frame)
    mamba, keys = op if isinstance(op, SelectiveScan) else None, triton.next_power_of_2(op.key_dim)
    vectors = map(frame.weights.vector, (op.log_rate, op.step_bias, mamba.direct if mamba else op.log_rate))
    limits = (mamba.least_step, min(mamba.most_step, 1e30)) if mamba else (0.0, 0.0)
    out = frame.values[op.out] = inputs[2].new_empty(inputs[2].shape)
    _scan[len(step.first_rows) - 1, op.heads, triton.cdiv(op.grain, _SCAN_COLUMNS)](
        *inputs, *vectors, out, frame.states[op.state], step.first_rows, step.state_in, step.state_out,
        *(it.stride(0) for it in inputs), *limits,
        HEADS=op.heads, KEY_DIM=op.key_dim, DIM=op.grain, PADDED=state_row(op.grain), GROUP=op.group, SKIP=op.skip,
        DELTA=not mamba, KEYS=keys, COLUMNS=_SCAN_COLUMNS, num_warps=max(1, min(8, keys * _SCAN_COLUMNS // _SCAN_TILE)),
    )  # fmt: skip


@triton.jit
def _scan(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor, strengths: tl.tensor, log_rate: tl.tensor,
    step_bias: tl.tensor, direct: tl.tensor, out: tl.tensor, states: tl.tensor, first_rows: tl.tensor,
    state_in: tl.tensor, state_out: tl.tensor, queries_row: tl.tensor, keys_row: tl.tensor, values_row: tl.tensor,
    steps_row: tl.tensor, strengths_row: tl.tensor, least_step: tl.tensor, most_step: tl.tensor, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, GROUP: tl.constexpr, SKIP: tl.constexpr,
    DELTA: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, head, i = tl.program_id(0), tl.program_id(1), tl.arange(0, KEYS)
    j, shared = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS), (head + SKIP) // GROUP * KEY_DIM + i
    start, stop, slot = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1), tl.load(state_in + sequence)
    own = states + (head * KEY_DIM + i[:, None]) * PADDED + j[None, :]
    inside = (i < KEY_DIM)[:, None] & (j < DIM)[None, :]
    held = inside & (j < tl.where(slot == _NULL, 0, DIM))[None, :]
    state = tl.load(own + slot.to(tl.int64) * HEADS * KEY_DIM * PADDED, held, other=0.0)
    rate, offset = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    tl.debug_barrier()
    for row in tl.range(start.to(tl.int64), stop.to(tl.int64), num_stages=3):
        query = tl.load(queries + row * queries_row + shared, i < KEY_DIM, other=0.0).to(tl.float32)
        key = tl.load(keys + row * keys_row + shared, i < KEY_DIM, other=0.0).to(tl.float32)
        value = tl.load(values + row * values_row + head * DIM + j, j < DIM, other=0.0).to(tl.float32)
        x = tl.load(steps + row * steps_row + head).to(tl.float32) + offset
        # Far below 0, adding 1 would lose the digits of exp x, which is then the result.
        step = tl.where(x < -9, tl.exp(x), tl.where(x < 0, 0.0, x) + tl.log(1 + tl.exp(-tl.abs(x))))
        if DELTA:
            query /= tl.sqrt((tl.sum(query * query, 0) + _EPS) * KEY_DIM)
            key /= tl.sqrt(tl.sum(key * key, 0) + _EPS)
            state *= tl.exp(-rate * step)
            strength = tl.sigmoid(tl.load(strengths + row * strengths_row + head).to(tl.float32))
            state += key[:, None] * (strength * (value - tl.sum(state * key[:, None], 0)))[None, :]
            result = tl.sum(state * query[:, None], 0)
        else:
            step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
            state = state * tl.exp(-rate * step) + key[:, None] * (step * value)[None, :]
            result = tl.sum(state * query[:, None], 0) + value * tl.load(direct + head).to(tl.float32)
        tl.store(out + (row * HEADS + head) * DIM + j, result.to(out.dtype.element_ty), j < DIM)
        after = tl.load(state_out + row)
        if after != _NULL:
            tl.store(own + after.to(tl.int64) * HEADS * KEY_DIM * PADDED, state, inside)


@kernel("wkv", Wkv, batches=_batches)
def wkv(frame: Frame, op: Wkv) -> None:
    keys, values, step, width = frame[op.keys], frame[op.values], views(frame), op.out.width
    out = frame.values[op.out] = values.new_empty(values.shape)
    _wkv[len(step.first_rows) - 1, triton.cdiv(width, _WKV_COLUMNS)](
        keys, values, *map(frame.weights.vector, (op.log_rate, op.bonus)), out, frame.states[op.state], step.first_rows,
        step.state_in, step.state_out, keys.stride(0), values.stride(0), WIDTH=width, PADDED=state_row(width),
        COLUMNS=_WKV_COLUMNS, num_warps=1,
    )  # fmt: skip


@triton.jit
def _wkv(
    keys: tl.tensor, values: tl.tensor, log_rate: tl.tensor, bonus: tl.tensor, out: tl.tensor, states: tl.tensor,
    first_rows: tl.tensor, state_in: tl.tensor, state_out: tl.tensor, keys_row: tl.tensor, values_row: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, j = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop, slot = tl.load(first_rows + sequence), tl.load(first_rows + sequence + 1), tl.load(state_in + sequence)
    before, real = states + slot.to(tl.int64) * 3 * PADDED + j, j < WIDTH
    held = j < tl.where(slot == _NULL, 0, WIDTH)
    above = tl.load(before, held, other=0.0)
    below = tl.load(before + PADDED, held, other=0.0)
    exponent = tl.load(before + 2 * PADDED, held, other=_NO_EXPONENT)
    rate = tl.exp(tl.load(log_rate + j, real, other=0.0).to(tl.float32))
    extra = tl.load(bonus + j, real, other=0.0).to(tl.float32)
    for row in tl.range(start.to(tl.int64), stop.to(tl.int64), num_stages=3):
        key = tl.load(keys + row * keys_row + j, real, other=0.0).to(tl.float32)
        value = tl.load(values + row * values_row + j, real, other=0.0).to(tl.float32)
        top = tl.maximum(exponent, key + extra)
        old, new = tl.exp(exponent - top), tl.exp(key + extra - top)
        result = (old * above + new * value) / (old * below + new)
        tl.store(out + row * WIDTH + j, result.to(out.dtype.element_ty), real)
        top = tl.maximum(exponent - rate, key)
        old, new = tl.exp(exponent - rate - top), tl.exp(key - top)
        above, below, exponent = old * above + new * value, old * below + new, top
        after = tl.load(state_out + row)
        place, kept = states + after.to(tl.int64) * 3 * PADDED + j, j < tl.where(after == _NULL, 0, WIDTH)
        tl.store(place, above, kept)
        tl.store(place + PADDED, below, kept)
        tl.store(place + 2 * PADDED, exponent, kept)
