"""Drives an engine from a thread of its own, for callers that wait on an event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from abreast.core.errors import AbreastError, BackendError, one_line
from abreast.core.notices import logger
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.scheduler.sequence import Flow

MOST_FAILURES = 3
"""Steps in a row that raise, before the engine is given up."""


class EngineThread:
    """It never waits for a reader. A reader looks at its requests when it is woken, and takes all that is new."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_step: Callable[[float, Sequence[Request]], None] | None = None
        """Called in this thread, with when the step began and the requests that it changed."""
        self._readers: dict[Request, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._work = threading.Event()
        self._stopped: str | None = None
        self._began: float | None = None
        self._thread = threading.Thread(target=self._run, name="abreast-engine", daemon=True)
        self._thread.start()

    @property
    def fault(self) -> str | None:
        """Why it cannot serve: it has given up, or a step has stood still for longer than the time-out."""
        began, executor = self._began, self.engine.executor
        if self._stopped or executor.fault or began is None:
            return self._stopped or executor.fault
        still = executor.stalled_for(began)
        if still > self.engine.config.distributed_timeout_seconds:
            return f"A step has made no progress for {still:.0f} s. Restart the engine, and check the device."
        return None

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request], flow: Flow) -> Iterator[asyncio.Event]:
        """The event is set whenever one of them changes. Leaving aborts those that are still open."""
        if fault := self._stopped or self.engine.executor.fault:
            raise BackendError(fault)
        reader = asyncio.get_running_loop(), asyncio.Event()
        try:
            for request in requests:
                self._readers[request] = reader
                self.engine.submit(request, flow)
            self._work.set()
            yield reader[1]
        finally:
            for request in requests:
                self._readers.pop(request, None)
                self.abort(request)

    def abort(self, request: Request) -> None:
        self.engine.abort(request)
        self._work.set()

    def close(self) -> None:
        self._stopped = self._stopped or "This engine has been closed. Make a new one."
        self._work.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(self.engine.config.distributed_timeout_seconds)

    def _run(self) -> None:
        engine, failures = self.engine, 0
        while not self._stopped:
            self._work.clear()
            if not engine.busy:
                self._work.wait(None if not self._stopped else 0)
                continue
            began = self._began = time.monotonic()
            try:
                engine.step()
                failures = 0
            except Exception as error:
                failures += 1
                self._fail(error, for_good=failures >= MOST_FAILURES)
            self._began = None
            self._publish(began)
        engine.fail_all(self._stopped)
        self._publish(time.monotonic())
        engine.close()

    def _fail(self, error: Exception, for_good: bool) -> None:
        reason = log_failure(error)
        if for_good:
            self._stopped = f"{MOST_FAILURES} steps in a row failed, so the engine has stopped. The last: {reason}"
        self.engine.fail_all(reason, only_running=not for_good)

    def _publish(self, began: float) -> None:
        changed = self.engine.take_changed()
        if self.on_step:
            self.on_step(began, changed)
        events: dict[asyncio.AbstractEventLoop, set[asyncio.Event]] = {}
        for loop, event in filter(None, map(self._readers.get, changed)):
            events.setdefault(loop, set()).add(event)
        for loop, own in events.items():
            with contextlib.suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(_wake, own)


def log_failure(error: Exception) -> str:
    """Of a step. Gives the reason for the requests that it ends."""
    ours = isinstance(error, AbreastError)
    reason = str(error) if ours else f"A step failed with {type(error).__name__}: {one_line(error)}."
    logger.error("%s", reason, exc_info=None if ours else error)
    return reason


def _wake(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
