"""Runs a child process for each rank of this host: the engine's workers, or a script under ``abreast launch``."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from tempfile import TemporaryFile
from typing import Any

import psutil

from abreast.core.notices import logger
from abreast.system.children import reserve_standard_streams
from abreast.system.polling import attempts

ENDED, PRESENT = -1, 1
"""The shared segment begins with a 64-bit word for each rank: one of these, or 0 until the rank connects."""
_TICK = 0.05
_LONGEST_LINE = 1 << 16


class Child:
    """One rank's process. What it prints goes to the logger, unless a subclass sends it elsewhere."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.ended = threading.Event()
        self.unfinished = {"stdout": b"", "stderr": b""}
        self.last_line = {"stdout": "", "stderr": ""}

    def on_data(self, data: bytes, stream: str) -> None:
        """Cuts the output into lines. No data means that the stream has ended."""
        lines, self.unfinished[stream] = (self.unfinished[stream] + data).splitlines(keepends=True), b""
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            if data and len(lines[-1]) <= _LONGEST_LINE:
                self.unfinished[stream] = lines.pop()
            else:
                lines[-1] += b"\n"
        for line in lines:
            self.last_line[stream] = line.strip().decode(errors="replace") or self.last_line[stream]
            self.on_line(line, stream)

    def on_line(self, line: bytes, stream: str) -> None:
        log = logger.info if os.environ.get("NCCL_DEBUG") else logger.debug
        log("rank %d: %s", self.rank, line.decode(errors="replace").rstrip())

    def send(self, data: bytes) -> None:
        """Writes the whole of its standard input. If it has already ended, ``poll`` will tell."""
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin as stdin:
            stdin.write(data)


class Supervisor(contextlib.ExitStack):
    """Use it in a ``with`` block, whose end kills whatever still runs.

    A child that calls ``die_with_parent`` is killed when the thread that started it ends, so that thread must stay.
    """

    def __init__(self, share_memory: bool) -> None:
        super().__init__()
        reserve_standard_streams()
        self.running: list[Child] = []
        self.failed: list[int] = []
        """The ranks that ended with a status other than 0, in the order that they did."""
        self._selector = self.enter_context(selectors.DefaultSelector())
        self.segment: int | None = None
        """An empty file for the children to map. It has no name, so it needs no /dev/shm and cannot outlive them."""
        if share_memory:
            file = open(os.memfd_create("abreast-ranks")) if hasattr(os, "memfd_create") else TemporaryFile()  # noqa: SIM115
            self.segment = self.enter_context(file).fileno()

    def start(self, child: Child, command: Sequence[str], inherit: int | None = None, **options: Any) -> None:
        """The child inherits the segment and the descriptor ``inherit``. The options are those of ``Popen``."""
        descriptors = [each for each in (inherit, self.segment) if each is not None]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=descriptors, **options)
        child.process = self.enter_context(process)
        self.running.append(child)
        self.callback(self.send_signal, signal.SIGKILL)
        for stream in ("stdout", "stderr"):
            if pipe := getattr(process, stream):
                self._selector.register(pipe, selectors.EVENT_READ, (child, stream))

    def poll(self) -> None:
        """Waits a moment for output and passes it on. A child counts as ended once its last output has been read."""
        exited = [child for child in self.running if child.process.poll() is not None]
        for wait in (0, 0) if exited else (_TICK,):  # one read empties a pipe, and the next finds its end
            for key, _ in self._selector.select(wait):
                child, stream = key.data
                child.on_data(data := os.read(key.fd, 1 << 16), stream)
                if not data:
                    self._selector.unregister(key.fileobj)
        for child in exited:
            self.running.remove(child)
            if child.process.returncode:
                self.failed.append(child.rank)
            if self.segment is not None:  # the other ranks may be waiting for one that never connected
                os.pwrite(self.segment, ENDED.to_bytes(8, sys.byteorder, signed=True), 8 * child.rank)
            child.ended.set()

    def wait(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        """Until the children have ended, and any processes that they started have closed the pipes too."""
        for _ in attempts(seconds):
            if not (self.running or self._selector.get_map()) or unless():
                return
            self.poll()

    def send_signal(self, number: int) -> None:
        """Also to the processes that the children started, such as Python under a shell script."""
        for child in [child for child in self.running.copy() if child.process.poll() is None]:
            with contextlib.suppress(psutil.Error):
                for descendant in psutil.Process(child.process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):  # it may have ended since it was listed
                        descendant.send_signal(number)
            child.process.send_signal(number)

    def terminate(self, grace: float) -> None:
        """Asks the children to end, and kills those that still run after ``grace`` seconds."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.running:
                self.send_signal(number)
                self.wait(grace)
