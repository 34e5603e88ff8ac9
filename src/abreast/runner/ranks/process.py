"""One worker process on this host."""

import contextlib
import os
import subprocess
import threading
from collections import deque
from collections.abc import Mapping

from abreast.core.errors import BackendError, one_line
from abreast.core.notices import logger
from abreast.runner.ranks.brief import Brief
from abreast.system.children import how_it_ended, python_command

WORKER = "abreast.runner.ranks.worker"
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""Keeps libraries from starting threads that a rank never uses."""
_PATIENCE = 10.0


def last_words(status: int, output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    return f"it {how_it_ended(status)}" + (f", and its last output was: {one_line(lines[-1])}" if lines else "")


class WorkerProcess:
    def __init__(self, brief: Brief, environment: Mapping[str, str]) -> None:
        self._environment = ENVIRONMENT | dict(environment)
        self._output: deque[str] = deque(maxlen=20)
        self._started = threading.Event()
        self._error: OSError | None = None
        # The system kills a worker when the thread that started it ends. So that is a thread of its own.
        self._keeper = threading.Thread(target=self._keep, args=(brief,), name="abreast-keeper", daemon=True)
        self._keeper.start()
        self._started.wait()
        if self._error:
            raise BackendError(f"The process of rank {brief.rank} cannot be started ({one_line(self._error)}).")

    def _keep(self, brief: Brief) -> None:
        try:
            self._child = child = subprocess.Popen(
                python_command(WORKER, f"rank={brief.rank}"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[each for each in (brief.connection, brief.segment) if each is not None],
                env=self._environment,
            )
        except OSError as error:
            self._error = error
            return
        finally:
            self._started.set()
        assert child.stdin and child.stdout
        with contextlib.suppress(OSError), child.stdin:
            child.stdin.write(brief.encode())
        log = logger.info if os.environ.get("NCCL_DEBUG") else logger.debug
        with child.stdout:
            for line in child.stdout:
                self._output.append(line.decode(errors="replace"))
                log("rank %d: %s", brief.rank, self._output[-1].rstrip())
        child.wait()

    def farewell(self, wait: float = 1.0) -> str | None:
        self._keeper.join(wait)
        status = self._child.poll()
        return None if status is None else last_words(status, "".join(self._output))

    def kill(self) -> None:
        self._child.kill()

    def reap(self) -> None:
        """Its memory is free again once this returns."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_PATIENCE)
