"""One budget of bytes for all that requests hold, from the first byte of a body to the last of a reply."""

import asyncio
import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from abreast.core.sizes import MIB, format_size
from abreast.system import allocator, host
from abreast.system.reservations import Account, NoRoom

WAIT_SECONDS = 30
"""How long a request waits for room."""
STALL_SECONDS = 5
"""A client that has kept its request waiting for this long is disconnected, if another needs the room."""
_LEAST_RATE = 64 << 10
"""Waits add up, less a second for each so many bytes that move. So a trickle counts as a stall."""
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.005, 0.2
SETTLE_SECONDS = 1
"""By then the engine has let go of requests that have ended."""
_SMALL_SHARE, _KEPT_SHARE = 1 / 16, 1 / 8
"""The last eighth is kept for requests that hold under a sixteenth."""
_BODY_SHARE, _SMALL_BODY_BYTES = 1 / 2, MIB // 2
"""Requests that are not yet in the engine will need more, so their large bodies may fill only this share."""
_LEAST_UNSWEPT, _MOST_UNSWEPT = 2 * MIB, 64 * MIB
_CEILING_MARGIN = 8 * MIB
_GONE = "The client has gone."
_BUSY = "The server has no memory free for this request. Try again shortly."


class Budget:
    """For any thread. A request that finds no room polls, so that whichever fits goes first."""

    def __init__(self, capacity: int, ceiling: int | None) -> None:
        """``ceiling`` is the limit on the whole process."""
        self.capacity, self._ceiling = capacity, ceiling
        self.limit = int(capacity * (1 - _KEPT_SHARE))
        """For one request."""
        self.used = 0
        self._shared = self._unswept = 0
        self._accounts: dict[RequestAccount, None] = {}
        """Oldest first."""
        self._caches: set[Callable[[], None]] = set()
        self._lock = threading.RLock()  # a finalizer can release bytes at any moment

    def open(self, account: "RequestAccount") -> None:
        with self._lock:
            self._accounts[account] = None

    def close(self, account: "RequestAccount") -> None:
        with self._lock:
            self.release(account, account.held)
            del self._accounts[account]

    def take(self, account: "RequestAccount", size: int, for_body: bool = False) -> bool:
        """False if there is no room now."""
        total = account.held + size
        if total > self.limit:
            raise self._too_large(total)
        if self._unswept > min(max(self.capacity * _SMALL_SHARE, _LEAST_UNSWEPT), _MOST_UNSWEPT):
            self._sweep()
        if size > MIB and self.is_near_ceiling(size):
            return False
        with self._lock:
            if self.used + size > (self.capacity if total < self.capacity * _SMALL_SHARE else self.limit):
                return False
            if for_body and total > _SMALL_BODY_BYTES:
                early = [each for each in self._accounts if not each.started and each.held > _SMALL_BODY_BYTES]
                is_first = not early or early[0] is account
                if not is_first and sum(each.held for each in early) + size > self.capacity * _BODY_SHARE:
                    return False
            self.used, account.held = self.used + size, total
            return True

    def release(self, account: "RequestAccount", size: int) -> None:
        with self._lock:
            self.used, self._unswept, account.held = self.used - size, self._unswept + size, account.held - size

    def share(self, account: "RequestAccount", size: int, owner: object, drop: Callable[[], None]) -> None:
        with self._lock:
            account.held, self._shared = account.held - size, self._shared + size
            self._caches.add(drop)
        weakref.finalize(owner, self._unshare, size)

    def keep(self, size: int, owner: object) -> None:
        """For what outlives its request, within a bound of its own. It counts for as long as ``owner`` lives."""
        with self._lock:
            self.used, self._shared = self.used + size, self._shared + size
        weakref.finalize(owner, self._unshare, size)

    def _unshare(self, size: int) -> None:
        with self._lock:
            self.used, self._unswept, self._shared = self.used - size, self._unswept + size, self._shared - size

    def make_room(self, account: "RequestAccount", waited: float) -> None:
        """For an account that waits. Raises if its wait is too long, or could never end."""
        self._drop_caches()
        if self._shared and self._unswept > _LEAST_UNSWEPT:  # a reference cycle may be all that still holds a grammar
            self._sweep()
        with self._lock:
            self.evict_stalled()
            if waited > WAIT_SECONDS:
                raise NoRoom(_BUSY, for_now=True)
            self.break_deadlock(account)
            needed = self.used + account.wanted
            if waited > SETTLE_SECONDS and needed > self.limit and self.used == account.held + self._shared:
                raise self._too_large(needed)

    def break_deadlock(self, account: "RequestAccount") -> None:
        """Waiting requests keep what they hold. If that leaves too little for the oldest, the others give way."""
        with self._lock:
            waiting = {each: each.wanted for each in self._accounts if each.wanted or each.waits_for_lock}
            oldest = next((each for each, wanted in waiting.items() if wanted), account)
            if oldest is not account and sum(each.held for each in waiting) + waiting[oldest] > self.limit:
                raise NoRoom(_BUSY, for_now=True)

    def evict_stalled(self) -> None:
        """Disconnects the one that holds the most."""
        with self._lock:
            stalled = [each for each in self._accounts if each.stalled_seconds > STALL_SECONDS]
        if stalled:
            max(stalled, key=lambda each: each.held).disconnect()

    def is_near_ceiling(self, more: int = 0) -> bool:
        """By measurement. It catches what no reservation foresaw: a grammar's tables grow with the text under it."""
        if self._ceiling is None or host.resident_bytes() + more < self._ceiling - _CEILING_MARGIN:
            return False
        self._drop_caches()
        self._sweep()
        return host.resident_bytes() + more >= self._ceiling - _CEILING_MARGIN

    def _drop_caches(self) -> None:
        for drop in list(self._caches):
            drop()

    def _sweep(self) -> None:
        """Released bytes stay resident while a reference cycle or the allocator has them."""
        self._unswept = 0
        gc.collect()
        allocator.trim()

    def _too_large(self, size: int) -> NoRoom:
        return NoRoom(
            f"The request could take {format_size(size)} or more, and the memory plan leaves {format_size(self.limit)} "
            "for one. Send less, or lower max_tokens, n or the number of logprobs"
            f"{', or raise --max-memory' if self._ceiling else ''}.",
            for_now=False,
        )


