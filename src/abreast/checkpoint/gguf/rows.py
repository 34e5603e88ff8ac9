"""Reads rows of a GGUF tensor, in any order. A memory map would count as resident memory."""

import itertools
import os

import numpy as np

from abreast.checkpoint.gguf.header import GgufTensor
from abreast.checkpoint.quantized.ggml import NotFinite
from abreast.checkpoint.quantized.matrix import damaged
from abreast.checkpoint.tensors import changed, opened
from abreast.core.step import Array


def raw_rows(tensor: GgufTensor, rows: Array) -> Array:
    """Their bytes. Each run of neighbours is one read, and all are announced so that the disk can overlap them."""
    wanted, back = np.unique(rows, return_inverse=True)
    size = tensor.size // tensor.rows
    assert wanted[0] >= 0 and wanted[-1] < tensor.rows
    data = np.empty((len(wanted), size), np.uint8)
    cuts = itertools.pairwise([0, *(np.flatnonzero(np.diff(wanted) > 1) + 1).tolist(), len(wanted)])
    runs = [(tensor.offset + int(wanted[start]) * size, data[start:stop].reshape(-1)) for start, stop in cuts]
    with opened(tensor) as file:
        for place, run in runs if len(runs) > 1 and hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(file.fileno(), place, len(run), os.POSIX_FADV_WILLNEED)
        for place, run in runs:
            file.seek(place)
            if file.readinto(run.data) != len(run):
                raise changed(tensor)
    return data if np.array_equal(wanted, rows) else data[back]


def widened(tensor: GgufTensor, rows: Array | None = None) -> Array:
    """Those rows, or all, in float32."""
    try:
        values = tensor.kind.floats(raw_rows(tensor, np.arange(tensor.rows) if rows is None else rows))
    except NotFinite:
        raise damaged(tensor) from None
    if not np.isfinite(values).all():
        raise damaged(tensor)
    return values
