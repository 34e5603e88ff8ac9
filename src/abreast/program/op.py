"""What every op is: its operands, and the traits that the passes read in place of its type."""

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from abreast.weights.view import Weight

Cut = tuple[range, ...]
"""The columns of a value that each rank has. Those of keys and values overlap where a KV head serves two ranks."""
Operands = dict[Any, Any]
"""For ``Op.evaluate``: the array of each value, weight and state, and the ids under "tokens" and "positions"."""
_Op = TypeVar("_Op", bound="Op")


@dataclass(frozen=True)
class Value:
    """A matrix with ``depth`` rows for each token of a step."""

    id: int
    width: int
    depth: int = 1
    """Between ``Dispatch`` and ``Mix``, a token has a row for each of its experts."""


@dataclass(frozen=True)
class Routing(Value):
    """Which ``depth`` of ``width`` experts each token goes to, and with what shares. Backends choose its layout."""


@dataclass(frozen=True)
class Paged:
    """The state of one attention layer: its keys and values, in the pages of the KV cache."""

    layer: int
    heads: int
    head_dim: int
    window: int | None = None
    """A token sees this many positions, its own included. Pages before them are freed."""
    dtype: str = "auto"
    """Or "float32", or "int8", in which each key and each value of a head has a scale of its own."""
    parts: ClassVar[int] = 2
    """The vectors of ``head_dim`` that a token has for each head: a key and a value."""

    @property
    def scales(self) -> "Paged":
        """Those of an int8 layer, for a backend that holds them as a layer of their own."""
        return replace(self, head_dim=1, dtype="float32")

    def __str__(self) -> str:
        return repr(self).replace(", dtype='auto'", "")


@dataclass(frozen=True)
class PagedLatent(Paged):
    """A layer of latent attention has one head, and keys alone. Their first ``latent`` columns are the values too."""

    latent: int = 0
    parts: ClassVar[int] = 1


@dataclass(frozen=True)
class Recurrent:
    """A state of fixed size that each token updates: ``size`` float32 numbers for each head, in a sequence's slot."""

    layer: int
    heads: int
    size: int


class Axis(enum.Enum):
    """How threads may divide an op."""

    ROWS = "by rows, each of which reads the same row of the inputs"
    GATHERED_ROWS = "by rows, each of which may read any row of the inputs"
    OUTPUTS = "by the columns of the result"
    QUERIES = "by sequences and heads"
    SEQUENCES = "by sequences and the heads of its state, each of which takes its tokens in order"
    ADAPTERS = "by tiles of rows that have the same LoRA adapter"
    SERIAL = "not at all"


class Split(enum.Enum):
    """How ranks divide an op."""

    NONE = "every rank runs all of it, on gathered inputs"
    REPLICATED = "every rank runs all of it, and also all of the small layer that makes its input"
    COLUMNS = "by runs of ``grain`` columns, which the inputs and the result have alike"
    OUTPUTS = "by the rows of its weights, on gathered inputs"
    IDS = "by the rows of its table"
    HEADS = "as its ``cuts`` and ``on_rank`` say"


class Access(enum.Enum):
    """What an op does with its sequence's state."""

    NONE, READS, WRITES, UPDATES = range(4)


@dataclass(frozen=True)
class Op(ABC):
    """An op writes at most one new value, ``out``. A subclass must state all three traits, or it cannot be defined."""

    axis: ClassVar[Axis]
    split: ClassVar[Split]
    access: ClassVar[Access]

    def __init_subclass__(cls, *, axis: Axis, split: Split, access: Access) -> None:
        cls.axis, cls.split, cls.access = axis, split, access

    @abstractmethod
    def evaluate(self, given: Operands) -> Any:
        """The definition, in NumPy, for one sequence from its start. The self-test holds kernels to it."""

    def _operands(self, kind: type | tuple[type, ...]) -> Iterator[Any]:
        for field in fields(self):
            held = getattr(self, field.name)
            if field.name != "out":
                yield from (each for each in (held if isinstance(held, tuple) else (held,)) if isinstance(each, kind))

    @functools.cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(self._operands(Value))

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(self._operands(Weight))

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if weight.is_matrix)

    @property
    def output(self) -> Value | None:
        return vars(self).get("out")

    @property
    def state(self) -> Paged | Recurrent | None:
        return None if self.access is Access.NONE else next(self._operands((Paged, Recurrent)))

    @property
    def depth(self) -> int:
        return (self.output or self.inputs[0]).depth

    @property
    def grain(self) -> int:
        """The columns that must stay on one rank."""
        return 1

    def cuts(self, ranks: int) -> dict[Value, Cut]:
        raise NotImplementedError(f"{type(self).__name__} is split by heads, so it must say how its values are cut")

    def on_rank(self: _Op, rank: int, ranks: int) -> _Op:
        """With its settings and state as that rank has them. The pass itself changes the values and weights."""
        raise NotImplementedError(f"{type(self).__name__} is split by heads, so it must say what a rank has of it")

    def changed(self: _Op, kind: type, change: Callable[[Any], Any]) -> _Op:
        """A copy in which each operand of that kind, the result included, has passed through ``change``."""

        def each(held: Any) -> Any:
            if isinstance(held, tuple):
                return tuple(map(each, held))
            return change(held) if isinstance(held, kind) else held

        return replace(self, **{field.name: each(getattr(self, field.name)) for field in fields(self)})
