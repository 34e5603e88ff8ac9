"""Lets a batch's requests into the engine, as many at once as fit in the memory plan."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

from abreast.core.errors import BackendError
from abreast.engine.engine import Engine
from abreast.engine.request import OVERFLOWED, Request
from abreast.engine.results import Footprint, must_be_compact


class Room:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._used = engine, 0
        self._admitting, self._freed = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def admitting(self, cleanup: contextlib.ExitStack) -> AsyncIterator[list[Request]]:
        """Make a line's requests inside, and add them to the list. Leaving waits until they fit.

        One line is inside at a time, so only one holds memory that is not counted.
        """
        async with self._admitting:
            await asyncio.sleep(0)  # results that have finished go to the journal first
            requests: list[Request] = []
            yield requests
            plan, strict = self._engine.plan, self._engine.config.max_memory is not None
            footprints = [Footprint.of(it.prompt_length, it.params, plan.limits.context) for it in requests]
            must_be_compact(footprints, plan.results, strict)  # raises if they would not fit even alone
            size = sum(it.compact for it in footprints)
            while self._used and self._used + size > plan.results:
                self._freed.clear()
                await self._freed.wait()
            self._used += size
            cleanup.callback(self._free, size)

    def _free(self, size: int) -> None:
        self._used -= size
        self._freed.set()


async def run_to_end(requests: Sequence[Request], start: Callable[[], object]) -> Request | None:
    """Gives the first that failed. The task is woken once for each request, and not for each token."""
    loop, finished = asyncio.get_running_loop(), asyncio.Semaphore(0)

    def wake(_: Request) -> None:
        with contextlib.suppress(RuntimeError):  # the run has stopped, and its loop has closed
            loop.call_soon_threadsafe(finished.release)

    for request in requests:
        request.on_finish = wake
    start()
    for _ in requests:
        await finished.acquire()
    for request in requests:
        # Of the engine's own failures, only an overflow would come again, and so is a result. Others stop the run.
        if request.error and not request.own_fault and OVERFLOWED not in request.error:
            raise BackendError(request.error)
    return next((request for request in requests if request.error), None)
