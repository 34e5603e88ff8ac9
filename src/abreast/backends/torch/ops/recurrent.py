"""The ops that carry a recurrent state. Each takes runs of tokens, and reads and writes a state once for a run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from abreast.backends.torch.ops.dense import FUNCTIONS
from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.core.step import NULL_STATE
from abreast.program.ops.recurrent import UNIT_LENGTH_EPS, Conv, GatedDelta, Scan, SelectiveScan, Wkv, state_row
from abreast.weights.view import Weight

if TYPE_CHECKING:
    from torch import Tensor

_LONGEST_RUN = 64
"""A scan relates each token of a run to each other one."""
_MOST_FLOATS = 1 << 22
"""Of the states that are gathered at a time, unless a single one has more."""
_NO_EXPONENT = -1e30


class _Runs(NamedTuple):
    """Runs of one length, from different sequences."""

    rows: Tensor
    """By runs and tokens."""
    before: Tensor
    after: Tensor
    """The slots to read, and to write."""


def _runs(frame: Frame, longest: int) -> list[_Runs]:
    """In the order in which they must run. A run ends where a token has a slot, and the next one starts from that."""
    inputs, step = frame.inputs, frame.inputs.step
    if len(step.tokens) == step.sequences:  # nothing comes from the host, so a graph can hold it, padding included
        rows = torch.arange(len(inputs.tokens), device=inputs.tokens.device)
        return [_Runs(rows[:, None], inputs.state_in.long(), inputs.state_out.long())]
    alike: defaultdict[tuple[int, int], list[tuple[list[int], int, int]]] = defaultdict(list)
    slots = step.state_out.tolist()
    for slot, (start, stop) in zip(step.state_in.tolist(), itertools.pairwise(step.starts.tolist()), strict=True):
        first, before, turn = start, slot, 0
        for end in range(start + 1, stop + 1):
            if slots[end - 1] != NULL_STATE or end in (first + longest, stop):
                after = slots[stop - 1] if slots[end - 1] == NULL_STATE else slots[end - 1]
                alike[turn, end - first].append((list(range(first, end)), before, after))
                first, before, turn = end, after, turn + 1
    fields = (zip(*alike[key], strict=True) for key in sorted(alike))
    return [_Runs(*(torch.tensor(it, device=inputs.tokens.device) for it in each)) for each in fields]


def _carry(
    frame: Frame, op: Conv | Scan | Wkv, longest: int, advance: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """``advance`` takes states, and the inputs by runs and tokens. It updates the states, and returns the results."""
    if (key := (_Runs, longest)) not in frame.memo:
        frame.memo[key] = _runs(frame, longest)
    width = op.out.width // op.state.heads
    states = torch.unflatten(frame.states[op.state], 2, (-1, state_row(width)))[..., :width]
    out, most = inputs[0].new_empty(len(inputs[0]), op.out.width), _most_runs(op)
    for runs in frame.memo[key]:
        for rows, before, after in zip(*(it.split(most) for it in runs), strict=True):
            state = states[before].masked_fill_((before == NULL_STATE)[:, None, None, None], 0)
            out[rows] = advance(state, *(it[rows].float() for it in inputs)).flatten(2).to(out.dtype)
            states[after] = state
    return out


def _most_runs(op: Conv | Scan | Wkv) -> int:
    return max(1, _MOST_FLOATS // (op.state.heads * op.state.size))


def _scratch(op: Conv | Scan | Wkv, rows: int, context: int, itemsize: int) -> int:
    """Three copies of the states; and for each token and head, six of its keys, its values and its row of a run."""
    each = op.heads * (op.key_dim + op.grain + _LONGEST_RUN) if isinstance(op, Scan) else op.out.width
    tokens = min(rows, _most_runs(op) * _LONGEST_RUN) if isinstance(op, Scan) else rows
    return 4 * (3 * min(rows, _most_runs(op)) * op.state.heads * op.state.size + 6 * tokens * each)


def _vector(frame: Frame, weight: Weight) -> Tensor:
    return frame.weights.vector(weight).float()


@kernel(Conv, _scratch)
def _conv(frame: Frame, op: Conv) -> Tensor:
    def advance(state: Tensor, x: Tensor) -> Tensor:
        tokens, x = x.shape[1], torch.cat((state[:, 0], x), 1)
        state[:, 0] = x[:, tokens:]
        if not op.taps:
            return x[:, :tokens]
        y = x[:, :tokens] * frame.weights.vector(op.taps[0])
        for index, tap in enumerate(op.taps[1:], 1):
            y.addcmul_(x[:, index : index + tokens], frame.weights.vector(tap))
        y = y + frame.weights.vector(op.bias) if op.bias else y
        return FUNCTIONS[op.function](y) if op.function else y

    return _carry(frame, op, len(frame[op.x]), advance, frame[op.x])


def _scan(frame: Frame, op: Scan) -> Tensor:
    """Within a run, each token's row of S reaches a later token through one product of decays."""

    def advance(state: Tensor, values: Tensor, queries: Tensor, keys: Tensor, *gates: Tensor) -> Tensor:
        # All by runs, heads, tokens and columns.
        queries, keys = (_for_each_head(op, it) for it in (queries, keys))
        values = torch.unflatten(values, 2, (op.heads, -1)).transpose(1, 2)
        steps = torch.nn.functional.softplus(gates[0] + _vector(frame, op.step_bias))
        steps = steps.clamp(op.least_step, op.most_step) if isinstance(op, SelectiveScan) else steps
        logs = (steps * -_vector(frame, op.log_rate).exp()).mT[..., None]
        # Summed for each pair apart: the difference of two long sums would lose the small terms.
        between = logs.expand(*logs.shape[:-1], logs.shape[2]).tril(-1).cumsum(2).exp().tril()
        since = logs.cumsum(2).exp()
        if isinstance(op, SelectiveScan):
            written, out = values * steps.mT[..., None], values * _vector(frame, op.direct)[:, None, None]
        else:
            queries, keys = (it * (it.square().sum(-1, True) + UNIT_LENGTH_EPS).rsqrt() for it in (queries, keys))
            queries, shares = queries * op.key_dim**-0.5, gates[1].sigmoid().mT[..., None]
            written, out = shares * (values - since * (keys @ state)), torch.zeros_like(values)
            if values.shape[2] > 1:
                earlier = shares * between * (keys @ keys.mT)
                written = torch.linalg.solve_triangular(earlier, written, upper=False, unitriangular=True)
        out = out + since * (queries @ state) + (between * (queries @ keys.mT)) @ written
        state.mul_(since[:, :, -1:]).add_(keys.mT @ (between[:, :, -1, :, None] * written))
        return out.transpose(1, 2)

    return _carry(frame, op, _LONGEST_RUN, advance, *(frame[it] for it in (op.values, op.queries, op.keys, *op.gates)))


