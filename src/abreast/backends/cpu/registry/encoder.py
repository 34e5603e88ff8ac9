"""The ops that take each sequence whole."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.memory import row_floats
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.self_test import TOKENS
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.ops.encoder import POOL_MODES

ATTEND_WHOLE = Record("q q_row k k_row v v_row out out_row head_dim shares parts", "scale")
"""A sequence has so many ``parts``: for each head, its queries in so many ``shares``."""


def _attention_scratch(op: ops.AttendWhole) -> int:
    """One head's keys and values, and a tile's scores and results."""
    panels = 2 * round_up(op.longest, abi.UNIT) * round_up(op.head_dim, abi.UNIT)
    return panels + abi.MOST_CACHED_ROWS * (row_floats(op.longest) + row_floats(op.head_dim))


@lowers(ops.AttendWhole, "encoder.attend", scratch=_attention_scratch, case=lambda op, _: replace(op, longest=TOKENS))
def _attend(op: ops.AttendWhole, at: Addresses) -> Array:
    heads = op.out.width // op.head_dim
    shares, rows = ceil_div(at.threads, heads), at.rows(q=op.queries, k=op.keys, v=op.values, out=op.out)
    return ATTEND_WHOLE(**rows, head_dim=op.head_dim, shares=shares, parts=heads * shares, scale=op.head_dim**-0.5)


POOL = Record("x x_row out out_row width modes mode_count parts")
"""``modes`` lists their places in POOL_MODES."""


@lowers(ops.Pool, "encoder.pool", scratch=lambda op: op.x.width)
def _pool(op: ops.Pool, at: Addresses) -> Array:
    modes = at.keep(np.array([POOL_MODES.index(mode) for mode in op.modes], np.int32))
    return POOL(**at.rows(x=op.x, out=op.out), width=op.x.width, modes=modes, mode_count=len(op.modes), parts=1)
