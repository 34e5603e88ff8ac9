"""The ops that read a matrix, and the quantizing of their inputs."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.forms import FORMS, ROUNDED
from abreast.backends.cpu.quantize_rows import QuantizeRows
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.self_test import TOKENS
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.op import Op
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

_LARGEST_BLOCK = 256

QUANTIZE = Record("x x_row out out_row depth group groups codes step summed lift narrow order order_stride owners")
"""Mostly as ``Rounding``. ``order`` lists the inputs, if they have one. ``order_stride`` leads to the next one."""


@lowers(QuantizeRows, lambda op, source: [op.rounding.kernel], scratch=lambda op: op.x.width, case=None)
def _quantize(op: QuantizeRows, at: Addresses) -> Array:
    orders = [range(op.x.width) if (it := at.source.order(each)) is None else it for each in op.ordered_like]
    how, width = op.rounding, op.x.width
    return QUANTIZE(
        **at.rows(x=op.x, out=op.out),
        **{"depth": width, "group": how.group, "groups": ceil_div(width, how.group), "codes": how.codes_start(width)},
        **{"step": how.step, "summed": how.summed, "lift": how.lift, "narrow": how.narrow},
        order=at.keep(np.array(orders, np.int32)) if orders else 0,
        order_stride=4 * op.x.width,
        owners=at.routing(op.routing)["owners"] if op.routing else 0,
    )


EMBED = Record("out out_row width first count by_position by_type", base=abi.PACKED)
"""The table holds the rows of ``count`` ids, from ``first`` on."""


def _embedder(op: ops.Embed, source: WeightSource) -> list[str]:
    dtype = source.dtype(op.table)
    return [f"{'fixed' if dtype in ROUNDED else 'quantized' if dtype in FORMS else 'linear'}.embed.{dtype}"]


def with_few_inputs(weight: Weight, source: WeightSource) -> Weight:
    """For the self-test, and of the same type. A view that cuts a GGUF block would be float32, so those stay whole."""
    if source.dtype(few := weight.of_inputs(0, 200)) == source.dtype(weight):
        return few
    return weight.of_inputs(0, _LARGEST_BLOCK + weight.columns % _LARGEST_BLOCK)


def _small_embed(op: ops.Embed, source: WeightSource) -> Op:
    table = with_few_inputs(replace(op.table, rows=range(TOKENS)), source)
    return replace(op, out=replace(op.out, width=table.columns), table=table, offset=0)


@lowers(ops.Embed, _embedder, scratch=lambda op: abi.LONGEST_FIXED_GROUP, case=_small_embed)
def _embed(op: ops.Embed, at: Addresses) -> Array:
    ids = {"first": op.table.rows.start - op.offset, "count": len(op.table.rows)}
    ids |= {"by_position": op.by == "positions", "by_type": op.by == "types"}
    return EMBED(**at.packed(op.table), **at.rows(out=op.out), width=op.out.width, **ids)


def multiplier(op: Op, source: WeightSource) -> list[str]:
    dtype = source.dtype(op.matrices[0])
    return ["float8.linear" if dtype == "f8" else f"{'fixed' if dtype in FORMS else 'linear'}.linear.{dtype}"]


def small_layer(op: ops.Linear | ops.Experts, source: WeightSource) -> Op:
    op = op.changed(Weight, lambda weight: with_few_inputs(weight.part(0, 40), source))
    first = op.matrices[0]
    return replace(op, out=replace(op.out, width=len(first.rows)), x=replace(op.x, width=first.columns))


@lowers(ops.Linear, multiplier, case=small_layer)
def _linear(op: ops.Linear, at: Addresses) -> Array:
    return abi.MATMUL(**at.packed(op.weight), **at.rows(x=op.x, out=op.out), bias=at.weights.address(op.bias))
