"""What the registry holds for an op, and how it gets there."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from abreast.backends.base import Limits
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.core.errors import BackendError
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.op import Op
from abreast.weights.source import WeightSource

_Lower = Callable[[Any, Addresses], Array]
_Kernels = Callable[[Any, WeightSource], list[str]]


class Entry(NamedTuple):
    kernels: _Kernels
    """The first is called with the record."""
    lower: _Lower | None
    """Fills the record. None for an op that has no kernel of its own."""
    scratch: Callable[[Any], int] = lambda op: 0
    """The floats that each thread needs."""
    buffers: Callable[[Any, Limits, int], Mapping[Hashable, tuple[int, int]]] = lambda op, limits, threads: {}
    """The rows and floats of any other memory. Ops that give the same key share it."""
    case: Callable[[Any, WeightSource], Op] | None = lambda op, source: op
    """The op at the size at which the self-test runs it. None if it is tested along with another."""
    units: Callable[[Any, int], int] | None = None
    """From the op and the threads: its units of work, or those of a block of queries, if they are not the usual."""


_WITHOUT_KERNELS = ops.Columns, ops.Gather, ops.Lookup, ops.Receive, ops.Send
REGISTRY: dict[type[Op], Entry] = dict.fromkeys(_WITHOUT_KERNELS, Entry(lambda *_: [], None, case=None))


def entry(op: Op) -> Entry:
    if type(op) not in REGISTRY:
        raise BackendError(f"the op {type(op).__name__} has no kernel for the CPU")
    return REGISTRY[type(op)]


def lowers(kind: type[Op], kernels: str | _Kernels, **more: Any) -> Callable[[_Lower], None]:
    """A kernel's name is ``module.function``, or ``module.factory.argument``."""

    def register(lower: _Lower) -> None:
        REGISTRY[kind] = Entry((lambda *_: [kernels]) if isinstance(kernels, str) else kernels, lower, **more)

    return register
