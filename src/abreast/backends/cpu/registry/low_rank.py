"""The op of LoRA adapters."""

from collections.abc import Hashable
from dataclasses import replace

from abreast.backends.base import Limits
from abreast.backends.cpu.abi import LANES, Record
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.weights.adapters import BODY_TILES, HEAD_TILES, TILE_ROWS, TILE_WORDS
from abreast.core.sizes import round_up
from abreast.core.step import Array
from abreast.program.op import Op
from abreast.program.ops import LowRank
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

LOW_RANK = Record("x x_row out out_row depth width factors factors_row tiles parts")
"""``factors_row`` leads to the next slot. The ``tiles`` are dealt out to so many ``parts``, which are its units."""
_PARTS_A_THREAD = 4


def _tile_tables(op: LowRank, limits: Limits, threads: int) -> dict[Hashable, tuple[int, int]]:
    return dict.fromkeys((BODY_TILES, HEAD_TILES), (1, 1 + TILE_WORDS * limits.tokens))


def _small(op: LowRank, source: WeightSource) -> Op:
    width, depth = min(op.out.width, 40), min(op.x.width, 200)
    layer = replace(op.layer, weight=Weight.whole("made-up layer", width, depth), slots=2, rank=LANES + 3)
    return LowRank(replace(op.out, width=width), replace(op.y, width=width), replace(op.x, width=depth), layer)


@lowers(
    LowRank,
    lambda op, _: [f"low_rank.add.{'f32' if op.layer.precise else 'f16'}"],
    scratch=lambda op: TILE_ROWS * round_up(op.layer.rank, LANES),
    buffers=_tile_tables,
    case=_small,
)
def _low_rank(op: LowRank, at: Addresses) -> Array:
    return LOW_RANK(
        **at.rows(x=op.x, out=op.out, factors=op.layer),
        **{"depth": op.x.width, "width": op.out.width, "parts": _PARTS_A_THREAD * at.threads},
        tiles=address(at.buffers[HEAD_TILES if op in at.program.head else BODY_TILES]),
    )
