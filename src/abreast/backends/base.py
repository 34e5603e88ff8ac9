"""What the runner asks of a backend: a footprint to plan with, an executor to run steps, and a record of what it is."""

import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from abreast.backends.narrowing import Narrowed, has_tail, narrowed
from abreast.backends.pages import PageBytes
from abreast.core.feed import Feeding
from abreast.core.step import Array, Picked, Step
from abreast.distributed.transport import Transport
from abreast.program.op import Value
from abreast.program.program import Program
from abreast.system.host import Memory
from abreast.weights.adapter import Layers
from abreast.weights.source import WeightSource


@dataclass(frozen=True)
class Limits:
    """The largest step that an executor is ever given. Its buffers are sized by these."""

    tokens: int
    head_rows: int
    context: int
    pages: tuple[int, ...]
    """For each group of the KV cache, the null page included."""
    resident: float = 1.0
    """How much of the weights beyond ``Footprint.least`` stays in the device's memory."""
    sequences: int = 256
    states: int = 1
    """The slots of recurrent state, the null slot included."""


class Footprint(Protocol):
    """The bytes that a program takes of a device. It allocates nothing, and needs no device."""

    weights: int
    least: int
    """Of the weights: with as much as possible left on disk or on the host, and room for it to pass through."""
    pages: tuple[int, ...]
    """One page of each group of the KV cache."""
    adapters: int
    """The slots of LoRA adapters, with what it takes to fill one."""

    def scratch(self, limits: Limits) -> int:
        """All else that loading or the worst step holds at its peak."""


class Info(NamedTuple):
    summary: str
    """Where it runs, in a few words."""
    arithmetic: str
    """What decides its rounding, and so must be alike on all ranks."""
    method: str
    """As much of that as shows in more than the last digits, and so must be alike throughout an evaluation."""
    overflow_advice: str
    """Names the number type that can overflow, and what to use instead."""
    drafts_pay: bool = False
    """Speculation keeps its bits, and is known to be faster on it."""


class StateLost(Exception):
    """The step was not run. The executor has set ``state_lost`` and takes further steps, or it has a ``fault``."""


class Executor(ABC):
    """Made without allocating, so that memory can be planned first. Then ``load`` allocates, once."""

    info: Info
    depth = 1
    """How many steps it wants in flight. The engine reads it once loading is done."""
    feeding: Feeding | None = None
    """Set if it takes a ``FedStep``. Then the steps in flight hold the same sequences, and do not divide them."""
    fault: str | None = None
    """Why it has given up."""
    state_lost = False
    """Set when the KV cache no longer holds what was written to it, until the engine has seen that."""
    draft: "LocalExecutor | None" = None
    """That of its draft model. It is closed with this one."""
    moved = 0.0
    """When a step last got a little further, by the monotonic clock. Another thread may read it."""

    def stalled_for(self, began: float) -> float:
        """The seconds for which the step that ``began`` then has made no progress."""
        return time.monotonic() - max(began, self.moved)

    @abstractmethod
    def load(self, limits: Limits) -> None: ...

    @abstractmethod
    def load_adapter(self, slot: int, layers: Layers) -> None:
        """Between steps. It sets these layers of a slot, which keeps them until the executor's state is lost."""

    @abstractmethod
    def run(self, step: Step) -> Picked: ...

    @abstractmethod
    def close(self) -> None: ...

    def submit(self, step: Step) -> "Future[Picked]":
        """Steps run, and their futures finish, in the order of submission. At a ``depth`` of 1 it is over on return.

        If this or a future raises, all steps in flight are abandoned. After ``StateLost``, none is waited for.
        """
        future: Future[Picked] = Future()
        future.set_result(self.run(step))
        return future


class Shard(NamedTuple):
    """What one process runs: the whole model, or a rank's part of it."""

    program: Program
    source: WeightSource
    sampleable: int
    """Ids from here on pad the embedding. They are never sampled or ranked."""
    transport: Transport | None = None
    dry_run: bool = False
    """It will be tested and planned for, but not loaded. So no weight may be read."""


class LocalExecutor(Executor):
    """Runs a shard in this process."""

    footprint: Footprint
    limits: Limits
    weights_mapped = False
    """Once loaded: they are a mapping of a file, whose memory all processes that map it share."""

    def __init__(self, shard: Shard) -> None:
        self.program, self.source, self.sampleable, self.transport, _ = shard
        self._has_tail = has_tail(self.program.body)

    @property
    def gather_progress(self) -> int:
        """Odd while it waits in a gather. Another thread may read it during a step."""
        return self.transport.progress if self.transport else 0

    @property
    @abstractmethod
    def loaded_bytes(self) -> int:
        """Grows while it loads. Another thread may read it."""

    def device_memory(self) -> Memory | None:
        """None if the device's memory is the process's own."""
        return None

    @abstractmethod
    def page_bytes(self) -> PageBytes:
        """Once it has loaded. The result keeps the KV cache's memory, even after ``close``."""

    @abstractmethod
    def incoming(self, rows: int) -> Any:
        """The bytes for a transport to fill with the message of the stage before, ahead of a step."""

    @abstractmethod
    def outgoing(self, rows: int) -> Any:
        """The bytes of the last step's message for the next stage."""

    @abstractmethod
    def run_body(self, step: Step) -> None:
        """Copies the step's pages, then runs its tokens into the KV cache."""

    @abstractmethod
    def run_narrowing(self, step: Step, rest: Narrowed) -> None:
        """As ``run_body``, but the stages from ``tail_start`` on take only the ``rest``, and so will the head."""

    @abstractmethod
    def run_head(self, step: Step, picks: slice) -> None:
        """Computes the logits of at most ``head_rows`` picks."""

    @abstractmethod
    def read(self, value: Value) -> Array:
        """A result of the last ``run_head``, in float32."""

    @abstractmethod
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        """Reduces the logits of the last ``run_head`` to records."""

    def check(self, step: Step) -> None:
        limits, states = self.limits, self.limits.states if self.program.recurrent else 0
        sizes = limits.context, limits.pages, limits.tokens, states, self.program.adapter_slots
        step.check(self.program.vocabulary, self.sampleable, *sizes)

    def run(self, step: Step) -> Picked:
        self.check(step)
        return self.run_checked(step)

    def run_checked(self, step: Step) -> Picked:
        if self._has_tail and (rest := narrowed(step)):
            self.run_narrowing(step, rest)
            step = rest.step
        else:
            self.run_body(step)
        return self.run_picks(step)

    def run_picks(self, step: Step) -> Picked:
        """After the body: the head, on a chunk of rows at a time."""
        if self.program.pools:
            return self._pooled(step)
        has_logits = self.program.logits.width > 0
        picked = Picked.blank(step.picks if has_logits else step.picks[:0])
        for picks in self._head_chunks(step):
            self.run_head(step, picks)
            if has_logits:
                self.pick(step, picks, picked)
        return picked

    def _head_chunks(self, step: Step) -> list[slice]:
        count, rows = len(step.picks), self.limits.head_rows
        return [slice(first, min(first + rows, count)) for first in range(0, count, rows)]

    def _pooled(self, step: Step) -> Picked:
        result = self.program.logits
        vectors = np.empty((len(step.picks), result.width), np.float32)
        for picks in self._head_chunks(step):
            self.run_head(step, picks)
            vectors[picks] = self.read(result)
        return Picked(vectors.reshape(-1).view(np.int32), np.arange(len(vectors) + 1) * result.width)
