"""The pass that gives each integer layer its inputs as integers, in the order and the groups of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from abreast.backends.cpu.forms import Rounding, rounding_for
from abreast.program.op import Access, Axis, Op, Operands, Routing, Split, Value
from abreast.program.ops import Dispatch, Experts, Linear
from abreast.program.program import Program
from abreast.weights.source import STORAGE, WeightSource
from abreast.weights.view import Weight


@dataclass(frozen=True)
class QuantizeRows(Op, axis=Axis.ROWS, split=Split.NONE, access=Access.NONE):
    """A scale belongs to one token, and is taken when its row is whole. So it depends on neither batch nor ranks."""

    out: Value
    x: Value
    rounding: Rounding
    ordered_like: tuple[Weight, ...]
    """The weight whose order the inputs take, or one for each expert. Empty for the natural order."""
    routing: Routing | None

    def evaluate(self, given: Operands) -> None:
        raise NotImplementedError("this is part of the layer that follows, and is tested with it")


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
                rounding = rounding_for(dtype, source.grouping(op.matrices[0]).size)
                orders = tuple(source.grouping(it).order for it in op.matrices)
                key = op.x, rounding, orders
                if key not in made:
                    made[key] = Value(next(ids), rounding.row_bytes(op.x.width) // 4, op.x.depth)
                    ordered = (op.matrices, getattr(op, "routing", None)) if any(orders) else ((), None)
                    result.insert(_place(result, op), QuantizeRows(made[key], op.x, rounding, *ordered))
                op = replace(op, x=made[key])
            result.append(op)
        return tuple(result)

    return replace(program, body=_dispatching_codes(convert(program.body), ids), head=convert(program.head))


def _dispatching_codes(body: tuple[Op, ...], ids: Iterator[int]) -> tuple[Op, ...]:
    """Quantizes a token's row once and dispatches its codes, in place of quantizing each expert's copy of it."""
    result: list[Op] = []
    copies: dict[Value, Dispatch] = {}
    codes: dict[tuple[Value, Rounding], Value] = {}
    for op in body:
        if isinstance(op, Dispatch):
            copies[op.out] = op
        elif isinstance(op, QuantizeRows) and not op.ordered_like:
            dispatch = copies.get(op.x)
            if dispatch is None:
                codes[op.x, op.rounding] = op.out
            else:
                if (key := (dispatch.x, op.rounding)) not in codes:
                    codes[key] = Value(next(ids), op.out.width)
                    maker = next(place for place in reversed(range(len(result))) if result[place].output == dispatch.x)
                    result.insert(maker + 1, replace(op, out=codes[key], x=dispatch.x))
                op = Dispatch(op.out, codes[key], dispatch.routing)
        result.append(op)
    read = {value for op in result for value in op.inputs}
    return tuple(op for op in result if op.output in read or op.output not in copies)
