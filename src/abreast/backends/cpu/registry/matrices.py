"""The ops that read a matrix, and the quantizing of their inputs."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.quantize_rows import QuantizeRows, codes_start
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.self_test import TOKENS
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.op import Op
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

QUANTIZE = Record("x x_row out out_row depth group groups codes form order order_stride owners")
"""``order`` lists the inputs, if they have an order. ``order_stride`` leads to that of the next expert."""


def _quantizer(op: QuantizeRows, source: WeightSource) -> list[str]:
    if op.dtype not in abi.FIXED:
        return ["quantized.to_codes"]
    return ["fixed.to_shorts" if op.dtype == "q16" else f"fixed.to_bytes.{op.dtype}"]


@lowers(QuantizeRows, _quantizer, scratch=lambda op: op.x.width, case=None)
def _quantize(op: QuantizeRows, at: Addresses) -> Array:
    orders = [range(op.x.width) if (it := at.source.order(each)) is None else it for each in op.ordered_like]
    groups = ceil_div(op.x.width, op.group)
    return QUANTIZE(
        **at.rows(x=op.x, out=op.out),
        **{"depth": op.x.width, "group": op.group, "groups": groups, "codes": codes_start(groups, op.dtype)},
        form=0 if op.dtype in abi.FIXED else abi.STORED_FORMS.index(op.dtype),
        order=at.keep(np.array(orders, np.int32)) if orders else 0,
        order_stride=4 * op.x.width,
        owners=at.routing(op.routing)["owners"] if op.routing else 0,
    )


EMBED = Record("out out_row width first count by_position", base=abi.PACKED)
"""The table holds the rows of ``count`` ids, from ``first`` on."""


def _family(weight: Weight, source: WeightSource) -> str:
    return (
        "quantized" if source.dtype(weight) in QUANTIZED else "fixed" if source.dtype(weight) in abi.FIXED else "linear"
    )


def _embedder(op: ops.Embed, source: WeightSource) -> list[str]:
    family = _family(op.table, source)
    return ["quantized.embed" if family == "quantized" else f"{family}.embed.{source.dtype(op.table)}"]


def _small_embed(op: ops.Embed) -> Op:
    table = replace(op.table, rows=range(TOKENS)).of_inputs(0, 200)
    return replace(op, out=replace(op.out, width=table.columns), table=table)


@lowers(ops.Embed, _embedder, scratch=lambda op: abi.LONGEST_FIXED_GROUP, case=_small_embed)
def _embed(op: ops.Embed, at: Addresses) -> Array:
    ids = {"first": op.table.rows.start, "count": len(op.table.rows), "by_position": op.by == "positions"}
    return EMBED(**at.packed(op.table), **at.rows(out=op.out), width=op.out.width, **ids)


def multiplier(op: Op, source: WeightSource) -> list[str]:
    return [f"{_family(op.matrices[0], source)}.linear.{source.dtype(op.matrices[0])}"]


def small_layer(op: ops.Linear | ops.Experts) -> Op:
    op = op.changed(Weight, lambda weight: weight.part(0, 40).of_inputs(0, 200))
    first = op.matrices[0]
    return replace(op, out=replace(op.out, width=len(first.rows)), x=replace(op.x, width=first.columns))


@lowers(ops.Linear, multiplier, case=small_layer)
def _linear(op: ops.Linear, at: Addresses) -> Array:
    return abi.MATMUL(**at.packed(op.weight), **at.rows(x=op.x, out=op.out), bias=at.weights.address(op.bias))