def _for_each_head(op: Scan, x: Tensor) -> Tensor:
    heads = torch.unflatten(x, 2, (-1, 1, op.key_dim)).expand(-1, -1, -1, op.group, -1).flatten(2, 3)
    return heads[:, :, op.skip : op.skip + op.heads].transpose(1, 2)


kernel(GatedDelta, _scratch)(_scan)
kernel(SelectiveScan, _scratch)(_scan)


@kernel(Wkv, _scratch)
def _wkv(frame: Frame, op: Wkv) -> Tensor:
    rate, bonus = _vector(frame, op.log_rate).exp(), _vector(frame, op.bonus)

    def advance(state: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        (above, below, exponent), out = state[:, 0].unbind(1), torch.empty_like(values)
        exponent = exponent.masked_fill(below == 0, _NO_EXPONENT)  # only a blank state has no weight
        for t, (key, value) in enumerate(zip(keys.unbind(1), values.unbind(1), strict=True)):
            top = exponent.maximum(key + bonus)
            old, new = (exponent - top).exp(), (key + bonus - top).exp()
            out[:, t] = (old * above + new * value) / (old * below + new)
            faded, exponent = exponent - rate, key.maximum(exponent - rate)
            old, new = (faded - exponent).exp(), (key - exponent).exp()
            above, below = old * above + new * value, old * below + new
        state[:, 0] = torch.stack((above, below, exponent), 1)
        return out

    return _carry(frame, op, len(frame[op.keys]), advance, frame[op.keys], frame[op.values])
