"""The pass that gives each integer layer its inputs as integers, in the order and the groups of its weights."""

from dataclasses import dataclass, replace

from abreast.backends.cpu.abi import FIXED, GROUP_HEADER, LANES
from abreast.core.sizes import round_up
from abreast.program.op import Access, Axis, Op, Operands, Routing, Split, Value
from abreast.program.ops import Experts, Linear
from abreast.program.program import Program
from abreast.weights.source import STORAGE, WeightSource
from abreast.weights.view import Weight

_CODE_BYTES = {"f8": 4} | {name: form.input_bytes for name, form in FIXED.items()}


@dataclass(frozen=True)
class QuantizeRows(Op, axis=Axis.ROWS, split=Split.NONE, access=Access.NONE):
    """A row becomes its scale, the sum of each group, and its codes. For f8 it stays float32, and is only laid out so.

    For a fixed-point form it becomes the header of each group, and its codes. Either way a scale belongs to one token,
    and is taken when its row is whole. So it depends on neither the batch nor the ranks.
    """

    out: Value
    x: Value
    dtype: str
    group: int
    ordered_like: tuple[Weight, ...]
    """The weight whose order the inputs take, or one for each expert. Empty for the natural order."""
    routing: Routing | None

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("this is part of the layer that follows, and is tested with it")


def codes_start(groups: int, dtype: str) -> int:
    """In bytes, from the start of a quantized row."""
    return round_up(groups * GROUP_HEADER, 4 * LANES) if dtype in FIXED else 4 * (LANES + round_up(groups, LANES))


def _place(earlier: list[Op], op: Linear | Experts) -> int:
    """Before the linear layers with which this one can then share a stage."""
    place = len(earlier)
    while place and isinstance(op, Linear) and isinstance(last := earlier[place - 1], Linear) and last.out != op.x:
        place -= 1
    return place


def with_quantized_rows(program: Program, source: WeightSource) -> Program:
    ids = program.new_ids()

    def convert(part: tuple[Op, ...]) -> tuple[Op, ...]:
        result: list[Op] = []
        made: dict[object, Value] = {}
        for op in part:
            if isinstance(op, Linear | Experts) and (dtype := source.dtype(op.matrices[0])) not in STORAGE:
                dtype = FIXED[dtype].inputs if dtype in FIXED else dtype
                grouping = source.grouping(op.matrices[0])
                orders = tuple(source.grouping(it).order for it in op.matrices)
                key = op.x, dtype, grouping.size, orders
                if key not in made:
                    groups = grouping.count(op.x.width)
                    floats = (codes_start(groups, dtype) + groups * grouping.size * _CODE_BYTES.get(dtype, 2)) // 4
                    made[key] = Value(next(ids), floats, op.x.depth)
                    ordered = (op.matrices, getattr(op, "routing", None)) if any(orders) else ((), None)
                    result.insert(_place(result, op), QuantizeRows(made[key], op.x, dtype, grouping.size, *ordered))
                op = replace(op, x=made[key])
            result.append(op)
        return tuple(result)

    return replace(program, body=convert(program.body), head=convert(program.head))
