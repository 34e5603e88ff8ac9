"""One memory plan and one thread pool for several models in a process."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from abreast.backends.base import LocalExecutor
from abreast.backends.cpu.executor import CpuExecutor
from abreast.backends.cpu.runtime.pool import Workers
from abreast.core.errors import AbreastError
from abreast.core.notices import each_once, notice
from abreast.core.sizes import format_size
from abreast.core.step import PAGE
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site, ceilings
from abreast.runner.model import Model, open_model
from abreast.runner.plan import MemoryPlan, Needs
from abreast.runner.planner import fitted_plan, modest_plan
from abreast.runner.start import BeforePlan, executor_for, load, note_unused_gpu
from abreast.system import host

Sizes = Sequence[int]
"""Under each ceiling."""


@dataclass(eq=False)
class Member:
    config: EngineConfig
    model: Model
    executor: LocalExecutor
    """The one that was measured, which holds no weight."""
    needs: Needs
    plan: MemoryPlan
    """At first a modest one."""


class SharedPlan:
    """It is fixed at the start, so a model has the same context and KV cache each time that it loads."""

    def __init__(self, configs: Sequence[EngineConfig], before_plan: BeforePlan) -> None:
        note_unused_gpu(configs[0])
        self.members: list[Member] = []
        self._workers: Workers | None = None
        wanted = 0
        with each_once():
            for config in configs:
                self.members.append(member := _opened(config))
                wanted = max(wanted, before_plan(member.model))
        here = Site.of(self.members[-1].executor)
        measured = {"memory": here.memory, "device": here.device, "resident": here.resident}
        for member in self.members:
            member.needs = replace(member.needs, sites=[replace(member.needs.sites[0], **measured)])  # type: ignore[arg-type]
        self._ceilings = ceilings(configs[0], self.members[0].needs.sites)
        self._room = [it.limit - it.taken for it in self._ceilings]
        groups = {member: self._group_of(member) for member in self.members}
        kept = [self._kept_for_requests(index, wanted, groups.values()) for index in range(len(self._room))]
        self._room = [room - size for room, size in zip(self._room, kept, strict=True)]
        self.all_fit = self.holds(self.members)
        self._fit(groups)
        self.requests = self._left_for_requests(kept)
        """The bytes that all open requests may take."""
        self._print()

    def holds(self, members: Collection[Member]) -> bool:
        return len(members) == 1 or min(self._spare(members)) >= 0

    def loaded_executor(self, member: Member) -> LocalExecutor:
        """The first is the one that was measured."""
        executor = member.executor
        if hasattr(executor, "limits"):
            executor = member.executor = executor_for(member.config, member.model)
        if isinstance(executor, CpuExecutor):
            executor.workers = self._workers = self._workers or executor.workers
        try:
            load(executor, member.plan)
        except BaseException:
            executor.close()
            raise
        return executor

    def _spare(self, members: Collection[Member]) -> list[int]:
        used = (sum(member.plan.needs(ceiling) for member in members) for ceiling in self._ceilings)
        return [room - size for room, size in zip(self._room, used, strict=True)]

    def _group_of(self, member: Member) -> list[Member]:
        """It, and as many others as fit beside it. Small ones come first, as an embedding model is."""
        group = [member]
        for other in sorted(self.members, key=lambda it: sum(it.plan.weights)):
            if other is not member and self.holds([*group, other]):
                group.append(other)
        return group

    def _kept_for_requests(self, index: int, wanted: int, groups: Collection[list[Member]]) -> int:
        spare = min(self._spare(group)[index] for group in groups)
        return max(0, min(wanted, spare // 2)) if self._ceilings[index].on_host else 0

    def _fit(self, groups: dict[Member, list[Member]]) -> None:
        """Those that load together divide what is spare. What one leaves goes to the next, if all stay loaded."""
        waiting, plans = sorted(self.members, key=lambda it: (not it.model.pooler, it.model.program.context)), {}
        while waiting:
            member = waiting.pop(0)
            group = groups[member]
            sharers = 1 + sum(
                it is not member and not it.model.pooler and (it in waiting or not self.all_fit) for it in group
            )
            beside = []
            for ceiling, room, spare in zip(self._ceilings, self._room, self._spare(group), strict=True):
                own = min(room, member.plan.needs(ceiling) + max(0, spare) // sharers)
                beside.append(ceiling.limit - ceiling.taken - own)
            plans[member] = fitted_plan(member.config, replace(member.needs, beside=beside))
            if self.all_fit:
                member.plan = plans[member]
        for member, plan in plans.items():
            member.plan = plan

    def _left_for_requests(self, kept: Sizes) -> int:
        plans = [member.plan for member in self.members]
        spare = self._spare(self.members) if self.all_fit else [0] * len(kept)
        on_host = [size + more for it, size, more in zip(self._ceilings, kept, spare, strict=True) if it.on_host]
        unplanned = max(0, host.memory().free - sum(plan.on_host for plan in plans))
        return (sum if self.all_fit else min)(plan.results for plan in plans) + min(on_host, default=unplanned)

    def _print(self) -> None:
        spare = self._spare(self.members)
        index = min((it for it, ceiling in enumerate(self._ceilings) if ceiling.ranks), key=spare.__getitem__)
        ceiling = self._ceilings[index]
        parts = [f"{it.config.model} {format_size(it.plan.needs(ceiling))} ({_holds(it)})" for it in self.members]
        outcome = "all stay loaded" if self.all_fit else "they do not all fit at once, so they load on demand"
        notice(
            f"memory plan for {self.members[0].needs.summary}: {' + '.join(parts)}, with "
            f"{format_size(self._room[index])} of {format_size(ceiling.limit)} for models; {outcome}."
        )


def _holds(member: Member) -> str:
    limits = member.plan.limits
    has_cache = any(member.needs.sites[0].pages)
    return f"context {limits.context}" + (
        f", KV cache holds {(limits.pages[0] - 1) * PAGE} tokens" if has_cache else ""
    )


def _opened(config: EngineConfig) -> Member:
    try:
        executor = executor_for(config, model := open_model(config))
    except AbreastError as error:
        raise error.within(config.model) if config.model not in str(error) else error from None
    needs = replace(Needs.here(model, executor), whose=config.model)
    return Member(config, model, executor, needs, modest_plan(config, needs))
