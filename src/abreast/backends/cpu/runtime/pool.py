"""The thread pool. Its workers spin in native code while steps follow each other, and sleep in Python when idle."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from abreast.backends.cpu import abi
from abreast.backends.cpu.memory import address, allocate
from abreast.core.errors import BackendError
from abreast.core.step import Array

KERNELS = ("walk.run", "walk.serve")


def native_function(kernel: int, arguments: int) -> Callable[..., None]:
    """The call releases the GIL."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(kernel)


def yield_function() -> int:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Pool:
    """One program's tables. The caller is thread 0. Work is claimed, so a worker that is late only costs speed."""

    def __init__(
        self, workers: "Workers", kernels: Mapping[str, int], stages: Array, calls: Array, frame: Array
    ) -> None:
        self._workers, threads = workers, workers.threads
        self._words = allocate(abi.CLAIMS + threads * abi.LINE).view(np.int64)
        self._tables = stages, calls, frame
        self._record = np.zeros(1, abi.POOL.dtype)
        self._record[0] = (threads, *map(address, self._tables), address(self._words), yield_function(), 0, 0)
        self._address, self._closed = address(self._record), False
        self._run = native_function(kernels["walk.run"], 3)
        self.serve = functools.partial(native_function(kernels["walk.serve"], 2), self._address)
        workers.join(self)

    def run(self, first_stage: int, last_stage: int) -> None:
        with self._workers.lock:
            self._workers.wake(self)
            self._run(self._address, first_stage, last_stage)

    def set_paused(self, paused: bool) -> None:
        """While this is set, no stage begins and no worker spins."""
        self._words[abi.ABORT // 8] = paused or self._closed

    def close(self) -> None:
        self._closed = True
        self.set_paused(True)
        self._workers.leave(self)


class _Worker(NamedTuple):
    thread: threading.Thread
    wake: "threading.Lock"
    serving: "threading.Lock"


class Workers:
    """The threads. The models of one process may share them, and their native calls then take turns."""

    def __init__(self, threads: int) -> None:
        self.threads, self.lock = threads, threading.RLock()
        self._pools: set[Pool] = set()
        self._current: Pool | None = None
        self._workers: list[_Worker] = []

    def join(self, pool: Pool) -> None:
        with self.lock:
            self._pools.add(pool)
            try:
                for index in range(1 + len(self._workers), self.threads):
                    locks = threading.Lock(), threading.Lock()
                    thread = threading.Thread(None, self._work, f"abreast-{index}", (index, *locks), daemon=True)
                    thread.start()
                    self._workers.append(_Worker(thread, *locks))
            except RuntimeError:
                pool.close()
                raise BackendError(f"The system refused to start {self.threads} threads. Lower num_threads.") from None

    def leave(self, pool: Pool) -> None:
        """It returns once no worker is in that pool. The threads end with the last one."""
        with self.lock:
            self._pools.discard(pool)
            current = self._current
            self.wake(None)
            others = [it for it in self._workers if it.thread is not threading.current_thread()]  # for a finalizer
            try:
                for worker in others:
                    with worker.serving:
                        pass
            finally:
                self.wake(None if current is pool else current)
            if not self._pools:
                self._workers = []
                for worker in others:
                    worker.thread.join()

    def wake(self, pool: Pool | None) -> None:
        """With the lock held. The pool that they spun for stays paused, so a worker that is late holds up no one."""
        if (old := self._current) is not pool:
            self._current = pool
            if old:
                old.set_paused(True)
            if pool:
                pool.set_paused(False)
        for worker in self._workers:
            if worker.wake.locked():
                with contextlib.suppress(RuntimeError):
                    worker.wake.release()

    def _work(self, index: int, wake: "threading.Lock", serving: "threading.Lock") -> None:
        while wake.acquire() and self._pools:
            with serving:
                if pool := self._current:
                    pool.serve(index)
                pool = None
