"""Each op on the CPU: its kernels, the record that they read, the memory that they need, and its self-test."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.balance.rescale import Rescale
from abreast.backends.cpu.memory import address, head_bytes, row_floats
from abreast.backends.cpu.quantize_rows import QuantizeRows, codes_start
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.query_blocks import partial_results
from abreast.backends.self_test import TOKENS
from abreast.core.errors import BackendError
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.program import formula, ops
from abreast.program.op import Op, Paged, Value
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

_Lower = Callable[[Any, Addresses], Array]
_Kernels = Callable[[Any, WeightSource], list[str]]


class Entry(NamedTuple):
    kernels: _Kernels
    """The first is called with the record."""
    lower: _Lower | None
    """Fills the record. None for an op that has no kernel of its own."""
    scratch: Callable[[Any], int] = lambda op: 0
    """The floats that each thread needs."""
    buffers: Callable[[Any, Limits, int], Mapping[Hashable, tuple[int, int]]] = lambda op, limits, threads: {}
    """The rows and floats of any other memory. Ops that give the same key share it."""
    case: Callable[[Any], Op] | None = lambda op: op
    """The op at the size at which the self-test runs it. None if it is tested along with another."""


REGISTRY: dict[type[Op], Entry] = {kind: Entry(lambda *_: [], None, case=None) for kind in (ops.Columns, ops.Gather)}


def entry(op: Op) -> Entry:
    if type(op) not in REGISTRY:
        raise BackendError(f"the op {type(op).__name__} has no kernel for the CPU")
    return REGISTRY[type(op)]


def lowers(kind: type[Op], kernels: str | _Kernels, **more: Any) -> Callable[[_Lower], None]:
    """A kernel's name is ``module.function``, or ``module.factory.argument``."""

    def register(lower: _Lower) -> None:
        REGISTRY[kind] = Entry((lambda *_: [kernels]) if isinstance(kernels, str) else kernels, lower, **more)

    return register


# Ops that work by rows.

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


QUANTIZE = Record("x x_row out out_row depth group groups codes form order order_stride owners")
"""``order`` lists the inputs, if they have an order. ``order_stride`` leads to that of the next expert."""


def _quantizer(op: QuantizeRows, source: WeightSource) -> list[str]:
    return [{"q16": "fixed.to_shorts", "q8": "fixed.to_bytes"}.get(op.dtype, "quantized.to_codes")]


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


# Ops that read a matrix.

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


def _multiplier(op: Op, source: WeightSource) -> list[str]:
    return [f"{_family(op.matrices[0], source)}.linear.{source.dtype(op.matrices[0])}"]


def _small_layer(op: ops.Linear | ops.Experts) -> Op:
    op = op.changed(Weight, lambda weight: weight.part(0, 40).of_inputs(0, 200))
    first = op.matrices[0]
    return replace(op, out=replace(op.out, width=len(first.rows)), x=replace(op.x, width=first.columns))


@lowers(ops.Linear, _multiplier, case=_small_layer)
def _linear(op: ops.Linear, at: Addresses) -> Array:
    return abi.MATMUL(**at.packed(op.weight), **at.rows(x=op.x, out=op.out), bias=at.weights.address(op.bias))


# Attention.

_CACHE = Record("cache page_bytes head_bytes head_dim table")
"""``table`` is the layer's group among the frame's slots and page tables."""
STORE = Record("keys keys_row values values_row width", base=_CACHE)
ATTEND = Record(
    "x x_row out out_row width group skip window partials partials_row arrivals arrivals_row", "scale cap", _CACHE
)
"""``partials`` holds each KV head's results by chunk of keys, and ``arrivals`` counts the chunks that are done."""


def _cache(cache: Paged, at: Addresses) -> dict[str, int]:
    pages = at.cache[cache]
    sizes = {"page_bytes": pages.shape[1], "head_bytes": head_bytes(cache.head_dim), "head_dim": cache.head_dim}
    return {"cache": address(pages), "table": at.program.group(cache), **sizes}


@lowers(ops.Store, "attention.write", case=None)
def _store(op: ops.Store, at: Addresses) -> Array:
    return STORE(**_cache(op.cache, at), **at.rows(keys=op.keys, values=op.values), width=op.keys.width)


def _attention_scratch(op: ops.Attend) -> int:
    """A block's queries and sums, and a tile's scores and results."""
    row = row_floats(op.cache.head_dim)
    return 2 * abi.QUERY_BLOCK * op.group * row + abi.MOST_TILE_ROWS * (row_floats(abi.KEY_CHUNK) + row)


def _attention_buffers(op: ops.Attend, limits: Limits, threads: int) -> dict[Hashable, tuple[int, int]]:
    heads, count = op.cache.heads, partial_results(limits, threads)
    return {"partials": (heads, count * op.group * row_floats(op.cache.head_dim)), "arrivals": (heads, 2 * count)}


@lowers(ops.Attend, "attention.attend", scratch=_attention_scratch, buffers=_attention_buffers)
def _attend(op: ops.Attend, at: Addresses) -> Array:
    return ATTEND(
        **_cache(op.cache, at),
        **at.rows(x=op.x, out=op.out, partials="partials", arrivals="arrivals"),
        **{"width": op.x.width, "group": op.group, "skip": op.skip, "scale": op.scale},
        window=op.cache.window or 2**31,
        cap=op.cap or 0.0,
    )


# Mixtures of experts. The self-test's case for Experts covers all four ops.

ROUTE = Record("scores scores_row count top normalise sigmoid bias groups kept_groups", base=abi.ROUTING)
ROUTED_ROWS = Record("x x_row out out_row width top", base=abi.ROUTING)
EXPERTS = Record("kernel starts first count stride", base=abi.MATMUL)
"""``kernel`` multiplies for each of ``count`` experts from ``first`` on, whose weights lie ``stride`` apart."""


@lowers(ops.Route, "experts.route", scratch=lambda op: 4 * row_floats(op.out.width), case=None)
def _route(op: ops.Route, at: Addresses) -> Array:
    return ROUTE(
        **at.routing(op.out),
        **at.rows(scores=op.scores),
        **{"count": op.out.width, "top": op.out.depth, "groups": op.groups, "kept_groups": op.kept_groups},
        normalise=op.normalise,
        sigmoid=("softmax", "sigmoid").index(op.scoring),
        bias=at.weights.address(op.bias),
    )


def _routed_rows(op: ops.Dispatch | ops.Mix, at: Addresses) -> Array:
    return ROUTED_ROWS(**at.routing(op.routing), **at.rows(x=op.x, out=op.out), width=op.x.width, top=op.routing.depth)


lowers(ops.Dispatch, "experts.dispatch", case=None)(_routed_rows)
lowers(ops.Mix, "experts.mix", case=None)(_routed_rows)


def _expert_kernels(op: ops.Experts, source: WeightSource) -> list[str]:
    return ["experts.linear", *_multiplier(op, source)]


@lowers(ops.Experts, _expert_kernels, scratch=lambda op: abi.MATMUL.size + abi.FRAME.size, case=_small_layer)
def _experts(op: ops.Experts, at: Addresses) -> Array:
    packed = at.packed(op.experts[0])
    return EXPERTS(
        **packed,
        **at.rows(x=op.x, out=op.out),
        **{"bias": 0, "first": 0, "count": len(op.experts), "stride": 2 * packed["half"]},
        kernel=at.kernels[_multiplier(op, at.source)[0]],
        starts=at.routing(op.routing)["starts"],
    )
