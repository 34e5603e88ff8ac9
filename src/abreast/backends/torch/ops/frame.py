"""What a kernel is given, and the registry that it enters."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from abreast.core.step import Step
from abreast.distributed.transport import Transport
from abreast.program.op import Op, Paged, Recurrent, Value

if TYPE_CHECKING:
    import torch as torch
    from torch import Tensor

    from abreast.backends.torch.weights import TorchWeights
    from abreast.program.program import Program
else:

    class _LazyTorch:
        """Imports torch at its first use, so that a memory plan can read the registry where torch is not installed."""

        def __getattr__(self, name):
            return vars(self).setdefault(name, getattr(importlib.import_module("torch"), name))

    torch = _LazyTorch()


Scratch = Callable[[Any, int, int, int], int]
"""From the op, its rows, the context and the item size: the bytes it needs beyond four float32 copies of a value."""
REGISTRY: dict[type[Op], tuple[Callable[[Frame, Any], Any], Scratch | None]] = {}


@dataclass(frozen=True)
class Inputs:
    """A step, and its arrays on the device."""

    step: Step
    tokens: Tensor
    positions: Tensor
    slots: Sequence[Tensor]
    picked_rows: Tensor
    state_in: Tensor
    state_out: Tensor
    adapters: Tensor

    def whole_tables(self, group: int) -> Tensor | None:
        """In a CUDA graph, each row's pages for the longest context. Otherwise None, and ``step`` may be read."""
        return None


@dataclass
class Frame:
    """All that a kernel reads and writes during one step."""

    program: Program
    weights: TorchWeights
    caches: dict[Paged, Tensor]
    """Each layer's keys and values, by pages, slots, heads and head_dim. See also ``Paged.scales``."""
    states: dict[Recurrent, Tensor]
    """In float32, by slots, heads and size."""
    transport: Transport | None
    inputs: Inputs
    selected: Tensor | None = None
    values: dict[Value, Any] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """What the first layer works out from the step, for the others to use too."""

    def __getitem__(self, value: Value) -> Tensor:
        tensor: Tensor = self.values[value]
        return tensor

    def ids(self, by: str | None) -> Tensor:
        if by == "types":
            types, tokens = self.inputs.step.types, self.inputs.tokens
            return torch.tensor(types, device=tokens.device) if len(types) else torch.zeros_like(tokens)
        return self.inputs.positions if by == "positions" else self.inputs.tokens

    def slots(self, cache: Paged) -> Tensor:
        return self.inputs.slots[self.program.group(cache)]


def kernel(kind: type[Op], scratch: Scratch | None = None) -> Callable[[Any], Any]:
    """Registers a function of a frame and an op, which returns the op's result. Inputs may have strided rows."""
    return lambda function: REGISTRY.setdefault(kind, (function, scratch))[0]


def run_plain(frame: Frame, *stage: Op) -> None:
    for op in stage:
        result = REGISTRY[type(op)][0](frame, op)
        if op.output:
            frame.values[op.output] = result
