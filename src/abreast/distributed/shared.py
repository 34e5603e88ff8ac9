"""The transport between the processes of one host. Each rank has an outbox in their segment, which others copy from."""

import contextlib
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from abreast.core.sizes import MIB, round_up
from abreast.core.step import Array
from abreast.distributed.transport import HostTransport
from abreast.system.supervisor import ENDED, PRESENT

if sys.platform != "win32":
    import fcntl

_OUTBOX = MIB
_GROWTH_LOCK = 1 << 30
"""A byte to lock, beyond those by which ranks show that they live."""
_SPIN_SECONDS = 0.002
"""A wait yields its core for this long, and then sleeps."""
_LONGEST_SLEEP = 0.01
_fence = threading.Lock()


def _order_memory() -> None:
    """A release and then an acquire keep the CPU from moving a copy past the counter that announces it."""
    for _ in range(2):
        with _fence:
            pass


class SharedMemory(HostTransport):
    name = "shared memory"

    def __init__(self, segment: int, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self.crowded = False
        """Set if there are more threads than cores, so that a waiting rank gives up its core at once."""
        self._segment, self._own = segment, rank
        counters = round_up(8 * size * (3 + 2 * size), mmap.ALLOCATIONGRANULARITY)
        with self._growing():
            memory = self._map(0, counters + size * _OUTBOX)
        words = memory[:counters].view(np.int64)[: size * (3 + 2 * size)].reshape(-1, size)
        self._native = words[-2]
        """By a group's first rank, where its ``native_buffer`` starts."""
        self.waits = words[-1]
        """A word for each rank, which ``SharedWaits`` keeps."""
        self._states, self._sent, self._taken = words[0], words[1 : 1 + size], words[1 + size : -2]
        """Row i of the last two is written by rank i alone: the chunks that it sent to, and took from, each rank."""
        self._outboxes = memory[counters:].reshape(size, _OUTBOX)
        fcntl.lockf(segment, fcntl.LOCK_EX, 1, rank)  # the system lifts it when this process ends, however it ends
        self._states[rank] = PRESENT

    def native_buffer(self, size: int) -> Array:
        """More of the segment, zeroed, for kernels to exchange through. All ranks of a group ask for one size."""
        with self._growing():
            if not self._native[first := self.members[0]]:
                self._native[first] = round_up(os.fstat(self._segment).st_size, mmap.ALLOCATIONGRANULARITY)
            return self._map(int(self._native[first]), size)

    @contextlib.contextmanager
    def _growing(self) -> Iterator[None]:
        """One process at a time, since one that asks for less would cut off what another has mapped."""
        fcntl.lockf(self._segment, fcntl.LOCK_EX, 1, _GROWTH_LOCK)
        try:
            yield
        finally:
            fcntl.lockf(self._segment, fcntl.LOCK_UN, 1, _GROWTH_LOCK)

    def _map(self, offset: int, size: int) -> Array:
        if os.fstat(self._segment).st_size < offset + size:
            os.ftruncate(self._segment, offset + size)
        return np.frombuffer(mmap.mmap(self._segment, size, offset=offset), np.uint8)

    def _swap(self, piece: Array, readers: Sequence[int], arrivals: Mapping[int, Array]) -> None:
        own, left, unfilled = self._own, piece if readers else piece[:0], dict(arrivals)
        moved = time.monotonic()
        gone: list[int] = []
        while len(left) or unfilled:
            before = len(left), sum(map(len, unfilled.values()))
            unread = np.flatnonzero(self._sent[own] != self._taken[:, own]).tolist() if len(left) else []
            if len(left) and not unread:
                _order_memory()
                self._outboxes[own, : min(len(left), _OUTBOX)], left = left[:_OUTBOX], left[_OUTBOX:]
                _order_memory()
                self._sent[own, readers] += 1
            for rank in [rank for rank in unfilled if self._sent[rank, own] > self._taken[own, rank]]:
                buffer = unfilled.pop(rank)
                _order_memory()
                buffer[:_OUTBOX] = self._outboxes[rank, : len(buffer)]
                _order_memory()
                self._taken[own, rank] += 1
                if len(buffer) > _OUTBOX:
                    unfilled[rank] = buffer[_OUTBOX:]
            if before != (len(left), sum(map(len, unfilled.values()))):
                moved, gone = time.monotonic(), []
            elif gone:  # only after one more look, since a rank may send its last piece and end at once
                raise self._gone(gone[0])
            else:
                gone = self._idle(time.monotonic() - moved, sorted({*unread, *unfilled}))

    def _idle(self, waited: float, awaited: list[int]) -> list[int]:
        """Returns the awaited ranks that have ended."""
        if waited < _SPIN_SECONDS:
            os.sched_yield()
            return []
        if waited > self.timeout:
            raise self._late(awaited)
        time.sleep(min(waited / 8, _LONGEST_SLEEP))
        return [rank for rank in awaited if self._has_ended(rank)]

    def _has_ended(self, rank: int) -> bool:
        if self._states[rank] != PRESENT:
            return bool(self._states[rank] == ENDED)
        try:
            fcntl.lockf(self._segment, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return False
        return True
