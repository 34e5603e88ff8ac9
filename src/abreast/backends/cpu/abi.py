"""The records and constants that Python and the kernels share. Addresses and strides are in bytes."""

from typing import Any

import numpy as np

from abreast.core.step import Array

LANES = 16
"""The width of every vector, on every CPU. A narrower CPU splits it, which changes no sum's order."""
UNIT = 2 * LANES
"""A matrix is packed in panels of LANES output columns. Threads share it out in units of two panels."""
QUERY_BLOCK = 16
"""The tokens of one sequence that attend together, unless ``query_blocks.block_size`` allows more."""
INT8_ROWS = 32
"""The queries that pass through the steps of int8 attention together."""
KEY_CHUNK = 256
"""Keys are taken in chunks that begin at multiples of this, so a token's sums depend on its position alone."""
MOST_TILE_ROWS = 8
MOST_CACHED_ROWS = 12
"""Of the float32 tile that asks for no weights, and so has registers for more."""
LINE = 128
"""Words that different threads write lie this far apart."""


class Record:
    """A struct of 64-bit integers and floats. It may begin with the fields of a ``base``."""

    def __init__(self, integers: str, floats: str = "", base: "Record | None" = None) -> None:
        own = [(name, kind) for names, kind in ((integers, "<i8"), (floats, "<f8")) for name in names.split()]
        self.dtype: np.dtype[Any] = np.dtype([*(base.dtype.descr if base else ()), *own])
        self.names, self.size = self.dtype.names or (), self.dtype.itemsize

    def __call__(self, **fields: Any) -> Array:
        """Every field must be given, and no other."""
        if wrong := fields.keys() ^ self.names:
            raise TypeError(f"The fields {sorted(wrong)} are missing from a record, or are not in it.")
        return np.array([tuple(fields[name] for name in self.names)], self.dtype)


CALL = Record("kernel record first_unit units")
"""A kernel, and the record of its op. The records that only one kernel reads are in ``registry``."""

PACKED = Record("weight panel half depth group groups codes word_bytes header_bytes passing", "zero_step")
"""A matrix of ``depth`` inputs. ``panel`` and ``half`` lead to the next unit, and to the second panel of the same.

``codes`` is where those of a quantized input row begin, and ``word_bytes`` where a panel's do. Each of its groups has
``header_bytes``. Weights are ``passing`` if no cache would hold them until the next step."""
MATMUL = Record("x x_row out out_row bias", base=PACKED)
ROUTING = Record("starts places shares owners sources")
"""Arrays of 32 bits: each expert's first row; each token's rows, and their shares; each row's expert, and its token."""
SAMPLER = Record("x x_row width sampleable")

FRAME = Record(
    "rows tokens positions types slots blocks block_count tables table_row sequences "
    "first_rows state_in state_out picks edits masks mask_row words starts scratch scratch_row"
)
"""What changes from step to step, and each thread's row of scratch. ``first_rows`` is the step's ``starts``."""

QUERIES = np.dtype([(name, "i4") for name in ("row", "count", "sequence", "chunk", "partial")])
"""Some tokens of a sequence, and the one chunk of keys that they attend to, or ALL_CHUNKS.

Their results for chunk c then lie at ``partial + c * count`` among the op's ``partials``, counted in tokens."""
ALL_CHUNKS = -1

STAGE = Record("first_call last_call axis units grain upcoming")
"""A stage has ``units`` of work for each count of its axis. A task takes at least ``grain`` of them.

``upcoming`` is the next stage of resident linear layers, whose weights an idle thread may fetch meanwhile, or -1."""
ONCE, BY_ROW, BY_QUERY_BLOCK, BY_SEQUENCE = range(4)

POOL = Record("threads stages calls frame words yield_core stage last_stage")
"""``words`` holds one atomic word a line: the four below, then each thread's claims."""
PHASE, DONE, RUNNING, ABORT, CLAIMS = (index * LINE for index in range(5))

EXCHANGE = Record("words progress ranks sides side_bytes spins futex system_call yield_core")
"""One rank's view of the memory that ranks share. ``words`` holds the two below, then each rank's progress."""
ARRIVED, SLEEPERS, PROGRESS = (index * LINE for index in range(3))
GATHER = Record("exchange x x_row out out_row shared_row sent received first count by")
"""The rank's columns begin at ``first``. With ``by`` (1: tokens, 2: positions) it owns ``count`` ids from there."""

WEIGHT_LENGTH, INPUT_LENGTH = 32700.0, 65400.0
"""The longest that a group of q16's codes is, as a vector. With rounding, their product is still under 2 ** 31."""
LONGEST_FIXED_GROUP = 256
"""Of q16. On SmolLM2, groups of 576 triple the KL."""
HADAMARD = 4 * LANES
"""The inputs that q8 and q4 rotate by a Hadamard matrix, and scale, together."""
FLIPS = 0x1E3779B97F4A7C15
"""The inputs that are negated first. Otherwise the rotation would gather their mean into one outlier."""
LEVELS = (-127, -104, -85, -68, -53, -39, -25, -12, 1, 14, 27, 41, 56, 73, 91, 113)
"""The codes of q8 that those of q4 stand for. Lloyd's method fitted them to groups of normal numbers."""
HALF_LENGTH = 178.0
"""The longest that half a group of n4's inputs is, as a vector. With rounding it is 181, and as much is the longest
of the weights' halves, 32 levels of -32. Their product is under 2 ** 15."""
STEP_HEADER = 12
"""The bytes that a row of rounded inputs has for each step, before all codes: its scale, what a sum over it starts
from, and the sum of its inputs."""
