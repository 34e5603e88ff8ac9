"""Work that would hold up the event loop: parsing, templates, tokenizing and grammars."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from abreast.core.sizes import MIB
from abreast.server.budget import RequestAccount
from abreast.system.reservations import account

T = TypeVar("T")
_LARGE_BYTES = MIB // 2
_LARGE_SLOTS = threading.Semaphore(2)
"""Large requests work two at a time. Each further thread would lengthen the others' waits for the GIL."""


async def in_thread(work: Callable[[], T]) -> T:
    """Each call has its own thread, since it may wait long for room or for a grammar, and a pool could fill up."""
    own, future = account(), Future[T]()
    if not isinstance(own, RequestAccount):
        return await asyncio.to_thread(work)

    def run() -> None:
        try:
            with own.working(_LARGE_SLOTS if own.held > _LARGE_BYTES else None):
                if future.set_running_or_notify_cancel():
                    future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            own.__exit__()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="abreast-request", daemon=True)
    own.__enter__()  # if the client hangs up, what the thread holds still counts
    try:
        thread.start()
    except RuntimeError:
        own.__exit__()
        raise
    return await asyncio.wrap_future(future)
