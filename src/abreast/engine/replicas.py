"""Several replicas as one engine. Its step routes the new requests, and reads what the replicas have reported."""

import contextlib
import functools
import queue
import time
import weakref
from collections import deque
from collections.abc import Sequence

from abreast.engine.engine import Engine
from abreast.engine.replica import Replica, Report
from abreast.engine.request import Request
from abreast.engine.router import Router
from abreast.options.config import EngineConfig
from abreast.runner.replicas import ReplicaGroups
from abreast.runner.start import BeforePlan
from abreast.scheduler.scheduler import Scheduler
from abreast.scheduler.sequence import DEFAULT_FLOW, Flow
from abreast.system.interrupts import interrupts_deferred

_BALANCE_SECONDS = 0.25
_PATIENCE_SECONDS = 1.0
"""A request waits this long for the replica that was chosen for it, before one with room may take it."""


def start_engine(config: EngineConfig, for_chat: bool = False, before_plan: BeforePlan | None = None) -> Engine:
    return (Replicas if config.data_parallel_size > 1 else Engine)(config, for_chat, before_plan)


def replicas_of(engine: Engine) -> Sequence[Replica]:
    return engine.replicas if isinstance(engine, Replicas) else ()


def schedulers_of(engine: Engine) -> list[Scheduler]:
    """Those that plan its steps."""
    return [replica.scheduler for replica in replicas_of(engine)] or [engine.scheduler]


class Replicas(Engine):
    """Replicas step whether or not anyone waits, so none holds up another. This engine's own scheduler stays empty."""

    executor: ReplicaGroups

    def __init__(self, config: EngineConfig, for_chat: bool = False, before_plan: BeforePlan | None = None) -> None:
        super().__init__(config, for_chat, before_plan)
        reports, wakeups = deque[Report](), queue.SimpleQueue[None]()

        def report(made: Report) -> None:
            reports.append(made)
            wakeups.put(None)

        self._reports, self._wakeups = reports, wakeups
        self.replicas = [Replica(index, self, group, report) for index, group in enumerate(self.executor.groups)]
        self.router = Router(len(self.replicas), max(self.plan.limits.pages) if config.enable_prefix_caching else 0)
        self.step_sizes: list[int] = []
        """The tokens of each of the replicas' steps that the last step has read of."""
        self.moved = 0
        """How often a request has left a replica for another."""
        self._unplaced: dict[Request, None] = {}
        """New or returned. They stay here only while no replica is up."""
        self._endings: dict[Request, tuple[str, str | None]] = {}
        """Passed on to replicas, which may have returned these requests before they hear of it."""
        self._balanced = 0.0
        self._halt = weakref.finalize(self, _halt, self.replicas, self.executor)
        for replica in self.replicas:
            self.executor.in_thread(replica.serve)

    def step(self) -> None:
        """Waits for a new request or a report, but not for long."""
        if not (self._inbox or self._reports):
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_BALANCE_SECONDS)
        with interrupts_deferred():
            while not self._wakeups.empty():
                self._wakeups.get()
            self._changed, self.step_sizes = {}, []
            self._read_reports()
            self._read_inbox()
            if self._unplaced:
                self._place_or_fail()
            if time.monotonic() > self._balanced + _BALANCE_SECONDS:
                self._balance()

    def _read_reports(self) -> None:
        for report in [self._reports.popleft() for _ in range(len(self._reports))]:
            self.step_sizes += [report.stepped] if report.stepped else []
            for request in report.changed:
                if request in self._open:
                    self._note(request)
            if report.cache_lost:
                self.router.forget(report.replica)
            for request in report.returned:
                self.router.remove(request)
                self._unplaced[request] = None
                if request in self._endings:
                    self._end(request, *self._endings[request])
            going_on = [request for request in report.returned if request in self._unplaced]
            self.moved += len(going_on)
            if report.to is not None:
                self._place(going_on, [report.to])

    def _place_or_fail(self) -> None:
        if fault := self.executor.fault:
            for request in list(self._unplaced):
                self._end(request, "error", fault)
        while self._unplaced and (up := [replica.index for replica in self.replicas if replica.state == "up"]):
            self._place(list(self._unplaced), up)

    def _place(self, requests: list[Request], among: list[int]) -> None:
        for index, own in self.router.route(requests, among).items():
            taken = self.replicas[index].offer(own)
            for request in own:
                if taken:
                    del self._unplaced[request]
                else:
                    self.router.remove(request)

    def _balance(self) -> None:
        """A replica at which nothing waits takes over requests that wait at another, until their loads are even."""
        self._balanced, loads = time.monotonic(), self.router.loads
        by_load = sorted(self.replicas, key=lambda replica: loads[replica.index])
        takers, givers = [it for it in by_load if it.has_room], [it for it in by_load[::-1] if it.has_backlog]
        for taker, giver in zip(takers, givers, strict=False):
            if (excess := loads[giver.index] - loads[taker.index]) > 0:
                giver.ask_for(excess / 2, self._balanced - _PATIENCE_SECONDS, taker.index)

    def run_worst_step(self) -> None:
        for replica in self.replicas:
            replica.run_worst_step()

    @property
    def busy(self) -> bool:
        return bool(self._reports) or super().busy

    def fail_all(self, reason: str, only_running: bool = False) -> None:
        """Unless ``only_running``, the replicas stop for good, and so every request has ended on return."""
        if not only_running:
            self._halt()
        self._read_reports()
        self._read_inbox()
        for request in list(self._open):
            self._end(request, "error", reason)

    def submit(self, request: Request, flow: Flow = DEFAULT_FLOW) -> None:
        super().submit(request, flow)
        self._wakeups.put(None)

    def abort(self, request: Request) -> None:
        """Its replica is told at once, since it would go on even if no step follows here."""
        super().abort(request)
        if (index := self.router.places.get(request)) is not None:
            self.replicas[index].abort(request)
        self._wakeups.put(None)

    def forget_prefixes(self) -> None:
        for replica in self.replicas:
            replica.forget_prefixes()
            self._inbox.append(functools.partial(self.router.forget, replica.index))

    def close(self) -> None:
        for replica in self.replicas:
            replica.stop()
        super().close()

    def _queue(self, request: Request) -> None:
        self._open[request] = self._unplaced[request] = None

    def _end(self, request: Request, reason: str, error: str | None = None) -> None:
        if (index := self.router.places.get(request)) is None:
            super()._end(request, reason, error)
        else:
            self._endings[request] = reason, error
            self.replicas[index].end(request, reason, error)

    def _note(self, request: Request) -> None:
        super()._note(request)
        if request not in self._open:
            self.router.remove(request)
            self._unplaced.pop(request, None)
            self._endings.pop(request, None)


def _halt(replicas: Sequence[Replica], groups: ReplicaGroups) -> None:
    for replica in replicas:
        replica.stop()
    groups.close()
