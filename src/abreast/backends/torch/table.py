"""The table of kernels: which ops run as one stage, and whether by a tuned kernel or as plain ops."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from abreast.backends.base import Shard
from abreast.backends.self_test import signature
from abreast.backends.torch.ops import Frame, run_plain
from abreast.backends.torch.ops.dense import linear
from abreast.backends.torch.weights import Multiply
from abreast.program.op import Op
from abreast.program.ops import Linear
from abreast.program.ops.recurrent import Conv
from abreast.program.stages import Stage
from abreast.weights.view import Weight

MATMUL, SAMPLING = "matmul", "sampling"


class Batch(NamedTuple):
    sequences: int
    tokens: int
    """Of each."""


class Variant(NamedTuple):
    """One way to run a stage."""

    launch: Callable[..., None]
    needs_host: bool = False
    """It reads the step on the host, so no CUDA graph can hold it."""


class Kernel(NamedTuple):
    name: str
    """Kernels of one name are turned on and off together."""
    pattern: tuple[type[Op], ...]
    launch: Callable[..., None]
    """Takes a frame and the stage's ops, and puts their results in the frame."""
    when: Callable[..., bool] = lambda table, *ops: True
    """Takes the table and the ops that fit the pattern."""
    batches: Callable[[Any, int], list[Batch]] = lambda op, processors: [Batch(1, 3)]
    """For the self-test: one for each way in which it is launched, on a GPU with that many processors."""
    plain_needs_host: bool = False
    """Its plain op talks to the host, so there are no CUDA graphs without it."""
    variants: Callable[..., dict[str, Variant]] = lambda frame, *ops: {}
    """Other ways that are worth timing at the size of this frame, by name. The plain ops are timed in any case."""


KERNELS: list[Kernel] = []
"""Filled when the package ``cuda.kernels`` is imported."""


def kernel(name: str, *pattern: type[Op], **settings: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(launch: Callable[..., None]) -> Callable[..., None]:
        KERNELS.append(Kernel(name, pattern, launch, **settings))
        return launch

    return register


class KernelTable:
    def __init__(self, shard: Shard, available: Iterable[Kernel] = (), join_weights: bool = False) -> None:
        self.available, self._joins = sorted(available, key=lambda kernel: -len(kernel.pattern)), join_weights
        self.chosen: set[str] = set()
        """The names of those that run. The other stages run as plain ops."""
        self.tuned: dict[Hashable, Callable[..., None]] = {}
        """By a stage's signature: what runs instead, since it was timed."""
        self.source, self.readers = shard.source, Counter(value for op in shard.program.ops for value in op.inputs)

    def match(self, ops: Sequence[Op]) -> Kernel | None:
        """The kernel with the longest pattern that fits the first of these ops."""
        for kernel in self.available:
            first = ops[: len(kernel.pattern)]
            if tuple(map(type, first)) == kernel.pattern and kernel.when(self, *first):
                return kernel
        return None

    def fuse(self, ops: Sequence[Op]) -> list[Stage]:
        stages: list[Stage] = []
        while ops:
            count = len(found.pattern) if (found := self.match(ops)) else 1
            while count < len(ops) and self._one_matmul(ops[0], ops[count]):
                count += 1
            stages.append(tuple(ops[:count]))
            ops = ops[count:]
        return stages

    def _one_matmul(self, first: Op, op: Op) -> bool:
        if not (isinstance(first, Linear) and isinstance(op, Linear) and op.x == first.x):
            return False
        return list(map(self.source.form, op.weights)) == list(map(self.source.form, first.weights))

    def launch(self, stage: Stage) -> Callable[..., None]:
        if self.tuned and (tuned := self.tuned.get(signature(stage, self.source))):
            return tuned
        if (kernel := self.match(stage)) and kernel.name in self.chosen:
            return kernel.launch
        return plain_launch(stage)

    def joined(self, stage: Stage) -> Iterable[tuple[Weight, ...]]:
        """The weights that the stage's kernel takes as one: those of its linear layers, its taps or its experts."""
        if self._joins and isinstance(stage[0], Conv) and stage[0].taps:
            return [stage[0].taps]
        if self._joins and isinstance(stage[0], Linear) and len(stage) > 1:
            return zip(*(op.weights for op in stage), strict=True)
        several = [op for op in stage if self._joins and len(op.matrices) > 1]
        return [each for op in several for each in (op.matrices, getattr(op, "biases", ())) if each]


def plain_launch(stage: Stage) -> Callable[..., None]:
    return run_linears if isinstance(stage[0], Linear) else run_plain


def run_linears(frame: Frame, *layers: Linear, multiply: Multiply | None = None) -> None:
    """Layers that read one value take one matmul, if their weights could be joined."""
    joined: list[Any] = [frame.weights.joined.get(weight) for weight in layers[0].weights]
    if any(weight is None for weight in joined):
        frame.values |= {op.out: linear(frame, op, multiply) for op in layers}
        return
    whole = (multiply or frame.weights.multiply)(frame[layers[0].x], joined[0], joined[1] if layers[0].bias else None)
    parts = torch.split(whole, [op.out.width for op in layers], 1)
    frame.values.update(zip((op.out for op in layers), parts, strict=True))
