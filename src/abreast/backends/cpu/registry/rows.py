"""The ops that work by rows."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.balance.rescale import Rescale
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.rope_tables import table_width
from abreast.backends.cpu.weights.adapters import HAS_ADAPTER
from abreast.core.step import Array
from abreast.program import formula, ops
from abreast.program.op import Op, Value
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

_OPERANDS = "abcdef"[: formula.MOST_OPERANDS]
ELEMENTWISE = Record("out out_row width " + " ".join(f"{name} {name}_row {name}_step" for name in _OPERANDS))
"""A number fills the lanes of one vector, whose row and step are 0. A weight has a row of 0."""


def _small_elementwise(op: ops.Elementwise, source: WeightSource) -> Op:
    op = op.changed(Value, lambda value: Value(value.id, min(value.width, 40)))
    return op.changed(Weight, lambda vector: vector.part(0, 40))


def _elementwise_kernel(op: ops.Elementwise, source: WeightSource) -> list[str]:
    names, expression = op.formula.split(": ")
    pairs = zip(names.split(", "), op.operands, strict=True)
    return [f"rows.elementwise.{', '.join(f'{n}[0]' if op.is_broadcast(it) else n for n, it in pairs)}: {expression}"]


@lowers(ops.Elementwise, _elementwise_kernel, case=_small_elementwise)
def _elementwise(op: ops.Elementwise, at: Addresses) -> Array:
    fields = at.rows(out=op.out)
    for name, operand in zip(_OPERANDS, (*op.operands, *[0.0] * formula.MOST_OPERANDS), strict=False):
        if isinstance(operand, Value):
            fields |= at.rows(**{name: operand}) | {f"{name}_step": 1}
        elif isinstance(operand, Weight):
            fields |= {name: at.weights.address(operand), f"{name}_row": 0, f"{name}_step": 1}
        else:
            fields |= {name: at.keep(np.full(abi.LANES, operand, np.float32)), f"{name}_row": 0, f"{name}_step": 0}
    return ELEMENTWISE(**fields, width=op.out.width)


NORM = Record("x x_row out out_row width run gain bias gain_step centred", "eps")


@lowers(ops.Norm, "rows.norm")
def _norm(op: ops.Norm, at: Addresses) -> Array:
    vectors = {"gain": at.weights.address(op.gain), "bias": at.weights.address(op.bias), "gain_step": op.gain_step}
    return NORM(**at.rows(x=op.x, out=op.out), **vectors, width=op.x.width, run=op.run, centred=op.centred, eps=op.eps)


ROPE = Record("x x_row out out_row width head_dim half table table_row")


@lowers(
    ops.Rope,
    lambda op, _: ["rows.paired_rope" if op.rotation.paired else "rows.rope"],
    buffers=lambda op, limits, _: {op.rotation: (limits.context, table_width(op.rotation))},
)
def _rope(op: ops.Rope, at: Addresses) -> Array:
    rows = at.rows(x=op.x, out=op.out, table=op.rotation)
    return ROPE(**rows, width=op.x.width, head_dim=op.head_dim, half=op.rotation.width // 2)


SELECT = Record("x x_row out out_row width")


@lowers(ops.Select, "rows.select", case=None)
def _select(op: ops.Select, at: Addresses) -> Array:
    return SELECT(**at.rows(x=op.x, out=op.out), width=op.x.width)


RESCALE = Record("x x_row out out_row width factors factors_row owners")


def _small_rescale(op: Rescale, source: WeightSource) -> Op:
    shifts = np.arange(40 * len(op.shifts)).reshape(-1, 40) % 3 - 1
    op = op.changed(Value, lambda value: value if value is op.routing else replace(value, width=40))
    return replace(op, shifts=tuple(row.astype(np.int8).tobytes() for row in shifts))


@lowers(
    Rescale,
    "rows.rescale",
    buffers=lambda op, limits, _: {HAS_ADAPTER: (1, limits.tokens)} if op.by_adapter else {},
    case=_small_rescale,
)
def _rescale(op: Rescale, at: Addresses) -> Array:
    factors = np.pad(op.factors(), ((0, 0), (0, -op.x.width % abi.LANES)))
    owners = at.rows(marks=HAS_ADAPTER)["marks"] if op.by_adapter else 0
    return RESCALE(
        **at.rows(x=op.x, out=op.out),
        **{"width": op.x.width, "factors": at.keep(factors), "factors_row": factors.strides[0]},
        owners=at.routing(op.routing)["owners"] if op.routing else owners,
    )
