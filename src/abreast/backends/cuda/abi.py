"""The records that the host and the kernels share. They are made of 32-bit words, and offsets count those."""

from typing import NamedTuple

import numpy as np

BLOCK = np.dtype([(name, "i4") for name in ("row", "count", "table", "first")])
"""One program's part of attention. A sequence has ``count`` tokens from ``row`` on, and its pages at ``table``.

For one KV head, its queries are its tokens times the head's group. The block takes a tile of them from ``first`` on."""

DRAW = np.dtype(
    [(name, "i4") for name in ("row", "target", "top", "edits_at", "edits", "mask_at", "top_k")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p", "noise")]
    + [("unused", "i4")]
)
"""A pick, with offsets into the feed in place of its indices."""

MOST_TOP = 32
"""The sampler takes a pass over the row for each top logprob. For more than these, the row is sorted."""
TOKEN, LOGPROB, RANK, SHIFT, TOP_TOKENS = range(5)
TOP_LOGPROBS = TOP_TOKENS + MOST_TOP
RESULT_WORDS = TOP_LOGPROBS + MOST_TOP
"""A row of the sampler's results. ``SHIFT`` is what turns a logit into a logprob."""

FEW_ROWS = 16
"""Up to here a matmul is bound by reading its weights, and takes the smallest tile."""


class Tiling(NamedTuple):
    """What kernels may choose their tiles by, besides their shapes."""

    fixed: bool
    """Sums must take one order, whatever the batch and the shard."""
    processors: int
    """Of the GPU. Small launches split their sums to keep this many busy."""

    def query_tile(self, decoding: bool) -> int:
        return 16 if decoding and not self.fixed else 64

    def splits(self, programs: int, most: int) -> int:
        return 1 if self.fixed else max(1, min(most, 2 * self.processors // programs))
