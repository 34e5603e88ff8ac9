"""Cuts a step's attention into blocks for the threads to share."""

import itertools

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.core.sizes import ceil_div
from abreast.core.step import Array, Step
from abreast.program.op import Op
from abreast.program.ops import Attend

_MOST_PARTIALS = 512
"""Tokens times chunks: one token in a context of 131,072, or a full draft in one of 8,192."""
_UNITS_A_THREAD = 4
_MOST_COLUMNS = 2048


def partial_results(limits: Limits, threads: int) -> int:
    """How many results of single chunks a step may hold."""
    chunks = ceil_div(limits.context, abi.KEY_CHUNK)
    return min(_MOST_PARTIALS, limits.tokens * chunks) if threads > 1 and chunks > 1 else 0


def block_size(op: Op) -> int:
    """The most tokens that attend together. More hide the reading of keys better, until their sums outgrow a cache."""
    if not isinstance(op, Attend):
        return abi.QUERY_BLOCK
    return abi.QUERY_BLOCK * next((times for times in (4, 2) if times * op.group * op.grain <= _MOST_COLUMNS), 1)


def query_blocks(step: Step, heads: int, threads: int, room: int, size: int) -> Array:
    """Of at most ``size`` tokens. Where there are too few for the threads, they are made smaller, and then each is cut
    again by its chunks of keys, if ``room`` allows that.
    """
    if not heads:  # no layer attends
        return np.zeros(0, abi.QUERIES)
    while size > abi.QUERY_BLOCK and threads > 1 and len(step.tokens) // size * heads < _UNITS_A_THREAD * threads:
        size //= 2
    blocks = [
        (row, min(size, stop - row), sequence, abi.ALL_CHUNKS, 0)
        for sequence, (start, stop) in enumerate(itertools.pairwise(step.starts.tolist()))
        for row in range(start, stop, size)
    ]
    if threads > 1 and len(blocks) * heads < _UNITS_A_THREAD * threads:
        cut, used = [], 0
        for row, count, sequence, _, _ in blocks:
            chunks = int(step.positions[row + count - 1]) // abi.KEY_CHUNK + 1
            cut += [(row, count, sequence, chunk, used) for chunk in range(chunks)]
            used += chunks * count
        if len(cut) > len(blocks) and used <= room:
            blocks = cut
    return np.array(blocks, abi.QUERIES)
