"""Reads pieces of weights ahead of their use, through a fixed ring of buffers."""

import concurrent.futures
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from abreast.backends.cpu.memory import allocate
from abreast.backends.cpu.weights.packing import Piece
from abreast.core.step import Array
from abreast.system.interrupts import interrupts_deferred

SLOTS, MOST_SLOTS = 6, 20
"""A fast disk reaches its speed only with some 64 MiB of reads under way, and a reader asks for half a slot at once."""
Halves = tuple[Array, Array]


class Stream:
    def __init__(self, read: Callable[[Piece, Array], Halves], slot_bytes: int, slots: int, readers: int) -> None:
        self._read, self._count = read, readers
        self._slots = allocate(slots * slot_bytes).reshape(slots, slot_bytes)
        self._readers, self._process = self._start_readers(), os.getpid()
        self._wanted: deque[Piece] = deque()
        self._coming: deque[Future[Halves]] = deque()
        self._turn = 0

    def _start_readers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._count, "abreast-reader")

    def expect(self, pieces: Iterable[Piece]) -> None:
        """These will be taken next, in this order. What was expected before and not taken is dropped."""
        if self._process == os.getpid():
            concurrent.futures.wait(self._coming)
        else:  # a forked child has no threads
            self._readers, self._process = self._start_readers(), os.getpid()
        self._coming.clear()
        self._wanted = deque(pieces)
        self._ask()

    def take(self) -> Halves:
        """Valid until the next call."""
        self._ask()
        halves = self._coming[0].result()
        self._coming.popleft()
        return halves

    def _ask(self) -> None:
        if self._wanted:
            with interrupts_deferred():  # a read that is not in the list could write into a slot that is in use
                while self._wanted and len(self._coming) < len(self._slots):
                    self._turn = (self._turn + 1) % len(self._slots)
                    self._coming.append(
                        self._readers.submit(self._read, self._wanted.popleft(), self._slots[self._turn])
                    )

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
