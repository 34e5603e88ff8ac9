"""Mixtures of experts. The self-test's case for Experts covers all four ops."""

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.memory import row_floats
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.registry.matrices import multiplier, small_layer
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.weights.packing import units_of
from abreast.core.step import Array
from abreast.program import ops
from abreast.weights.source import WeightSource

ROUTE = Record(
    "scores scores_row count top normalise sigmoid bias groups kept_groups scales", "factor", base=abi.ROUTING
)
ROUTED_ROWS = Record("x x_row out out_row width top", base=abi.ROUTING)
EXPERTS = Record("kernel starts count units parts stride bias_stride only", base=abi.MATMUL)
"""``kernel`` multiplies for each of ``count`` experts, whose matrices have so many ``units`` and lie ``stride`` apart.

Threads share that out in ``parts``. While weights are streamed, ``weight`` is a piece of the matrix of the ``only``
expert, and is shared out by its units. That field is -1 otherwise."""
_PARTS_A_THREAD = 8
"""An expert may have fewer units than there are threads."""


@lowers(ops.Route, "experts.route", scratch=lambda op: 4 * row_floats(op.out.width), case=None)
def _route(op: ops.Route, at: Addresses) -> Array:
    return ROUTE(
        **at.routing(op.out),
        **at.rows(scores=op.scores),
        **{"count": op.out.width, "top": op.out.depth, "groups": op.groups, "kept_groups": op.kept_groups},
        normalise=op.normalise,
        sigmoid=("softmax", "sigmoid").index(op.scoring),
        bias=at.weights.address(op.bias),
        scales=at.weights.address(op.scales),
        factor=op.factor,
    )


def _routed_rows(op: ops.Dispatch | ops.Mix, at: Addresses) -> Array:
    return ROUTED_ROWS(**at.routing(op.routing), **at.rows(x=op.x, out=op.out), width=op.x.width, top=op.routing.depth)


lowers(ops.Dispatch, "experts.dispatch", case=None)(_routed_rows)
lowers(ops.Mix, "experts.mix", case=None)(_routed_rows)


def _expert_kernels(op: ops.Experts, source: WeightSource) -> list[str]:
    return ["experts.linear", *multiplier(op, source)]


@lowers(ops.Experts, _expert_kernels, scratch=lambda op: abi.MATMUL.size + abi.FRAME.size, case=small_layer)
def _experts(op: ops.Experts, at: Addresses) -> Array:
    packed, units = at.packed(op.experts[0]), units_of(op.experts[0])
    return EXPERTS(
        **packed,
        **at.rows(x=op.x, out=op.out),
        **{"count": len(op.experts), "units": units, "stride": 2 * packed["half"], "only": -1},
        **{"bias": at.weights.address(op.biases[0]) if op.biases else 0, "bias_stride": 4 * abi.UNIT * units},
        parts=max(units, min(units * op.depth, _PARTS_A_THREAD * at.threads)),
        kernel=at.kernels[multiplier(op, at.source)[0]],
        starts=at.routing(op.routing)["starts"],
    )
