"""The thread pool. Its workers spin in native code while steps follow each other, and sleep in Python when idle."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Mapping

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
    """The caller is thread 0. Work is claimed, not assigned, so a worker that is late or gone only costs speed."""

    def __init__(self, threads: int, kernels: Mapping[str, int], stages: Array, calls: Array, frame: Array) -> None:
        self._words = allocate(abi.CLAIMS + threads * abi.LINE).view(np.int64)
        self._tables = stages, calls, frame
        self._record = np.zeros(1, abi.POOL.dtype)
        self._record[0] = (threads, *map(address, self._tables), address(self._words), yield_function(), 0, 0)
        self._address = address(self._record)
        self._run = native_function(kernels["walk.run"], 3)
        self._serve = native_function(kernels["walk.serve"], 2)
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        try:
            for index in range(1, threads):
                wake = threading.Lock()
                worker = threading.Thread(target=self._work, args=(index, wake), name=f"abreast-{index}", daemon=True)
                worker.start()
                self._workers.append((worker, wake))
        except RuntimeError:
            self.close()
            raise BackendError(f"The system refused to start {threads} threads. Lower num_threads.") from None

    def run(self, first_stage: int, last_stage: int) -> None:
        self._wake_workers()
        self._run(self._address, first_stage, last_stage)

    def close(self) -> None:
        self._words[abi.ABORT // 8] = 1
        self._wake_workers()
        for worker, _ in self._workers:
            if worker is not threading.current_thread():
                worker.join()

    def _wake_workers(self) -> None:
        for _, wake in self._workers:
            if wake.locked():
                with contextlib.suppress(RuntimeError):
                    wake.release()

    def _work(self, index: int, wake: threading.Lock) -> None:
        while wake.acquire() and not self._words[abi.ABORT // 8]:
            self._serve(self._address, index)
