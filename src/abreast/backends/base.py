"""What the runner asks of a backend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from abreast.core.step import Array, Picked, Step
from abreast.distributed.transport import Transport
from abreast.program.ops import Program
from abreast.system.host import Memory
from abreast.weights.source import WeightSource


@dataclass(frozen=True)
class Limits:
    """The largest step that a backend is ever given. Its buffers are sized by these."""

    tokens: int
    head_rows: int
    context: int
    pages: int
    """The null page included."""
    resident: float = 1.0
    """How much of the weights beyond ``least_weight_bytes`` stays in the device's memory."""
    seats: int = 256
    """The most sequences."""


class Backend(ABC):
    """Made without allocating, so that the memory plan can ask it for sizes. Then ``load`` allocates, once."""

    limits: Limits
    cache_lost = False
    """Set when the cache no longer holds what was written to it. Only ranks that were restarted lose theirs."""

    drafts_pay = False
    """Speculation keeps its bits, and is known to be faster on it."""

    fault: str | None = None
    """Why it has given up. Only ranks do."""
    moved = 0.0
    """When a step last got a little further, by the monotonic clock. Another thread may read it."""

    def __init__(self, program: Program, source: WeightSource, sampleable: int, transport: Transport | None) -> None:
        self.transport = transport
        """To the other ranks, if the program is a shard."""
        self.program = program
        self.source = source
        self.sampleable = sampleable
        """Ids from here on pad the embedding. They are never sampled or ranked."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Where it runs, in a few words."""

    @property
    @abstractmethod
    def overflow_advice(self) -> str:
        """Names the number type that can overflow, and what to use instead."""

    @property
    @abstractmethod
    def arithmetic(self) -> str:
        """What decides its rounding, and so must be alike on all ranks."""

    @property
    @abstractmethod
    def method(self) -> str:
        """As much of that as shows in more than the last digits, and so must be alike throughout an evaluation."""

    @property
    def turns(self) -> int:
        """As ``Transport.turns``. Another thread may read it during a step."""
        return self.transport.turns if self.transport else 0

    @abstractmethod
    def device_memory(self) -> Memory | None:
        """None if the device's memory is the process's own."""

    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def least_weight_bytes(self) -> int:
        """With as much as possible left on disk or on the host, and room for it to pass through."""

    @property
    @abstractmethod
    def loaded_bytes(self) -> int:
        """Grows while it loads. Another thread may read it."""

    @abstractmethod
    def page_bytes(self) -> int: ...

    @abstractmethod
    def scratch_bytes(self, limits: Limits) -> int:
        """All else that loading or the worst step holds at its peak."""

    @abstractmethod
    def load(self, limits: Limits) -> None: ...

    @abstractmethod
    def run_body(self, step: Step) -> None:
        """Copies the step's pages, then runs its tokens into the cache."""

    @abstractmethod
    def run_head(self, step: Step, picks: slice) -> None:
        """Computes the logits of at most ``head_rows`` picks."""

    @abstractmethod
    def logits(self) -> Array:
        """Those of the last ``run_head``, in float32."""

    @abstractmethod
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        """Reduces the logits of the last ``run_head`` to records."""

    @abstractmethod
    def close(self) -> None: ...

    def run(self, step: Step) -> Picked:
        limits = self.limits
        step.check(self.program.vocabulary, self.sampleable, limits.context, limits.pages, limits.tokens)
        return self._run(step)

    def _run(self, step: Step) -> Picked:
        limits = self.limits
        self.run_body(step)
        has_logits = self.program.logits.width > 0
        picked = Picked.blank(step.picks if has_logits else step.picks[:0])
        for first in range(0, len(step.picks), limits.head_rows):
            picks = slice(first, min(first + limits.head_rows, len(step.picks)))
            self.run_head(step, picks)
            if has_logits:
                self.pick(step, picks, picked)
        return picked
