"""Code that is about to allocate for a request says so here.

In the server, that waits for room in the request's memory budget, or raises ``NoRoom``. Elsewhere it does nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from threading import Lock, Semaphore

from abreast.core.errors import AbreastError


class NoRoom(AbreastError):
    def __init__(self, message: str, for_now: bool) -> None:
        super().__init__(message)
        self.for_now = for_now
        """It could fit once other requests have ended."""


class Account:
    """What one request has reserved. This one has no limit."""

    limit: int | None = None
    """The most that it could ever reserve."""
    started = False
    """The request has gone to the engine, and will reserve no more."""

    def reserve(self, size: int) -> None:
        """Until the request ends."""

    def release(self, size: int) -> None:
        """Gives back a part of what it has reserved."""

    def share(self, size: int, owner: object, drop: Callable[[], None]) -> None:
        """Moves reserved bytes to a cached object, for as long as that lives. ``drop`` empties its cache."""

    def is_near_ceiling(self, more: int) -> bool:
        """For memory whose growth cannot be foreseen. It measures the whole process."""
        return False

    def holding(self, lock: "Lock | Semaphore") -> contextlib.AbstractContextManager[object]:
        """For a lock that another request may hold for long, or hold while it waits for room."""
        return lock

    @contextlib.contextmanager
    def borrowed(self, size: int) -> Iterator[None]:
        self.reserve(size)
        try:
            yield
        finally:
            self.release(size)


CURRENT: ContextVar[Account] = ContextVar("account")
_UNLIMITED = Account()


def account() -> Account:
    """That of the request for which this task or thread works."""
    return CURRENT.get(_UNLIMITED)
