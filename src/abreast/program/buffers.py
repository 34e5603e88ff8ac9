"""The liveness pass: values that are never alive together share a buffer."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from abreast.program.ops import Value
from abreast.program.stages import Stage


@dataclass(frozen=True)
class Buffers:
    widths: list[int]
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

    free: defaultdict[int, list[int]] = defaultdict(list)
    for stage, dying in zip(stages, buffers.dying, strict=True):
        for value in (op.output for op in stage if op.output is not None):
            if not free[value.width]:
                free[value.width].append(len(buffers.widths))
                buffers.widths.append(value.width)
            buffers.of[value] = free[value.width].pop()
        for value in dying:
            free[value.width].append(buffers.of[value])
    return buffers
