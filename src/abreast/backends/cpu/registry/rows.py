"""The ops that work by rows."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.balance.rescale import Rescale
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.core.step import Array
from abreast.program import formula, ops
from abreast.program.op import Op, Value

ELEMENTWISE = Record("out out_row width a a_row a_step b b_row b_step c c_row c_step d d_row d_step")
"""A number is one vector, whose row and step are 0."""


def _small_elementwise(op: ops.Elementwise) -> Op:
    return op.changed(Value, lambda value: Value(value.id, 40))


@lowers(ops.Elementwise, lambda op, _: [f"rows.elementwise.{op.formula}"], case=_small_elementwise)
def _elementwise(op: ops.Elementwise, at: Addresses) -> Array:
    fields = at.rows(out=op.out)
    for name, operand in zip("abcd", (*op.operands, *[0.0] * formula.MOST_OPERANDS), strict=False):
        if isinstance(operand, Value):
            fields |= at.rows(**{name: operand}) | {f"{name}_step": 1}
        else:
            fields |= {name: at.keep(np.full(abi.LANES, operand, np.float32)), f"{name}_row": 0, f"{name}_step": 0}
    return ELEMENTWISE(**fields, width=op.out.width)


NORM = Record("x x_row out out_row width run gain bias centred", "eps")


@lowers(ops.Norm, "rows.norm")
def _norm(op: ops.Norm, at: Addresses) -> Array:
    vectors = {"gain": at.weights.address(op.gain), "bias": at.weights.address(op.bias)}
    return NORM(
        **at.rows(x=op.x, out=op.out), **vectors, width=op.x.width, run=op.grain, centred=op.centred, eps=op.eps
    )


ROPE = Record("x x_row out out_row width head_dim half table table_row")


@lowers(ops.Rope, "rows.rope", buffers=lambda op, limits, _: {op.rotation: (limits.context, op.rotation.width)})
def _rope(op: ops.Rope, at: Addresses) -> Array:
    rows = at.rows(x=op.x, out=op.out, table=op.rotation)
    return ROPE(**rows, width=op.x.width, head_dim=op.head_dim, half=op.rotation.width // 2)


SELECT = Record("x x_row out out_row width")


@lowers(ops.Select, "rows.select", case=None)
def _select(op: ops.Select, at: Addresses) -> Array:
    return SELECT(**at.rows(x=op.x, out=op.out), width=op.x.width)


RESCALE = Record("x x_row out out_row width factors factors_row owners")


def _small_rescale(op: Rescale) -> Op:
    shifts = np.arange(40 * len(op.shifts)).reshape(-1, 40) % 3 - 1
    op = op.changed(Value, lambda value: value if value is op.routing else replace(value, width=40))
    return replace(op, shifts=tuple(row.astype(np.int8).tobytes() for row in shifts))


@lowers(Rescale, "rows.rescale", case=_small_rescale)
def _rescale(op: Rescale, at: Addresses) -> Array:
    factors = np.pad(op.factors(), ((0, 0), (0, -op.x.width % abi.LANES)))
    return RESCALE(
        **at.rows(x=op.x, out=op.out),
        **{"width": op.x.width, "factors": at.keep(factors), "factors_row": factors.strides[0]},
        owners=at.routing(op.routing)["owners"] if op.routing else 0,
    )
