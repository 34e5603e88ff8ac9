"""Each op as plain torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from abreast.backends.torch.attention import Piece, attend
from abreast.backends.torch.experts import Routing, experts, mix, route
from abreast.backends.torch.gather import gather
from abreast.backends.torch.weights import Multiply, TorchWeights, linear
from abreast.distributed.transport import Transport
from abreast.program import ops
from abreast.program.rope import Rotation
from abreast.program.stages import Stage

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass
class Frame:
    """A step on the device, and the values that are alive."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    pieces: list[Piece]
    transport: Transport | None
    frequencies: dict[Rotation, Tensor]
    selected: Tensor | None = None
    routing: Routing | None = None
    values: dict[ops.Value, Tensor] = field(default_factory=dict)
    _turns: dict[Rotation, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def ids(self, by: str | None) -> Tensor:
        return self.positions if by == "positions" else self.tokens

    def turns(self, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Each token's cosines and sines."""
        if rotation not in self._turns:
            angles = self.positions[:, None, None] * self.frequencies[rotation]
            self._turns[rotation] = angles.cos() * rotation.gain, angles.sin() * rotation.gain
        return self._turns[rotation]


def frequencies(part: Sequence[ops.Op], device: torch.device) -> dict[Rotation, Tensor]:
    rotations = {op.rotation for op in part if isinstance(op, ops.Rope)}
    return {each: torch.tensor(each.frequencies, dtype=torch.float32, device=device) for each in rotations}


def run_plain(stage: Stage, frame: Frame, weights: TorchWeights, cache: Tensor) -> None:
    if isinstance(stage[0], ops.Linear):
        run_linears(stage, frame, weights, linear)
        return
    for op in stage:
        result = _evaluate(op, frame, weights, cache)
        if op.output is not None and result is not None:
            frame.values[op.output] = result


def run_linears(stage: Stage, frame: Frame, weights: TorchWeights, multiply: Multiply) -> None:
    """Layers that read one value take one matmul, if their weights are a slab."""
    layers = [op for op in stage if isinstance(op, ops.Linear)]
    x, bias = frame.values[layers[0].x], layers[0].bias
    matrix, offsets = weights.slab(layers[0].weight), bias and weights.slab(bias)
    if matrix is not None and (bias is None or offsets is not None):
        whole = multiply(x, matrix, offsets if isinstance(offsets, Tensor) else None)
        for op, part in zip(layers, torch.split(whole, [op.out.width for op in layers], 1), strict=True):
            frame.values[op.out] = part
    else:
        for op in layers:
            frame.values[op.out] = multiply(x, weights[op.weight], weights.vector(op.bias) if op.bias else None)


def _evaluate(op: ops.Op, frame: Frame, weights: TorchWeights, cache: Tensor) -> Tensor | None:
    values = frame.values
    match op:
        case ops.Embed():
            ids, own = frame.ids(op.by), op.table.rows
            return weights.rows(
                op.table, ids if len(own) == op.table.outputs else (ids - own.start).clamp(0, len(own) - 1)
            )
        case ops.Gather() if frame.transport:
            return gather(op, values[op.x], frame.ids(op.by), frame.transport)
        case ops.Norm():
            return _norm(op, values[op.x], weights.vector(op.gain), weights.vector(op.bias) if op.bias else None)
        case ops.Add():
            return values[op.x] + values[op.y]
        case ops.Route():
            rows, frame.routing = route(op, values[op.x], values[op.scores])
            return rows
        case ops.Experts() if frame.routing:
            return experts(values[op.x], [weights[matrix] for matrix in op.matrices], frame.routing)
        case ops.Mix() if frame.routing:
            return mix(values[op.x], frame.routing)
        case ops.Activation():
            result = _FUNCTIONS[op.function](values[op.x])
            return result if op.y is None else result * values[op.y]
        case ops.Rope():
            return _rope(op.rotation, values[op.x], frame)
        case ops.Store():
            for part, value in zip(cache[op.layer].flatten(1, 2), (op.keys, op.values), strict=True):
                part[frame.slots] = values[value].view(-1, *part.shape[1:])
            return None
        case ops.Attend():
            return attend(op, values[op.x], cache[op.layer], frame.pieces)
        case ops.Select():
            return values[op.x][frame.selected]
    raise NotImplementedError(type(op).__name__)


def _norm(op: ops.Norm, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    runs = x.float().view(len(x), -1, len(gain))
    if op.centred:
        runs = runs - runs.mean(-1, keepdim=True)
    spread = runs.square().mean(-1, keepdim=True)
    # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
    runs = runs * (torch.rsqrt(spread + op.eps) + 0 * spread) * gain
    return (runs if bias is None else runs + bias).flatten(-2).to(x.dtype)


def _rope(rotation: Rotation, x: Tensor, frame: Frame) -> Tensor:
    cos, sin = frame.turns(rotation)
    real, imaginary = x.view(len(x), -1, rotation.head_dim).chunk(2, -1)
    return torch.cat((real * cos - imaginary * sin, imaginary * cos + real * sin), -1).flatten(-2).to(x.dtype)
