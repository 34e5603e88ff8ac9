"""The ops that carry a recurrent state."""

from dataclasses import replace

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.core.sizes import ceil_div
from abreast.core.step import Array
from abreast.program.op import Op, Value
from abreast.program.ops.recurrent import UNIT_LENGTH_EPS, Conv, GatedDelta, Scan, SelectiveScan, Wkv, state_row
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight

CONV_BLOCK = 256
"""The columns that a convolution takes through all tokens. Its taps and latest rows then stay in the first cache."""
SCAN_CHUNK = 2 * abi.LANES
"""The tokens that a scan takes through one panel of its state, before the next panel."""
_UNITS_A_THREAD = 2

_STATE = Record("state state_row parts out out_row")
"""Each sequence has ``parts`` units of work."""
CONV = Record("x x_row padded kept taps bias", base=_STATE)
"""``taps`` lists their addresses. A row of the state has ``padded`` floats."""
WKV = Record("keys keys_row values values_row padded log_rate bonus", base=_STATE)
SCAN = Record(
    "queries queries_row keys keys_row values values_row steps steps_row strengths strengths_row "
    "heads key_dim value_dim group skip log_rate step_bias direct",
    "least_step most_step eps",
    _STATE,
)


def _by_columns(op: Conv | Wkv, at: Addresses) -> dict[str, int]:
    """The parts are alike for all widths, since the ops of a stage each take all of a task's units."""
    parts = _UNITS_A_THREAD * at.threads if at.threads > 1 else 1
    return {**at.rows(state=op.state, out=op.out), "parts": parts, "padded": state_row(op.out.width)}


def _narrow(op: Conv | Wkv, source: WeightSource) -> Op:
    width = min(op.out.width, 40)
    return op.changed(Value, lambda it: replace(it, width=width)).changed(Weight, lambda it: it.part(0, width))


@lowers(Conv, lambda op, _: [f"recurrent.conv.{op.function or 'plain'}"], scratch=lambda op: CONV_BLOCK, case=_narrow)
def _conv(op: Conv, at: Addresses) -> Array:
    taps = at.keep(np.array([at.weights.address(tap) for tap in op.taps], np.int64)) if op.taps else 0
    weights = {"taps": taps, "bias": at.weights.address(op.bias)}
    return CONV(**_by_columns(op, at), **at.rows(x=op.x), **weights, kept=op.kept)


@lowers(Wkv, "recurrent.wkv", case=_narrow)
def _wkv(op: Wkv, at: Addresses) -> Array:
    weights = {"log_rate": at.weights.address(op.log_rate), "bonus": at.weights.address(op.bonus)}
    return WKV(**_by_columns(op, at), **at.rows(keys=op.keys, values=op.values), **weights)


def _scan(op: Scan, at: Addresses) -> Array:
    """A head is cut by its columns only where the threads need that, since each part works out the head's gates."""
    mamba = op if isinstance(op, SelectiveScan) else None
    cuts = min(ceil_div(_UNITS_A_THREAD * at.threads, op.heads), ceil_div(op.grain, abi.LANES))
    return SCAN(
        **at.rows(state=op.state, out=op.out, queries=op.queries, keys=op.keys, values=op.values),
        **at.rows(steps=op.steps, strengths=op.gates[-1]),
        **{"heads": op.heads, "key_dim": op.key_dim, "value_dim": op.grain, "group": op.group, "skip": op.skip},
        parts=op.heads * cuts,
        eps=UNIT_LENGTH_EPS,
        log_rate=at.weights.address(op.log_rate),
        step_bias=at.weights.address(op.step_bias),
        direct=at.weights.address(mamba.direct) if mamba else 0,
        least_step=mamba.least_step if mamba else 0.0,
        most_step=mamba.most_step if mamba else 0.0,
    )


def _few_heads(op: Scan, source: WeightSource) -> Op:
    heads = min(op.heads, op.group + 1, 3)
    widths = dict.fromkeys((op.queries, op.keys), ceil_div(heads + op.skip, op.group) * op.key_dim)
    widths |= dict.fromkeys((op.values, op.out), heads * op.grain) | dict.fromkeys(op.gates, heads)
    return op.changed(Value, lambda it: replace(it, width=widths[it])).changed(Weight, lambda it: it.part(0, heads))


for _kind, _rule in ((GatedDelta, "delta"), (SelectiveScan, "selective")):
    lowers(_kind, f"recurrent_scan.scan.{_rule}", scratch=lambda op: 4 * SCAN_CHUNK + abi.LANES, case=_few_heads)(_scan)
