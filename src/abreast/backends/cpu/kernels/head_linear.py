"""A linear layer for each head, by the kernels of the usual ones."""

from abreast.backends.cpu.abi import LANES, MATMUL, UNIT
from abreast.backends.cpu.kernels.intrinsics import call_kernel, floats, inline, longs, record
from abreast.backends.cpu.kernels.records import as_frame, as_matmul, as_quantize
from abreast.backends.cpu.registry.latent_attention import HEAD_LINEAR, PASS_ROWS, RECORDS_BYTES
from abreast.backends.cpu.registry.matrices import QUANTIZE

as_head_linear = record(HEAD_LINEAR.dtype)
_MATMUL_BYTES, _QUANTIZE_BYTES = MATMUL.size, QUANTIZE.size


@inline
def _copy(to: int, source: int, size: int) -> None:
    for word in range(size // 8):
        longs(to)[word] = longs(source)[word]


def linear(op_at: int, frame_at: int, lo: int, hi: int, thread: int) -> None:
    """A head's inputs are quantized by themselves, so its results do not depend on the other heads of its rank."""
    op, frame = as_head_linear(op_at), as_frame(frame_at)
    matmul_at = frame.scratch + thread * frame.scratch_row
    quantize_at, own_frame_at = matmul_at + _MATMUL_BYTES, matmul_at + _MATMUL_BYTES + _QUANTIZE_BYTES
    matmul, quantize, own_frame = as_matmul(matmul_at), as_quantize(quantize_at), as_frame(own_frame_at)
    units = (op.width + UNIT - 1) // UNIT
    results, results_row = matmul_at + RECORDS_BYTES, 4 * (units * UNIT + LANES)
    codes = results + PASS_ROWS * results_row
    own_frame.scratch, own_frame.scratch_row = codes + PASS_ROWS * op.codes_row, 0
    _copy(matmul_at, op_at, _MATMUL_BYTES)
    if op.quantizer:
        _copy(quantize_at, op.quantize, _QUANTIZE_BYTES)
        quantize.x_row, quantize.out, quantize.out_row = op.x_row, codes, op.codes_row
        matmul.x, matmul.x_row = codes, op.codes_row
    ragged = op.width % UNIT != 0  # a tile writes whole units, and the last would reach into the next head
    if ragged:
        matmul.out, matmul.out_row = results, results_row

    for unit in range(lo, hi):
        head, part = unit // op.parts, unit % op.parts
        first, last = units * part // op.parts, units * (part + 1) // op.parts
        matmul.weight = op.weight + head * op.stride
        for row in range(0, frame.rows, PASS_ROWS):
            own_frame.rows = min(PASS_ROWS, frame.rows - row)
            x, out = op.x + row * op.x_row + 4 * head * op.depth, op.out + row * op.out_row + 4 * head * op.width
            if op.quantizer:
                quantize.x = x
                call_kernel(op.quantizer, quantize_at, own_frame_at, 0, own_frame.rows, thread)
            else:
                matmul.x = x
            if not ragged:
                matmul.out = out
            call_kernel(op.kernel, matmul_at, own_frame_at, first, last, thread)
            for r in range(own_frame.rows if ragged else 0):
                for j in range(first * UNIT, min(last * UNIT, op.width)):
                    floats(out + r * op.out_row)[j] = floats(results + r * results_row)[j]
