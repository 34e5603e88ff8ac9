"""The sharding pass: one rank's share of a program.

Every linear layer is split by its outputs, and attention by its heads. A value stays split while ops can work on their
own columns, and is gathered for the first op that cannot. No sum crosses ranks, so the bits are those of one rank.

Where the bits may differ, a layer whose input is made in parts, such as o_proj or down_proj, is split by its inputs.
Each rank then has a term of the result, and one all-reduce takes the place of two gathers.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from abreast.core.sizes import ceil_div, split
from abreast.program.op import Cut, Op, Routing, Split, Value
from abreast.program.ops import AllReduce, Columns, Embed, Gather, Receive, Send
from abreast.program.partial_sums import input_cuts, is_linear, readers, split_by_inputs
from abreast.program.program import Program
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

_GRAIN = 32
"""A wide layer is cut at multiples of this, which kernels take whole."""


def most_ranks(program: Program) -> int:
    """A rank needs a query head, and at least one output of each layer that is split evenly."""
    wanted = _wanted_cuts(program, 1, {})
    counts = [len(op.matrices[0].rows) for op in program.ops if op.split is Split.IDS]
    for op in program.ops:
        even = op.split is Split.OUTPUTS and op.output and op.output not in wanted and op.output.width > 1
        if op.output and (op.split is Split.HEADS or even):
            counts.append(op.output.width // op.grain)
    return min(counts)


def shard(
    program: Program, rank: int, size: int, compress: bool = False, reducing: WeightSource | None = None
) -> Program:
    """``compress`` sends the activations between layers as int8. Embeddings and logits always travel whole.

    With the source of the weights in ``reducing``, layers are split by their inputs wherever its groups allow.
    """
    if size == 1:
        return program
    by_inputs = input_cuts(program, reducing, size, _even) if reducing else {}
    return _Sharder(program, rank, size, compress, by_inputs).result()


def _even(width: int, size: int, grain: int = 1) -> Cut:
    """Every rank has all of a single column, such as a gate for the whole row."""
    if width == 1:
        return (range(1),) * size
    grain = math.lcm(grain, _GRAIN) if width >= 4 * _GRAIN * size else grain
    parts = split(ceil_div(width, grain), size)
    return tuple(range(part.start * grain, min(part.stop * grain, width)) for part in parts)


def _allows(op: Op, cut: Cut | None) -> bool:
    return cut is not None and all(own.start % op.grain == own.stop % op.grain == 0 for own in cut)


def _alike(op: Op) -> list[Value]:
    """The inputs that have the result's columns. The others are routings, and columns that are broadcast."""
    width = op.output.width if op.output else 0
    return [value for value in op.inputs if not isinstance(value, Routing) and (value.width > 1 or width == 1)]


def _wanted_cuts(program: Program, size: int, by_inputs: Mapping[Value, Cut]) -> dict[Value, Cut]:
    """The values whose readers all need the same cut. It is handed back to the linear layers that make them."""
    asked: defaultdict[Value | None, set[Cut | None]] = defaultdict(set)
    wanted: dict[Value, Cut] = {}
    for op in reversed(program.ops):
        cut = asked[op.output].pop() if len(asked[op.output]) == 1 else None
        if op.output and cut:
            wanted[op.output] = cut
        for value in op.inputs:
            if op.split is Split.HEADS:
                asked[value].add(op.cuts(size)[value])
            elif op.output and op.output in by_inputs and not isinstance(value, Routing):
                asked[value].add(by_inputs[op.output])
            elif op.split is Split.REPLICATED:
                asked[value].add((range(value.width),) * size)
            else:
                follows = op.split is Split.COLUMNS and value in _alike(op) and _allows(op, cut)
                asked[value].add(cut if follows else None)
    return wanted


