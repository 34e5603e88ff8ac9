"""One replica: an engine over its own ranks, which a thread steps. It hands back the requests that it cannot serve."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from abreast.backends.base import StateLost
from abreast.core.notices import notice
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.engine.router import load_of
from abreast.engine.thread import MOST_FAILURES, log_failure
from abreast.runner.ranks.group import RankGroup
from abreast.scheduler import sequence
from abreast.scheduler.scheduler import TokenRun

_PING_SECONDS = 1.0
"""An idle replica asks its ranks this often whether they live."""
_GUIDE_SECONDS = 0.005


class Report(NamedTuple):
    replica: int
    changed: Sequence[Request] = ()
    stepped: int = 0
    returned: Sequence[Request] = ()
    """They are open, and in no scheduler."""
    to: int | None = None
    """The replica that asked for those. None if they were returned since this one is down."""
    cache_lost: bool = False


class Replica(Engine):
    """Between ``offer`` and the report that ends or returns it, only this replica's thread changes a request."""

    executor: RankGroup

    def __init__(self, index: int, front: Engine, group: RankGroup, report: Callable[[Report], None]) -> None:
        """It keeps no reference to ``front``, whose model, plan and adapters it shares."""
        self.config, self.model, self.executor, self.plan = front.config, front.model, group, front.plan
        self.adapters, self.admission = front.adapters.with_own_slots(), front.admission
        self._set_up()
        self.index, self._report = index, report
        self.state: Literal["up", "restarting", "down"] = "up"
        self.failures = 0
        self._raised = 0
        """Steps in a row."""
        self._stopped, self._work = False, threading.Event()
        self._offering, self._stepping = threading.Lock(), threading.Lock()
        self._following: weakref.WeakSet[sequence.Sequence] = weakref.WeakSet()
        """Their grammars are following a token in another thread, and will answer to this inbox."""

    @property
    def has_room(self) -> bool:
        """Nothing waits here."""
        return self.state == "up" and not self._inbox and not self.scheduler.waiting

    @property
    def has_backlog(self) -> bool:
        return self.state == "up" and bool(self.scheduler.waiting)

    def offer(self, requests: Sequence[Request]) -> bool:
        """False if it has gone down meanwhile."""

        def queue() -> None:
            for request in requests:
                self._queue(request)

        with self._offering:
            if self.state != "up":
                return False
            self._inbox.append(queue)
        self._work.set()
        return True

    def end(self, request: Request, reason: str, error: str | None) -> None:
        """Before its next step, unless the request has left."""
        self._inbox.append(lambda: self._end(request, reason, error))

    def ask_for(self, load: float, arrived_before: float, to: int) -> None:
        """Has it return up to so much load, in the last of the requests that have not begun."""

        def give() -> None:
            chosen, left = [], load
            for request in reversed(self._open):
                if request.first.cached is None and request.arrived < arrived_before and load_of(request) <= left:
                    chosen.append(request)
                    left -= load_of(request)
            if chosen:
                self._report(Report(self.index, returned=self._withdraw(chosen[::-1]), to=to))

        self._inbox.append(give)

    def run_worst_step(self) -> None:
        with self._stepping:
            super().run_worst_step()

    def stop(self) -> None:
        self._stopped = True
        self._work.set()

    def serve(self) -> None:
        """The thread's work, until the replica is stopped or given up."""
        while not self._stopped and not self.executor.fault:
            self._work.clear()
            if not (self.busy or self._stopped) and self._work.wait(_PING_SECONDS):
                continue
            with self._stepping:
                self._step_or_recover()
        self._go_down("down")
        if not self._stopped:
            notice(f"replica {self.index} is given up. {self.executor.fault}")

    def _step_or_recover(self) -> None:
        error = None
        try:
            if self.busy:
                self.step()
                self._raised = 0 if self.stepped else self._raised
            else:
                with contextlib.suppress(StateLost):
                    self.executor.ping()
        except Exception as raised:
            error = None if self._stopped else log_failure(raised)
        if self._changed or self.stepped:
            self._report(Report(self.index, self.take_changed(), self.stepped))
        self.stepped = 0
        if self._stopped or not (error or self.executor.state_lost or self.executor.fault):
            return
        self.failures += 1
        if error:
            self._after_error(error)
        if not self.executor.fault:
            self._restart()

    def _after_error(self, reason: str) -> None:
        """A request may be the cause, so one that is running for the second such error ends with it."""
        for request in {each.owner for each in self.scheduler.running}:
            if request.saw_error:
                self.end(request, "error", reason)
            request.saw_error = True
        self._raised += 1
        if self._raised >= MOST_FAILURES:
            self._give_up(f"{MOST_FAILURES} steps in a row failed. The last: {reason}")

    def _restart(self) -> None:
        count = self._go_down("restarting")
        notice(f"replica {self.index} is down, and returns its {count} open request{'' if count == 1 else 's'}.")
        while not (self._stopped or self.executor.fault):
            try:
                self._in_flight.drain()
                self.executor.ping()
            except StateLost:
                self._in_flight.abandon(lost=True)
                continue
            except Exception as error:
                return None if self._stopped else self._give_up(log_failure(error))
            self.executor.state_lost, self.state = False, "up"
            self._report(Report(self.index))
            return notice(f"replica {self.index} is back.")

    def _give_up(self, reason: str) -> None:
        self.executor.fault = reason
        self.executor.close(reason)

    def _go_down(self, state: Literal["restarting", "down"]) -> int:
        """Returns its requests, and counts them. Their sequences keep their tokens, as in a preemption."""
        with self._offering:
            self.state = state
        self._begin_step()
        self.scheduler.restart()
        self.adapters.slots_lost()
        count = 0
        while True:
            ready = self._withdraw(it for it in self._open if self._following.isdisjoint(it.sequences))
            self._report(Report(self.index, self.take_changed(), returned=ready, cache_lost=True))
            count += len(ready)
            if not self._open:
                return count
            time.sleep(_GUIDE_SECONDS)
            self._read_inbox()

    def _withdraw(self, requests: Iterable[Request]) -> list[Request]:
        for request in (withdrawn := list(requests)):
            request.withdraw(self.scheduler)
            del self._open[request]
        return withdrawn

    def fail_all(self, reason: str, only_running: bool = False) -> None:
        """A step calls this when the ranks are given up. The other replicas take the requests instead."""

    def _defer(self, run: TokenRun) -> bool:
        if deferred := super()._defer(run):
            self._following.add(run.sequence)
        return deferred

    def _advance(self, run: TokenRun) -> None:
        if self._following:
            self._following.discard(run.sequence)
        super()._advance(run)

    def _note(self, request: Request) -> None:
        """``on_finish`` is left to the thread that reads the reports."""
        self._changed[request] = None
        if request.finished:
            del self._open[request]
