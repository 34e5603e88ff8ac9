"""The ops of a mixture of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor

    from abreast.backends.torch.weights import Multiply


class Routes(NamedTuple):
    """A ``Routing`` on the device. The dispatched rows are sorted by expert."""

    owners: Tensor
    """The token of each dispatched row."""
    places: Tensor
    """For each token, the rows of its experts, in the order of their ids."""
    shares: Tensor
    starts: Tensor
    """The first row of each expert, and the end of the last."""


@kernel(ops.Route)
def _route(frame: Frame, op: ops.Route) -> Routes:
    def best_first(merits: Tensor) -> Tensor:
        return merits.sort(dim=-1, descending=True, stable=True).indices

    scores, top = frame[op.scores].float(), op.out.depth
    shares = {"softmax": torch.softmax, "sigmoid": lambda x, _: x.sigmoid()}[op.scoring](scores, -1)
    merits = shares + frame.weights.vector(op.bias) if op.bias else scores
    if op.kept_groups < op.groups:
        grouped = merits.view(len(scores), op.groups, -1)
        best = grouped.topk(min(2 if op.bias else 1, grouped.shape[2])).values.sum(-1)
        closed = best_first(best)[:, op.kept_groups :, None].expand(-1, -1, grouped.shape[2])
        merits = grouped.scatter(1, closed, -torch.inf).flatten(1)
    chosen = best_first(merits)[:, :top].sort(-1).values
    shares = shares.gather(1, chosen)
    if op.normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    shares = shares * op.factor
    if op.scales:
        shares = shares * frame.weights.vector(op.scales)[chosen]
    ids, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(op.out.width + 1, device=ids.device), out_int32=True)
    return Routes((order // top).int(), order.argsort().view(-1, top).int(), shares, starts)


@kernel(ops.Dispatch)
def _dispatch(frame: Frame, op: ops.Dispatch) -> Tensor:
    return frame[op.x].index_select(0, frame.values[op.routing].owners)


@kernel(ops.Experts)
def experts(frame: Frame, op: ops.Experts, multiply: Multiply | None = None) -> Tensor:
    """It waits for the device, to learn which experts have rows."""
    weights, results = frame.weights, []
    for expert, rows in enumerate(torch.split(frame[op.x], frame.values[op.routing].starts.diff().tolist())):
        if len(rows):
            bias = weights.vector(op.biases[expert]) if op.biases else None
            results.append((multiply or weights.multiply)(rows, weights[op.experts[expert]], bias))
    return torch.cat(results)


@kernel(ops.Mix)
def _mix(frame: Frame, op: ops.Mix) -> Tensor:
    routes: Routes = frame.values[op.routing]
    return (frame[op.x][routes.places].float() * routes.shares[..., None]).sum(1).to(frame.weights.dtype)
