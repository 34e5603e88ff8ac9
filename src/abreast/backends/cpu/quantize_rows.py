"""The pass that gives each integer layer its inputs as integers, in the order and the groups of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from abreast.backends.cpu.abi import FIXED, GROUP_HEADER, LANES
from abreast.core.sizes import round_up
from abreast.program.op import Access, Axis, Op, Operands, Routing, Split, Value
from abreast.program.ops import Dispatch, Experts, Linear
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

    return replace(program, body=_dispatching_codes(convert(program.body), ids), head=convert(program.head))


def _dispatching_codes(body: tuple[Op, ...], ids: Iterator[int]) -> tuple[Op, ...]:
    """Quantizes a token's row once and dispatches its codes, in place of quantizing each expert's copy of it."""
    result: list[Op] = []
    copies: dict[Value, Dispatch] = {}
    codes: dict[tuple[Value, str, int], Value] = {}
    for op in body:
        if isinstance(op, Dispatch):
            copies[op.out] = op
        elif isinstance(op, QuantizeRows) and not op.ordered_like:
            dispatch = copies.get(op.x)
            if dispatch is None:
                codes[op.x, op.dtype, op.group] = op.out
            else:
                if (key := (dispatch.x, op.dtype, op.group)) not in codes:
                    codes[key] = Value(next(ids), op.out.width)
                    maker = next(place for place in reversed(range(len(result))) if result[place].output == dispatch.x)
                    result.insert(maker + 1, replace(op, out=codes[key], x=dispatch.x))
                op = Dispatch(op.out, codes[key], dispatch.routing)
        result.append(op)
    read = {value for op in result for value in op.inputs}
    return tuple(op for op in result if op.output in read or op.output not in copies)
