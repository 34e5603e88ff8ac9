"""Mixtures of experts in plain torch ops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.backends.torch.weights import Quantized, linear
from abreast.program.ops import Route


class Routing(NamedTuple):
    places: Tensor
    """For each token, the rows of its experts, in the order of their ids."""
    shares: Tensor
    counts: list[int]
    """The rows of each expert."""


def route(op: Route, x: Tensor, scores: Tensor) -> tuple[Tensor, Routing]:
    top = op.out.depth
    chosen = scores.float().sort(dim=-1, descending=True, stable=True).indices[:, :top].sort(-1).values
    shares = scores.float().softmax(-1).gather(1, chosen)
    if op.normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    order = chosen.flatten().sort(stable=True).indices
    counts = torch.bincount(chosen.flatten(), minlength=scores.shape[1]).tolist()
    return x[order // top], Routing(order.argsort().view(-1, top), shares, counts)


def experts(x: Tensor, matrices: Sequence[Tensor | Quantized], routing: Routing) -> Tensor:
    return torch.cat(
        [
            linear(rows, matrix)
            for rows, matrix in zip(torch.split(x, routing.counts), matrices, strict=True)
            if len(rows)
        ]
    )


def mix(x: Tensor, routing: Routing) -> Tensor:
    return (x[routing.places].float() * routing.shares[..., None]).sum(1).to(x.dtype)
