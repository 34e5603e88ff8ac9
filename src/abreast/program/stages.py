"""The fusion pass: groups ops into stages, within which threads need not wait for each other."""

from collections.abc import Sequence

from abreast.program.op import Access, Axis, Op, Split
from abreast.program.ops import Linear

Stage = tuple[Op, ...]


def stages(ops: Sequence[Op]) -> list[Stage]:
    """A stage is a chain of ops that each work by row; linear layers, or recurrent ops that work by column, of which
    none reads another; the layers of experts that read one value; the adapters of a stage; or one other op."""
    grouped: list[Stage] = []
    for op in ops:
        if grouped and _joins(grouped[-1], op):
            grouped[-1] += (op,)
        else:
            grouped.append((op,))
    return grouped


def _joins(stage: Stage, op: Op) -> bool:
    last = stage[-1]
    if isinstance(op, Linear) or (op.axis is Axis.SEQUENCES and op.split is Split.COLUMNS):
        return type(last) is type(op) and not any(it.output in op.inputs for it in stage)
    if op.axis is Axis.ADAPTERS:
        return last.axis is Axis.ADAPTERS
    if op.axis is Axis.OUTPUTS:
        return last.axis is Axis.OUTPUTS and last.inputs == op.inputs
    by_rows = op.axis is Axis.ROWS and last.axis in (Axis.ROWS, Axis.GATHERED_ROWS)
    return by_rows and last.depth == op.depth and op.access is not Access.READS  # other rows may write that state
