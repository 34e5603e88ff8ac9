"""The pipeline pass: one stage's run of a program's layers.

What later layers read of earlier ones travels as one message. That is the residual, and in Gemma 4 the later layers'
own embeddings. Where a layer attends to the KV cache of an earlier stage, its stage repeats the few ops that fill that
cache, and holds a copy of it. The ops are those of the whole program, so the bits are too.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from abreast.program.op import Access, Op, Split, Value
from abreast.program.ops import Columns, Receive, Select, Send
from abreast.program.program import Program

_LAYER = re.compile(r"\.(\d+)\.")


def layers(program: Program) -> list[tuple[Op, ...]]:
    """The body's ops by layer, whose number is in the names of its tensors. The embeddings count to the first."""
    body, first, last = program.body, dict[int, int](), dict[int, int]()
    for place, op in enumerate(body):
        if op.weights and (found := _LAYER.search(op.weights[0].name)):
            first.setdefault(int(found[1]), place)
            last[int(found[1])] = place
    read_last = {value: place for place, op in enumerate(program.ops) for value in op.inputs}
    growth = [0] * (len(program.ops) + 1)
    for place, op in enumerate(body):
        if op.output in read_last:
            growth[place + 1] += op.output.width
            growth[read_last[op.output] + 1] -= op.output.width
    alive = list(itertools.accumulate(growth))
    # Among the ops without weights that lie between two layers, the cut is where the fewest columns are alive.
    between = (range(first[later], last[earlier], -1) for earlier, later in itertools.pairwise(first))
    cuts = [0, *(min(places, key=alive.__getitem__) for places in between), len(body)]
    return [body[start:stop] for start, stop in itertools.pairwise(cuts)]


def balanced_counts(program: Program, stages: int) -> list[int]:
    """The layers of each stage, so that all multiply by about as many weights. The last also has the head's."""

    def work(ops: Sequence[Op]) -> int:
        return sum(len(it.rows) * it.columns for op in ops if op.split is not Split.IDS for it in op.matrices)

    left, counts = [work(ops) for ops in layers(program)], list[int]()
    left[-1] += work(program.head)
    for earlier in range(stages - 1, 0, -1):
        share = sum(left) / (earlier + 1)
        count = min(range(1, len(left) - earlier + 1), key=lambda n: abs(sum(left[-n:]) - share))
        left, counts = left[:-count], [count, *counts]
    return [len(left), *counts]


def pipeline_stage(program: Program, counts: Sequence[int], index: int) -> Program:
    """``counts`` gives the layers of each stage."""
    if len(counts) == 1:
        return program
    by_layer, ids = layers(program), program.new_ids()
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    bodies = _with_views_at_their_sources([_with_stores(by_layer, start, stop) for start, stop in bounds])
    body, head = bodies[index], program.head
    if index > 0:
        values = _crossing(bodies, head, index)
        message = values[0] if len(values) == 1 else Value(next(ids), sum(value.width for value in values))
        starts = itertools.accumulate((value.width for value in values), initial=0)
        views = [Columns(value, message, start) for value, start in zip(values, starts, strict=False)]
        body = [Receive(message), *(views if len(values) > 1 else ()), *body]
    if index + 1 < len(counts):
        send = Send(Value(next(ids), 0), _crossing(bodies, head, index + 1))
        body, head = [*body, send], (Select(Value(next(ids), 0), send.out),)
    return replace(program, body=tuple(body), head=head, whole=program)


def _with_stores(by_layer: Sequence[Sequence[Op]], start: int, stop: int) -> list[Op]:
    """Those layers, after the ops with which earlier layers fill the caches that they read."""
    own = [op for ops in by_layer[start:stop] for op in ops]
    read, repeated = {op.state for op in own if op.access is Access.READS}, list[Op]()
    for ops in reversed(by_layer[:start]):
        needed: set[Value] = set()
        for op in reversed(ops):
            if op.output in needed or (op.access is Access.WRITES and op.state in read):
                needed.update(op.inputs)
                repeated.append(op)
    return [*reversed(repeated), *own]


def _with_views_at_their_sources(bodies: Sequence[Sequence[Op]]) -> list[list[Op]]:
    """A view of an earlier stage's value is taken in that stage, so that only its own columns travel."""
    result: list[list[Op]] = []
    homes: dict[Value | None, int] = {}
    for index, ops in enumerate(bodies):
        result.append([])
        for op in ops:
            homes[op.output] = homes[op.x] if isinstance(op, Columns) else index
            result[homes[op.output]].append(op)
    return result


def _crossing(bodies: Sequence[Sequence[Op]], head: Sequence[Op], index: int) -> tuple[Value, ...]:
    """The values that stage ``index`` is sent: those that it or a later one reads, and does not make."""
    needed: dict[Value, None] = {}
    for op in reversed([*itertools.chain(*bodies[index:]), *head]):
        if op.output:
            needed.pop(op.output, None)
        needed |= dict.fromkeys(op.inputs)
    assert all(value.depth == 1 for value in needed), "a layer ends between its experts"
    return tuple(sorted(needed, key=lambda value: value.id))