class _Sharder:
    def __init__(self, program: Program, rank: int, size: int, compress: bool, by_inputs: Mapping[Value, Cut]) -> None:
        self._program, self._rank, self._size, self._compress = program, rank, size, compress
        self._by_inputs, self._readers = by_inputs, readers(program)
        self._wanted = _wanted_cuts(program, size, by_inputs)
        self._partial: set[Value] = set()
        """The values of which each rank has a term."""
        self._cuts: dict[Value, Cut] = {}
        """Of the values that are made in parts."""
        self._gathered: dict[Value, Value] = {}
        self._ids = program.new_ids()
        self._ops: list[Op] = []

    def result(self) -> Program:
        program = self._program
        for op in program.body:
            self._emit(op)
        for value in program.head[0].inputs:
            self._whole(value)
        body, self._ops = tuple(self._ops), []
        for op in program.head:
            self._emit(op)
        if (logits := program.logits) in self._cuts:
            out = Value(next(self._ids), logits.width if self._rank == 0 else 0)
            self._ops.append(Gather(out, self._own(logits), self._cuts[logits], root=0))
        return replace(program, body=body, head=tuple(self._ops))

    def _own(self, value: Value) -> Value:
        return replace(value, width=len(self._cuts[value][self._rank])) if value in self._cuts else value

    def _whole(self, value: Value) -> Value:
        if value in self._cuts and value not in self._gathered:
            out = self._gathered[value] = replace(value, id=next(self._ids))
            self._ops.append(Gather(out, self._own(value), self._cuts[value], compress=self._compress))
        elif value in self._partial and value not in self._gathered:
            out = self._gathered[value] = replace(value, id=next(self._ids))
            self._ops.append(AllReduce(out, value))
        return self._gathered.get(value, value)

    def _view(self, whole: Value, own: range) -> Value:
        self._ops.append(Columns(view := Value(next(self._ids), len(own), whole.depth), whole, own.start))
        return view

    def _input(self, value: Value, cut: Cut | None) -> Value:
        """A value that was not made with this cut is gathered, and the rank takes a view of its own columns."""
        if cut is None or isinstance(value, Routing):
            return self._whole(value)
        if self._cuts.get(value) == cut:
            return self._own(value)
        return self._view(self._whole(value), cut[self._rank])

    def _emit(self, op: Op) -> None:
        terms = [value for value in op.inputs if value in self._partial]
        if isinstance(op, Embed):
            assert op.by != "types" and not op.offset, "an encoder is not split"
            ids, some = _even(len(op.table.rows), self._size), Value(next(self._ids), op.out.width)
            table = op.table.part(ids[self._rank].start, ids[self._rank].stop)
            self._ops += [Embed(some, table, op.by), Gather(op.out, some, ids, by=op.by)]
        elif isinstance(op, Receive):
            parts = _even(op.out.width, self._size)
            some = Value(next(self._ids), len(parts[self._rank]))
            self._ops += [Receive(some), Gather(op.out, some, parts)]
        elif isinstance(op, Send):
            self._send(op)
        elif (out := op.output) and (cut := self._by_inputs.get(out)):
            op = split_by_inputs(op, cut[self._rank], keeps_bias=self._rank == 0)
            self._ops.append(op.changed(Value, lambda it: it if it == out else self._input(it, cut)))
            self._partial.add(out)
        elif out and terms and all(self._readers[it] == 1 for it in terms) and is_linear(op, terms):
            self._ops.append(op.changed(Value, lambda it: it if it == out or it in terms else self._whole(it)))
            self._partial.add(out)
        else:
            self._emit_by_traits(op)

    def _send(self, op: Send) -> None:
        """A rank sends its counterpart only its own columns of the message, which the next stage then gathers."""
        own, views, start = _even(op.width, self._size)[self._rank], [], 0
        for value in [self._whole(value) for value in op.values]:
            if columns := range(max(own.start - start, 0), min(own.stop - start, value.width)):
                views.append(self._view(value, columns))
            start += value.width
        self._ops.append(Send(op.out, tuple(views)))

    def _emit_by_traits(self, op: Op) -> None:
        rank, out, cuts = self._rank, op.output, dict[Value, Cut]()
        if op.split is Split.HEADS:
            cuts, op = op.cuts(self._size), op.on_rank(rank, self._size)
        elif op.split is Split.OUTPUTS and out:
            cuts[out] = self._wanted.get(out) or _even(out.width, self._size)
            op = op.changed(Weight, lambda weight: weight.part(cuts[out][rank].start, cuts[out][rank].stop))
        elif op.split is Split.COLUMNS and out:
            given = {self._cuts.get(value) for value in _alike(op)}
            cut = self._wanted.get(out) or (given.pop() if len(given) == 1 else None)
            if cut and _allows(op, cut):
                cuts, own = dict.fromkeys((*_alike(op), out), cut), cut[rank]
                op = op.changed(Weight, lambda it: it.part(own.start, own.stop) if len(it.rows) == out.width else it)
        else:
            assert op.split in (Split.NONE, Split.REPLICATED), f"{type(op).__name__} cannot be split as it says"
        cuts = {value: cut for value, cut in cuts.items() if any(len(own) < value.width for own in cut)}
        if out in cuts:
            self._cuts[out] = cuts[out]
        self._ops.append(op.changed(Value, lambda it: self._own(it) if it == out else self._input(it, cuts.get(it))))
