"""The records and constants that Python and the kernels share. Addresses and strides are in bytes."""

from typing import Any

import numpy as np

LANES = 16
"""The width of every vector, on every CPU. A narrower CPU splits it, which changes no sum's order."""
UNIT = 2 * LANES
"""A matrix is packed in panels of LANES output columns. Threads share it out in units of two panels."""
QUERY_BLOCK = 16
"""The most tokens of one sequence that attend together."""
KEY_CHUNK = 256
"""Keys are taken in chunks that begin at multiples of this, so a token's sums depend on its position alone."""
MOST_TILE_ROWS = 8
LINE = 128
"""Words that different threads write lie this far apart."""


def _record(whole: str, real: str = "") -> np.dtype[Any]:
    return np.dtype([(name, "i8") for name in whole.split()] + [(name, "f8") for name in real.split()])


OP = _record(
    "kernel first_unit units x x_row y y_row out out_row weight bias width depth variant "
    "cache page_bytes head_bytes head_dim group window first count board "
    "panel half groups codes word_bytes inner stride passing",
    "scale cap",
)
"""One op. ``width`` counts the columns that it writes, and ``depth`` those that it sums over.

``first`` and ``count`` place a rank's share in the whole: its ids, its columns or its heads.
``panel`` and ``half`` are the bytes from one unit of a matrix to the next, and to the second panel of the same.
Weights are ``passing`` if no cache would hold them until the next step."""

FRAME = _record(
    "rows tokens positions slots blocks block_count tables table_row "
    "picks edits masks mask_row words starts scratch scratch_row partials partial_head arrivals "
    "expert_starts places shares owners"
)
"""What changes from step to step, and each thread's row of scratch.

The last four are the routing: each expert's first row, each token's rows, their shares, and each row's expert."""

QUERIES = np.dtype([(name, "i4") for name in ("row", "count", "sequence", "chunk", "partial")])
"""Some tokens of a sequence, and the one chunk of keys that they attend to, or ALL_CHUNKS.

Their results for chunk c then lie at ``partial + c * count`` among the frame's ``partials``, counted in tokens."""
ALL_CHUNKS = -1

STAGE = _record("first_op last_op axis units grain upcoming")
"""A stage has ``units`` of work for each count of its axis. A task takes at least ``grain`` of them.

``upcoming`` is the next stage of resident linear layers, whose weights an idle thread may fetch meanwhile."""
ONCE, BY_ROW, BY_QUERY_BLOCK = range(3)

POOL = _record("threads stages ops frame words yield_core stage last_stage")
"""``words`` holds one atomic word a line: the four below, then each thread's claims."""
PHASE, DONE, RUNNING, ABORT, CLAIMS = (index * LINE for index in range(5))

BOARD = _record("words turns ranks sides side_bytes spins futex system_call yield_core")
"""One rank's view of the memory that ranks share. ``words`` holds the two below, then each rank's turns."""
ARRIVED, SLEEPERS, TURNS = (index * LINE for index in range(3))

FUNCTIONS = ("silu", "gelu_tanh", "gelu", "relu")
"""The ``variant`` of an activation."""
NARROWINGS = ("i8", "i4", "f8")
"""That of a narrowing: the weights that it serves."""

FIXED = {"q16": 16, "q8": 8, "q4": 4}
"""The fixed-point forms, and the bits in a code."""
WEIGHT_LENGTH, INPUT_LENGTH = 32700.0, 65400.0
"""The longest that a group of q16's codes is, as a vector. With rounding, their product is still under 2 ** 31."""
TURN = 4 * LANES
"""The inputs that q8 and q4 turn and scale together."""
FLIPS = 0x1E3779B97F4A7C15
"""The inputs that are negated first. Otherwise the turn would gather their mean into one outlier."""
LEVELS = (-127, -104, -85, -68, -53, -39, -25, -12, 1, 14, 27, 41, 56, 73, 91, 113)
"""The codes of q8 that those of q4 stand for. Lloyd's method fitted them to groups of normal numbers."""
GROUP_NOTES = 8
"""The bytes that a narrowed row has for each group, before all codes."""
