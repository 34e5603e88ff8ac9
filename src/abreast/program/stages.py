"""The fusion pass: groups ops into stages, within which threads need not wait for each other."""

from collections.abc import Sequence

from abreast.program.ops import Attend, Experts, Gather, Linear, Mix, Op, Route

Stage = tuple[Op, ...]


def stages(ops: Sequence[Op]) -> list[Stage]:
    """A stage is the linear layers that read one value, a chain of ops that each work by row, or one other op."""
    grouped: list[Stage] = []
    for op in ops:
        if grouped and _joins(grouped[-1][-1], op):
            grouped[-1] += (op,)
        else:
            grouped.append((op,))
    return grouped


def _joins(last: Op, op: Op) -> bool:
    if isinstance(last, Linear | Experts) and isinstance(op, Linear | Experts):
        return last.x == op.x
    if isinstance(op, Mix) or any(isinstance(each, Linear | Experts | Attend | Gather | Route) for each in (last, op)):
        return False
    return depth(last) == depth(op)


def depth(op: Op) -> int:
    return (op.output or op.inputs[0]).depth
