"""Before a step runs: puts in the tokens that the step before it sampled, and counts them in their tables of edits."""

import triton
import triton.language as tl
from torch import Tensor

from abreast.backends.cuda import abi
from abreast.backends.cuda.buffers import FeedOffsets
from abreast.backends.cuda.footprint import TABLE_HEAD
from abreast.core import feed, step

_FEED_WORDS, _PICK_WORDS = tl.constexpr(feed.FEED.itemsize // 4), tl.constexpr(step.PICK.itemsize // 4)
_RESULT_WORDS, _TOKEN, _HEAD = map(tl.constexpr, (abi.RESULT_WORDS, abi.TOKEN, TABLE_HEAD))
_TILE = 1024


def run(words: Tensor, results: Tensor, feeds: int, at: FeedOffsets, rows: int) -> None:
    """``words`` is the step buffer, which starts with the tokens. A fused product would not round as the host's."""
    tile = min(_TILE, triton.next_power_of_2(rows))
    _feed[(feeds,)](words, results, *at, ROWS=rows, TILE=tile, enable_fp_fusion=False)


@triton.jit(do_not_specialize=["picks_at", "feeds_at", "counts_at", "tables_at"])
def _feed(
    words: tl.tensor, results: tl.tensor, picks_at: tl.tensor, feeds_at: tl.tensor, counts_at: tl.tensor,
    tables_at: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A table is its length, then ROWS edits, then ROWS counts. Every thread reads a word before any overwrites it."""
    own = words + feeds_at + tl.program_id(0) * _FEED_WORDS
    pick = words + picks_at + tl.load(own) * _PICK_WORDS
    source, index, first_count, counts = tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)
    place = words + tl.load(pick)
    if source >= 0:
        token = tl.maximum(tl.load(results + source * _RESULT_WORDS + _TOKEN), 0)
        tl.store(place, token)
    else:
        token = tl.load(place)
    if index >= 0:
        table_at = tables_at + index * (_HEAD + 5 * ROWS)
        edits, totals = words + table_at + _HEAD, words + table_at + _HEAD + 4 * ROWS
        length = tl.load(words + table_at)
        if first_count >= 0:
            sent, length = words + tl.load(pick + 3), tl.load(pick + 4)
            for tile in range(0, length, TILE):
                i = tile + tl.arange(0, TILE)
                for word in tl.static_range(4):
                    tl.store(edits + 4 * i + word, tl.load(sent + 4 * i + word, i < length), i < length)
                tl.store(totals + i, tl.load(words + counts_at + first_count + i, i < length), i < length)
        tl.debug_barrier()
        if counts != 0:
            row = length
            for tile in range(0, length, TILE):
                i = tile + tl.arange(0, TILE)
                found = tl.load(edits + 4 * i, i < length, other=-1) == token
                row = tl.minimum(row, tl.min(tl.where(found, i, length), 0))
            total = tl.load(totals + row, row < length, other=0) + 1
            doubles = (own + 6).to(tl.pointer_type(tl.float64))
            penalty = (tl.load(doubles) * total.to(tl.float64) + tl.load(doubles + 1)).to(tl.float32)
            tl.debug_barrier()
            tl.store(edits + 4 * row, token)
            tl.store(edits + 4 * row + 1, 0, row == length)
            tl.store(edits + 4 * row + 2, tl.load(own + 5))
            tl.store(edits + 4 * row + 3, penalty.to(tl.int32, bitcast=True))
            tl.store(totals + row, total)
            length = tl.maximum(length, row + 1)
        tl.store(words + table_at, length)
        tl.store(pick + 3, table_at + _HEAD)
        tl.store(pick + 4, length)
