"""The fusion pass for a GPU: groups ops into what one launch does, and names the kernel for each."""

from collections import Counter
from collections.abc import Iterator, Sequence

from abreast.program.op import Op
from abreast.program.ops import Activation, Add, Attend, Experts, Linear, Mix, Norm, Rope, Route, Store
from abreast.program.stages import Stage
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

MATMUL, QUANTIZED_MATMUL, SAMPLING = "matmul", "quantized matmul", "sampling"
ATTENTION, EXPERTS = "attention", "experts"
_KERNELS: dict[type, str] = {
    Attend: ATTENTION,
    Norm: "norm",
    Rope: "rope",
    Store: "rope",
    Activation: "activation",
    Experts: EXPERTS,
    Route: "routing",
    Mix: "routing",
}
KERNELS = frozenset((MATMUL, QUANTIZED_MATMUL, SAMPLING, *_KERNELS.values()))


def fuse(ops: Sequence[Op], source: WeightSource) -> list[Stage]:
    readers = Counter(value for op in ops for value in op.inputs)
    stages: list[Stage] = []
    index = 0
    while index < len(ops):
        count = 1
        match ops[index : index + 3]:
            case [Add() as add, Norm() as norm, *_] if norm.x == add.out:
                count = 2
            case [Rope() as q, Rope() as k, Store() as store] if (
                q.rotation == k.rotation and store.keys == k.out and readers[k.out] == 1
            ):
                count = 1 if q.out in (k.x, store.values) else 3
            case [Linear() as first, *_]:
                while index + count < len(ops) and _alike(first, ops[index + count], source):
                    count += 1
        stages.append(tuple(ops[index : index + count]))
        index += count
    return stages


def _alike(first: Linear, op: Op, source: WeightSource) -> bool:
    return (
        isinstance(op, Linear)
        and op.x == first.x
        and (op.bias is None) == (first.bias is None)
        and source.form(op.weight) == source.form(first.weight)
    )


def kernel_of(stage: Stage, source: WeightSource) -> str | None:
    """None for what only plain torch does."""
    op = stage[-1]
    if isinstance(op, Linear):
        return QUANTIZED_MATMUL if source.dtype(op.weight) in QUANTIZED else MATMUL
    return _KERNELS.get(type(op))


def slabs(stage: Stage) -> Iterator[tuple[Weight, ...]]:
    """The weights that its launch takes as one."""
    if isinstance(stage[0], Experts):
        yield stage[0].matrices
    elif isinstance(stage[0], Linear) and len(stage) > 1:
        yield from zip(*(op.weights for op in stage), strict=True)
