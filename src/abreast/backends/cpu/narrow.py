"""The pass that gives each quantized layer its inputs as int16, in the order and the groups of its weights."""

import itertools
from dataclasses import dataclass, replace

from abreast.backends.cpu.abi import LANES
from abreast.core.sizes import round_up
from abreast.core.weights import QUANTIZED, Weight, WeightSource
from abreast.program.ops import Experts, Linear, Op, Program, Value
from abreast.program.residence import matrices


@dataclass(frozen=True)
class Narrow(Op):
    """A row becomes its scale, the sum of each group, and its codes. For f8 it stays float32, and is only laid out so.

    The scale belongs to one token, and is taken on its whole row. So it depends on neither the batch nor the ranks.
    """

    out: Value
    x: Value
    dtype: str
    group: int
    ordered_like: tuple[Weight, ...]
    """The weight whose order the inputs take, or one for each expert. Empty for the natural order."""


def codes_start(groups: int) -> int:
    """In bytes, from the start of a narrowed row."""
    return 4 * (LANES + round_up(groups, LANES))


def narrowed(program: Program, source: WeightSource) -> Program:
    ids = itertools.count(1 + max(op.output.id for op in program.ops if op.output))

    def convert(part: tuple[Op, ...]) -> tuple[Op, ...]:
        result: list[Op] = []
        made: dict[object, Value] = {}
        for op in part:
            if isinstance(op, Linear | Experts) and (dtype := source.dtype(matrices(op)[0])) in QUANTIZED:
                grouping, orders = (
                    source.grouping(matrices(op)[0]),
                    tuple(source.grouping(it).order for it in matrices(op)),
                )
                key = op.x, dtype, grouping.size, orders
                if key not in made:
                    groups = grouping.count(op.x.width)
                    floats = codes_start(groups) // 4 + groups * grouping.size // (1 if dtype == "f8" else 2)
                    made[key] = Value(next(ids), floats, op.x.depth)
                    result.append(Narrow(made[key], op.x, dtype, grouping.size, matrices(op) if any(orders) else ()))
                op = replace(op, x=made[key])
            result.append(op)
        return tuple(result)

    return replace(program, body=convert(program.body), head=convert(program.head))
