"""Mixtures of experts in plain torch ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.backends.torch.weights import Multiply, Quantized, linear
from abreast.program.ops import Route


class Routing(NamedTuple):
    places: Tensor
    """For each token, the rows of its experts, in the order of their ids."""
    shares: Tensor
    starts: Tensor
    """The first row of each expert, and the end of the last."""


def route(op: Route, x: Tensor, scores: Tensor) -> tuple[Tensor, Routing]:
    top = op.out.depth
    chosen = scores.float().sort(dim=-1, descending=True, stable=True).indices[:, :top].sort(-1).values
    shares = scores.float().softmax(-1).gather(1, chosen)
    if op.normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    ids, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(scores.shape[1] + 1, device=x.device), out_int32=True)
    return x[order // top], Routing(order.argsort().view(-1, top).int(), shares, starts)


def experts(x: Tensor, matrices: Sequence[Tensor | Quantized], routing: Routing, multiply: Multiply = linear) -> Tensor:
    """It waits for the device, to learn which experts have rows."""
    parts = zip(torch.split(x, routing.starts.diff().tolist()), matrices, strict=True)
    return torch.cat([multiply(rows, matrix, None) for rows, matrix in parts if len(rows)])


def mix(x: Tensor, routing: Routing) -> Tensor:
    return (x[routing.places].float() * routing.shares[..., None]).sum(1).to(x.dtype)
