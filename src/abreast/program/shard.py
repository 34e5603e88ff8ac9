"""The sharding pass: one rank's share of a program.

Every linear layer is split by its outputs, and attention by its heads. A value stays split while ops can work on their
own columns, and is gathered for the first op that cannot. No sum crosses ranks, so the bits are those of one rank.
"""

import itertools
from dataclasses import replace
from typing import Any

from abreast.core.sizes import ceil_div, split
from abreast.program.ops import (
    Activation,
    Add,
    Attend,
    Embed,
    Experts,
    Gather,
    Linear,
    Mix,
    Norm,
    Op,
    Program,
    Rope,
    Route,
    Store,
    Value,
)

Cut = tuple[range, ...]
"""The columns of each rank. Those of keys and values overlap where a KV head serves two ranks."""
_GRAIN = 32
"""A wide layer is cut at multiples of this, which kernels take whole."""


def most_ranks(program: Program) -> int:
    """A rank needs a query head, and at least one output of each layer."""
    heads = [op.x.width // program.cache.head_dim for op in program.body if isinstance(op, Attend)]
    shared = {value for op in program.body if isinstance(op, Store | Route) for value in op.inputs}
    widths = [op.out.width for op in program.ops if isinstance(op, Linear | Experts) and op.out not in shared]
    rows = [len(op.table.rows) for op in program.body if isinstance(op, Embed)]
    return min(*heads, *widths, *rows)


def shard(program: Program, rank: int, size: int, compress: bool = False) -> Program:
    """``compress`` sends the activations between layers as int8. Embeddings and logits always travel whole."""
    return program if size == 1 else _Sharder(program, rank, size, compress).result()


def _even(width: int, size: int) -> Cut:
    grain = _GRAIN if width >= 4 * _GRAIN * size else 1
    return tuple(
        range(part.start * grain, min(part.stop * grain, width)) for part in split(ceil_div(width, grain), size)
    )


def _kv_heads(queries: range, group: int) -> range:
    return range(queries.start // group, ceil_div(queries.stop, group))


def _cuts_by_head(program: Program, size: int) -> dict[Value, Cut]:
    """The cut that attention asks of its inputs, handed back to the linear layers that make them."""
    dim, cuts = program.cache.head_dim, {}
    kv: dict[int, Cut] = {}
    for op in reversed(program.body):
        if isinstance(op, Attend):
            heads = split(op.x.width // dim, size)
            cuts[op.x] = cuts[op.out] = tuple(range(own.start * dim, own.stop * dim) for own in heads)
            shared = (_kv_heads(own, op.group) for own in heads)
            kv[op.layer] = tuple(range(own.start * dim, own.stop * dim) for own in shared)
        elif isinstance(op, Store):
            cuts[op.keys] = cuts[op.values] = kv[op.layer]
        elif op.output in cuts and (isinstance(op, Rope) or (isinstance(op, Norm) and len(op.gain.rows) == dim)):
            cuts[op.x] = cuts[op.out]
        else:
            assert op.output not in cuts or isinstance(op, Linear), f"{type(op).__name__} cannot be split by head"
    return cuts


class _Sharder:
    def __init__(self, program: Program, rank: int, size: int, compress: bool) -> None:
        self._program, self._rank, self._size, self._compress = program, rank, size, compress
        self._cuts = _cuts_by_head(program, size)
        self._gathered: dict[Value, Value] = {}
        self._ids = itertools.count(1 + max(op.output.id for op in program.ops if op.output))
        self._ops: list[Op] = []
        self._kv_heads = 0
        self._scores = {op.scores for op in program.body if isinstance(op, Route)}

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
            self._ops.append(Gather(out, self._part(logits), self._cuts[logits], root=0))
        return replace(program, body=body, head=tuple(self._ops), cache=replace(program.cache, heads=self._kv_heads))

    def _part(self, value: Value) -> Value:
        return replace(value, width=len(self._cuts[value][self._rank]))

    def _whole(self, value: Value) -> Value:
        if value in self._cuts and value not in self._gathered:
            out = self._gathered[value] = replace(value, id=next(self._ids))
            self._ops.append(Gather(out, self._part(value), self._cuts[value], compress=self._compress))
        return self._gathered.get(value, value)

    def _emit(self, op: Op) -> None:
        if isinstance(op, Embed):
            cut = _even(len(op.table.rows), self._size)
            own, some = cut[self._rank], Value(next(self._ids), op.out.width)
            self._ops += [Embed(some, op.table.part(own.start, own.stop), op.by), Gather(op.out, some, cut, by=op.by)]
        elif isinstance(op, Experts):
            own = self._cuts.setdefault(op.out, _even(op.out.width, self._size))[self._rank]
            x = self._whole(op.x)
            self._ops.append(Experts(self._part(op.out), x, tuple(it.part(own.start, own.stop) for it in op.matrices)))
        elif isinstance(op, Linear) and op.out not in self._scores:  # a router is small, and every rank runs all of it
            own = self._cuts.setdefault(op.out, _even(op.out.width, self._size))[self._rank]
            bias = op.bias and op.bias.part(own.start, own.stop)
            x = self._whole(op.x)
            self._ops.append(Linear(self._part(op.out), x, op.weight.part(own.start, own.stop), bias))
        else:
            cuts = {self._cuts.get(value) for value in op.inputs}
            if isinstance(op, Activation | Add | Mix) and len(cuts) == 1 and (same := cuts.pop()):
                self._cuts[op.out] = same
            convert = self._part if isinstance(op, Store) or op.output in self._cuts else self._whole
            values: dict[str, Any] = {name: convert(it) for name, it in vars(op).items() if isinstance(it, Value)}
            self._ops.append(replace(op, **values, **self._own_heads(op) if isinstance(op, Attend) else {}))

    def _own_heads(self, op: Attend) -> dict[str, Any]:
        queries = split(op.x.width // self._program.cache.head_dim, self._size)[self._rank]
        self._kv_heads = len(_kv_heads(queries, op.group))
        return {"group": len(queries)} if self._kv_heads == 1 else {"skip": queries.start % op.group}