class RequestAccount(Account):
    """It is open while it has a user: the request's task, or a thread that has outlived that task."""

    def __init__(self, budget: Budget, disconnect: Callable[[], object]) -> None:
        self._budget, self.disconnect, self.limit = budget, disconnect, budget.limit
        self.held = self.wanted = 0
        self.waits_for_lock = self.abandoned = False
        """Once its request is abandoned, a thread that still works for it stops at its next reservation."""
        self._users, self._lock = 0, threading.Lock()
        self._stalled, self._stalled_since = 0.0, 0.0
        self._slots: threading.Semaphore | None = None
        budget.open(self)

    def __enter__(self) -> "RequestAccount":
        with self._lock:
            self._users += 1
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._budget.close(self)

    def reserve(self, size: int) -> None:
        """Not for the event loop, which calls ``reserve_for_body``."""
        for seconds in self._polls(size):
            with self._without_slot():
                time.sleep(seconds)

    async def reserve_for_body(self, size: int) -> None:
        for seconds in self._polls(size, for_body=True):
            await asyncio.sleep(seconds)

    def take_now(self, size: int) -> None:
        """For memory that is in use already, and so cannot wait."""
        if next(self._polls(size), None) and not self._budget.take(self, size):
            raise NoRoom(_BUSY, for_now=True)

    def _polls(self, size: int, for_body: bool = False) -> Iterator[float]:
        began, seconds = time.monotonic(), _FIRST_POLL_SECONDS
        try:
            while not self.abandoned:
                if not size or self._budget.take(self, size, for_body):
                    return
                self.wanted = size
                self._budget.make_room(self, time.monotonic() - began)
                yield seconds
                seconds = min(2 * seconds, _LAST_POLL_SECONDS)
            raise NoRoom(_GONE, for_now=True)
        finally:
            self.wanted = 0

    def release(self, size: int) -> None:
        self._budget.release(self, size)

    def share(self, size: int, owner: object, drop: Callable[[], None]) -> None:
        self._budget.share(self, size, owner, drop)

    def is_near_ceiling(self, more: int) -> bool:
        return self._budget.is_near_ceiling(more)

    @contextlib.contextmanager
    def working(self, slots: threading.Semaphore | None) -> Iterator[None]:
        """Holds one of the slots, except while it waits."""
        with slots or contextlib.nullcontext():
            self._slots = slots
            try:
                yield
            finally:
                self._slots = None

    @contextlib.contextmanager
    def holding(self, lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
        with self._without_slot():
            self.waits_for_lock = True
            try:
                while not lock.acquire(timeout=_LAST_POLL_SECONDS):
                    if self.abandoned:
                        raise NoRoom(_GONE, for_now=True)
                    self._budget.break_deadlock(self)
            finally:
                self.waits_for_lock = False
            try:
                yield
            finally:
                lock.release()

    @contextlib.contextmanager
    def _without_slot(self) -> Iterator[None]:
        slots, self._slots = self._slots, None
        if slots:
            slots.release()
        try:
            yield
        finally:
            if slots:
                slots.acquire()
            self._slots = slots

    @contextlib.contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        began = self._stalled_since = time.monotonic()
        try:
            yield
        finally:
            self._stalled, self._stalled_since = self._stalled + time.monotonic() - began, 0.0

    def moved(self, size: int) -> None:
        self._stalled = max(0.0, self._stalled - size / _LEAST_RATE)

    @property
    def stalled_seconds(self) -> float:
        """Zero unless it waits for its client now."""
        since = self._stalled_since
        return self._stalled + time.monotonic() - since if since else 0.0
