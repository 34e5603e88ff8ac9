"""Random blocks of GGML's types, and the gguf package as the oracle for them."""

import gguf
import numpy as np

from abreast.checkpoint.quantized.ggml import TYPES

BLOCK_TYPES = {kind.name: kind for kind in TYPES.values() if kind.size > 1}


def widened(kind, raw):
    with np.errstate(all="ignore"):
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[kind.name])


def random_rows(kind, rows, columns):
    """Random bytes, of which those blocks are kept whose weights are of a usual size."""
    rng, count, kept = np.random.default_rng(0), rows * columns // kind.size, []
    while sum(map(len, kept)) < count:
        blocks = rng.integers(0, 256, (4 * count, kind.bytes), np.uint8)
        largest = np.abs(widened(kind, blocks)).max(1)
        kept.append(blocks[(largest > 1 / 16) & (largest < 4)])
    return np.concatenate(kept)[:count].reshape(rows, -1)
