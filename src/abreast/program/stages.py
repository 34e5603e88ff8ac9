"""The fusion pass: groups ops into stages, within which threads need not wait for each other."""

from collections.abc import Sequence

from abreast.program.ops import Attend, Gather, Linear, Op

Stage = tuple[Op, ...]


def stages(ops: Sequence[Op]) -> list[Stage]:
    """A stage is one attention, one gather, the linear layers that read one value, or a chain of row-wise ops."""
    grouped: list[Stage] = []
    for op in ops:
        if grouped and _joins(grouped[-1][-1], op):
            grouped[-1] += (op,)
        else:
            grouped.append((op,))
    return grouped


def _joins(last: Op, op: Op) -> bool:
    if isinstance(last, Linear) and isinstance(op, Linear):
        return last.x == op.x
    return not any(isinstance(each, Linear | Attend | Gather) for each in (last, op))
