"""The slots that hold LoRA adapters, as tensors at fixed addresses."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.program.ops import AdaptedLayer
from abreast.program.program import Program
from abreast.weights.adapter import Layers


class Slots(NamedTuple):
    """Of one layer. An adapter of a lower rank is padded with zeros."""

    down: Tensor
    """Slots by rank by inputs."""
    up: Tensor
    """Slots by rank by outputs, times the adapter's scale."""


def allocate(program: Program, device: torch.device, dtype: torch.dtype) -> dict[AdaptedLayer, Slots]:
    """In one block, which an allocator rounds up only once."""
    layers = list(dict.fromkeys(op.layer for op in program.low_rank))
    shapes = [(it.slots, it.rank, width) for it in layers for width in (it.weight.columns, len(it.weight.rows))]
    sizes = [slots * rank * width for slots, rank, width in shapes]
    pieces = torch.split(torch.zeros(sum(sizes), dtype=dtype, device=device), sizes)
    views = (piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True))
    return {layer: Slots(next(views), next(views)) for layer in layers}


def put(held: dict[AdaptedLayer, Slots], slot: int, layers: Layers) -> None:
    for layer in (layer for layer in held if layer.weight.name in layers):
        places = [each[slot - 1].zero_() for each in held[layer]]
        if factors := layers[layer.weight.name]:
            down, up = factors.of(layer.weight)
            for place, values in zip(places, (down, up.T * np.float32(factors.scale)), strict=True):
                place[: len(values)] = torch.from_numpy(values).to(place.dtype)
