"""The ops that have no state and no experts."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from abreast.backends.torch.ops.frame import REGISTRY, Frame, kernel, torch
from abreast.core.errors import BackendError
from abreast.program import formula, ops
from abreast.program.op import Op

if TYPE_CHECKING:
    from torch import Tensor

    from abreast.backends.torch.weights import Multiply, TorchWeights
    from abreast.program.rope import Rotation


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": lambda x: _tensor(x).sigmoid(),
    "silu": lambda x: torch.nn.functional.silu(_tensor(x)),
    "gelu": lambda x: torch.nn.functional.gelu(_tensor(x)),
    "gelu_tanh": lambda x: torch.nn.functional.gelu(_tensor(x), approximate="tanh"),
    "relu": lambda x: _tensor(x).relu(),
    "relu2": lambda x: _tensor(x).relu().square(),
    "tanh": lambda x: _tensor(x).tanh(),
    "exp": lambda x: _tensor(x).exp(),
    "softplus": lambda x: torch.nn.functional.softplus(_tensor(x)),
    "minimum": lambda x, y: _tensor(x).minimum(_tensor(y)),
    "maximum": lambda x, y: _tensor(x).maximum(_tensor(y)),
    "clamp": lambda x, low, high: _tensor(x).maximum(_tensor(low)).minimum(_tensor(high)),
}


def check_op(op: Op, functions: Container[str] = FUNCTIONS, module: str = "abreast.backends.torch.ops") -> bool:
    """Refuses an op that has no kernel, or whose formula calls a function that ``module`` has no version of."""
    if type(op) not in REGISTRY:
        raise BackendError(f"The torch backend has no kernel for {type(op).__name__}. Add one to {module}.")
    for name in re.findall(r"(\w+)\s*\(", op.formula) if isinstance(op, ops.Elementwise) else ():
        if name not in functions:
            raise BackendError(f"The torch backend has no version of the function {name}. Add one to {module}.")
    return True


@kernel(ops.Embed)
def _embed(frame: Frame, op: ops.Embed) -> Tensor:
    ids, own = frame.ids(op.by) + op.offset if op.offset else frame.ids(op.by), op.table.rows
    whole = own == op.table.stored.rows
    return frame.weights.rows(op.table, ids if whole else (ids - own.start).clamp(0, len(own) - 1))


@kernel(ops.Select)
def _select(frame: Frame, op: ops.Select) -> Tensor:
    return frame[op.x][frame.selected]


@kernel(ops.Columns)
def _columns(frame: Frame, op: ops.Columns) -> Tensor:
    return frame[op.x][:, op.start : op.start + op.out.width]


def _tensor(x: Tensor | float) -> Tensor:
    return x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x)


@functools.cache
def _compiled(text: str) -> tuple[Callable[..., Tensor], bool]:
    """The function, and whether it has several steps, each of which would round a 16-bit result."""
    return formula.compiled(text, dict.fromkeys(formula.FUNCTIONS) | FUNCTIONS), len(re.findall(r"[-+*/(]", text)) > 1


@kernel(ops.Elementwise, lambda op, rows, *_: 4 * rows * op.out.width * max(0, len(op.inputs) - 2))
def _elementwise(frame: Frame, op: ops.Elementwise) -> Tensor:
    (function, widen), dtype = _compiled(op.formula), frame.weights.dtype
    tensors: dict[object, Tensor] = {it: frame[it] for it in op.inputs}
    tensors |= {it: frame.weights.vector(it) for it in op.weights}
    operands = (tensors[it].to(torch.float32 if widen else dtype) if it in tensors else it for it in op.operands)
    return function(*operands).to(dtype)


@kernel(ops.Norm)
def _norm(frame: Frame, op: ops.Norm) -> Tensor:
    runs = frame[op.x].float().view(-1, op.x.width // op.grain, op.grain)
    if op.centred:
        runs = runs - runs.mean(-1, keepdim=True)
    spread = runs.square().mean(-1, keepdim=True)
    # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
    runs = runs * (torch.rsqrt(spread + op.eps) + 0 * spread)
    if op.gain:
        runs = runs * frame.weights.vector(op.gain).view(-1, op.run)
    if op.bias:
        runs = runs + frame.weights.vector(op.bias).view(-1, op.run)
    return runs.flatten(1).to(frame.weights.dtype)


@kernel(ops.Linear)
def linear(frame: Frame, op: ops.Linear, multiply: Multiply | None = None) -> Tensor:
    bias = frame.weights.vector(op.bias) if op.bias else None
    return (multiply or frame.weights.multiply)(frame[op.x], frame.weights[op.weight], bias)


def cos_sin_at(weights: TorchWeights, rotation: Rotation, positions: Tensor) -> tuple[Tensor, Tensor]:
    """By positions, one head and pairs."""
    positions = positions[:, None, None]
    angles = positions * weights.constant(rotation.frequencies)
    gain: Tensor | float = rotation.gain
    if rotation.ramp:
        beta, period = rotation.ramp
        gain = gain * (1 + beta * (positions // period).float().log1p())
    return angles.cos() * gain, angles.sin() * gain


def cos_sin(frame: Frame, rotation: Rotation) -> tuple[Tensor, ...]:
    """Of the step's tokens. They are worked out once a step."""
    if rotation not in frame.memo:
        frame.memo[rotation] = cos_sin_at(frame.weights, rotation, frame.inputs.positions)
    return tuple(frame.memo[rotation])


def turn(heads: Tensor, rotation: Rotation, cos: Tensor, sin: Tensor) -> Tensor:
    """``heads`` is by tokens, heads and columns."""
    real, imaginary = (heads[..., half] for half in rotation.halves)
    turned = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if rotation.paired:
        turned = [torch.stack(turned, -1).flatten(2)]
    return torch.cat((*turned, heads[..., rotation.width :]), -1)


@kernel(ops.Rope)
def _rope(frame: Frame, op: ops.Rope) -> Tensor:
    heads = frame[op.x].view(-1, op.x.width // op.head_dim, op.head_dim)
    return turn(heads, op.rotation, *cos_sin(frame, op.rotation)).flatten(1).to(heads.dtype)
