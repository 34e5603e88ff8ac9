"""A model as a flat list of ops."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from abreast.program.op import Op, Paged, Recurrent, Value
from abreast.program.ops import AttendWhole, Embed, Lookup, LowRank, Receive, Send
from abreast.weights.view import TensorNames, Weight


@dataclass(frozen=True)
class Program:
    """The body runs once on all of a step's tokens. The head runs on a bounded chunk of rows at a time."""

    body: tuple[Op, ...]
    head: tuple[Op, ...]
    context: int
    """The most positions that the model knows."""
    names: TensorNames = TensorNames()
    overflows_float16: bool = False
    """Its activations are known to pass 65504."""
    whole: "Program | None" = field(default=None, repr=False, compare=False)
    """Of which this is a pipeline stage. All stages take the same steps, and choose their arithmetic alike."""
    pools: bool = False
    """Its ``logits`` are an embedding or a score. They are returned as they are, and nothing is sampled."""
    rounds_float32: bool = False
    """Its results are known to bear 16-bit products, even if its weights are stored in float32."""

    @functools.cached_property
    def is_encoder(self) -> bool:
        """It keeps no state, and takes each sequence whole."""
        return any(isinstance(op, AttendWhole) for op in self.body)

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body + self.head

    @functools.cached_property
    def caches(self) -> tuple[Paged, ...]:
        return tuple(dict.fromkeys(op.state for op in self.body if isinstance(op.state, Paged)))

    @functools.cached_property
    def kv_cache_dtype(self) -> str:
        """All layers have the same."""
        return next((cache.dtype for cache in (self.whole or self).caches), "auto")

    @functools.cached_property
    def recurrent(self) -> tuple[Recurrent, ...]:
        return tuple(op.state for op in self.body if isinstance(op.state, Recurrent))

    @property
    def state_bytes(self) -> int:
        """Of one slot, which holds a sequence's recurrent state in all layers."""
        return sum(4 * state.heads * state.size for state in self.recurrent)

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Layers with the same window form a group, which has its own pages and page tables. The longest is first."""
        windows = {cache.window for cache in (self.whole or self).caches} or {None}
        return tuple(sorted(windows, key=lambda window: -(window or 2**63)))

    def group(self, cache: Paged) -> int:
        return self.windows.index(cache.window)

    @property
    def logits(self) -> Value:
        last = self.head[-1].output
        assert last is not None
        return last

    @functools.cached_property
    def vocabulary(self) -> int:
        """The rows of the embedding, padding included."""
        body = (self.whole or self).body
        return next(op.table.shape[0] for op in body if isinstance(op, Embed) and op.by == "tokens")

    def weights(self) -> Iterator[Weight]:
        return (weight for op in self.ops for weight in op.weights)

    @functools.cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        return tuple(op for op in self.body if isinstance(op, Lookup))

    @property
    def on_demand(self) -> tuple[Weight, ...]:
        """The tables that a checkpoint holds besides the ``weights``, and of which each step reads its own rows."""
        return tuple(op.table.weight for op in self.lookups)

    @functools.cached_property
    def low_rank(self) -> tuple[LowRank, ...]:
        return tuple(op for op in self.ops if isinstance(op, LowRank))

    @property
    def adapter_slots(self) -> int:
        adapted = (self.whole or self).low_rank
        return adapted[0].layer.slots if adapted else 0

    @property
    def message_widths(self) -> tuple[int, int]:
        """The columns that it receives from the stage before, and those that it sends to the next."""
        first, last = self.body[0], self.body[-1]
        return first.out.width if isinstance(first, Receive) else 0, last.width if isinstance(last, Send) else 0

    def new_ids(self) -> Iterator[int]:
        """For the values that a pass adds."""
        return itertools.count(1 + max(op.output.id for op in self.ops if op.output))

    def __str__(self) -> str:
        return "\n".join(["body:", *map(_line, self.body), "head:", *map(_line, self.head)])


def _line(op: Op) -> str:
    def shown(held: object) -> str:
        if isinstance(held, tuple):
            return ", ".join(map(shown, held[:4])) + (", ..." if len(held) > 4 else "")
        if isinstance(held, str):
            return repr(held)
        return f"v{held.id}" if isinstance(held, Value) else held.name if isinstance(held, Weight) else str(held)

    given = [getattr(op, it.name) for it in fields(op) if it.name != "out"]
    result = f"v{op.output.id}[{op.output.width}] = " if op.output else ""
    return f"  {result}{type(op).__name__}({', '.join(shown(held) for held in given if held)})"
