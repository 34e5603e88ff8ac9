"""Keeps as many of a server's models loaded as the memory plan holds. Others load when a request needs them."""

import asyncio
import contextvars
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from abreast.core.errors import BackendError, one_line
from abreast.core.notices import notice
from abreast.engine.thread import log_failure
from abreast.runner.shared_plan import Member, SharedPlan
from abreast.server.service import Service
from abreast.system import allocator

_POLL_SECONDS = 0.02


@dataclass
class _Load:
    done: "asyncio.Future[str | None]"
    """With the reason, if it has failed."""
    waiters: int = 0
    task: "asyncio.Task[None] | None" = field(default=None, repr=False)


class Residency:
    """Loads go one at a time, in order. A model that has to leave takes no new request, and finishes its open ones."""

    def __init__(self, plan: SharedPlan, members: Mapping[Service, Member]) -> None:
        self._plan, self._members = plan, members
        self.loaded: set[Service] = set()
        self._leaving: set[Service] = set()
        self._loads: dict[Service, _Load] = {}
        self._turn = asyncio.Lock()

    def try_each(self) -> None:
        """At the start, so that a model which cannot run is refused then. The first ones stay."""
        for service in reversed(list(self._members)):
            self._swap(service, self._must_leave(service))

    async def load(self, service: Service) -> None:
        """The model then stays until the caller next yields to the event loop."""
        if service in self.loaded and service not in self._leaving:
            return
        if (load := self._loads.get(service)) is None:
            load = self._loads[service] = _Load(asyncio.get_running_loop().create_future())
            # It outlives a client that hangs up, and its memory is not that request's.
            load.task = contextvars.Context().run(asyncio.ensure_future, self._load_in_turn(service, load))
        load.waiters += 1
        try:
            fault = await asyncio.shield(load.done)
        finally:
            load.waiters -= 1
        if fault:
            raise BackendError(f"{service.names[0]} could not be loaded. {fault}")

    async def _load_in_turn(self, service: Service, load: _Load) -> None:
        async with self._turn:
            fault = None
            try:
                if service not in self.loaded and await self._make_room(service, load):
                    await asyncio.to_thread(self._swap, service, list(self._leaving))
            except Exception as error:
                fault = one_line(log_failure(error)) + "."
            self._leaving.clear()
            del self._loads[service]
            load.done.set_result(fault)
            while load.waiters:  # they submit their requests before the next load looks for an idle model
                await asyncio.sleep(0)

    async def _make_room(self, service: Service, load: _Load) -> bool:
        """False if no one waits for the model any more."""
        while load.waiters:
            self._leaving = set(self._must_leave(service))
            if all(it.is_idle for it in self._leaving):
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def _must_leave(self, service: Service) -> list[Service]:
        """The idlest, and of those only the ones whose room is needed. One that has begun to leave goes on."""
        staying, leaving = [service], list[Service]()
        for other in sorted(self.loaded, key=lambda it: (it.is_idle, it in self._leaving, -it.last_used)):
            fits = self._plan.holds([self._members[it] for it in (*staying, other)])
            (staying if fits else leaving).append(other)
        return leaving

    def _swap(self, service: Service, leaving: list[Service]) -> None:
        began = time.monotonic()
        for other in leaving:
            self.loaded.discard(other)
            other.engine.executor.close()
            other.engine.replace_executor(other.engine.executor)  # the scheduler's records of its pages go too
        allocator.trim()
        service.engine.replace_executor(self._plan.loaded_executor(self._members[service]))
        service.limit_batches()
        try:
            service.engine.check_worst_step()
        except BaseException:
            service.engine.executor.close()
            raise
        self.loaded.add(service)
        service.last_used = time.monotonic()
        if leaving:
            names = " and ".join(it.names[0] for it in leaving)
            notice(f"{service.names[0]} has loaded in {service.last_used - began:.1f} s, in place of {names}.")
