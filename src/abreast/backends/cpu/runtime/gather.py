"""A gather between two native calls, through any transport."""

import numpy as np

from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.distributed.transport import Transport
from abreast.program.ops import INT8_BLOCK, Gather


def gather(op: Gather, x: Array, out: Array, ids: Array, transport: Transport) -> None:
    """``x`` and ``out`` hold just the rows and columns that count. ``ids`` decide who owns each row of an embedding."""
    if op.by:
        owned = [(ids >= part.start) & (ids < part.stop) for part in op.parts]
        pieces = transport.gather(_bytes(x[owned[transport.rank]]), [4 * op.width * int(own.sum()) for own in owned])
        for own, piece in zip(owned, pieces, strict=True):
            out[own] = piece.view(np.float32).reshape(-1, op.width)
        return
    sizes = [len(x) * op.row_bytes(part, 4) for part in op.parts]
    pieces = transport.gather(_compress(x) if op.compress else _bytes(x), sizes, op.root)
    # A rank takes its own part from what it sent, so that all hold the same numbers.
    for part, piece in zip(op.parts, pieces, strict=False):
        values = _expand(piece, len(x)) if op.compress else piece.view(np.float32).reshape(len(x), -1)
        out[:, part.start : part.stop] = values[:, : len(part)]


def _bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _compress(x: Array) -> Array:
    padded = np.zeros((len(x), ceil_div(x.shape[1], INT8_BLOCK) * INT8_BLOCK), np.float32)
    padded[:, : x.shape[1]] = x
    blocks = padded.reshape(-1, INT8_BLOCK)
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / np.float32(127), np.float32(1e-30))
    with np.errstate(invalid="ignore"):  # NaN and infinity travel in the scale
        return np.concatenate((_bytes(scales), _bytes(np.rint(blocks / scales).astype(np.int8))))


def _expand(piece: Array, rows: int) -> Array:
    cut = 4 * (len(piece) // (INT8_BLOCK + 4))
    with np.errstate(invalid="ignore"):
        values: Array = piece[cut:].view(np.int8).reshape(-1, INT8_BLOCK) * piece[:cut].view(np.float32)[:, None]
    return values.reshape(rows, -1)
