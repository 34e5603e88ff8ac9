"""Runs an op whose weights come from disk: its usual kernel, pointed at one piece after another."""

import itertools
from collections.abc import Sequence

import numpy as np

from abreast.backends.cpu.abi import UNIT
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.runtime.pool import Pool
from abreast.backends.cpu.runtime.tables import Leg, Tables
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.backends.cpu.weights.packing import Piece
from abreast.backends.cpu.weights.stream import Stream
from abreast.core.step import Array, Step
from abreast.program.op import Op
from abreast.program.ops import Embed, Experts, Linear, Route


class StreamedOps:
    def __init__(
        self, stream: Stream, weights: PackedWeights, tables: Tables, pool: Pool, expert_starts: Array
    ) -> None:
        self._stream, self._weights, self._pool, self._expert_starts = stream, weights, pool, expert_starts
        self._stages, self._ops, self._first_ops = tables.stages, tables.ops, tables.ops.copy()

    def look_ahead(self, legs: Sequence[Leg], step: Step) -> None:
        """Starts reading for these legs, as far as the next route."""
        known = itertools.takewhile(lambda leg: not isinstance(leg.then, Route), legs)
        self._stream.expect([piece for leg in known for _, piece in self._pieces(leg.then, step)])

    def run(self, leg: Leg, step: Step) -> None:
        index = self._stages[leg.last]["first_op"]
        record, whole = self._ops[index], self._first_ops[index]
        for expert, piece in self._pieces(leg.then, step):
            first, second = map(address, self._stream.take())
            record["weight"], record["half"], column = first, second - first, UNIT * piece.units.start
            if isinstance(leg.then, Embed):
                record["first"], record["count"] = whole["first"] + column, min(UNIT, whole["count"] - column)
            else:
                record["units"] = self._stages[leg.last]["units"] = len(piece.units)
                record["out"], record["bias"] = whole["out"] + 4 * column, whole["bias"] and whole["bias"] + 4 * column
                record["first"], record["count"] = expert, 1
            self._pool.run(leg.last, leg.last + 1)

    def _pieces(self, op: Op | None, step: Step) -> list[tuple[int, Piece]]:
        """Each with its expert. Of an embedding and of experts, only what this step needs."""
        if isinstance(op, Linear):
            return [(0, piece) for piece in self._weights.pieces(op.weight)]
        if isinstance(op, Experts):
            busy = np.flatnonzero(np.diff(self._expert_starts[: len(op.matrices) + 1])).tolist()
            return [(expert, piece) for expert in busy for piece in self._weights.pieces(op.matrices[expert])]
        if isinstance(op, Embed):
            rows = (step.positions if op.by == "positions" else step.tokens) - op.table.rows.start
            units, some = (
                np.unique(rows[(rows >= 0) & (rows < len(op.table.rows))] // UNIT),
                self._weights.pieces(op.table)[0],
            )
            return [(0, some._replace(units=range(unit, unit + 1))) for unit in units.tolist()]
        return []
