"""For the sharding pass: which layers can be split by their inputs, and how long their sums can stay partial."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from abreast.program.op import Cut, Op, Routing, Split, Value
from abreast.program.ops import Elementwise, Experts, Linear, Mix
from abreast.program.program import Program
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight


class _Parts(NamedTuple):
    """How ranks can make a value in parts, without a gather."""

    cut: Cut | None
    """By heads. Without one, any multiples of ``grain`` will do."""
    grain: int = 1


def readers(program: Program) -> Counter[Value]:
    return Counter(value for op in program.ops for value in set(op.inputs))


def input_cuts(
    program: Program, source: WeightSource, size: int, even: Callable[[int, int, int], Cut]
) -> dict[Value, Cut]:
    """By their results, the layers whose input the ranks make in parts, each of whole quantization groups.

    ``even`` cuts a width for so many ranks, at multiples of a grain.
    """
    made: dict[Value, _Parts] = {}
    found: dict[Value, Cut] = {}
    counts = readers(program)
    for op in program.body:
        if (out := op.output) is None:
            continue
        inputs = [value for value in op.inputs if value in made and not isinstance(value, Routing)]
        if op.split is Split.HEADS:
            made[out] = _Parts(op.cuts(size)[out])
        elif op.split is Split.COLUMNS and inputs and op.grain < out.width:
            cut = next((made[value].cut for value in inputs if made[value].cut), None)
            if all(own.start % op.grain == 0 for own in cut or ()):
                made[out] = _Parts(cut, math.lcm(op.grain, *(made[value].grain for value in inputs)))
        elif isinstance(op, Linear | Experts):
            grain = math.lcm(*(_input_grain(weight, source) for weight in op.matrices))
            if inputs and counts[inputs[0]] == 1 and grain:
                parts = made[inputs[0]]
                cut = parts.cut or even(inputs[0].width, size, math.lcm(grain, parts.grain))
                if all(len(own) and own.start % grain == 0 for own in cut):
                    found[out] = cut
            if out not in found and out.width > 1:
                made[out] = _Parts(None)
    return found


def _input_grain(weight: Weight, source: WeightSource) -> int:
    """The inputs that must stay on one rank. 0 if its groups are not runs of inputs, as with GPTQ's act-order."""
    if source.dtype(weight) not in QUANTIZED:
        return 1
    grouping = source.grouping(weight)
    return 0 if grouping.order else grouping.size


def split_by_inputs(op: Op, own: range, keeps_bias: bool) -> Op:
    """Only one rank keeps the bias, so that the sum has it once."""
    if isinstance(op, Linear):
        return replace(op, weight=op.weight.of_inputs(own.start, own.stop), bias=op.bias if keeps_bias else None)
    assert isinstance(op, Experts)
    experts = tuple(weight.of_inputs(own.start, own.stop) for weight in op.experts)
    return replace(op, experts=experts, biases=op.biases if keeps_bias else ())


def is_linear(op: Op, partial: Collection[Value]) -> bool:
    """Whether its results for each rank's terms of these values add up to its result for their sums."""
    if not isinstance(op, Elementwise):
        return isinstance(op, Mix)
    names, expression = op.formula.split(": ")
    terms = {name for name, operand in zip(names.split(", "), op.operands, strict=True) if operand in partial}

    def degree(node: ast.AST) -> float:
        """As a homogeneous polynomial in the terms. NaN if it is none."""
        match node:
            case ast.Name():
                return int(node.id in terms)
            case ast.BinOp(op=ast.Mult()):
                return degree(node.left) + degree(node.right)
            case ast.BinOp(op=ast.Div()):
                return degree(node.left) if degree(node.right) == 0 else math.nan
            case ast.BinOp():
                return left if (left := degree(node.left)) == degree(node.right) else math.nan
            case ast.UnaryOp():
                return degree(node.operand)
            case ast.Call():
                return 0 if all(degree(argument) == 0 for argument in node.args) else math.nan
        return 0

    return degree(ast.parse(expression, mode="eval").body) == 1
