"""Divides a step's attention into tasks, on the device, so that a graph can hold it whatever the sequences' lengths.

A task is a block of queries and a run of its keys. A block that has more than an equal share of the step's keys is
split, so one long context among short ones still reaches every processor. Each KV head runs the same tasks.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda.abi import BLOCK

MOST_SPLITS = 64
WORDS = tl.constexpr(8)
_BLOCK_WORDS, _MOST_SPLITS = tl.constexpr(BLOCK.itemsize // 4), tl.constexpr(MOST_SPLITS)
_TILE = 256


class Division(NamedTuple):
    """All that the tasks follow from, besides the step."""

    group: int
    window: int
    queries: int
    keys: int
    """The tiles of both."""
    shares: int
    """Splitting adds fewer tasks than this, and leaves fewer than twice as many parts. With 0, nothing is split."""
    most_tokens: int
    """A sequence that has more in this step gets no tasks."""


def divide(blocks: Tensor, positions: Tensor, by: Division) -> tuple[Tensor, Tensor]:
    """The tasks and the joins. Both begin with a block's words, and spare ones have a count of 0.

    A task goes on with its sequence's first position, its first and last key, and its part, or -1 if it is the block's
    only one. A join goes on with its first part and their number.
    """
    count = blocks.numel() // _BLOCK_WORDS.value
    tasks, joins = blocks.new_zeros(count + 2 * by.shares + 1, WORDS.value).tensor_split([count + by.shares])
    _divide[(1,)](
        blocks, positions, tasks, joins, count, by.shares, by.most_tokens, GROUP=by.group, WINDOW=by.window,
        QUERIES=by.queries, KEYS=by.keys, TILE=_TILE,
    )  # fmt: skip
    return tasks, joins[: min(count, by.shares)]


@triton.jit
def earliest_key(origin: tl.tensor, first: tl.tensor, GROUP: tl.constexpr, WINDOW: tl.constexpr) -> tl.tensor:
    """The first that the query ``first`` of a sequence sees."""
    earliest = origin * 0
    if WINDOW:
        earliest = tl.maximum(origin + first // GROUP + 1 - WINDOW, 0)
    return earliest


@triton.jit
def _keys(
    block: tl.tensor, real: tl.tensor, positions: tl.tensor, most_tokens: tl.tensor, GROUP: tl.constexpr,
    WINDOW: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For each block: its sequence's first position, the start and the end of its keys, and their tiles."""
    count, first = tl.load(block + 1, real, other=0), tl.load(block + 3, real, other=0)
    wanted = (first < count * GROUP) & (count <= most_tokens)
    origin = tl.load(positions + tl.load(block, real, other=0), wanted, other=0)
    start = earliest_key(origin, first, GROUP, WINDOW) // KEYS * KEYS
    stop = origin + tl.minimum(count, tl.cdiv(first + QUERIES, GROUP))
    return origin, start, stop, tl.where(wanted, tl.cdiv(stop - start, KEYS), 0)


@triton.jit
def _copy_block(block: tl.tensor, to: tl.tensor, wanted: tl.tensor) -> None:
    for word in tl.static_range(4):
        tl.store(to + word, tl.load(block + word, wanted), wanted)


@triton.jit(do_not_specialize=["count", "shares", "most_tokens"])
def _divide(
    blocks: tl.tensor, positions: tl.tensor, tasks: tl.tensor, joins: tl.tensor, count: tl.tensor, shares: tl.tensor,
    most_tokens: tl.tensor, GROUP: tl.constexpr, WINDOW: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    total = tl.zeros([], tl.int64)
    for some in range(0, count, TILE):
        i = some + tl.arange(0, TILE)
        tiles = _keys(blocks + i * _BLOCK_WORDS, i < count, positions, most_tokens, GROUP, WINDOW, QUERIES, KEYS)[3]
        total += tl.sum(tiles.to(tl.int64), 0)
    share = tl.where(shares > 0, total // tl.maximum(shares, 1) + 1, 1 << 24).to(tl.int32)

    tasks_made, parts_made, joins_made = count * 0, count * 0, count * 0
    for some in range(0, count, TILE):
        i = count - 1 - some - tl.arange(0, TILE)  # a prompt's last blocks have the most keys, so they begin first
        block = blocks + i * _BLOCK_WORDS
        origin, start, stop, tiles = _keys(block, i >= 0, positions, most_tokens, GROUP, WINDOW, QUERIES, KEYS)
        each = tl.maximum(tl.cdiv(tiles, tl.minimum(tl.maximum(tl.cdiv(tiles, share), 1), _MOST_SPLITS)), 1)
        splits = tl.cdiv(tiles, each)
        joined, parts = (splits > 1).to(tl.int32), tl.where(splits > 1, splits, 0)
        first_task, first_part = tasks_made + tl.cumsum(splits, 0) - splits, parts_made + tl.cumsum(parts, 0) - parts
        for split in range(tl.max(splits, 0)):
            task, wanted, begin = tasks + (first_task + split) * WORDS, split < splits, start + split * each * KEYS
            _copy_block(block, task, wanted)
            tl.store(task + 4, origin, wanted)
            tl.store(task + 5, begin, wanted)
            tl.store(task + 6, tl.minimum(stop, begin + each * KEYS), wanted)
            tl.store(task + 7, tl.where(splits > 1, first_part + split, -1), wanted)
        join = joins + (joins_made + tl.cumsum(joined, 0) - joined) * WORDS
        _copy_block(block, join, splits > 1)
        tl.store(join + 4, first_part, splits > 1)
        tl.store(join + 5, splits, splits > 1)
        tasks_made += tl.sum(splits, 0)
        parts_made += tl.sum(parts, 0)
        joins_made += tl.sum(joined, 0)
