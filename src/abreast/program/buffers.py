"""The liveness pass: values that are never alive together share a buffer."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from abreast.program.ops import Value
from abreast.program.stages import Stage


@dataclass(frozen=True)
class Buffers:
    shapes: list[tuple[int, int]]
    """Rows for each token, and columns."""
    of: dict[Value, int]
    dying: list[list[Value]]
    """For each stage, the values that no later stage reads."""


def assign_buffers(stages: Sequence[Stage], keep: Collection[Value]) -> Buffers:
    """``keep`` outlives the stages. A buffer is freed only between stages, since threads run a stage in any order."""
    last_use: dict[Value, int] = {}
    for index, stage in enumerate(stages):
        for op in stage:
            last_use.update({value: index for value in op.inputs if value in last_use})
            if op.output is not None:
                last_use[op.output] = index
    buffers = Buffers([], {}, [[] for _ in stages])
    for value, index in last_use.items():
        if value not in keep:
            buffers.dying[index].append(value)

    free: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for stage, dying in zip(stages, buffers.dying, strict=True):
        for value in (op.output for op in stage if op.output is not None):
            shape = value.depth, value.width
            if not free[shape]:
                free[shape].append(len(buffers.shapes))
                buffers.shapes.append(shape)
            buffers.of[value] = free[shape].pop()
        for value in dying:
            free[value.depth, value.width].append(buffers.of[value])
    return buffers
