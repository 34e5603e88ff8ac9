"""Layers that store no state matter only for the rows whose logits are wanted, so a prompt's other rows skip them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from abreast.core.step import Array, Step
from abreast.program.buffers import Part
from abreast.program.op import Access, Op
from abreast.program.ops import Send
from abreast.program.stages import Stage


class Narrowed(NamedTuple):
    rows: Array
    """Those of the whole step that go on, in order."""
    step: Step
    """Of just those rows. It may have none."""


def _writes(op: Op) -> bool:
    return op.access in (Access.WRITES, Access.UPDATES)


def has_tail(body: Sequence[Op]) -> bool:
    """Whether the last layer that stores state is followed by others, which attend to earlier layers' caches."""
    if isinstance(body[-1], Send):  # the next stage takes all rows
        return False
    last = max((index for index, op in enumerate(body) if _writes(op)), default=len(body))
    return sum(op.access is Access.READS for op in body[last:]) > 1


def tail_start(stages: Sequence[Stage]) -> int:
    """The first of the stages that need only the rows with logits."""
    return 1 + max((index for index, stage in enumerate(stages) if any(map(_writes, stage))), default=-1)


def carried(body: Part) -> set[int]:
    """The buffers that hold a value as the tail starts."""
    start = tail_start(body.stages)
    dead = {value for dying in body.dying[:start] for value in dying}
    made = (op.output for stage in body.stages[:start] for op in stage if op.output)
    return {body.places[value][0] for value in made if value not in dead}


def narrowed(step: Step) -> Narrowed | None:
    """Each sequence from its first row with logits on, so that its positions stay consecutive. None if that is all."""
    ends, picked = step.starts[1:], step.picks["row"]
    firsts = ends.copy()
    np.minimum.at(firsts, np.searchsorted(ends, picked, "right"), picked)
    counts = ends - firsts
    if counts.sum() == len(step.tokens):
        return None
    rows = np.flatnonzero(np.arange(len(step.tokens)) >= np.repeat(firsts, np.diff(step.starts)))
    picks, sequences = step.picks.copy(), np.flatnonzero(counts)
    picks["row"] = np.searchsorted(rows, picked)
    rest = replace(
        step,
        tokens=step.tokens[rows],
        positions=step.positions[rows],
        slots=step.slots.take(rows, 1),
        starts=np.cumsum([0, *counts[sequences]], dtype=step.starts.dtype),
        tables=step.tables.take(sequences, 1),
        copies=step.copies[:0],
        picks=picks,
        state_in=step.state_in[:0],
        state_out=step.state_out[:0],
        adapters=step.adapters[rows] if len(step.adapters) else step.adapters,
    )
    return Narrowed(rows, rest)
