"""The liveness pass: values that are never alive together share a buffer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from abreast.program.op import Op, Value
from abreast.program.ops import Columns, LowRank
from abreast.program.program import Program
from abreast.program.stages import Stage, stages


@dataclass(frozen=True)
class Part:
    """The body or the head of a program, in stages."""

    stages: list[Stage]
    dying: list[list[Value]]
    """For each stage, the values that no later stage reads."""
    shapes: list[Value]
    """For each buffer, a value that fits it."""
    places: dict[Value, tuple[int, int]]
    """Each value's buffer, and its first column there."""


def parts(program: Program, fuse: Callable[[Sequence[Op]], list[Stage]] = stages) -> tuple[Part, Part]:
    """What the head reads outlives the body, and what nothing reads outlives the head."""
    read = {value for op in program.head for value in op.inputs}
    results = {op.output for op in program.head if op.output and op.output not in read}
    return _assign(fuse(program.body), read), _assign(fuse(program.head), results)


def _assign(stages: list[Stage], keep: set[Value]) -> Part:
    """A buffer is freed only between stages, since threads run a stage in any order. A view keeps its buffer alive."""
    owners: dict[Value, tuple[Value, int]] = {}
    last_use: dict[Value, int] = {}
    for index, stage in enumerate(stages):
        for op in stage:
            if isinstance(op, Columns):
                owners[op.out] = owners[op.x][0], owners[op.x][1] + op.start
            elif isinstance(op, LowRank):
                owners[op.out] = owners[op.y]
            elif op.output:
                owners[op.output] = op.output, 0
            last_use |= {owners[value][0]: index for value in (*op.inputs, op.output) if value in owners}
    kept = {owners[value][0] for value in keep if value in owners}
    part = Part(stages, [[] for _ in stages], [], {})
    for value, (owner, _) in owners.items():
        if owner not in kept:
            part.dying[last_use[owner]].append(value)

    free: defaultdict[Value, list[int]] = defaultdict(list)
    for stage, dying in zip(stages, part.dying, strict=True):
        for value in (op.output for op in stage if op.output):
            (owner, column), shape = owners[value], replace(value, id=0)
            if owner == value and not free[shape]:
                free[shape].append(len(part.shapes))
                part.shapes.append(shape)
            part.places[value] = (free[shape].pop() if owner == value else part.places[owner][0]), column
        for value in (value for value in dying if owners[value][0] == value):
            free[replace(value, id=0)].append(part.places[value][0])
    return part
