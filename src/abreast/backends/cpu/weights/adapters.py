"""The slots that hold LoRA adapters, and the tiles of a step's rows that share one.

A step reads every adapter that it has, for a row or two each, so it waits on memory. The factors are therefore kept in
float16, unless they are to be ``precise``. Each row of A and each column of B is first brought to the top of that
range by a power of two, so that 16-bit factors stay exact.
"""

from collections.abc import Hashable, Mapping

import numpy as np

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.memory import allocate, allocated_size
from abreast.core.sizes import round_up
from abreast.core.step import Array
from abreast.program.ops import AdaptedLayer
from abreast.program.program import Program
from abreast.weights.adapter import NO_ADAPTER, Factors, Layers
from abreast.weights.source import to_float32

TILE_ROWS = 4
TILE_WORDS = 2 + TILE_ROWS
"""A tile is its slot from 0, the count of its rows, and those rows. A table of tiles begins with their count."""
HEADER_BYTES = 64
BODY_TILES, HEAD_TILES, HAS_ADAPTER = "tiles of the body", "tiles of the head", "whether each row has an adapter"
_TOP_EXPONENT = 15


def _layer_bytes(layer: AdaptedLayer) -> int:
    """The adapter's rank, which may be 0; a float32 gain for each rank; A, then B, in panels of LANES outputs."""
    ranks, weight = round_up(layer.rank, LANES), layer.weight
    values = ranks * weight.columns + round_up(len(weight.rows), LANES) * layer.rank
    return round_up(HEADER_BYTES + 4 * ranks + (4 if layer.precise else 2) * values, HEADER_BYTES)


def _panels(matrix: Array, dtype: type) -> Array:
    """From outputs by inputs, to panels by inputs by lanes."""
    padded: Array = np.zeros((round_up(len(matrix), LANES), matrix.shape[1]), dtype)
    padded[: len(matrix)] = matrix
    return padded.reshape(-1, LANES, matrix.shape[1]).transpose(0, 2, 1).ravel()


def _pack(layer: AdaptedLayer, factors: Factors, place: Array) -> None:
    (down, up), dtype = factors.of(layer.weight), np.float32 if layer.precise else np.float16
    # From the whole matrices, so that every rank rounds alike.
    of_down, of_up = (
        np.frexp(np.abs(to_float32(whole)).max(1))[1] - _TOP_EXPONENT for whole in (factors.down, factors.up.T)
    )
    gains = np.zeros(round_up(len(down), LANES), np.float32)
    gains[: len(down)] = np.ldexp(factors.scale, of_down + of_up)
    place[:4].view(np.int32)[0], start = len(down), HEADER_BYTES
    for part in gains, _panels(np.ldexp(down, -of_down[:, None]), dtype), _panels(np.ldexp(up, -of_up), dtype):
        place[start : start + part.nbytes] = part.view(np.uint8)
        start += part.nbytes


class AdapterSlots:
    """A slot has its layers end to end, in the order in which a step reads them. Making it allocates nothing."""

    def __init__(self, program: Program) -> None:
        self._sizes = {op.layer: _layer_bytes(op.layer) for op in program.low_rank}
        self._slots, self._slot_bytes = program.adapter_slots, sum(self._sizes.values())
        packing = max((layer.packing_bytes for layer in self._sizes), default=0)
        self.size = allocated_size(self._slots * self._slot_bytes) + packing if self._sizes else 0

    def allocate(self) -> dict[Hashable, Array]:
        """For each layer, its bytes in every slot."""
        if not self._sizes:
            return {}
        memory = allocate(self._slots * self._slot_bytes).reshape(self._slots, -1)
        return dict(zip(self._sizes, np.split(memory, np.cumsum(list(self._sizes.values()))[:-1], 1), strict=True))

    def put(self, places: Mapping[Hashable, Array], slot: int, layers: Layers) -> None:
        for layer in (layer for layer in self._sizes if layer.weight.name in layers):
            place = places[layer][slot - 1]
            place[:HEADER_BYTES] = 0
            if factors := layers[layer.weight.name]:
                assert len(factors.down) <= layer.rank
                _pack(layer, factors, place)


def write_tiles(table: Array, adapters: Array) -> None:
    """``adapters`` has the slot of each row. A tile that is not full repeats its first row."""
    by_slot: dict[int, list[int]] = {}
    for row, slot in enumerate(adapters.tolist()):
        if slot != NO_ADAPTER:
            by_slot.setdefault(slot, []).append(row)
    words: list[int] = []
    for slot, rows in by_slot.items():
        for start in range(0, len(rows), TILE_ROWS):
            own = rows[start : start + TILE_ROWS]
            words += slot - 1, len(own), *own, *own[:1] * (TILE_ROWS - len(own))
    table.view(np.int32)[0, : 1 + len(words)] = len(words) // TILE_WORDS, *words
