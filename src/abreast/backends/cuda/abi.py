"""The records that the host and the kernels share. They are made of 32-bit words, and offsets count those."""

from typing import NamedTuple

import numpy as np

from abreast.program.ops import Attend, AttendLatent
from abreast.program.program import Program

BLOCK = np.dtype([(name, "i4") for name in ("row", "count", "table", "first")])
"""One program's part of attention. A sequence has ``count`` tokens from ``row`` on, and its pages at ``table``.

For one KV head, its queries are its tokens times the head's group. The block takes a tile of them from ``first`` on."""
BLOCK_TABLE = 2
"""The word of a block that holds ``table``."""

MOST_TOP = 32
"""The sampler takes a pass over the row for each top logprob. For more than these, the row is sorted."""
TOKEN, LOGPROB, RANK, SHIFT, TOP_TOKENS = range(5)
TOP_LOGPROBS = TOP_TOKENS + MOST_TOP
RESULT_WORDS = TOP_LOGPROBS + MOST_TOP
"""A row of the sampler's results. ``SHIFT`` is what turns a logit into a logprob."""

FEW_ROWS = 16
"""Up to here a matmul is bound by reading its weights, and takes the smallest tile."""
SCRATCH_BYTES = 64 << 20
"""The most that one launch takes besides its results: for the parts of a split sum, or for widened weights."""


class Layout(NamedTuple):
    """Attention layers that agree in this share their blocks."""

    group: int
    """Of the KV cache."""
    queries: int
    """The query heads of one KV head."""
    head_dim: int
    """Of the values."""

    @classmethod
    def of(cls, op: Attend | AttendLatent, program: Program) -> "Layout":
        return cls(program.group(op.cache), op.group, op.grain)


def layouts(program: Program) -> list[Layout]:
    return sorted({Layout.of(op, program) for op in program.body if isinstance(op, Attend | AttendLatent)})


class Tiling(NamedTuple):
    """What kernels may choose their tiles by, besides their shapes."""

    fixed: bool
    """Sums must take one order, whatever the batch and the shard."""
    itemsize: int
    processors: int
    """Of the GPU. Small launches split their sums to keep this many busy."""
    shared: int
    """The bytes of shared memory that a program may count on. Tuning may find that there are more."""
    scalar: bool
    """Tiles are multiplied without tensor cores. Both operands then lie in registers, so tiles must be small."""
    ptx: bool
    """Kernels are compiled for an NVIDIA GPU."""

    def query_tile(self, decoding: bool, head_dim: int) -> int:
        """At most 32 KiB of queries, which wait in shared memory."""
        fitting = 32768 // self.itemsize >> (head_dim - 1).bit_length()
        return 16 if self.scalar or (decoding and not self.fixed) else max(16, min(64, fitting))

    def splits(self, programs: int, most: int, fill: int) -> int:
        return 1 if self.fixed else max(1, min(most, fill * self.processors // programs))
