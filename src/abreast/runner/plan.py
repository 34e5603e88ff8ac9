"""The memory plan. It is fixed before loading, and covers the worst request that will be accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from abreast.backends.base import Limits, LocalExecutor
from abreast.core.step import PAGE, mask_bytes
from abreast.program.program import Program
from abreast.runner.ceilings import PYTHON_BYTES, Ceiling, Site
from abreast.runner.draft_plan import DraftPlan
from abreast.runner.model import Model

PAGE_BOOKKEEPING = 1536
_PENALTY_BYTES = 40
"""For each different token of a sequence: its count, its edit, and the copy of that in a step."""


@dataclass(frozen=True)
class Needs:
    """What the plan is made for."""

    summary: str
    program: Program
    sites: Sequence[Site]
    scratch: Callable[[Limits], Sequence[int]]
    requests: int = 0
    """Of the host's memory, the KV cache leaves this much to requests, or else half of what is spare."""
    cached_adapters: int = 0
    """The bytes of those that the caller's process keeps."""
    beside: Sequence[int] = ()
    """Under each ceiling, what is kept for other models."""
    whose: str = "the model"
    draft: LocalExecutor | None = None

    @classmethod
    def of(
        cls, model: Model, summary: str, sites: Sequence[Site], scratch: Callable[[Limits], Sequence[int]]
    ) -> "Needs":
        return cls(summary, model.program, sites, scratch, cached_adapters=model.adapters.host_bytes)

    @classmethod
    def here(cls, model: Model, executor: LocalExecutor) -> "Needs":
        footprint = executor.footprint
        needs = cls.of(model, executor.info.summary, [Site.of(executor)], lambda it: [footprint.scratch(it)])
        return replace(needs, draft=executor.draft)


@dataclass(frozen=True)
class MemoryPlan:
    limits: Limits
    weights: Sequence[int]
    """This and the next two are by rank."""
    cache: Sequence[int]
    scratch: Sequence[int]
    results: int
    """What the requests of one call, and their outputs, may take."""
    vocabulary: int = 0
    state: Sequence[int] = ()
    """By rank, of a model with recurrent state."""
    adapters: Sequence[int] = ()
    """By rank, the slots of a model that takes LoRA adapters."""
    cached_adapters: int = 0
    replicas: int = 1
    """The ranks of each follow those of the last. ``limits`` are those of one."""
    maps: Sequence[int | None] = ()
    """By rank, another whose weights it shares."""
    draft: DraftPlan | None = None
    disk_buffers: int = 0
    """Those of the prefix cache on disk."""

    def on_device(self, ranks: Sequence[int]) -> dict[str, int]:
        parts = {"weights": self.weights, "cache": self.cache, "state": self.state, "adapters": self.adapters}
        parts |= {"scratch": self.scratch, "draft model": [self.draft.size] if self.draft else ()}
        sums = {name: sum(sizes[rank] for rank in ranks) for name, sizes in parts.items() if sizes and ranks}
        for rank in ranks if self.maps else ():
            sums["weights"] -= self.weights[rank] if self.maps[rank] in ranks else 0
        return sums

    @property
    def sampler(self) -> int:
        """Each running sequence's mask with its copy in a step, and the penalties of the tokens in the KV cache."""
        limits = self.limits
        penalized = min(limits.sequences * min(limits.context, self.vocabulary), PAGE * max(limits.pages))
        return 2 * limits.sequences * mask_bytes(self.vocabulary) + _PENALTY_BYTES * penalized

    @property
    def on_host(self) -> int:
        caches = [self.limits, self.draft.limits] if self.draft else [self.limits]
        records = sum(sum(limits.pages) + limits.states - 1 for limits in caches)
        schedulers = self.replicas * (self.sampler + records * PAGE_BOOKKEEPING)
        return PYTHON_BYTES + self.results + schedulers + self.cached_adapters + self.disk_buffers

    def needs(self, ceiling: Ceiling) -> int:
        return sum(self.on_device(ceiling.ranks).values()) + (self.on_host if ceiling.on_host else 0)

    def spare(self, ceiling: Ceiling) -> int:
        return ceiling.limit - ceiling.taken - self.needs(ceiling)
