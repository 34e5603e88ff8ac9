"""Runs an op whose weights come from disk: its usual kernel, pointed at one piece after another."""

import itertools
from collections.abc import Sequence

import numpy as np

from abreast.backends.cpu.abi import UNIT
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.pool import Pool
from abreast.backends.cpu.runtime.tables import Segment, Tables
from abreast.backends.cpu.weights.packing import Piece
from abreast.backends.cpu.weights.stream import Stream
from abreast.core.step import Step
from abreast.program.op import Op
from abreast.program.ops import Embed, Experts, HeadLinear, Linear, Route


class StreamedOps:
    def __init__(self, stream: Stream, at: Addresses, tables: Tables, pool: Pool) -> None:
        self._stream, self._weights, self._buffers, self._tables, self._pool = (
            stream,
            at.weights,
            at.buffers,
            tables,
            pool,
        )

    def look_ahead(self, segments: Sequence[Segment], step: Step) -> None:
        """Starts reading for these segments, as far as the next route."""
        known = itertools.takewhile(lambda segment: not isinstance(segment.then, Route), segments)
        self._stream.expect([piece for segment in known for _, piece in self._pieces(segment.then, step)])

    def run(self, segment: Segment, step: Step) -> None:
        stage = self._tables.stages[segment.last]
        record, whole = self._tables.record(stage["first_call"])
        for expert, piece in self._pieces(segment.then, step):
            first, second = map(address, self._stream.take())
            record["weight"], record["half"], column = first, second - first, UNIT * piece.units.start
            if isinstance(segment.then, Embed):
                record["first"], record["count"] = whole["first"] + column, min(UNIT, whole["count"] - column)
            else:
                self._tables.calls[stage["first_call"]]["units"] = stage["units"] = len(piece.units)
                record["out"], record["bias"] = whole["out"] + 4 * column, whole["bias"] and whole["bias"] + 4 * column
            if isinstance(segment.then, Experts):
                record["only"] = expert
            elif isinstance(segment.then, HeadLinear):  # the piece stands for the first head's matrix
                record["x"] = whole["x"] + 4 * expert * whole["depth"]
                record["out"] += 4 * expert * whole["width"]
                record["width"], record["parts"] = min(whole["width"] - column, UNIT * stage["units"]), stage["units"]
            self._pool.run(segment.last, segment.last + 1)

    def _pieces(self, op: Op | None, step: Step) -> list[tuple[int, Piece]]:
        """Each with its expert or head. Of an embedding and of experts, only what this step needs."""
        if isinstance(op, Linear):
            return [(0, piece) for piece in self._weights.pieces(op.weight)]
        if isinstance(op, HeadLinear):
            return [(head, piece) for head, matrix in enumerate(op.heads) for piece in self._weights.pieces(matrix)]
        if isinstance(op, Experts):
            starts = self._buffers[op.routing][0, : len(op.experts) + 1].view(np.int32)
            busy = np.flatnonzero(np.diff(starts)).tolist()
            return [(expert, piece) for expert in busy for piece in self._weights.pieces(op.experts[expert])]
        if isinstance(op, Embed):
            ids = {"tokens": step.tokens, "positions": step.positions, "types": np.arange(2)}[op.by]
            rows = ids + op.offset - op.table.rows.start
            units = np.unique(rows[(rows >= 0) & (rows < len(op.table.rows))] // UNIT)
            some = self._weights.pieces(op.table)[0]
            return [(0, some._replace(units=range(unit, unit + 1))) for unit in units.tolist()]
        assert not (op and op.matrices), f"the weights of {type(op).__name__} cannot be streamed"
        return []
